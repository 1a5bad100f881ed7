"""The driver side of a pool: worker processes for user code, which are replaced when they die or hang."""

import asyncio
import math
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from tenfold.distributed.base import ProcessHandle, ProcessStarter
from tenfold.distributed.pool_process import ConcurrentPoolProcess, DriverState, PoolProcess, Response
from tenfold.utils.errors import CallTimeoutError, PersistentFailureError, TenfoldError, WorkerLostError
from tenfold.utils.opened_files import get_current_tracker
from tenfold.utils.timeouts import call_with_timeout, suspend_timeout

MAX_ATTEMPTS = 3  # of one call, and of one worker's start
KILL_GRACE_SECONDS = 5.0  # for a worker to report a timeout itself, which gives the user's file and line


class ProcessLostError(TenfoldError):
    """A pool's process died during a call. Unlike `WorkerLostError`, this does not restart the run."""


@dataclass(frozen=True)
class PoolSpec:
    """How to start the processes of one pool."""

    section: str  # the config section that has the keys `workers` and `timeout_seconds`
    pickled_factory: bytes  # a function without parameters, which returns the request handler
    start_process: ProcessStarter
    log_message: Callable[[str], None]
    driver_state: DriverState = field(default_factory=DriverState.capture)


class PoolWorker:
    """One process at a time. Construction starts it, and does not wait."""

    def __init__(self, spec: PoolSpec, process_class: type[PoolProcess]) -> None:
        self._spec, self._process_class = spec, process_class
        self._failed_start_count = 0
        self._start_process()

    def _start_process(self) -> None:
        self.process = self._spec.start_process(self._process_class)
        self._setup = self.process.submit(PoolProcess.set_up, self._spec.driver_state, self._spec.pickled_factory)

    def replace_process(self, process: ProcessHandle, cause: str | None = None) -> None:
        """Kill `process` and start another, unless a concurrent call has done so. Log the `cause`, if any."""
        if process is self.process:
            if cause:
                self._spec.log_message(f"One of {self._spec.section}.workers {cause}. Starting a replacement.")
            process.kill()
            self._start_process()

    async def wait_for_process(self) -> ProcessHandle:
        """Return the process when it is ready for requests."""
        while True:
            process, setup = self.process, self._setup
            await _wait_until_done(setup, math.inf)
            if process is not self.process:
                continue
            if (error := setup.exception()) is None:
                self._failed_start_count = 0
                return process
            self._failed_start_count += 1
            if not isinstance(error, WorkerLostError) or self._failed_start_count >= MAX_ATTEMPTS:
                key = f"{self._spec.section}.workers"
                raise PersistentFailureError(f"One of {key} could not start: {error} {key}=0 uses the driver process.")
            self.replace_process(process, "died while starting")

    async def send_request(
        self, process: ProcessHandle, request: Any, timeout_seconds: float, is_cleanup: bool = False
    ) -> Any:
        """Return the handler's result. The handler enforces `timeout_seconds`; if it cannot, the process is killed."""
        future: Future[Response] = process.submit(PoolProcess.handle_request, cloudpickle.dumps(request))
        while not await _wait_until_done(future, timeout_seconds + KILL_GRACE_SECONDS, is_cleanup):
            if not await self._is_responsive(process):
                self.replace_process(process, "does not respond")
                raise CallTimeoutError(f"timed out after {self._spec.section}.timeout_seconds={timeout_seconds:g}")
        try:
            response = future.result()
        except WorkerLostError as error:
            self.replace_process(process, "died")
            raise ProcessLostError(str(error)) from None
        if tracker := get_current_tracker():
            tracker.add_accesses(response.file_accesses)
        if response.has_timed_out and not self._is_concurrent:  # the interrupt may have left threads or locks behind
            self.replace_process(process)
        return pickle.loads(response.pickled_result)

    @property
    def _is_concurrent(self) -> bool:
        return issubclass(self._process_class, ConcurrentPoolProcess)

    async def _is_responsive(self, process: ProcessHandle) -> bool:
        """A concurrent process that responds is still enforcing the timeout, which excludes time in the sandbox."""
        return self._is_concurrent and await _wait_until_done(
            process.submit(ConcurrentPoolProcess.respond_to_ping), KILL_GRACE_SECONDS, is_cleanup=True
        )


class ExclusivePool:
    """Gives each call a process to itself, in the order of the calls."""

    def __init__(self, spec: PoolSpec, worker_count: int) -> None:
        self._idle_workers: asyncio.Queue[PoolWorker] = asyncio.Queue()
        for _ in range(worker_count):
            self._idle_workers.put_nowait(PoolWorker(spec, PoolProcess))

    async def send_request(self, request: Any, timeout_seconds: float) -> Any:
        """Return the handler's result, and repeat the request if its process dies. Time in the queue is not limited."""
        with suspend_timeout():
            worker = await self._idle_workers.get()
        try:
            for _ in range(MAX_ATTEMPTS):
                process = await worker.wait_for_process()
                try:
                    return await worker.send_request(process, request, timeout_seconds)
                except ProcessLostError as error:
                    cause = error
                except asyncio.CancelledError:  # the request would delay the next one
                    worker.replace_process(process)
                    raise
            raise ProcessLostError(f"a crash of its process, in {MAX_ATTEMPTS} attempts. {cause}")
        finally:
            self._idle_workers.put_nowait(worker)


async def _wait_until_done(future: Future, timeout_seconds: float, is_cleanup: bool = False) -> bool:
    """Return whether `future` is done within the timeout. A stop request interrupts this as it does a local call."""
    loop, is_done = asyncio.get_running_loop(), asyncio.Event()

    def notify_loop(_: Future) -> None:
        with suppress(RuntimeError):  # the event loop is closed
            loop.call_soon_threadsafe(is_done.set)

    if not future.done():
        future.add_done_callback(notify_loop)
        with suppress(CallTimeoutError):
            await call_with_timeout(is_done.wait, timeout_seconds, "timeout_seconds", is_cleanup)
    return future.done()
