"""The root of every config, and what the launcher needs from an experiment."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from omegaconf import MISSING

from tenfold.agents.registry import AgentRegistry
from tenfold.distributed.base import Placement, ReplicaSpec
from tenfold.episode import Problem
from tenfold.run.directory import ResumeMode
from tenfold.run.panels import parse_panel_sections
from tenfold.run.run import Run
from tenfold.run.tracking import LoggerConfig
from tenfold.sampling.vllm import VllmSampler
from tenfold.types.model import ModelConfig
from tenfold.types.training import ModelSpecs, TrainConfig
from tenfold.utils.errors import require


@dataclass
class Experiment(ABC):
    """The root config. Fields with `compare=False`, here and in any section, may change when a run resumes."""

    experiment: str = ""  # the name of the chosen option of the `experiment` group
    scale: str = "laptop"  # smoke, laptop or paper
    seed: int = 0  # every other seed is derived from it
    arm: str | None = field(default=None, compare=False)  # its name in a sweep
    run_dir: str | None = field(default=None, compare=False)  # by default under outputs/, named by a config hash
    resume: ResumeMode = field(default=ResumeMode.auto, compare=False)  # what to do with an earlier run in run_dir
    runner: Any = field(default=MISSING, compare=False)  # a `distributed.base.Runner`
    logger: LoggerConfig = field(default_factory=LoggerConfig, compare=False)
    axis: str = field(default="step", compare=False)  # what the rows of metrics.jsonl count
    panels: dict[str, Any] = field(default_factory=dict, compare=False)  # the plots of the report and of W&B

    def __post_init__(self) -> None:
        parse_panel_sections(self.panels)
        self._check_model_settings()

    def _check_model_settings(self) -> None:
        """Reject settings that the workers would reject only after their start and the model's download."""
        model, train, sampler = (getattr(self, key, None) for key in ("model", "train", "sampler"))
        if not isinstance(model, ModelConfig):
            return
        require(
            not (model.quantization and isinstance(sampler, VllmSampler)),
            f"vLLM would sample from the weights without model.quantization={model.quantization}. Use sampler=torch.",
        )
        if isinstance(train, TrainConfig):
            train.check_model(model)
            if train.offload_parameters:
                train.check_worker_count(self.runner.workers)

    @property
    def steps(self) -> int:
        """The number of training steps. A run with more steps continues one with fewer."""
        return 0

    @property
    def concurrent_step_count(self) -> int:
        """The number of training steps whose rollouts and rewards can run at the same time."""
        return 1

    @cached_property
    def agents(self) -> AgentRegistry:
        return AgentRegistry(self, getattr(self, "sampler", None))

    @property
    def needs_workers(self) -> bool:
        return bool(self.get_all_model_specs())

    def prepare(self) -> None:  # noqa: B027
        """Read and check the inputs, before any model is downloaded or any worker starts."""

    def list_episode_problems(self) -> list[Problem] | None:
        """Return the problems that `task.environment_workers` applies to, after `prepare`. None refuses that key."""
        return None

    def get_model_specs(self) -> ModelSpecs:
        """Return the models that the workers load, apart from those of the agents."""
        return {}

    def get_all_model_specs(self) -> ModelSpecs:
        """Return the experiment's models and those of its agents."""
        return self.get_model_specs() | {role: (model, None) for role, model in self.agents.get_model_configs().items()}

    def download(self) -> None:
        """Fetch every model into the local cache."""
        for model, _ in self.get_all_model_specs().values():
            model.get_files()

    def plan_replicas(self) -> dict[str, ReplicaSpec]:
        """Return the processes that the samplers need beside the workers, by role."""
        return self.agents.plan_replicas(self.runner.workers)

    @abstractmethod
    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        """Start or resume `run`, and return its summary, with at least `score` and `n`."""
