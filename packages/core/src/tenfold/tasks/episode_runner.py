"""Runs one episode, alternating between a sampler and an environment."""

from collections.abc import Sequence
from math import inf, isfinite
from typing import Protocol

from tenfold.episode import Episode, Problem, Turn
from tenfold.sampling.base import Sampler
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.environment_calls import call_environment, create_environment
from tenfold.tasks.environment_pool import ReplayMismatchError
from tenfold.tasks.failures import FailureKind, mark_failed
from tenfold.types.messages import Message
from tenfold.utils.errors import ContentFilteredError, EnvironmentFailedError, RequestRejectedError
from tenfold.utils.seeds import derive_seed

MAX_RERUNS = 2  # of an episode whose environment was lost with its worker, and cannot be replayed


class ReplySource(Protocol):
    """Produces the turns of an episode: a `Sampler`, or a replay of recorded replies."""

    async def generate_turn(
        self,
        messages: list[Message],
        sampling: SamplingConfig,
        seed: int,
        choices: Sequence[str],
        previous: Turn | None,
    ) -> Turn: ...


async def run_episode(
    problem: Problem,
    sampler: ReplySource,
    sampling: SamplingConfig,
    seed: int,
    environment: Environment | None = None,
    max_turns: float = inf,
    max_reruns: int = MAX_RERUNS,
) -> Episode:
    """Run an episode, by default in a new environment of the problem's task.

    If that environment fails or the sampler rejects the prompt, the episode is returned as failed. A caller that
    passes its own `environment` reads the result from it, so it gets the exception instead.
    """
    episode, raises_on_failure = Episode(problem), environment is not None
    try:
        environment = environment or await create_environment(problem)
        try:
            await _run_turns(episode, environment, sampler, sampling, seed, max_turns)
        finally:
            await _close_environment(episode, environment)
    except EnvironmentFailedError as error:
        if raises_on_failure:
            raise
        if isinstance(error.__cause__, ReplayMismatchError) and max_reruns and isinstance(sampler, Sampler):
            return await run_episode(problem, sampler, sampling, seed, None, max_turns, max_reruns - 1)
        mark_failed([episode], FailureKind.environment, error.__cause__ or error, "The environment")
    except RequestRejectedError as error:
        if raises_on_failure or not isinstance(sampler, Sampler):  # a replay sends no request
            raise
        mark_failed([episode], FailureKind.request, error, "The request")
    return episode


async def _run_turns(
    episode: Episode,
    environment: Environment,
    sampler: ReplySource,
    sampling: SamplingConfig,
    seed: int,
    max_turns: float,
) -> None:
    problem = episode.problem
    environment.seed = derive_seed(seed, "environment")
    turn, feedback = None, await call_environment(problem, "start", environment.start)
    while not feedback.done and len(episode.turns) < max_turns:
        turn_seed = derive_seed(seed, len(episode.turns))
        try:
            turn = await sampler.generate_turn(
                problem.build_prompt(environment.messages), sampling, turn_seed, environment.choices, turn
            )
        except RequestRejectedError as error:  # an episode that exceeds the context length ends at its last turn
            if not episode.turns or isinstance(error, ContentFilteredError):
                raise
            episode.turns[-1].notes |= feedback.mark_out_of_context().notes
            break
        episode.turns.append(turn)
        episode.metrics |= {name: episode.metrics.get(name, 0) + value for name, value in turn.metrics.items()}
        feedback = await step_environment(problem, environment, turn)
    episode.metrics |= feedback.metrics


async def _close_environment(episode: Episode, environment: Environment) -> None:
    """A failure here must not replace an exception that is already propagating, such as a cancellation."""
    try:
        await call_environment(episode.problem, "close", environment.close)
    except EnvironmentFailedError as error:
        mark_failed([episode], FailureKind.environment, error.__cause__ or error, "Closing the environment")


async def step_environment(problem: Problem, environment: Environment, turn: Turn) -> Feedback:
    """Step `environment` with the text of `turn`, and record the feedback on `turn`."""

    async def apply_turn() -> Feedback:
        turn.state, environment.truncated = environment.state, turn.stop == "length"
        # Without the <think> that the template opened, truncated reasoning would look like an action.
        feedback = await environment.step(turn.text if environment.choices else turn.template_prefill + turn.text)
        if not isfinite(feedback.reward + feedback.shaping):
            raise ValueError(f"reward={feedback.reward} and shaping={feedback.shaping} must be finite")
        turn.reward, turn.shaping = feedback.reward, feedback.shaping
        turn.notes |= feedback.notes
        return feedback

    return await call_environment(problem, "step", apply_turn)
