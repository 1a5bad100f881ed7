"""The interface between the job scheduler and a backend that starts processes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future

from tenfold.sweep.plan import PlannedJob
from tenfold.sweep.worker import JobResult, JobSpec


class JobExecutor(ABC):
    """Runs each job of a sweep in a new process."""

    def validate_resources(self, entry: PlannedJob) -> None:  # noqa: B027
        """Raise TenfoldError if the job requests resources that can never be available."""

    @abstractmethod
    def try_start_job(
        self, entry: PlannedJob, spec: JobSpec, running: Sequence[PlannedJob]
    ) -> Future[JobResult] | None:
        """Start the job if its resources are free. After None, the scheduler retries the same job."""

    @abstractmethod
    def release_resources(self, entry: PlannedJob) -> None:
        """Free the resources of a job that has ended."""
