"""Runs a sweep: starts its jobs as resources become free, monitors them, and writes the report."""

import json
import os
import signal
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path

from tenfold.distributed.ray_runner import RayRunner
from tenfold.evaluation.summary import format_summary
from tenfold.launch.capacity import preflight
from tenfold.launch.capacity.hardware import probe_nodes
from tenfold.run.run import STOP_FILE, Run
from tenfold.sweep.definition import SweepSpec
from tenfold.sweep.executors.base import JobExecutor
from tenfold.sweep.executors.local import LocalExecutor
from tenfold.sweep.executors.ray import RayExecutor
from tenfold.sweep.plan import PlannedJob, SweepPlan, annotate_errors, deduplicate_seeds
from tenfold.sweep.progress import SweepProgress
from tenfold.sweep.worker import JobResult, JobSpec
from tenfold.utils.errors import StoppedError, TenfoldError, require
from tenfold.utils.signals import handle_signal

POLL_SECONDS = 0.25


def run_sweep(sweep: SweepSpec) -> Path:
    """Run the unfinished jobs, write the report, and return the sweep's directory. Any thread may call this.

    Raises TenfoldError if a job failed, and StoppedError after a stop request, in both cases after the report.
    """
    plan = SweepPlan(sweep)
    with plan.lock_directory():
        scheduler, job_count = JobScheduler(plan), len(plan.entries)
        finished_count = job_count - len(scheduler.waiting)
        print(f"Sweep directory: {plan.directory}")
        print(f"Jobs: {job_count}, of which {finished_count} finished already.", flush=True)
        if scheduler.waiting:
            scheduler.run_jobs()
        plan.save_record()
        from tenfold.report import write_report

        report = write_report([plan.directory])
    print(f"\n{report.text}\nReport: {report.path}", flush=True)
    if failures := [f"  - {entry.label}: {entry.error}" for entry in plan.entries if entry.error]:
        heading = f"{len(failures)} of {job_count} jobs failed. The same command resumes them."
        raise TenfoldError("\n".join([heading, *failures]))
    if scheduler.waiting or scheduler.stopped:
        raise StoppedError(f"Stopped on request. The same command resumes the sweep in {plan.directory}.")
    return plan.directory


class JobScheduler:
    """Starts a plan's unfinished jobs in order. SIGTERM stops the running jobs and starts no more."""

    def __init__(self, plan: SweepPlan) -> None:
        self.plan = plan
        self.waiting = deque(entry for entry in plan.entries if not entry.choice.finished)
        self.running: dict[Future[JobResult], PlannedJob] = {}
        self.stopped: list[PlannedJob] = []
        self.is_stop_requested = False
        self.environment = dict(os.environ)

    def run_jobs(self) -> None:
        """Validate the jobs' data and resources, download their models, and run them."""
        distinct_entries = deduplicate_seeds(self.waiting)
        for entry in distinct_entries:
            with annotate_errors(entry.label):
                entry.job.build().prepare()  # on a copy, so that the launcher keeps no data set
        with self._open_executor() as executor:
            nodes = probe_nodes(distinct_entries[0].experiment.runner)
            for entry in distinct_entries:
                with annotate_errors(entry.label):
                    executor.validate_resources(entry)
                    preflight.check_run(entry.experiment, nodes, entry.choice.path, print)
            runs = [(entry.experiment, entry.choice.path) for entry in self.waiting]
            preflight.check_sweep_disk(runs, self.plan.directory)
            for entry in distinct_entries:
                with annotate_errors(entry.label):
                    entry.experiment.download()
            self.plan.save_record()
            progress = SweepProgress(self.plan.entries)
            with handle_signal(signal.SIGTERM, lambda *_: self.request_stop()), closing(progress.bar):
                self._run_scheduling_loop(executor, progress)

    def request_stop(self) -> None:
        """Make the running jobs save their progress and end, and start no more."""
        self.is_stop_requested = True

    def _open_executor(self) -> AbstractContextManager[JobExecutor]:
        runners = [entry.experiment.runner for entry in self.waiting]
        backends = {(isinstance(runner, RayRunner), getattr(runner, "address", None)) for runner in runners}
        require(len(backends) == 1, "All jobs of a sweep must have the same `runner` and runner.address.")
        uses_ray, address = backends.pop()
        return RayExecutor.open(address, len(self.plan.entries)) if uses_ray else LocalExecutor.open()

    def _run_scheduling_loop(self, executor: JobExecutor, progress: SweepProgress) -> None:
        while self.running or (self.waiting and not self.is_stop_requested):
            while self.waiting and not self.is_stop_requested and self._try_start_next_job(executor):
                progress.print_message(f"Started {self.waiting.popleft().label}")
            if self.is_stop_requested:
                self._create_stop_files()
            for future in wait(self.running, POLL_SECONDS, FIRST_COMPLETED).done:
                entry = self.running.pop(future)
                executor.release_resources(entry)
                crash = future.exception()
                result = self._record_crash(entry, crash) if crash else future.result()
                self._handle_result(entry, result, progress)
            progress.update_jobs(self.running.values())

    def _try_start_next_job(self, executor: JobExecutor) -> bool:
        entry = self.waiting[0]
        spec = JobSpec(entry.request, entry.choice.path, self.plan.group, self.environment)
        with annotate_errors(entry.label):
            future = executor.try_start_job(entry, spec, list(self.running.values()))
        if future:
            self.running[future] = entry
        return future is not None

    def _create_stop_files(self) -> None:
        """Repeated at each poll: a job that is starting has no directory yet, and then deletes an old stop file."""
        for entry in self.running.values():
            with suppress(FileNotFoundError):
                (entry.choice.path / STOP_FILE).touch()

    def _record_crash(self, entry: PlannedJob, crash: BaseException) -> JobResult:
        """Close the run of a job whose process died, so that run.json and W&B show the failure."""
        error = TenfoldError(f"The job's process died ({type(crash).__name__}): it crashed, or ran out of memory.")
        job = entry.request.compose_job(self.plan.group)
        experiment = job.build()
        run = Run(entry.choice, experiment.logger, quiet=True)
        with suppress(TenfoldError), run.open(job.plain_config, entry.job.fingerprint, experiment.steps):
            raise error
        return JobResult(str(error))

    def _handle_result(self, entry: PlannedJob, result: JobResult, progress: SweepProgress) -> None:
        (entry.choice.path / STOP_FILE).unlink(missing_ok=True)
        if result.is_stopped:
            self.stopped.append(entry)
            progress.print_message(f"Stopped {entry.label}")
            return
        progress.mark_ended(entry)
        if result.error:
            entry.error = result.error
            self.plan.save_record()
            progress.print_message(f"FAILED {entry.label}: {result.error}")
        else:
            summary = json.loads((entry.choice.path / "summary.json").read_bytes())
            progress.print_message(f"Finished {entry.label}. {format_summary(summary).splitlines()[-1]}")
