"""Waits for calls to workers without blocking the event loop."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future

from tenfold.distributed.base import gather_results


async def await_results[R](calls: Iterable[Future[R]]) -> list[R]:
    """`gather_results`, as a coroutine."""
    futures = list(calls)
    if all(future.done() for future in futures):
        return gather_results(futures)
    return await asyncio.to_thread(gather_results, futures)
