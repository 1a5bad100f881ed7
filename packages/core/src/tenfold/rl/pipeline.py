"""The five stages of one experiment, connected to each other."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tenfold.agents.registry import AgentRegistry
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Problem
from tenfold.exhibits import Exhibit
from tenfold.rl.advantage import Advantage, AdvantageContext
from tenfold.rl.config import RLConfig
from tenfold.rl.dataset import TrainingDataset
from tenfold.rl.estimators import Estimator
from tenfold.rl.loss import Loss
from tenfold.rl.problems import Problems, ProblemsContext
from tenfold.rl.reward import Reward
from tenfold.rl.rollout import Rollout, RolloutContext
from tenfold.rl.stage import Stage, StageContext
from tenfold.sampling.base import TokenSampler
from tenfold.tasks.base import Split
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require


@dataclass
class Pipeline:
    """Everything that the training loop runs."""

    config: RLConfig
    dataset: TrainingDataset
    sampler: TokenSampler
    agents: AgentRegistry
    problems: Problems
    rollout: Rollout
    reward: Reward
    advantage: Advantage
    estimator: Estimator
    loss: Loss

    def __post_init__(self) -> None:
        self.bind_stages({})

    def bind_stages(
        self, trainers: dict[str, TrainWorkerGroup], show: Callable[[Exhibit], None] = lambda _: None
    ) -> None:
        """Give each stage its context. The loop calls this again when the models are loaded."""
        common = (self.config, self.dataset.task, trainers, show)
        self.context = self.reward.context = StageContext(*common)
        self.problems.context = ProblemsContext(
            *common, self.dataset, self.sampler, self.agents, self.rollout, self.reward
        )
        self.rollout.context = RolloutContext(*common, self.sampler, self.reward, self.dataset, self.problems.present)
        self.advantage.context = AdvantageContext(*common, self.estimator, self.loss)

    @property
    def stages(self) -> dict[str, Stage[Any]]:
        """The stages that run in the driver, by config key."""
        return {"problems": self.problems, "rollout": self.rollout, "reward": self.reward, "advantage": self.advantage}

    def check_stages(self) -> None:
        """Raise `TenfoldError` if the stages cannot work with the task, the settings or each other."""
        for key, stage in self.stages.items():
            stage.check()
            if self.config.train.max_staleness:
                uses_trainers_ahead = stage is not self.advantage and stage.models(self.config)
                require(
                    stage.supports_staleness() and not uses_trainers_ahead,
                    f"The `{key}` stage {type(stage).__name__} needs synchronous training: set train.max_staleness=0.",
                )

    def present_split(self, split: Split) -> list[Problem]:
        """Return the split's problems as the policy sees them."""
        return [self.problems.present(problem, split) for problem in self.dataset[split]]

    def get_model_specs(self) -> ModelSpecs:
        """Return the policy, the reference model if it needs a copy of the weights, and the stages' models."""
        config = self.config
        specs: ModelSpecs = {"policy": (config.model, config.train)}
        needs_reference = self.loss.kl or any(stage.needs_reference for stage in self.stages.values())
        # Disabling a new LoRA adapter gives the starting model.
        if needs_reference and (not config.train.lora_rank or config.model.get_files(weights=False).adapter):
            specs["reference"] = (config.model, None)
        for stage in self.stages.values():
            specs |= stage.models(config)
        return specs
