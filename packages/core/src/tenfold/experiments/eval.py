"""`experiment=eval`: any model on any task, with any sampler."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.evaluation.evaluator import EvalConfig, Evaluator
from tenfold.experiments.base import Experiment
from tenfold.run.run import Run
from tenfold.sampling.config import LengthConfig, SamplingConfig
from tenfold.tasks.base import Split
from tenfold.tasks.environment_calls import check_first_prompt
from tenfold.types.model import ModelConfig
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require


def start_frozen_model(experiment: Any, problems: Sequence[Problem], run: Run, placement: Placement) -> str:
    """Start the `sampler` and the agents of an experiment whose `model` does not train. Return the hardware."""
    experiment.sampler.start(experiment.model, placement, None)
    for problem in problems:
        check_first_prompt(problem, experiment.sampler.check_prompt)
    hardware = experiment.sampler.log_description(run.log_message)
    experiment.agents.start(run, placement)
    return hardware


@dataclass
class EvalExperiment(Experiment):
    """Samples and grades a task's problems, and trains nothing."""

    model: ModelConfig = MISSING
    task: Any = MISSING  # a `tasks.base.Task`
    sampler: Any = MISSING  # a `sampling.base.Sampler`
    reward: Any = MISSING  # an `rl.reward.Reward`
    sampling: LengthConfig = field(default_factory=LengthConfig)  # the other sampling settings are under `eval`
    eval: EvalConfig = field(default_factory=EvalConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.lengths = SamplingConfig(**asdict(self.sampling))

    def prepare(self) -> None:
        self.problems = self.eval.select_problems(self.task.problems(Split.all))
        require(self.problems, "The task has no problems. Check task.path.")
        self.reward.prepare(self.problems, self.steps)

    def list_episode_problems(self) -> list[Problem] | None:
        return list(self.problems)

    def get_model_specs(self) -> ModelSpecs:
        return {"policy": (self.model, None)} if self.sampler.needs_weights else {}

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        hardware = start_frozen_model(self, self.problems, run, placement)
        evaluator = Evaluator(self.eval, self.lengths, self.agents, self.reward.grade_guarded, run, self.seed)
        with run.track_costs(lambda: self.sampler.get_usage() | self.agents.pop_usage()):
            # Nothing is trained, so every problem is recorded in the test split.
            result = await evaluator(self.problems, Split.test)
        tokens = sum(outcome["tokens"] for outcomes in result.outcomes.values() for outcome in outcomes)
        run.log_metrics(0, {"cost/tokens": tokens})
        summary = result.build_summary() | {"cost": run.get_costs(), "hardware": hardware}
        usage = {name: int(run.sum_metric(f"cost/{name}")) for name in self.sampler.get_usage()}
        return summary | {"usage": usage} if usage else summary
