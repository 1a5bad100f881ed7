"""Timeouts for environments and rewards, whether they hang in an `await` or block the event loop.

A call is charged for the time that it runs or waits. It is not charged while other code blocks the event loop, nor
inside `suspend_timeout`. A heartbeat on the loop charges waiting calls and cancels them. When the heartbeat is late,
a monitor thread has the running call charged, and an exception raised in it.

On the main thread, SIGVTALRM raises that exception, and SIGALRM is left to user code. On other threads,
`PyThreadState_SetAsyncExc` raises it, which interrupts only Python code: a blocking C call, such as `time.sleep`, a
socket read or a regular expression, must return first.
"""

import asyncio
import ctypes
import inspect
import signal
import sys
import threading
import time
import types
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import Context, ContextVar
from typing import Any, ClassVar

from tenfold.utils.errors import CallTimeoutError, StoppedError
from tenfold.utils.signals import handle_signal, is_main_thread

DEFAULT_TIMEOUT_SECONDS = 600.0
TICK_SECONDS = 0.05
MAX_TICK_SECONDS = 5.0
IDLE_POLL_SECONDS = 1.0  # how often an idle monitor thread checks that the watched thread is alive
CLEANUP_SECONDS = 0.25  # between interrupts of a call that has not ended yet
STOP_GRACE_SECONDS = 3.0  # after a stop request, a call that takes longer is interrupted
MAX_CAUGHT_INTERRUPTS = 2  # a call that catches more exceptions or cancellations than this is ended by force

# Raises StoppedError if the run was asked to stop.
stop_check: ContextVar[Callable[[], None]] = ContextVar("stop_check", default=lambda: None)
_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)
_thread_state = threading.local()  # holds the thread's `watchdog`


class _Interrupt(BaseException):
    """Raised inside blocking code. `except Exception` does not catch it."""


class _AsyncInterrupt(_Interrupt):
    """`PyThreadState_SetAsyncExc` takes a class, which the interrupted thread instantiates when it raises it."""

    def __init__(self) -> None:
        super().__init__()
        _record_interrupt(sys._getframe(1))


def _get_current_task() -> asyncio.Task | None:
    with suppress(RuntimeError):  # no event loop is running
        return asyncio.current_task()
    return None


class _Call:
    def __init__(self, timeout_seconds: float, config_key: str) -> None:
        self.timeout_seconds, self.config_key = timeout_seconds, config_key
        self.task = _get_current_task()
        self.watchdog = _get_watchdog()
        self.trace_function = sys.gettrace()
        self.check_stop = stop_check.get()
        self.start_time = time.monotonic()
        self.elapsed_seconds = self.next_interrupt_seconds = 0.0
        self.suspension_count = self.interrupt_count = self.cancel_count = 0
        self.error: CallTimeoutError | StoppedError | None = None

    def charge_time(self, seconds: float) -> bool:
        """Add `seconds` to the elapsed time, and return whether to interrupt the call now."""
        if self.suspension_count:
            return False
        self.elapsed_seconds += min(seconds, time.monotonic() - self.start_time)
        if self.error is None and self.elapsed_seconds >= min(STOP_GRACE_SECONDS, self.timeout_seconds):
            try:
                self.check_stop()
            except StoppedError as error:
                self.error, self.watchdog.failed_stop_check = error, self.check_stop
        if self.error is None and self.elapsed_seconds >= self.timeout_seconds:
            self.error = CallTimeoutError(f"timed out after {self.config_key}={self.timeout_seconds:g}")
        if self.error is None or self.elapsed_seconds < self.next_interrupt_seconds:
            return False
        self.next_interrupt_seconds = self.elapsed_seconds + CLEANUP_SECONDS
        return True


class _Watchdog(ABC):
    """Enforces the timeouts of the calls on one thread's event loop."""

    interrupted_call_count: ClassVar[int] = 0  # of all threads

    def __init__(self) -> None:
        self.watched_thread = threading.current_thread()
        self.calls: dict[_Call, None] = {}
        self.tick_seconds = TICK_SECONDS
        self.has_calls, self.is_stopped = threading.Event(), threading.Event()
        self.heartbeat_loop: asyncio.AbstractEventLoop | None = None
        self.heartbeat_time = self.blocked_charge_time = 0.0
        self.monitor_thread: threading.Thread | None = None
        self.failed_stop_check: Callable[[], None] | None = None

    def add_call(self, call: _Call, loop: asyncio.AbstractEventLoop | None) -> None:
        """Without a `loop` there is no heartbeat, so the call counts as blocking from now on."""
        if not (self.monitor_thread and self.monitor_thread.is_alive()):
            self.start()
        if loop is None:
            self.heartbeat_time = time.monotonic()
        elif self.heartbeat_loop is not loop:
            self._schedule_heartbeat()
        if not self.calls:
            self.enable_monitoring()
        self.calls[call] = None

    def remove_call(self, call: _Call) -> None:
        self.calls.pop(call, None)
        if call.error is not None:
            _Watchdog.interrupted_call_count += 1
        if not self.calls:
            self.disable_monitoring()

    def start(self) -> None:
        self.monitor_thread = threading.Thread(target=self._monitor_loop, name="watchdog", daemon=True)
        self.monitor_thread.start()

    def stop(self) -> None:
        self.calls.clear()
        self.disable_monitoring()
        self.is_stopped.set()
        self.has_calls.set()  # wakes the monitor thread
        if self.monitor_thread:
            self.monitor_thread.join()

    def enable_monitoring(self) -> None:
        self.has_calls.set()

    def disable_monitoring(self) -> None:
        if not self.is_stopped.is_set():
            self.has_calls.clear()

    def is_loop_blocked(self) -> bool:
        return time.monotonic() - self.heartbeat_time > 2 * self.tick_seconds

    def charge_blocking_call(self, call: _Call | None) -> bool:
        """Charge `call` for the time that it has blocked the event loop, and return whether to interrupt it."""
        previous_time = max(self.blocked_charge_time, self.heartbeat_time)
        self.blocked_charge_time = time.monotonic()
        return call is not None and call in self.calls and call.charge_time(self.blocked_charge_time - previous_time)

    @abstractmethod
    def handle_blocked_loop(self) -> None:
        """Charge the running call, and interrupt it if it is due. The monitor thread calls this."""

    def _schedule_heartbeat(self) -> None:
        self.heartbeat_loop, self.heartbeat_time = asyncio.get_running_loop(), time.monotonic()
        self.heartbeat_loop.call_later(self.tick_seconds, self._charge_waiting_calls, context=Context())

    def _charge_waiting_calls(self) -> None:
        self.heartbeat_loop = None
        if self.calls:
            self._schedule_heartbeat()
        for call in self.calls:
            if call.charge_time(self.tick_seconds) and call.task:
                call.cancel_count += call.task.cancel()

    def _monitor_loop(self) -> None:
        while self.watched_thread.is_alive() and not self.is_stopped.wait(self.tick_seconds):
            if self.calls and self.is_loop_blocked():
                self.handle_blocked_loop()
            self.has_calls.wait(IDLE_POLL_SECONDS)


class _SignalWatchdog(_Watchdog):
    """For the main thread, where a signal also interrupts system calls and regular expressions."""

    def __init__(self) -> None:
        super().__init__()
        self.exit_stack = ExitStack()

    def start(self) -> None:
        self.exit_stack.enter_context(handle_signal(signal.SIGVTALRM, self._handle_signal))
        super().start()

    def stop(self) -> None:
        super().stop()
        self.exit_stack.close()

    def enable_monitoring(self) -> None:
        # Code that holds the GIL, such as a regular expression, starves the monitor thread. It does use CPU time.
        signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
        super().enable_monitoring()

    def disable_monitoring(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        super().disable_monitoring()

    def handle_blocked_loop(self) -> None:
        assert self.watched_thread.ident
        signal.pthread_kill(self.watched_thread.ident, signal.SIGVTALRM)

    def _handle_signal(self, signal_number: int, frame: types.FrameType | None) -> None:
        if self.is_loop_blocked() and self.charge_blocking_call(_current_call.get()):
            _record_interrupt(frame)
            raise _Interrupt


class _AsyncExceptionWatchdog(_Watchdog):
    """For other threads. They receive no signals, so the exception is raised at their next Python instruction."""

    def handle_blocked_loop(self) -> None:
        call = self._find_running_call()
        # Charging can release the GIL, so the call may have returned meanwhile.
        if self.charge_blocking_call(call) and self._find_running_call() is call:
            thread_id = ctypes.c_ulong(self.watched_thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(_AsyncInterrupt))

    def _find_running_call(self) -> _Call | None:
        """Search the watched thread's stack first, because `call_blocking` runs outside any task."""
        frame = sys._current_frames().get(self.watched_thread.ident or 0)
        while frame:
            if frame.f_code in (call_with_timeout.__code__, call_blocking.__code__):
                return frame.f_locals.get("call")
            frame = frame.f_back
        # The stack of a task that a call created has no such frame, but the task inherits the call's context.
        loop = self.heartbeat_loop
        task = asyncio.current_task(loop) if loop else None
        return task.get_context().get(_current_call) if task else None


def _get_watchdog() -> _Watchdog:
    if not hasattr(_thread_state, "watchdog"):
        _thread_state.watchdog = _SignalWatchdog() if is_main_thread() else _AsyncExceptionWatchdog()
    return _thread_state.watchdog


def scale_tick_to_timeout(timeout_seconds: float) -> None:
    """Check the calling thread's calls only as often as this timeout needs, for a process with many such threads."""
    _get_watchdog().tick_seconds = min(max(TICK_SECONDS, timeout_seconds / 20), MAX_TICK_SECONDS)


def stop_watchdog() -> None:
    """End the calling thread's monitor thread and restore the signal handler. The next call starts a new watchdog."""
    if watchdog := vars(_thread_state).pop("watchdog", None):
        watchdog.stop()


def _record_interrupt(frame: types.FrameType | None) -> None:
    """Count an interrupt that is being raised in `frame`, and escalate if the call has caught the earlier ones."""
    if call := _current_call.get():
        call.interrupt_count += 1
        call.next_interrupt_seconds = call.elapsed_seconds + CLEANUP_SECONDS
        if call.interrupt_count > MAX_CAUGHT_INTERRUPTS:
            _interrupt_next_line(frame)


def _interrupt_next_line(frame: types.FrameType | None) -> None:
    """Break out of a retry loop with a bare `except`, by raising again inside its handler."""

    def raise_on_line(traced_frame: types.FrameType, event: str, argument: object) -> Any:
        if event == "line":
            raise _Interrupt  # this also removes the trace function
        return raise_on_line

    # The call's frames end at this module or, in a child task, at the event loop.
    while frame and frame.f_globals.get("__name__") not in (__name__, "asyncio.events"):
        frame.f_trace, frame = raise_on_line, frame.f_back
    sys.settrace(lambda *_: None)


@types.coroutine
def _await_until_abandoned(awaitable: Awaitable[Any], call: _Call) -> Generator[Any, Any, Any]:
    """Equivalent to `await awaitable`, except that it abandons a coroutine that keeps suppressing cancellation."""
    iterator, error = awaitable.__await__(), None
    while call.cancel_count <= MAX_CAUGHT_INTERRUPTS:
        try:
            future = iterator.throw(error) if error else iterator.send(None)
        except StopIteration as stop:
            return stop.value
        try:
            error = yield future
        except BaseException as thrown:
            error = thrown
    raise _Interrupt


async def call_with_timeout(
    function: Callable[[], Any], timeout_seconds: float, config_key: str, is_cleanup: bool = False
) -> Any:
    """Return `function()`, awaited if it is awaitable.

    Raises CallTimeoutError after `timeout_seconds`, which `config_key` sets, and StoppedError if a stop request
    interrupts it. From then on only calls with `is_cleanup` start, as the others would probably hang too.
    An enclosing call's timeout is suspended meanwhile.
    """
    call = _Call(timeout_seconds, config_key)
    if call.watchdog.failed_stop_check == call.check_stop and not is_cleanup:
        call.check_stop()
    with suspend_timeout():
        token = _current_call.set(call)
        try:
            if call.task:
                call.watchdog.add_call(call, call.task.get_loop())
            result = function()
            if inspect.isawaitable(result):
                result = await _await_until_abandoned(result, call)
        except (Exception, _Interrupt, asyncio.CancelledError) as error:
            is_cancelled_by_caller = call.task is not None and call.task.cancelling() > call.cancel_count
            if call.error is None or (is_cancelled_by_caller and isinstance(error, asyncio.CancelledError)):
                raise
            raise call.error.with_traceback(error.__traceback__) from None
        finally:
            call.suspension_count += 1
            if call.task:
                call.watchdog.remove_call(call)
            if call.interrupt_count > MAX_CAUGHT_INTERRUPTS:
                sys.settrace(call.trace_function)
            _current_call.reset(token)
            while call.task and call.cancel_count:
                call.cancel_count -= 1
                call.task.uncancel()
    if call.error:  # the function caught the interrupt, so its result is a fallback value
        raise call.error
    return result


def call_blocking[Result](function: Callable[[], Result]) -> Result:
    """Run part of the current call on this thread, under that call's timeout, while its event loop is paused."""
    call, watchdog, trace_function = _current_call.get(), _get_watchdog(), sys.gettrace()
    is_from_other_thread = call is not None and call.watchdog is not watchdog
    try:
        if call and is_from_other_thread:
            watchdog.add_call(call, None)
        return function()
    finally:
        if call and is_from_other_thread:
            watchdog.remove_call(call)
        if call and call.interrupt_count > MAX_CAUGHT_INTERRUPTS:
            sys.settrace(trace_function)


@contextmanager
def suspend_timeout() -> Iterator[None]:
    """Stop charging the current call, around work that has its own limits: a sampler, a judge or the sandbox."""
    call = _current_call.get()
    if call is None:
        yield
        return
    call.suspension_count += 1
    try:
        yield
    finally:
        call.suspension_count -= 1


def get_pending_interrupt(context: Context) -> BaseException | None:
    """Return the error that the call running in `context` raises when its interrupt arrives, if it has timed out."""
    call = context.get(_current_call)
    return call.error if call else None


def get_interrupt_count() -> int:
    """Return the number of calls that this process has interrupted."""
    return _Watchdog.interrupted_call_count
