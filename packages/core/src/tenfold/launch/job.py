"""From a composed config to a finished run directory."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from tenfold.distributed.base import Placement, reserve_no_workers
from tenfold.experiments.base import Experiment
from tenfold.experiments.worker_pools import WorkerPools
from tenfold.launch import compose
from tenfold.launch.capacity import preflight
from tenfold.launch.capacity.hardware import probe_nodes
from tenfold.run import directory
from tenfold.run.fingerprint import Fingerprint
from tenfold.run.inputs import open_with_input_tracking
from tenfold.run.run import Run
from tenfold.tasks.environment_calls import EnvironmentContext, environment_context
from tenfold.tasks.environment_pool import EnvironmentPool
from tenfold.tasks.failures import FailureLog, failure_log
from tenfold.utils.errors import WorkerLostError, require
from tenfold.utils.event_loop import run_coroutine
from tenfold.utils.timeouts import DEFAULT_TIMEOUT_SECONDS, stop_check

OUTPUTS = Path("outputs")


@dataclass
class Job:
    """One run's composed config."""

    config: DictConfig  # without Hydra's own node

    def build(self) -> Experiment:
        """Instantiate and validate the config. Each call returns new objects."""
        experiment = compose.build_experiment(self.config)
        experiment.agents  # noqa: B018  (finding the agents checks them, and tells each its key)
        for key, value in _find_timeouts(self.plain_config.get("task"), "task"):
            require(value > 0, f"{key} must be above 0.")
        return experiment

    @cached_property
    def plain_config(self) -> dict[str, Any]:
        return compose.to_plain_dict(self.config)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        return Fingerprint.from_config(self.plain_config, self.build())

    def choose_directory(self, parent: Path | None = None) -> directory.DirectoryChoice:
        """Return the directory to resume or to create. In a sweep, `parent` is the sweep's directory."""
        experiment = self.build()
        if parent is None and experiment.run_dir:
            base = Path(experiment.run_dir).expanduser()
            base = base.resolve() if base.name in ("", "..") else base
        else:
            base = self.find_default_directory(parent or OUTPUTS / experiment.experiment)
        return directory.choose_run_directory(base, self.fingerprint, experiment.steps, experiment.resume)

    def find_default_directory(self, parent: Path) -> Path:
        """Return the directory under `parent` that is named after the arm, the seed and the settings."""
        label = re.sub(r"[^\w.=-]+", "_", self.plain_config["arm"] or self.plain_config["scale"])[:60].strip("_.")
        return directory.find_default_directory(parent, f"{label}-seed{self.plain_config['seed']}", self.fingerprint)

    def execute(self, choice: directory.DirectoryChoice, placement_group: Any = None, quiet: bool = False) -> None:
        """Run the job to its end, restarting lost workers. A sweep gives it a `placement_group`."""
        experiment = self.build()
        runner, run = experiment.runner, Run(choice, experiment.logger, quiet)
        runner.placement_group = placement_group
        with open_with_input_tracking(run, self.plain_config, self.fingerprint, experiment.steps):
            run.log_message(f"Run directory: {choice.path}")
            experiment.prepare()
            pools = WorkerPools(experiment, run.log_message)
            resources = runner.reserve_resources(experiment.plan_replicas()) if experiment.needs_workers else None
            with resources or reserve_no_workers() as start_workers:
                if resources:
                    preflight.check_run(experiment, probe_nodes(runner), run.directory, run.log_message)
                experiment.download()
                run.stop_on_sigterm()
                for attempt in count():
                    try:
                        with start_workers() as placement:
                            placement.require_shared_storage(run.directory / directory.RUN_RECORD_FILE, "run_dir")
                            placement.require_cuda()
                            with pools.start() as pool:
                                return run.write_summary(
                                    run_coroutine(_run_experiment(experiment, run, placement, pool))
                                )
                    except WorkerLostError as error:
                        if attempt >= runner.restarts or run.should_stop:
                            raise
                        run.log_message(f"{error}\nStarting the workers again ({attempt + 1} of {runner.restarts}).")
                        experiment = self.build()  # the stages' state must come from the checkpoint alone
                        experiment.prepare()
                        pools = WorkerPools(experiment, run.log_message)


def _find_timeouts(node: Any, key: str) -> Iterator[tuple[str, float]]:
    """Yield every `timeout_seconds` in a task's config. A user's task need not call a base class's `__post_init__`."""
    if isinstance(node, dict):
        for name, value in node.items():
            yield from _find_timeouts(value, f"{key}.{name}")
    elif key.endswith(".timeout_seconds") and isinstance(node, int | float):
        yield key, node


async def _run_experiment(
    experiment: Experiment, run: Run, placement: Placement, pool: EnvironmentPool | None
) -> dict[str, Any]:
    """Connect timeouts and failures to `run`. The context variables last as long as this task."""
    stop_check.set(run.raise_if_stop_requested)
    failure_log.set(FailureLog(run.log_message))
    task = getattr(experiment, "task", None)
    environment_context.set(EnvironmentContext(getattr(task, "timeout_seconds", DEFAULT_TIMEOUT_SECONDS), pool))
    return await experiment.run(run, placement)
