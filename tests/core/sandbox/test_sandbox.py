"""Tests each sandbox limit against files, processes and loopback listeners that the test itself creates."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest

from tenfold.sandbox import client
from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs import script
from tenfold.utils.errors import TenfoldError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Seatbelt has no such limit")


def run_program(source, **settings):
    with Sandbox(**settings).start(script.run, {"source": dedent(source)}, stdin="") as process:
        error, exit_result = process.channel.receive(), process.wait()
        return SimpleNamespace(
            error=error or "", limit=exit_result.limit, stdout=process.read_output().decode().strip()
        )


def test_program_can_use_files_threads_and_libraries():
    result = run_program("""
        import asyncio, shutil, sqlite3, tempfile, threading, numpy
        open("a", "w").write("text"), shutil.copy2("a", tempfile.mkdtemp())
        sqlite3.connect("db").execute("create table t(x)")
        asyncio.run(asyncio.sleep(0))
        threading.Thread(target=print, args=[numpy.arange(4).sum()]).start()
    """)
    assert (result.error, result.stdout) == ("", "6")


@pytest.mark.parametrize(
    "attempt",
    [
        "print(open(FILE).read())",
        "print(os.listdir(os.path.dirname(FILE)))",
        "open(FILE, 'a').write('x')",
        "open(FILE + '.new', 'w')",
        "os.remove(FILE)",
        "os.rename(FILE, 'mine')",
        "os.link(FILE, 'mine')",
        "os.symlink(FILE, 'mine'); print(open('mine').read())",
        "os.truncate(FILE, 0)",
        "os.chmod(FILE, 0o777); os.utime(FILE, (0, 0)); raise OSError",
        "import subprocess; print(subprocess.check_output(['cat', FILE]))",
    ],
)
def test_program_cannot_access_user_files(tmp_path, attempt):
    file = tmp_path / "notes"
    file.write_text("private")
    before = file.stat()
    result = run_program(f"import os; FILE = {str(file)!r}\n{attempt}")
    assert result.error and not result.stdout
    assert file.stat() == before and file.read_text() == "private" and list(tmp_path.iterdir()) == [file]


def test_program_cannot_read_parent_environment(monkeypatch):
    monkeypatch.setenv("MADE_UP_KEY", "made-up-value")
    result = run_program(f"import os; print(os.environ); open('/proc/{os.getpid()}/environ')", preload=["json"])
    assert "HOME" in result.stdout and "made-up" not in result.stdout and result.error


@pytest.mark.parametrize("address_family", [socket.AF_INET, socket.AF_UNIX])
@pytest.mark.parametrize("socket_type", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
def test_program_cannot_connect_to_listener(address_family, socket_type):
    with tempfile.TemporaryDirectory() as directory, socket.socket(address_family, socket_type) as listener:
        listener.bind(("127.0.0.1", 0) if address_family == socket.AF_INET else f"{directory}/s")
        if socket_type == socket.SOCK_STREAM:
            listener.listen()
        for constructor in (
            f"socket.socket({address_family}, {socket_type})",
            f"socket.socketpair({address_family}, {socket_type})[0]",
        ):
            assert run_program(
                f"import socket; s = {constructor}; s.connect({listener.getsockname()!r}); s.send(b'x')"
            ).error
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept() if socket_type == socket.SOCK_STREAM else listener.recv(1)


def test_program_cannot_signal_other_process():
    with subprocess.Popen(["sleep", "60"]) as other:
        assert "PermissionError" in run_program(f"import os; os.kill({other.pid}, 9)").error
        assert other.poll() is None
        other.kill()


@pytest.mark.parametrize(
    "source",
    ["while True: pass", "import time; time.sleep(600)", "import signal; signal.setitimer(2, 0)\nwhile True: pass"],
)
def test_time_limit_stops_program(source):
    assert run_program(source, seconds=0.2).limit == "time"


@linux_only
def test_memory_limit_raises_memory_error():
    assert "MemoryError" in run_program("x = bytearray(300 * 2**20)", memory_mb=200).error
    assert not run_program("x = bytearray(100 * 2**20)", memory_mb=200).error


def test_file_limit_bounds_output_and_disk_usage():
    result = run_program("while True: print('x' * 9999)", file_mb=1)
    assert "too large" in result.error and len(result.stdout) <= 2**20
    files = "import time\nfor n in range(9): open(str(n), 'w').write('x' * 2**19 + 'x' * 2**18)\ntime.sleep(9)"
    assert run_program(files, file_mb=1).limit == "disk"


@linux_only
def test_process_limit_is_enforced_and_children_are_reaped():
    result = run_program(
        """
        import os, time
        for _ in range(9):
            if not (child := os.fork()):
                for escape in (os.setsid, os.setpgrp):
                    try: escape()
                    except OSError: pass
                time.sleep(60)
            print(child, flush=True)
        """,
        processes=3,
        seconds=0.3,
    )
    assert "BlockingIOError" in result.error and len(result.stdout.split()) == 3
    assert not any(psutil.pid_exists(int(pid)) for pid in result.stdout.split())


def test_scratch_directory_is_fresh_and_removed_afterwards():
    first = run_program("import os; os.makedirs('a/b', 0); print(os.getcwd()); import json; json.mark = 1")
    assert not Path(first.stdout).exists()
    assert run_program("import os, json; print(os.listdir(), hasattr(json, 'mark'))").stdout == "[] False"


def test_killing_client_removes_child_and_scratch_directory():
    source = "import os, time; print(os.getpid(), os.getppid(), os.getcwd(), flush=True); time.sleep(60)"
    driver = f"""
        import os, time
        from tenfold.sandbox.programs import script
        from tenfold.sandbox.client import Sandbox
        process = Sandbox().start(script.run, {{"source": {source!r}}}, stdin="")
        while not process.read_output(): time.sleep(0.01)
        print(process.read_output().decode(), flush=True)
        os.kill(os.getpid(), 9)
    """
    child, server, scratch = subprocess.run([sys.executable, "-c", dedent(driver)], capture_output=True).stdout.split()
    deadline = time.monotonic() + 20
    while Path(scratch.decode()).exists():
        assert time.monotonic() < deadline
    assert not psutil.pid_exists(int(child)) and child != server


def test_failed_self_test_raises_with_opt_out_hint(monkeypatch):
    start_server = client._start_server
    monkeypatch.setattr(client, "_idle_servers", client.defaultdict(list))
    monkeypatch.setattr(client, "_start_server", lambda python, isolate, preload: start_server(python, False, preload))
    with pytest.raises(TenfoldError, match=r"could read a file and write a file and connect.*isolate=false"):
        client._verify_isolation.__wrapped__(sys.executable)


def test_disabled_isolation_allows_reading_user_files(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert run_program(f"print(open('{tmp_path}/notes').read())", isolate=False).stdout == "mine"


@linux_only
def test_isolation_needs_neither_root_nor_user_namespaces():
    """Runs in a new user namespace, with nested namespaces disabled and every capability dropped."""
    limited = 'echo 0 > /proc/sys/user/max_user_namespaces && exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
    prefix = ["unshare", "--map-root-user", "sh", "-c", limited, "sh"]
    if not Path("/usr/bin/unshare").exists() or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and setpriv")
    assert subprocess.run([*prefix, "unshare", "--user", "true"], capture_output=True).returncode
    subprocess.run(
        [*prefix, sys.executable, "-c", "from tenfold.sandbox.client import *; Sandbox().verify_isolation()"],
        check=True,
    )


def test_killing_process_tree_leaves_no_directory_or_warning(tmp_path):
    """Ray ends a sweep's job in this way."""
    driver = """
        import os, psutil
        from tenfold.sandbox.programs.tests import Asserts
        from tenfold.sandbox.client import Sandbox
        assert Asserts(["assert f() == 0"], ["f"]).run("f = int", Sandbox(preload=["pyarrow"])).passed
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os.kill(os.getpid(), 9)
    """
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    # The servers inherit stderr, so this returns once they have exited.
    result = subprocess.run([sys.executable, "-c", dedent(driver)], env=environment, capture_output=True)
    assert (result.stderr, list(tmp_path.iterdir())) == (b"", [])
