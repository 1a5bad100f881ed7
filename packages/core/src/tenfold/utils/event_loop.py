"""Runs a run's coroutine from any context, and user functions outside its event loop.

Under TRL a reward function runs in the caller's thread with no event loop, so it may call `asyncio.run`, or set an
alarm as math-verify does. To keep both possible, the loop is paused for each such call.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any

from tenfold.utils.hung_threads import DaemonThreadExecutor
from tenfold.utils.timeouts import call_blocking

_current_runner: ContextVar[_PausableRunner | None] = ContextVar("current_runner", default=None)


def run_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Result:
    """As `asyncio.run`, but it also works where an event loop is running already, as in a notebook."""
    with ExitStack() as stack:
        loop_thread = stack.enter_context(ThreadPoolExecutor(1, "event-loop")) if _has_running_loop() else None
        return _PausableRunner(loop_thread).run(coroutine)


async def call_outside_loop[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in the thread that called `run_coroutine`, while the event loop is paused."""
    runner = _current_runner.get()
    return await runner.submit(function) if runner else function()


def _has_running_loop() -> bool:
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return False


class _PausableRunner:
    """Alternates between running the event loop, in `loop_thread` if there is one, and calling queued functions."""

    def __init__(self, loop_thread: ThreadPoolExecutor | None) -> None:
        self._loop_thread = loop_thread
        self._runner = asyncio.Runner()
        self._calls: deque[tuple[Callable[[], Any], Context, asyncio.Future]] = deque()
        self._should_pause = asyncio.Event()

    def submit[Result](self, function: Callable[[], Result]) -> asyncio.Future[Result]:
        future = asyncio.get_running_loop().create_future()
        self._calls.append((function, copy_context(), future))
        self._should_pause.set()
        return future

    def run[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        loop = self._call_in_loop_thread(self._runner.get_loop)
        loop.set_default_executor(DaemonThreadExecutor())
        context = copy_context()
        context.run(_current_runner.set, self)
        task = loop.create_task(coroutine, context=context)
        task.add_done_callback(lambda _: self._should_pause.set())
        try:
            self._run_until_done(task)
            return task.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            self._run_until_done(task)  # its `finally` blocks run before its child tasks are cancelled
            raise
        finally:
            self._call_in_loop_thread(self._runner.close)

    def _run_until_done(self, task: asyncio.Task) -> None:
        while not task.done():
            self._call_in_loop_thread(lambda: self._runner.run(self._wait_for_pause(task)))
            while self._calls:
                self._call_function(*self._calls.popleft())

    async def _wait_for_pause(self, task: asyncio.Task) -> None:
        if not (task.done() or self._calls):
            self._should_pause.clear()
            await self._should_pause.wait()

    def _call_in_loop_thread[Result](self, function: Callable[[], Result]) -> Result:
        return self._loop_thread.submit(function).result() if self._loop_thread else function()

    @staticmethod
    def _call_function(function: Callable[[], Any], context: Context, future: asyncio.Future) -> None:
        if future.cancelled():
            return
        try:
            future.set_result(context.run(call_blocking, function))
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # also SystemExit, and the interrupt of a timeout
            future.set_exception(error)
