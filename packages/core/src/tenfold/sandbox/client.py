"""The client side of the sandbox: starts a function in a confined process, and communicates with it."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

from tenfold.sandbox import canary
from tenfold.sandbox.channel import Channel
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.machine import count_usable_cpus
from tenfold.utils.timeouts import suspend_timeout

WALL_TIME_FACTOR = 3  # limits are in CPU time, so load changes no verdict; wall time stops a blocked program
UNLIMITED_TEST_COUNT = 10**7  # the `test_count` of a process that enforces a time limit on each request itself
MIN_PYTHON_VERSION = (3, 10)  # of task.sandbox.python; benchmarks pin libraries that have no newer builds
OPT_OUT_HINT = (
    "task.sandbox.isolate=false runs it with your user's privileges: use that only in a disposable container."
)
ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "MPLBACKEND": "agg",
    "JE_ARROW_MALLOC_CONF": "background_thread:false",  # pandas loads Arrow, and a thread makes fork() unsafe
    **dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"], "1"),
} | {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}

_idle_servers: dict[tuple[Any, ...], list[socket.socket]] = defaultdict(list)  # by their settings
thread_pool = ThreadPoolExecutor(count_usable_cpus())


async def run_in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Run a `function` that blocks on the sandbox in the thread pool, which has one thread for each CPU."""
    with suspend_timeout():  # the sandbox has its own time limit, and the call may be queued
        return await asyncio.get_running_loop().run_in_executor(thread_pool, function, *arguments)


class ExitResult(NamedTuple):
    """How a sandboxed process ended."""

    status: int  # negative for a signal
    limit: str | None  # "time" or "disk", if it exceeded that limit


@dataclass
class Sandbox:
    """The `task.sandbox` config keys: the isolation and the resource limits of untrusted programs."""

    isolate: bool = True  # whether to block access to the user's files, the network and other processes
    seconds: float = 5  # the CPU time limit of one test
    memory_mb: int = 2048  # the memory limit of each process
    processes: int = 16  # the total number of processes that a program may start
    file_mb: int = 32  # the size limit of one file and of the output; the scratch directory's is 4 times this
    preload: list[str] = field(default_factory=list)  # installed modules that the fork server imports once
    python: str | None = None  # the interpreter or virtual environment that runs programs; by default Tenfold's own

    def __post_init__(self) -> None:
        for key in ("seconds", "memory_mb", "file_mb"):
            require(0 < getattr(self, key) < 2**20, f"task.sandbox.{key} must be above 0, and under a million.")
        require(self.processes >= 0, "task.sandbox.processes must be 0 or more.")

    @property
    def wall_timeout_seconds(self) -> float:
        """The wall-clock time limit of one test."""
        return WALL_TIME_FACTOR * self.seconds + 1

    @property
    def interpreter(self) -> str:
        """The absolute path of the Python executable that runs programs."""
        return _find_interpreter(self.python) if self.python else sys.executable

    def verify_isolation(self) -> None:
        """Raise unless the interpreter is usable and, with `isolate`, the sandbox passes its self-test."""
        interpreter = self.interpreter
        if self.isolate:
            _verify_isolation(interpreter)

    def start(self, function: Callable[..., Any], arguments: dict[str, Any], **options: Any) -> Process:
        """Call `function(channel, **arguments)` in a new sandboxed process. `options` are those of `Process`.

        The fork server imports the file of `function`, so that file must import only lightweight modules.
        """
        self.verify_isolation()
        return Process(self, function, arguments, **options)


class Process:
    """A running sandboxed process. As a context manager, it terminates the process on exit.

    If `stdin` is given, stdout and stderr are captured. `peer` is passed to the function as a second channel.
    The total time limit is `test_count` times that of one test.
    """

    def __init__(
        self,
        sandbox: Sandbox,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        stdin: str | None = None,
        peer: socket.socket | None = None,
        test_count: float = 1,
    ) -> None:
        settings = (sandbox.interpreter, sandbox.isolate, tuple(sandbox.preload))
        self.pool = _idle_servers[settings]
        try:
            self.server = self.pool.pop()
        except IndexError:
            self.server = _start_server(*settings)
        self.exit_result: ExitResult | None = None
        self.resources = ExitStack()
        self.streams: list[IO[bytes]] = [
            self.resources.enter_context(_open_stream(stdin is not None)) for _ in range(3)
        ]
        self.streams[0].write((stdin or "").encode(errors="replace"))
        self.streams[0].seek(0)
        request = {
            "file": function.__code__.co_filename,
            "function": function.__name__,
            "seconds": sandbox.seconds,
            "total_seconds": sandbox.seconds * test_count,
            "wall_seconds": sandbox.wall_timeout_seconds * test_count,
            "memory_bytes": sandbox.memory_mb * 2**20,
            "file_bytes": sandbox.file_mb * 2**20,
            "processes": sandbox.processes,
        }
        client_end, remote_end = socket.socketpair()
        self.channel = Channel(client_end)
        self.resources.callback(self.channel.close)
        with remote_end, suppress(ConnectionError):  # `terminate` reports a server that has exited
            descriptors = [file.fileno() for file in (*self.streams, remote_end, peer) if file]
            socket.send_fds(self.server, [json.dumps(request).encode()], descriptors)
            self.server.recv(1)
        self.channel.send(arguments)

    def wait(self) -> ExitResult:
        """Block until the process exits or exceeds a limit."""
        with suppress(ConnectionError):
            self.channel.connection.settimeout(None)
            while self.channel.reader.read(2**16):
                pass
        return self.terminate()

    def terminate(self) -> ExitResult:
        """Kill the process and its descendants, and remove its scratch directory. This is idempotent."""
        if self.exit_result is None:
            self.exit_result, reply = ExitResult(1, None), b""
            with suppress(ConnectionError):
                self.server.sendall(b".")
                reply = self.server.recv(4096)
            require(reply, "A process of the sandbox was killed from outside. The same command resumes the run.")
            self.pool.append(self.server)
            result = json.loads(reply)
            if setup_error := result.get("setup_error"):
                raise TenfoldError(
                    f"Model-written code cannot be isolated on this machine: {setup_error}. {OPT_OUT_HINT}"
                )
            self.exit_result = ExitResult(**result)
        return self.exit_result

    def read_output(self, stream: int = 1, start: int = 0) -> bytes:
        """Return the captured `stream` (1 for stdout, 2 for stderr) from the byte offset `start`."""
        descriptor = self.streams[stream].fileno()
        return os.pread(descriptor, max(0, os.fstat(descriptor).st_size - start), start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Terminate the process, and close its streams and its channel."""
        with self.resources:
            if self.server.fileno() >= 0:  # at interpreter exit the socket may be closed, which ends the program too
                self.terminate()


def _open_stream(is_captured: bool) -> IO[bytes]:
    return tempfile.TemporaryFile() if is_captured else Path(os.devnull).open("r+b")


@cache
def _find_interpreter(python: str) -> str:
    path = Path(python).expanduser()
    executable = shutil.which(path / "bin/python" if path.is_dir() else os.path.expanduser(python))  # noqa: PTH111
    if not executable:
        raise TenfoldError(f"task.sandbox.python: {python} is neither an executable nor a virtual environment.")
    command = [executable, "-I", "-c", f"import sys; print(sys.version_info >= {MIN_PYTHON_VERSION})"]
    require(
        subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).stdout.strip() == b"True",
        f"task.sandbox.python: {python} is not Python {'.'.join(map(str, MIN_PYTHON_VERSION))} or later.",
    )
    return str(Path(executable).absolute())  # not resolved: a virtual environment's interpreter is a symbolic link


def _start_server(interpreter: str, isolate: bool, preload: tuple[str, ...]) -> socket.socket:
    client_end, remote_end = socket.socketpair()
    with remote_end:
        settings = json.dumps([remote_end.fileno(), tempfile.gettempdir(), isolate, preload])
        subprocess.run(  # returns once the server has detached
            [interpreter, "-s", Path(__file__).with_name("bootstrap.py"), settings],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[remote_end.fileno()],
            env=ENVIRONMENT | {"PATH": f"{Path(interpreter).parent}:/usr/bin:/bin"},
            cwd="/",
            start_new_session=True,
        )
    return client_end


@cache
def _verify_isolation(interpreter: str) -> None:
    with tempfile.TemporaryDirectory() as directory, socket.create_server(("127.0.0.1", 0)) as listener:
        file = Path(directory, "canary")
        file.touch()
        targets = {"file": str(file), "port": listener.getsockname()[1]}
        with Process(Sandbox(python=interpreter), canary.try_to_escape, targets) as process:
            escapes = process.channel.receive()
    symptom = f"could {' and '.join(escapes)}" if escapes else "did not run"
    require(escapes == [], f"The sandbox failed its self-test: a program in it {symptom}. {OPT_OUT_HINT}")
