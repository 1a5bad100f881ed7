"""The base class of the stages that run in the driver, and the context that all of them get."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Turn
from tenfold.exhibits import Exhibit
from tenfold.rl.config import RLConfig
from tenfold.tasks.base import Task
from tenfold.types.training import ModelSpecs


@dataclass
class StageContext:
    """What any stage may use. A stage that needs more has a subclass of this beside it."""

    config: RLConfig
    task: Task
    trainers: dict[
        str, TrainWorkerGroup
    ]  # "policy", and the models that the stages declare; empty until they are loaded
    show: Callable[[Exhibit], None]  # adds to the report

    def compute_old_logprobs(self, turns: list[Turn]) -> None:
        """Set each turn's missing `old_logprobs`. The trainer computes them, as the sampler's differ by rounding."""
        if missing := [turn for turn in turns if turn.old_logprobs is None]:
            policy = self.trainers["policy"]
            for turn, scores in zip(
                missing, policy.compute_logprobs([turn.get_sample() for turn in missing]), strict=True
            ):
                turn.old_logprobs = scores.logprobs

    def compute_ref_logprobs(self, turns: list[Turn]) -> list[np.ndarray]:
        """Return each turn's log-probs under the starting model. It needs `loss.kl` or `Stage.needs_reference`."""
        samples = [turn.get_sample() for turn in turns]
        if "reference" in self.trainers:
            results = self.trainers["reference"].compute_logprobs(samples)
        else:
            results = self.trainers["policy"].compute_logprobs(samples, adapter=False)
        return [scores.logprobs for scores in results]


class Stage[ContextT: StageContext]:
    """A dataclass whose fields are config keys. It gets its `context` when the experiment is built."""

    context: ContextT
    needs_reference: ClassVar[bool] = False  # whether it calls `context.compute_ref_logprobs`

    def check(self) -> None:
        """Raise `TenfoldError` if it cannot work with this task or these stages. No model is loaded yet."""

    def supports_staleness(self) -> bool:
        """Return whether it is correct with `train.max_staleness` above 0. One that needs on-policy data says False.

        The first three stages then run for later steps before a step's checkpoint is written. So by default a stage
        with `state` says False, as its checkpoint could include the effects of steps that a resumed run repeats.
        """
        return self.state() is None

    def models(self, config: RLConfig) -> ModelSpecs:
        """Declare further models. The loop loads them into `context.trainers`, and checkpoints those that train."""
        return {}

    def state(self) -> Any:
        """Return what a checkpoint must keep of this stage, as JSON data that later steps do not mutate."""
        return None

    def restore(self, state: Any) -> None:
        """Load what `state` returned."""
