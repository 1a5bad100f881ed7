"""The worker side of a pool: a process that runs user code with the driver's files, imports and variables."""

import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple, Self

import cloudpickle

from tenfold.utils.errors import TenfoldError, summarize_error
from tenfold.utils.opened_files import FileAccesses, get_current_tracker, track_inputs
from tenfold.utils.signals import is_main_thread
from tenfold.utils.timeouts import get_interrupt_count


@dataclass(frozen=True)
class DriverState:
    """The state of the driver process that user code can depend on."""

    working_directory: Path
    import_paths: list[str]
    variables: dict[str, str]
    source_files: list[Path]  # the code whose file reads are inputs of the run, with `code_objects`
    code_objects: list[CodeType]

    @classmethod
    def capture(cls) -> Self:
        """Return the state of the calling process."""
        variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        tracker = get_current_tracker()
        tracked_code = (list(tracker.source_files), list(tracker.code_objects)) if tracker else ([], [])
        return cls(Path.cwd(), list(sys.path), variables, *tracked_code)


class Response(NamedTuple):
    """The response to one request."""

    pickled_result: bytes
    file_accesses: FileAccesses  # since the previous response
    has_timed_out: bool  # whether any call in this process has been interrupted


class PoolProcess:
    """Handles one request at a time, on the main thread."""

    def set_up(self, driver: DriverState, pickled_factory: bytes) -> None:
        """Adopt the state of the `driver`, and call the factory, which returns the request handler."""
        os.chdir(driver.working_directory)
        sys.path[:] = dict.fromkeys([*driver.import_paths, *sys.path])
        os.environ.update(driver.variables)
        # Ray's handler raises SystemExit, which would count as a failure of the user's code.
        if is_main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A private Ray blocks the signal, and the user's subprocesses would inherit that.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        self._exit_stack = ExitStack()  # stays open until the process ends
        self._tracker = self._exit_stack.enter_context(track_inputs(driver.source_files, set(driver.code_objects)))
        try:
            self._handler: Callable[[Any], Any] = pickle.loads(pickled_factory)()
        except TenfoldError:
            raise
        except Exception as error:
            raise TenfoldError(f"{type(error).__name__}: {summarize_error(error)}") from error

    def handle_request(self, pickled_request: bytes) -> Response:
        """Call the handler."""
        return self._build_response(self._handler(pickle.loads(pickled_request)))

    def _build_response(self, result: Any) -> Response:
        return Response(cloudpickle.dumps(result), self._tracker.pop_accesses(), get_interrupt_count() > 0)


class ConcurrentPoolProcess(PoolProcess):
    """Handles requests concurrently, on an event loop. Its handler is a coroutine function."""

    async def handle_request(self, pickled_request: bytes) -> Response:  # type: ignore[override]
        """Await the handler."""
        return self._build_response(await self._handler(pickle.loads(pickled_request)))

    async def respond_to_ping(self) -> None:
        """Return as soon as the event loop runs, which it cannot while native code holds the GIL."""
