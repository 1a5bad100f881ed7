"""An event loop in a daemon thread, for coroutines that may block."""

import asyncio
import sys
import threading
import weakref
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from types import TracebackType
from typing import Any

from tenfold.utils.timeouts import scale_tick_to_timeout, stop_watchdog


class LoopThread:
    """The thread ends when this object is garbage-collected, or later if a coroutine is blocking it."""

    def __init__(self, timeout_seconds: float) -> None:
        """`timeout_seconds` is that of the calls of `call_with_timeout` in the thread."""
        self._loop = asyncio.new_event_loop()
        self._loop.call_soon(scale_tick_to_timeout, timeout_seconds)
        self._thread = threading.Thread(target=_run_loop, args=[self._loop], name="loop-thread", daemon=True)
        self._thread.start()
        weakref.finalize(self, _stop_loop, self._loop)

    def submit[Result](self, coroutine: Coroutine[Any, Any, Result]) -> tuple[Future[Result], Context]:
        """Schedule `coroutine`. Return its future, and the context that it runs in."""
        context = copy_context()

        async def run_in_context() -> Result:
            return await asyncio.create_task(coroutine, context=context)

        return asyncio.run_coroutine_threadsafe(run_in_context(), self._loop), context

    def capture_traceback(self) -> TracebackType | None:
        """Return the thread's current stack."""
        frame, traceback = sys._current_frames().get(self._thread.ident or 0), None
        while frame:
            traceback = TracebackType(traceback, frame, frame.f_lasti, frame.f_lineno)
            frame = frame.f_back
        return traceback


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    try:
        with asyncio.Runner(loop_factory=lambda: loop):  # cancels the remaining tasks, and closes the loop
            loop.run_forever()
    finally:
        stop_watchdog()


def _stop_loop(loop: asyncio.AbstractEventLoop) -> None:
    with suppress(RuntimeError):  # the loop is closed
        loop.call_soon_threadsafe(loop.stop)
