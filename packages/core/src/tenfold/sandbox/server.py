"""The fork server. It forks one confined child at a time, supervises it, and cleans up after it.

It never receives a program or a test, so no child can find another's in the memory that it inherits.
"""

import gc
import json
import math
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any, NoReturn

from tenfold.sandbox.channel import Channel

CHANNEL_DESCRIPTOR, PEER_DESCRIPTOR = 3, 4  # the child's descriptors after the standard three
POLL_MILLISECONDS = 100
MAX_FILES = 10_000
DIRECTORY_PREFIX = "tenfold-sandbox-"
CONFINEMENTS = {"linux": "tenfold.sandbox.linux", "darwin": "tenfold.sandbox.macos"}

Request = dict[str, Any]


@cache
def _load_module_namespace(file: str) -> dict[str, Any]:
    """Import `file` by path, because importing a paper's package would load Hydra."""
    spec: Any = spec_from_file_location(f"sandboxed_{len(sys.modules)}", file)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    gc.freeze()  # a garbage collection in a child would copy every page
    return vars(module)


def _apply_limits(request: Request) -> None:
    limits = {
        resource.RLIMIT_CPU: math.ceil(request["total_seconds"]) + 1,
        resource.RLIMIT_FSIZE: request["file_bytes"],
        resource.RLIMIT_NOFILE: 128,
        resource.RLIMIT_CORE: 0,
    }
    if sys.platform == "linux":
        with open("/proc/self/statm") as sizes:  # noqa: PTH123
            limits[resource.RLIMIT_AS] = int(sizes.read().split()[0]) * resource.getpagesize() + request["memory_bytes"]
    for name, value in limits.items():
        hard = resource.getrlimit(name)[1]
        value = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(name, (value, value))
    signal.setitimer(signal.ITIMER_PROF, request["seconds"])


def _run_child(
    function: Callable[..., Any],
    request: Request,
    descriptors: list[int],
    scratch_directory: str,
    confinement: Any,
    server_socket: socket.socket,
) -> NoReturn:
    status = 1
    try:
        try:
            os.setsid()
            os.chdir(scratch_directory)
            os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = scratch_directory
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _apply_limits(request)
            socket.send_fds(
                server_socket,
                [b"."],
                confinement.enter(scratch_directory, descriptors[:CHANNEL_DESCRIPTOR]) if confinement else [],
            )
        except Exception as error:
            server_socket.sendall(repr(error).encode())
            os._exit(1)
        for target, descriptor in enumerate(descriptors):  # descriptor > target, so none is overwritten before its use
            os.dup2(descriptor, target, inheritable=target < CHANNEL_DESCRIPTOR)
        os.closerange(len(descriptors), 1024)
        channels = [Channel(socket.socket(fileno=target)) for target in range(CHANNEL_DESCRIPTOR, len(descriptors))]
        status = function(*channels, **channels[0].receive()) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except ValueError:  # the program has closed it
                pass
            except BaseException:
                status = 1
        os._exit(status)


def _raise_unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def _is_over_quota(scratch_directory: str, max_bytes: int) -> bool:
    sizes: list[int] = []
    with suppress(OSError, RecursionError):  # a tree that cannot be measured counts as over the quota
        for directory, subdirectories, names in os.walk(scratch_directory, onerror=_raise_unless_missing):
            for name in subdirectories + names:
                with suppress(FileNotFoundError):
                    sizes.append(os.lstat(f"{directory}/{name}").st_size)
                if len(sizes) > MAX_FILES:
                    return True
        return sum(sizes) > max_bytes
    return True


def _supervise_child(
    control: socket.socket,
    child_pid: int,
    listeners: list[int],
    request: Request,
    scratch_directory: str,
    confinement: Any,
) -> str | None:
    """Wait until the client ends the child or disconnects. Return the limit that was exceeded first, if any."""
    poller, spawner_pids = select.poll(), list[int]()
    for descriptor in (control.fileno(), *listeners):
        poller.register(descriptor, select.POLLIN)
    last_check_time = time.monotonic()
    deadline = last_check_time + request["wall_seconds"]
    while (now := time.monotonic()) < deadline:
        if now - last_check_time > POLL_MILLISECONDS / 1000:
            if _is_over_quota(scratch_directory, 4 * request["file_bytes"]):
                return "disk"
            last_check_time = now
        for descriptor, event in poller.poll(POLL_MILLISECONDS):
            if descriptor == control.fileno():
                return None
            if event & select.POLLIN:
                confinement.handle_notification(descriptor, child_pid, spawner_pids, request["processes"])
            else:
                poller.unregister(descriptor)
    return "time"


def _kill_process_group(child_pid: int) -> tuple[int, float]:
    """Kill and reap the child and all its descendants. Return its exit status and CPU seconds."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child_pid, signal.SIGKILL)
    _, status, usage = os.wait4(child_pid, 0)
    with suppress(ChildProcessError):
        while os.waitpid(-child_pid, 0):
            pass
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime


def _remove_directory(directory: str) -> None:
    try:
        os.rmdir(directory)  # noqa: PTH106
    except OSError:  # shutil cannot remove a tree that is very deep or unreadable
        subprocess.run(
            ["sh", "-c", 'rm -rf "$0" || { chmod -R u+rwx "$0"; rm -rf "$0"; }', directory], capture_output=True
        )


def _serve_request(
    control: socket.socket, request: Request, descriptors: list[int], confinement: Any
) -> dict[str, Any]:
    function, scratch_directory = (
        _load_module_namespace(request["file"])[request["function"]],
        tempfile.mkdtemp(prefix=DIRECTORY_PREFIX),
    )
    server_end, child_end = socket.socketpair()
    if not (child_pid := os.fork()):
        _run_child(function, request, descriptors, scratch_directory, confinement, child_end)
    for descriptor in (child_end.detach(), *descriptors):
        os.close(descriptor)
    with server_end:
        handshake, listeners, _, _ = socket.recv_fds(server_end, 4096, 1)
    limit = (
        _supervise_child(control, child_pid, listeners, request, scratch_directory, confinement)
        if handshake == b"."
        else None
    )
    status, cpu_seconds = _kill_process_group(child_pid)
    for listener in listeners:
        os.close(listener)
    _remove_directory(scratch_directory)
    if status == -signal.SIGPROF or cpu_seconds > request["total_seconds"]:
        limit = "time"
    if handshake != b".":
        return {"setup_error": handshake.decode() or "the child process exited during setup"}
    return {"status": status, "limit": limit}


def _preload_modules(names: list[str]) -> None:
    """Import them under a temporary HOME, so that an idle server has no directory to leave behind."""
    with tempfile.TemporaryDirectory(prefix=DIRECTORY_PREFIX) as os.environ["HOME"]:
        for name in names:
            with suppress(Exception):  # the program that needs it gets the same error
                import_module(name)


def main(descriptor: int, temporary_directory: str, isolate: bool, preload: list[str]) -> None:
    """Serve requests from the client's socket `descriptor` until it closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a run finishes its step first, then closes the socket
    control = socket.socket(fileno=descriptor)
    # Occupy the low descriptors, so that those passed to a child are above their dup2 targets.
    reserved_descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(PEER_DESCRIPTOR + 1)]  # noqa: F841
    setup_error, confinement = None, None
    try:
        confinement = import_module(CONFINEMENTS[sys.platform]).Confinement() if isolate else None
    except (OSError, KeyError) as error:
        setup_error = str(error)
    tempfile.tempdir = temporary_directory
    _preload_modules(preload)
    # A preloaded library may keep an idle native thread, which no child needs.
    warnings.filterwarnings("ignore", r".*multi-threaded, use of fork", DeprecationWarning)
    with suppress(ConnectionError):
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 4096, PEER_DESCRIPTOR + 1)
            if not message:
                break
            control.sendall(b".")  # acknowledge, so that the termination request arrives in a separate read
            if setup_error:
                for child_descriptor in descriptors:
                    os.close(child_descriptor)
                exit_result = {"setup_error": setup_error}
            else:
                exit_result = _serve_request(control, json.loads(message), descriptors, confinement)
            if control.recv(1):
                control.sendall(json.dumps(exit_result).encode())
