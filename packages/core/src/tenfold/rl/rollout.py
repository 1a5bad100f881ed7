"""Stage 2: from problems to groups of episodes."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import ClassVar

from tenfold.episode import Episode, Group, Problem
from tenfold.rl.dataset import TrainingDataset
from tenfold.rl.reward import Reward
from tenfold.rl.stage import Stage, StageContext
from tenfold.sampling.base import TokenSampler
from tenfold.tasks.base import Split
from tenfold.tasks.episode_runner import run_episode
from tenfold.tasks.failures import FailureKind, mark_failed
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import EnvironmentFailedError
from tenfold.utils.seeds import derive_seed


@dataclass
class RolloutContext(StageContext):
    """Adds the sampler, the reward for a rollout that searches, and the problems for one that substitutes some."""

    sampler: TokenSampler
    reward: Reward
    dataset: TrainingDataset
    present: Callable[[Problem, Split], Problem]  # `Problems.present`


@dataclass
class Rollout(Stage[RolloutContext]):
    """`train.group_size` independent episodes of each problem."""

    uses_sampler: ClassVar[bool] = True  # whether the policy's sampler must be in a generation session

    async def __call__(self, problems: list[Problem], step: int) -> list[Group]:
        seeds = self.derive_seeds(problems, step)
        return await deterministic_batching.gather(
            guard_group(problem, self.sample_group(problem, seed))
            for problem, seed in zip(problems, seeds, strict=True)
        )

    def derive_seeds(self, problems: list[Problem], step: int) -> list[int]:
        """Return the seed of each problem's group."""
        return [derive_seed(self.context.config.seed, step, index) for index in range(len(problems))]

    async def sample_group(self, problem: Problem, seed: int) -> Group:
        """Return one problem's group. A method whose groups are independent of each other overrides this."""
        return await self.sample_episodes(problem, seed, self.context.config.train.group_size)

    async def sample_episodes(self, problem: Problem, seed: int, count: int) -> Group:
        """Run `count` independent episodes concurrently."""
        sampler, sampling = self.context.sampler, self.context.config.sampling
        return await deterministic_batching.gather(
            run_episode(problem, sampler, sampling, derive_seed(seed, index)) for index in range(count)
        )


async def guard_group(problem: Problem, group: Awaitable[Group]) -> Group:
    """Await `group`. If an environment that its episodes share fails, return one failed episode instead."""
    try:
        return await group
    except EnvironmentFailedError as error:
        episodes = [Episode(problem)]
        mark_failed(episodes, FailureKind.environment, error.__cause__ or error, "The environment")
        return episodes
