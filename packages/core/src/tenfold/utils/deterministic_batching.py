"""Batches the requests of concurrent coroutines identically in every run.

A batch is dispatched when every coroutine started by `gather` is waiting for one, and its items are in the order of
the coroutines. Timing therefore affects neither a batch's contents nor the floating-point rounding of its results.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import Context, ContextVar, copy_context
from typing import Any, NamedTuple

from tenfold.utils.timeouts import suspend_timeout

type BatchHandler[Item, Result] = Callable[[list[Item]], Awaitable[list[Result]]]


class _PendingItem(NamedTuple):
    path: tuple[int, ...]  # the coroutine's index in each enclosing `gather`
    handler: BatchHandler
    item: Any
    future: asyncio.Future


class _Barrier:
    """Dispatches the pending items when no coroutine is running."""

    def __init__(self) -> None:
        self.running_count = 1  # coroutines that wait neither for a batch nor for their children
        self.pending: list[_PendingItem] = []
        self.dispatch_tasks: set[asyncio.Task] = set()  # the event loop keeps only weak references

    def decrement_running(self) -> None:
        self.running_count -= 1
        if self.running_count <= 0 and self.pending:
            entries = sorted(self.pending, key=lambda entry: entry.path)
            self.pending = []
            # The empty context keeps the handlers out of this barrier.
            task = asyncio.create_task(self._dispatch_batches(entries), context=Context())
            self.dispatch_tasks.add(task)
            task.add_done_callback(self.dispatch_tasks.discard)

    async def _dispatch_batches(self, entries: list[_PendingItem]) -> None:
        """Call each handler once, and resolve the futures only after all handlers have returned."""
        entries = [entry for entry in entries if not entry.future.cancelled()]
        resolutions: list[tuple[asyncio.Future, Callable[[Any], object], Any]] = []
        for handler in dict.fromkeys(entry.handler for entry in entries):
            batch = [entry for entry in entries if entry.handler == handler]
            futures = [entry.future for entry in batch]
            try:
                results = await handler([entry.item for entry in batch])
                pairs = zip(futures, results, strict=True)
                resolutions += [(future, future.set_result, result) for future, result in pairs]
            except Exception as error:
                resolutions += [(future, future.set_exception, error) for future in futures]
            except asyncio.CancelledError:
                for entry in entries:
                    entry.future.cancel()
                raise
        for future, resolve, value in resolutions:
            if not future.cancelled():
                self.running_count += 1
                resolve(value)


_barrier_and_path: ContextVar[tuple[_Barrier, tuple[int, ...]] | None] = ContextVar("barrier_and_path", default=None)


async def gather[Result](coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run `coroutines` concurrently, like `asyncio.gather`. Calls may be nested. The first error cancels the rest."""
    barrier, path = _barrier_and_path.get() or (_Barrier(), ())
    tasks = []
    for index, coroutine in enumerate(list(coroutines)):
        context = copy_context()
        context.run(_barrier_and_path.set, (barrier, (*path, index)))
        tasks.append(asyncio.create_task(coroutine, context=context))
    unfinished_count, is_caller_waiting = len(tasks), True

    def handle_task_done(task: asyncio.Task) -> None:
        """The last task to finish, or the first to fail, resumes the caller, which then counts as running."""
        nonlocal unfinished_count, is_caller_waiting
        unfinished_count -= 1
        if is_caller_waiting and (not unfinished_count or task.cancelled() or task.exception()):
            is_caller_waiting = False
        else:
            barrier.decrement_running()

    barrier.running_count += max(0, len(tasks) - 1)
    for task in tasks:
        task.add_done_callback(handle_task_done)
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def submit_to_batch[Item, Result](handler: BatchHandler[Item, Result], item: Item) -> Result:
    """Return the result for `item`, from one call of `handler` with the items of all waiting coroutines."""
    barrier, path = _barrier_and_path.get() or (_Barrier(), ())
    future = asyncio.get_running_loop().create_future()
    barrier.pending.append(_PendingItem(path, handler, item, future))
    barrier.decrement_running()
    try:
        with suspend_timeout():
            return await future
    finally:
        if future.cancelled():  # the coroutine is running again, although no batch resumed it
            barrier.running_count += 1
