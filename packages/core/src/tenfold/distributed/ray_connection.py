"""The only module that starts or joins Ray."""

import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tenfold.distributed import process_reaper
from tenfold.distributed.environment import override_environment
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.machine import count_usable_cpus
from tenfold.utils.telemetry import OFFLINE_DEFAULTS

OBJECT_STORE_BYTES = 2**29  # only token ids and scores pass through the object store
CONNECT_TIMEOUT_SECONDS = 5
CGROUP_ROOT = Path("/sys/fs/cgroup")
VARIABLES_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE", "RAY_USAGE_STATS_ENABLED")
IMPORT_VARIABLES = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise, under `uv run`, each worker starts through uv
    # This native handler replaces the program's SIGTERM handler, which only the main thread could restore.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}

logger = logging.getLogger(__name__)
_AUTH_TOKEN = secrets.token_hex(32)  # Ray reads the token once per process
_connection_lock = threading.RLock()
_is_imported_for_private_ray = False


@contextmanager
def create_private_environment() -> Iterator[dict[str, str]]:
    """Yield the environment variables for a Ray that uses loopback only. Set them before importing Ray.

    A Ray head queries cloud metadata addresses, even with usage statistics disabled, unless it finds
    `~/ray_bootstrap_config.yaml`. `HOME` is therefore a temporary directory that contains this file.
    """
    # Ray's socket paths must stay under 104 bytes.
    parent_directory = None if len(tempfile.gettempdir()) < 20 else "/tmp"
    home = Path(tempfile.mkdtemp(prefix="tenfold-", dir=parent_directory))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    try:
        yield {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",  # otherwise `ray start --head` reports that statistics are disabled
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds every port to loopback, on Linux too
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _AUTH_TOKEN,
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private Ray, for the duration of the context.

    A connection that is already open (the calling program's, or that of a sweep's job) is used and left open.
    Otherwise concurrent threads run one after another, because a process has one connection, and on Linux a private
    Ray ends with the thread that started it.
    """
    with _lock_connection():
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            with _open_connection(address):
                yield
            return
    yield


@contextmanager
def _lock_connection() -> Iterator[None]:
    if not _connection_lock.acquire(blocking=False):
        logger.info("Waiting for another thread's run to release Ray.")
        _connection_lock.acquire()
    try:
        yield
    finally:
        _connection_lock.release()


@contextmanager
def _open_connection(address: str | None) -> Iterator[None]:
    worker_variables = {name: os.environ.get(name, value) for name, value in OFFLINE_DEFAULTS.items()}
    with ExitStack() as stack:
        ray_variables = {name: os.environ.get(name) for name in VARIABLES_SET_BY_RAY}
        stack.enter_context(override_environment(ray_variables | IMPORT_VARIABLES))
        if address:
            _join_cluster(address, worker_variables, stack)
        else:
            _start_private_ray(worker_variables, stack)
        yield


def _join_cluster(address: str, worker_variables: dict[str, str], stack: ExitStack) -> None:
    _require_listener(address)
    ray = _import_ray(is_private=False)
    try:
        _initialize_ray(ray, address, worker_variables, stack)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise TenfoldError(f"runner.address: cannot join the Ray cluster at {address}: {error}") from error


def _start_private_ray(worker_variables: dict[str, str], stack: ExitStack) -> None:
    variables = stack.enter_context(create_private_environment())
    home = variables.pop("HOME")
    worker_variables = worker_variables | {"HOME": str(Path.home())}
    stack.enter_context(override_environment(variables))
    ray = _import_ray(is_private=True)
    # Slurm sends SIGTERM to every process of a job. Ray's processes inherit this mask, and so they keep running until
    # the checkpoint is saved.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        stack.enter_context(process_reaper.reap_on_exit(home))
        # Without SPT_NOENV, the process titles of Ray's agents overwrite the environment that the reaper matches.
        with override_environment({"HOME": home, "SPT_NOENV": "1"}):
            options = {"num_cpus": _count_cpus(), "include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
            _initialize_ray(ray, "local", worker_variables, stack, **options)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _import_ray(is_private: bool) -> ModuleType:
    """Ray reads its network and authentication settings on import, and has no public API to change them."""
    global _is_imported_for_private_ray
    if "ray" not in sys.modules:
        _is_imported_for_private_ray = is_private
    require(
        _is_imported_for_private_ray or not is_private,
        "Ray was imported before this run, so a private Ray cannot be restricted to loopback. Call ray.init() before "
        "the run, set runner.address, use runner=local, or import Ray only after the first run.",
    )
    require(
        is_private or not _is_imported_for_private_ray,
        "runner.address: this process has started a private Ray, which restricts Ray to loopback. "
        "Join the cluster from a new process.",
    )
    import ray

    return ray


def _initialize_ray(
    ray: ModuleType, address: str, worker_variables: dict[str, str], stack: ExitStack, **options: Any
) -> None:
    """Call `ray.init`, keep the program's signal handlers, and register the shutdown with `stack`."""
    with _preserve_signal_handlers():
        ray.init(address, logging_level="error", runtime_env={"env_vars": worker_variables}, **options)
        stack.callback(_shut_down_ray, ray)


def _shut_down_ray(ray: ModuleType) -> None:
    with _preserve_signal_handlers():
        ray.shutdown()


@contextmanager
def _preserve_signal_handlers() -> Iterator[None]:
    """Only the main thread can set handlers, so on other threads Ray installs none."""
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for signal_number, handler in handlers.items():
                if handler is not None:  # None is a handler that was not installed from Python
                    signal.signal(signal_number, handler)


def _count_cpus() -> int:
    """Return the usable cores, limited by a container's CPU quota."""
    cpu_count = count_usable_cpus()
    for file_names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1
        with suppress(OSError, ValueError):  # no quota is "max" in v2, and -1 in v1
            quota, period = map(int, " ".join((CGROUP_ROOT / name).read_text() for name in file_names).split())
            if quota > 0:
                cpu_count = min(cpu_count, quota // period)
    return max(1, cpu_count)


def _require_listener(address: str) -> None:
    """Fail at once if nothing listens at `address`. Ray itself would retry for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise TenfoldError(
            f"runner.address: no Ray cluster answers at {address} ({error}). Give its head as HOST:PORT, or `auto`."
        ) from error
