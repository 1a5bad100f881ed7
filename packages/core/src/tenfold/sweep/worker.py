"""Runs one job of a sweep, in a process that exits afterwards."""

import os
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tenfold.sweep.definition import JobRequest
from tenfold.utils.errors import StoppedError, TenfoldError, require
from tenfold.utils.hung_threads import ensure_exit
from tenfold.utils.redaction import redact


@dataclass
class JobResult:
    """How a job ended. The error is a string, because an exception may not be picklable."""

    error: str | None = None
    is_stopped: bool = False


@dataclass
class JobSpec:
    """Everything that a new process needs to run a job as the launcher would."""

    request: JobRequest
    run_directory: Path
    wandb_group: str  # unless the job's config sets `logger.group`
    environment: dict[str, str] = field(repr=False)
    working_directory: Path = field(default_factory=Path.cwd)


def run_job(spec: JobSpec, placement_group: Any = None) -> JobResult:
    """Run the job, on Ray in `placement_group`, and return its error instead of raising it."""
    os.chdir(spec.working_directory)
    os.environ.update(spec.environment)
    try:
        job = spec.request.compose_job(spec.wandb_group)
        # Choose again, because the input files may have changed while the job was queued.
        choice = job.choose_directory(spec.run_directory.parent)
        require(choice.path == spec.run_directory, "Its config changed after the sweep started. Run the sweep again.")
        with ensure_exit():
            job.execute(choice, placement_group, quiet=True)
    except StoppedError:
        return JobResult(is_stopped=True)
    except TenfoldError as error:
        return JobResult(redact(str(error)))
    except (Exception, SystemExit) as error:
        log_path = spec.run_directory / "log.txt"
        log_path.parent.mkdir(exist_ok=True)
        with log_path.open("a", encoding="utf-8") as log_file:
            log_file.write(redact(traceback.format_exc()))
        cause = getattr(error, "cause", None) or error  # Ray wraps a worker's error in its traceback
        return JobResult(redact(f"{type(cause).__name__}: {cause} (the traceback is in {log_path})"))
    return JobResult()
