"""Stage 1: the problems of each step."""

from dataclasses import dataclass

from tenfold.agents.registry import AgentRegistry
from tenfold.episode import Batch, Problem
from tenfold.rl.dataset import TrainingDataset, select_shuffled_batch
from tenfold.rl.reward import Reward
from tenfold.rl.rollout import Rollout
from tenfold.rl.stage import Stage, StageContext
from tenfold.sampling.base import TokenSampler
from tenfold.tasks.base import Split


@dataclass
class ProblemsContext(StageContext):
    """Adds the dataset, and what a stage needs to derive problems from the policy's own episodes."""

    dataset: TrainingDataset
    sampler: TokenSampler
    agents: AgentRegistry
    rollout: Rollout
    reward: Reward


@dataclass
class Problems(Stage[ProblemsContext]):
    """The training split in shuffled epochs."""

    def __call__(self, step: int) -> list[Problem]:
        config = self.context.config
        problems = select_shuffled_batch(self.context.dataset[Split.train], config.seed, step, config.train.prompts)
        return [self.present(problem, Split.train) for problem in problems]

    async def begin(self) -> None:
        """Do any work that precedes a run's first step. A resumed run does not repeat it."""

    def present(self, problem: Problem, split: Split) -> Problem:
        """Return the problem as the policy sees it, which may differ between training and evaluation."""
        return problem

    def observe(self, batch: Batch) -> None:
        """Receive each step's graded episodes, for a stage whose next problems depend on them."""
