"""The base class of samplers that drive engines in worker processes."""

import asyncio
from statistics import fmean

from tenfold.sampling.base import TokenSampler
from tenfold.sampling.engine_client import EngineRouter
from tenfold.types.sampling import Completion, Request
from tenfold.utils.timeouts import suspend_timeout

BACKLOG_POLL_SECONDS = 0.01


class EngineSampler(TokenSampler):
    """A subclass creates `router` in `start`, and wakes the engines in `generation_session`."""

    router: EngineRouter
    shares_devices = True  # whether the engines must sleep while the policy trains

    @property
    def busy_seconds(self) -> float:
        return fmean(client.busy_seconds for client in self.router.clients)

    async def complete(self, request: Request) -> Completion:
        assert self.router.is_running or self.is_asynchronous, "a request needs a generation_session"
        with suspend_timeout():
            return await self.router.submit(request)

    async def wait_until_backlog(self, request_count: int) -> None:
        while self.shares_devices and self.router.is_running:
            await asyncio.sleep(BACKLOG_POLL_SECONDS)  # first, so that episodes that just started can submit
            if sum(len(client.pending) for client in self.router.clients) <= request_count:
                return
