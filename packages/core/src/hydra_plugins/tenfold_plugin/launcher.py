"""The launcher behind `tenfold -m`. Every Hydra program imports this file, so Tenfold is imported lazily."""

from collections.abc import Sequence
from tempfile import TemporaryDirectory

from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SweepLauncher(Launcher):
    """Runs all jobs of a Hydra multirun as one Tenfold sweep."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from tenfold.utils.errors import require

        require(
            not config.hydra.sweeper.get("max_batch_size"),
            "hydra.sweeper.max_batch_size is not supported: a sweep is launched as one batch, and queues its jobs.",
        )
        self.hydra_config = config.hydra
        # The sweeper always writes multirun.yaml, with unredacted secrets. Discard it: sweep.json replaces it.
        self.temporary_directory = TemporaryDirectory(prefix="tenfold-multirun-")
        config.hydra.sweep.dir = self.temporary_directory.name

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        from tenfold.sweep.multirun import build_sweep
        from tenfold.sweep.schedule import run_sweep

        self.temporary_directory.cleanup()
        run_sweep(build_sweep(job_overrides, self.hydra_config))
        return [JobReturn(overrides, status=JobStatus.COMPLETED) for overrides in job_overrides]
