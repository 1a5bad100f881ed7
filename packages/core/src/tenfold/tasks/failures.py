"""Failed episodes. An exception or a timeout in an environment or a reward leaves its episodes unscored."""

import asyncio
import errno
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from tenfold.episode import Episode
from tenfold.utils.errors import (
    CallTimeoutError,
    OutageError,
    ResultCountError,
    StoppedError,
    TenfoldError,
    WorkerLostError,
)
from tenfold.utils.redaction import redact

MAX_LOGGED_FAILURES = 10  # after these, only when the count doubles
MAX_CAUSE_LENGTH = 1000


class FailureKind(StrEnum):
    """The values are episode metrics, which only failed episodes have."""

    environment = "environment_error"
    reward = "reward_error"
    request = "request_rejected"


@dataclass
class FailureLog:
    """Counts failures, and logs them at a decreasing rate."""

    write_line: Callable[[str], None]
    failure_count: int = 0
    last_cause: str = ""

    def add_failure(self, cause: str) -> None:
        self.failure_count += 1
        self.last_cause = cause
        if self.failure_count <= MAX_LOGGED_FAILURES or self.failure_count.bit_count() == 1:
            self.write_line(f"Failure {self.failure_count}, left unscored. {cause}")


failure_log: ContextVar[FailureLog | None] = ContextVar("failure_log", default=None)


@dataclass
class CaughtFailure:
    """Holds the error that `catch_failure` suppressed, if any."""

    error: BaseException | None = None


def _is_fatal(error: BaseException) -> bool:
    """Return whether `error` concerns the whole run rather than the episodes of one call."""
    if isinstance(error, asyncio.CancelledError):  # user code can leak one by awaiting a task that it cancelled
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    if isinstance(error, BaseExceptionGroup):
        return any(map(_is_fatal, error.exceptions))
    is_disk_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
    return is_disk_full or isinstance(error, OutageError | StoppedError | WorkerLostError)


@contextmanager
def catch_failure() -> Iterator[CaughtFailure]:
    """Suppress an error that is not fatal to the run, and store it in the yielded object."""
    caught = CaughtFailure()
    try:
        yield caught
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if _is_fatal(error):
            raise
        caught.error = error


def describe_error(error: BaseException) -> str:
    """Return the type, the message, the innermost frame outside Tenfold and its libraries, and any notes."""
    if isinstance(error, TenfoldError) and type(error) is not CallTimeoutError:
        return str(error)
    library_directories = (str(Path(__file__).parents[1]) + "/", *map(sysconfig.get_path, ("stdlib", "purelib")), "<")
    frames = traceback.extract_tb(error.__traceback__)
    frames_outside = [frame for frame in frames if not frame.filename.startswith(library_directories)]
    location = "".join(f" (line {frame.lineno} of {frame.filename})" for frame in (frames_outside or frames)[-1:])
    message = redact(str(error))[:MAX_CAUSE_LENGTH]
    return " ".join([f"{type(error).__name__}: {message}{location}", *getattr(error, "__notes__", [])])


class _ExportedTimeoutError(CallTimeoutError):
    """A timeout in another process. Its message is the complete description."""


def export_error(error: BaseException) -> TenfoldError:
    """Return a picklable error that is described and handled as `error` is, although it has no traceback."""
    if isinstance(error, CallTimeoutError):
        return _ExportedTimeoutError(describe_error(error))
    return (ResultCountError if isinstance(error, ResultCountError) else TenfoldError)(describe_error(error))


def mark_failed(episodes: Sequence[Episode], kind: FailureKind, error: BaseException, source: str) -> None:
    """Leave `episodes` unscored, and log that `source`, such as "The environment", failed with `error`."""
    cause = redact(f"{source} failed with {describe_error(error)}")
    cause = "".join(character if character.isprintable() else " " for character in cause)
    for episode in episodes:
        episode.grade, episode.metrics[kind.value] = None, 1.0
        if episode.turns:
            episode.turns[-1].notes["error"] = cause
    if episodes and (log := failure_log.get()):
        log.add_failure(f"Problem {episodes[0].problem.id}: {cause}")


def has_failed(episode: Episode) -> bool:
    """Return whether `mark_failed` was called on `episode`."""
    return any(kind in episode.metrics for kind in FailureKind)


def describe_last_failure() -> str:
    """Return the cause to report when no episode was scored."""
    log = failure_log.get()
    if log and log.last_cause:
        return f"The last failure was: {log.last_cause}"
    return "The reward returned no score (None or NaN) for any of them. Check reward.path and the task's answers."
