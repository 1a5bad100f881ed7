"""Distinguishes persistent failure, which stops the run, from failures of individual episodes."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tenfold.episode import Batch
from tenfold.tasks.failures import catch_failure, describe_last_failure, has_failed
from tenfold.utils.errors import CallTimeoutError, EnvironmentFailedError, PersistentFailureError

PROBE_THRESHOLD = 8  # failed problems in a row, after which a call that succeeded before is repeated
NO_SUCCESS_THRESHOLD = 64  # the same, where no probe is possible
TIMEOUT_WEIGHT = 4  # each timeout counts as this many problems, as it is expensive
MIN_UNSCORED_STEPS, MIN_UNSCORED_GROUPS = 3, 16  # in a row; training stops once both are reached

type Probe = Callable[[], Awaitable[object]]


def _create_error(symptom: str) -> PersistentFailureError:
    return PersistentFailureError(f"{symptom} {describe_last_failure()}")


class _FailureStreak:
    """Consecutive failures. Those of a single problem never amount to an outage."""

    def __init__(self) -> None:
        self.weights: Counter[str] = Counter()  # by problem id

    def add_failure(self, problem_id: str, error: BaseException) -> None:
        if isinstance(error, CallTimeoutError):
            self.weights[problem_id] += TIMEOUT_WEIGHT
        elif problem_id not in self.weights:
            self.weights[problem_id] = 1

    def has_reached(self, threshold: int) -> bool:
        return len(self.weights) > 1 and self.weights.total() >= threshold


class EnvironmentMonitor:
    """Tracks one environment operation, such as `step`, over all episodes.

    Errors return before successes and timeouts after them, so only calls that overlap no success count.
    """

    def __init__(self) -> None:
        self.streak = _FailureStreak()
        self.success_count = self.running_count = 0
        self.outage: PersistentFailureError | None = None

    @contextmanager
    def track_call(self, problem_id: str) -> Iterator[None]:
        """Record the outcome of the enclosed call, and raise PersistentFailureError on an outage."""
        if self.outage:  # calls that were already scheduled must not each wait for their own timeout
            raise self.outage
        success_count_before = self.success_count
        self.running_count += 1
        try:
            yield
        except EnvironmentFailedError as error:
            cause = error.__cause__ or error
            if self.success_count == success_count_before:
                self.streak.add_failure(problem_id, cause)
            is_conclusive = self.running_count == 1 or isinstance(cause, CallTimeoutError)
            problem_count = len(self.streak.weights)
            if is_conclusive and problem_count >= PROBE_THRESHOLD and self.streak.has_reached(NO_SUCCESS_THRESHOLD):
                self.outage = PersistentFailureError(f"{problem_count} problems in a row failed. {error}")
                raise self.outage from cause
            raise
        else:
            self.success_count += 1
            self.streak = _FailureStreak()
        finally:
            self.running_count -= 1


class RewardMonitor:
    """Tracks consecutive failures of each reward function by name, with None for the task's grader.

    Inputs that break a reward can be adjacent, so a probe with an earlier input decides whether it is down.
    """

    def __init__(self) -> None:
        self.probes: dict[str | None, Probe] = {}
        self.streaks: dict[str | None, _FailureStreak] = defaultdict(_FailureStreak)
        self.outage: PersistentFailureError | None = None

    def require_no_outage(self) -> None:
        """Raise a known outage, so that calls that are already scheduled do not each wait for a timeout."""
        if self.outage:
            raise self.outage

    def record_success(self, name: str | None, probe: Probe) -> None:
        """End the failure streak of `name`. `probe` repeats the call that succeeded."""
        self.probes[name] = probe
        self.streaks.pop(name, None)

    async def record_failure(self, name: str | None, problem_id: str, error: BaseException) -> None:
        """Extend the failure streak of `name`, and raise PersistentFailureError if that reward is down."""
        streak, probe = self.streaks[name], self.probes.get(name)
        streak.add_failure(problem_id, error)
        if not streak.has_reached(PROBE_THRESHOLD if probe else NO_SUCCESS_THRESHOLD):
            return
        symptom = f"The reward failed on {len(streak.weights)} problems in a row"
        del self.streaks[name]
        if probe:
            with catch_failure():
                await probe()
                return
            symptom += ", and on an input that it had scored before"
        self.outage = _create_error(f"{symptom}.")
        raise self.outage


@dataclass
class UnscoredStreak:
    """The latest consecutive training steps in which no episode was scored."""

    has_scored: bool  # whether any earlier step of the run had a score
    step_count: int = 0
    group_count: int = 0
    has_failures: bool = False  # exceptions or timeouts, as opposed to a reward of None

    def record_batch(self, batch: Batch, has_trained: bool, is_last_step: bool) -> None:
        """Raise PersistentFailureError if training should not continue or finish.

        Supervised training needs no scores, so a step that `has_trained` also ends the streak.
        """
        if has_trained or any(episode.grade for episode in batch.episodes):
            self.has_scored, self.step_count, self.group_count, self.has_failures = True, 0, 0, False
            return
        self.step_count += 1
        self.group_count += len(batch.groups)
        self.has_failures |= any(map(has_failed, batch.episodes))
        is_too_long = self.step_count >= MIN_UNSCORED_STEPS and self.group_count >= MIN_UNSCORED_GROUPS
        is_broken_from_start = not self.has_scored and self.has_failures and self.group_count >= PROBE_THRESHOLD
        never_recovered = is_last_step and (not self.has_scored or (self.has_failures and self.step_count > 1))
        if is_too_long or is_broken_from_start or never_recovered:
            steps = f"steps {batch.step - self.step_count + 1} to" if self.step_count > 1 else "step"
            raise _create_error(f"No episode of {steps} {batch.step} could be scored.")
