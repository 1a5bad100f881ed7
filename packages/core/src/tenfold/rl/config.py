"""The settings of an RL experiment, apart from those of its stages."""

from dataclasses import dataclass, field
from typing import ClassVar

from omegaconf import MISSING

from tenfold.evaluation.evaluator import EvalConfig
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Split
from tenfold.types.model import ModelConfig
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import require


@dataclass
class RLTrainConfig(TrainConfig):
    """The `train` section."""

    steps: int = field(default=100, compare=False)  # rollout batches to train on
    tokens: int | None = None  # also stops after the step in which this many tokens have been generated
    prompts: int = 8  # problems in a step; each gives one group
    group_size: int = 8  # episodes in a group
    minibatch_size: int = 0  # turns in an optimizer step; 0 is the whole batch
    epochs: int = 1  # passes over each batch
    max_staleness: int = 0  # policy versions that sampling may run ahead of the updates; 0 is synchronous
    save_every: int = field(default=10, compare=False)  # steps; 0 saves only at the end, and on SIGTERM

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("steps", "minibatch_size", "max_staleness", "save_every"):
            require(getattr(self, key) >= 0, f"train.{key} must be 0 or more.")
        for key in ("prompts", "epochs"):
            require(getattr(self, key) >= 1, f"train.{key} must be at least 1.")
        require(self.tokens is None or self.tokens > 0, "train.tokens must be above 0.")
        require(self.group_size >= 2, "train.group_size must be at least 2: episodes are compared within a group.")


@dataclass
class RLEvalConfig(EvalConfig):
    """The `eval` section."""

    repeats_interrupted_batch: ClassVar[bool] = True

    every: int = 10  # steps between evaluations, with one before the first step and one after the last; 0 is never
    validation: bool = False  # also evaluates the validation split at the end

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.every >= 0, "eval.every must be 0 or more.")


@dataclass
class WarmStartConfig:
    """The `warm_start` section: supervised steps on the task's demonstrations, before RL."""

    steps: int = 0  # optimizer steps; 0 is no warm start
    prompts: int = 16  # demonstrations in a step
    lr: float | None = None  # by default train.lr

    def __post_init__(self) -> None:
        require(self.steps >= 0 and self.prompts >= 1, "warm_start.steps must be 0 or more, and its prompts 1 or more.")
        require(self.lr is None or self.lr > 0, "warm_start.lr must be above 0.")


@dataclass
class RLConfig:
    """Plain settings, which every stage may read."""

    seed: int = 0
    model: ModelConfig = MISSING  # the policy's starting model; after a warm start, its result
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    train: RLTrainConfig = field(default_factory=RLTrainConfig)
    warm_start: WarmStartConfig = field(default_factory=WarmStartConfig)
    eval: RLEvalConfig = field(default_factory=RLEvalConfig)

    def __post_init__(self) -> None:
        require(self.sampling.temperature > 0, "sampling.temperature must be above 0, or a group's samples are equal.")
        require(
            self.sampling.top_p == 1 and not self.sampling.top_k,
            "Training samples from the whole distribution: sampling.top_p and sampling.top_k would bias the "
            "gradient. For evaluation, set eval.top_p or eval.top_k.",
        )

    @property
    def splits(self) -> list[Split]:
        """The splits that the run uses."""
        splits = [Split.train]
        if self.eval.every:
            splits.append(Split.test)
        if self.eval.validation:
            splits.append(Split.validation)
        return splits
