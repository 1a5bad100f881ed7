"""The specification of a sweep, which a study and a multirun both produce."""

from dataclasses import dataclass, field
from typing import Any

from tenfold.launch.compose import compose_config
from tenfold.launch.job import Job


@dataclass
class JobRequest:
    """The overrides of one job. Unlike its composed config, it can be pickled for another process."""

    arm: str | None  # by default the config's `arm`, or else its experiment name
    overrides: list[str]
    grid: dict[str, Any] = field(default_factory=dict)  # the job's grid point: config key -> value

    def compose_job(self, wandb_group: str | None = None) -> Job:
        """Compose the job's config. `wandb_group` applies unless the config sets `logger.group`."""
        config = compose_config(self.overrides)
        if self.arm:
            config.arm = self.arm.replace("${", r"\${")  # a name is not an interpolation
        else:
            config.arm = config.arm or config.experiment
        config.logger.group = config.logger.group or wandb_group
        return Job(config)


@dataclass
class SweepSpec:
    """The jobs of a sweep, and how its report compares them."""

    requests: list[JobRequest]
    command: list[str]  # the command line that resumes the sweep
    name: str | None = None  # by default the experiment name
    metric: str = "score"  # a key of summary.json
    baseline: str | None = None  # by default the first arm
