"""`runner=local`: one job at a time, each in a new process."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

from tenfold.sweep.executors.base import JobExecutor
from tenfold.sweep.plan import PlannedJob
from tenfold.sweep.worker import JobResult, JobSpec, run_job
from tenfold.utils.hung_threads import DaemonThreadExecutor


class LocalExecutor(JobExecutor):
    """Runs this module as a subprocess. `multiprocessing` would run a calling script's top level again."""

    def __init__(self) -> None:
        self.processes: dict[PlannedJob, tuple[subprocess.Popen, Connection]] = {}

    @classmethod
    @contextmanager
    def open(cls) -> Iterator[JobExecutor]:
        """Yield an executor, and on exit kill the job that is still running, if any."""
        executor = cls()
        try:
            yield executor
        finally:
            for process, _ in executor.processes.values():
                process.kill()
                process.wait()

    def try_start_job(
        self, entry: PlannedJob, spec: JobSpec, running: Sequence[PlannedJob]
    ) -> Future[JobResult] | None:
        if running:
            return None
        connection, job_connection = Pipe()
        with job_connection:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(job_connection.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[job_connection.fileno()],
            )
        self.processes[entry] = process, connection
        connection.send(spec)
        return DaemonThreadExecutor().submit(connection.recv)  # raises EOFError if the process dies

    def release_resources(self, entry: PlannedJob) -> None:
        process, connection = self.processes[entry]
        process.wait()
        connection.close()
        del self.processes[entry]


def _serve_job(connection: Connection) -> None:
    """Leave Ctrl-C to the launcher, and exit when the launcher does, even if SIGKILL ends it."""

    def exit_with_launcher() -> None:
        with suppress(EOFError, OSError):
            connection.recv()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    spec = connection.recv()
    threading.Thread(target=exit_with_launcher, daemon=True).start()
    connection.send(run_job(spec))


if __name__ == "__main__":
    _serve_job(Connection(int(sys.argv[1])))
