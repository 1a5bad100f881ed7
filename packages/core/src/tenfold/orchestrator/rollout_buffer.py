"""The first three stages of each step, which may run ahead of the updates."""

import asyncio
from dataclasses import dataclass
from functools import partial

from tenfold.episode import Batch, Group
from tenfold.orchestrator.metrics import record_time
from tenfold.rl.pipeline import Pipeline
from tenfold.sampling.base import POLICY, count_generated_tokens
from tenfold.tasks.failures import has_failed


@dataclass
class GradedBatch:
    """A step's episodes, ready for its update."""

    batch: Batch  # without the episodes whose environment failed, which may have no turns
    failed_groups: list[Group]
    generated_tokens: int  # by the policy, including tokens that no episode keeps


class RolloutBuffer:
    """Collects the batches of up to `train.max_staleness` + 1 steps concurrently.

    A step always trains on its own problems, so slow episodes are not filtered out, and a checkpoint needs no record
    of work in progress. Training on whichever groups finish first would be no faster: the staleness bound makes the
    slowest group of a batch due at the same step either way.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._tasks: dict[int, asyncio.Task[GradedBatch]] = {}  # by step

    async def take_batch(self, step: int) -> GradedBatch:
        """Start every batch that the current weights may sample, and wait for that of `step`."""
        train = self.pipeline.config.train
        for later_step in range(step, min(step + train.max_staleness, train.steps) + 1):
            if later_step not in self._tasks:
                self._tasks[later_step] = asyncio.create_task(self._collect_batch(later_step))
        graded = await self._tasks.pop(step)
        if self._tasks:
            # Otherwise the new batch's slow rewards and tools could not start until after the update.
            await self.pipeline.sampler.wait_until_backlog(train.group_size - 1)
        return graded

    async def close(self) -> None:
        """Cancel the batches that no step will take."""
        tasks, self._tasks = self._tasks.values(), {}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _collect_batch(self, step: int) -> GradedBatch:
        pipeline, batch = self.pipeline, Batch(step, [])
        with count_generated_tokens() as token_counts:
            with record_time(batch, "rollout"):
                groups = await pipeline.rollout(pipeline.problems(step), step)
            batch.groups, failed_groups = _partition_by_failure(groups)
            if batch.groups:
                with record_time(batch, "reward"):
                    await pipeline.reward.call_guarded(partial(pipeline.reward, batch), batch.episodes)
        return GradedBatch(batch, failed_groups, token_counts[POLICY])


def _partition_by_failure(groups: list[Group]) -> tuple[list[Group], list[Group]]:
    """Return the groups of valid episodes and the groups of failed ones. Neither list has an empty group."""
    valid = [[episode for episode in group if not has_failed(episode)] for group in groups]
    failed = [[episode for episode in group if has_failed(episode)] for group in groups]
    return list(filter(None, valid)), list(filter(None, failed))
