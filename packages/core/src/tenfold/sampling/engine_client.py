"""Drives engines in other processes with continuous batching. Unfinished requests survive a weight update."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from tenfold.distributed.base import ObjectHandle
from tenfold.distributed.futures import await_results
from tenfold.types.sampling import Completion, Request

# An engine in the driver's process blocks the event loop, and an episode needs one iteration for each nested task.
IN_PROCESS_YIELDS = 32


class StepEngine(Protocol):
    """What the client needs of an engine. Keys are request ids."""

    def advance(self, requests: dict[int, Request], /) -> dict[int, Completion]:
        """Add `requests`, do a bounded amount of work, and return the finished completions."""

    def sleep(self, kept_ids: Collection[int], /) -> dict[int, int]:
        """Release the cache. The requests `kept_ids` continue after waking; return their token counts so far."""


@dataclass
class _PendingRequest:
    future: asyncio.Future[Completion]
    policy_version: int = 0  # of the tokens after `earlier_versions`
    earlier_versions: list[int] = field(default_factory=list)  # of each token sampled before the last suspension

    def extend_versions(self, token_count: int) -> list[int]:
        """Attribute the tokens up to `token_count` that have no version yet to `policy_version`."""
        self.earlier_versions += [self.policy_version] * (token_count - len(self.earlier_versions))
        return self.earlier_versions


class EngineClient:
    """Steps one engine for as long as it is resumed and has pending requests."""

    def __init__(self, engine: ObjectHandle[StepEngine]) -> None:
        self.engine = engine
        self.pending: dict[int, _PendingRequest] = {}
        self.is_running = False
        self.busy_seconds = 0.0
        self._policy_version = 0
        self._request_ids = count()
        self._unsent: dict[int, Request] = {}
        self._task: asyncio.Task | None = None

    def submit(self, request: Request) -> asyncio.Future[Completion]:
        """Queue `request`. Requests submitted with no `await` between them reach the engine in one batch."""
        request_id = next(self._request_ids)
        self._unsent[request_id] = request
        self.pending[request_id] = _PendingRequest(asyncio.get_running_loop().create_future())
        self._start_task()
        return self.pending[request_id].future

    def resume(self, policy_version: int) -> None:
        """Start stepping the engine, which must be awake."""
        if not self.is_running:
            for entry in self.pending.values():
                entry.policy_version = policy_version
        self.is_running, self._policy_version = True, policy_version
        self._start_task()

    async def pause(self) -> None:
        """Wait for the engine's current step, and start no other. Cancelled requests are dropped."""
        self.is_running = False
        if self._task and not self._task.done():
            await self._task
        self.pending = {key: entry for key, entry in self.pending.items() if not entry.future.cancelled()}
        self._unsent = {key: request for key, request in self._unsent.items() if key in self.pending}

    async def close(self) -> None:
        """Stop at once, and cancel every request."""
        self.is_running = False
        if self._task and self._task.cancel():
            await asyncio.wait([self._task])
        for entry in self.pending.values():
            entry.future.cancel()
        self.pending, self._unsent = {}, {}

    def _start_task(self) -> None:
        if self.is_running and self.pending and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run_engine())

    async def _run_engine(self) -> None:
        try:
            while self.pending and self.is_running:
                await self._advance_engine()
        except Exception as error:
            for entry in self.pending.values():
                if not entry.future.done():
                    entry.future.set_exception(error)
            self.pending, self._unsent = {}, {}

    async def _advance_engine(self) -> None:
        requests, self._unsent = self._unsent, {}
        for request_id in requests:
            self.pending[request_id].policy_version = self._policy_version
        start_time = time.perf_counter()
        call = self.engine.call(lambda engine: engine.advance, requests)
        blocks_event_loop = call.done()
        finished = await asyncio.wrap_future(call)
        self.busy_seconds += time.perf_counter() - start_time
        for request_id, completion in finished.items():
            entry = self.pending.pop(request_id)
            if not entry.future.cancelled():
                completion.policy_versions = entry.extend_versions(len(completion.ids))
                entry.future.set_result(completion)
        # The episodes that just received a completion can be recorded, or submit their next request.
        for _ in range(IN_PROCESS_YIELDS if blocks_event_loop else 1):
            await asyncio.sleep(0)


class EngineRouter:
    """Sends the requests with one routing key to one engine, whose prefix cache holds what they share."""

    def __init__(self, engines: Sequence[ObjectHandle[StepEngine]]) -> None:
        self.clients = [EngineClient(engine) for engine in engines]
        self._client_by_key: dict[int, EngineClient] = {}

    @property
    def is_running(self) -> bool:
        return self.clients[0].is_running

    def submit(self, request: Request) -> asyncio.Future[Completion]:
        """Queue `request`. A new routing key goes to the engine with the fewest pending requests."""
        if request.routing_key not in self._client_by_key:
            self._client_by_key[request.routing_key] = min(self.clients, key=lambda client: len(client.pending))
        return self._client_by_key[request.routing_key].submit(request)

    @asynccontextmanager
    async def run_engines(self, policy_version: int) -> AsyncIterator[None]:
        """Step the awake engines, from now until `suspend`. An error in the block cancels every request."""
        for client in self.clients:
            client.resume(policy_version)
        try:
            yield
        except BaseException:
            await asyncio.gather(*(client.close() for client in self.clients))
            raise

    async def suspend(self) -> None:
        """Put the engines to sleep. Requests wait for the next `run_engines`, and keep their tokens so far."""
        await asyncio.gather(*(client.pause() for client in self.clients))
        self._client_by_key.clear()
        calls = [client.engine.call(lambda engine: engine.sleep, set(client.pending)) for client in self.clients]
        for client, token_counts in zip(self.clients, await await_results(calls), strict=True):
            for request_id, token_count in token_counts.items():
                client.pending[request_id].extend_versions(token_count)
