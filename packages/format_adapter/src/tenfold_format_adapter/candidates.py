"""Generate and rate candidate answers. Both are cached in stages that runs share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tenfold.agents.judge import Criterion, quote_untrusted
from tenfold.agents.verdicts import VerdictCache
from tenfold.episode import Episode, Problem, Turn
from tenfold.sampling.base import Sampler
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.graders import maths
from tenfold.tasks.graders.text import AnswerKind, extract_final_answer
from tenfold.utils.seeds import derive_seed
from tenfold_format_adapter.formats import Format
from tenfold_format_adapter.scorer import Scorer
from tenfold_format_adapter.selection import RatedAnswer

CORRECTNESS = Criterion(
    "Is the reply's final answer to the problem correct?", "Check its reasoning.", low=1, high=10, is_integer=True
)
FALLBACK_RATING = 0.5
MATH_PATTERN = re.compile(r"[\d\\]")
INTEGER_PATTERN = re.compile(r"-?(?:0|[1-9]\d*)")
COMPARISON_TIMEOUT_SECONDS = 5


@dataclass(eq=False)
class Candidate:
    """One completion for one question, in one format."""

    format: str
    episode: Episode
    answer: str | None  # None if the completion abstains
    tokens: int  # prompt and completion tokens
    rating: float = 0.0  # the scorer's, from 0 to 1
    rating_tokens: int = 0
    is_rated: bool = False
    answer_class: int | None = None  # equivalent answers to one question have the same class

    @property
    def rated_answer(self) -> RatedAnswer:
        return RatedAnswer(self.answer_class, self.rating)

    @property
    def gold_score(self) -> float:
        """The task's grade, or 0 for an abstention."""
        return self.episode.grade.score if self.episode.grade and self.answer is not None else 0.0


def get_question_text(problem: Problem) -> str:
    """Return the question, or the last user message if it is a conversation."""
    question = problem.data.question
    return (
        question
        if isinstance(question, str)
        else [message for message in question if message["role"] == "user"][-1]["content"]
    )


@dataclass
class Solver:
    """Generates and rates candidates."""

    sampler: Sampler
    scorer: Scorer
    answer_cache: VerdictCache
    ending: str  # how to state the final answer; appended after the rewrite, so that it cannot be lost
    instruction: str  # the task's original instruction
    kind: AnswerKind
    seed: int

    async def generate_candidate(
        self, problem: Problem, answer_format: Format, sampling: SamplingConfig, sample_index: int = 0
    ) -> Candidate:
        """Answer `problem` in `answer_format`, or load the cached completion. `sample_index` varies the seed."""
        messages = list(problem.task.environment(problem).messages)
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        system = "" if system == self.instruction else system  # the format's instruction replaces it
        messages.insert(0, {"role": "system", "content": f"{system} {answer_format.instruction} {self.ending}".strip()})
        seed = derive_seed(self.seed, messages, sample_index) if sampling.temperature else 0
        key = f"{derive_seed('answer', messages, _SamplingKey(sampling), seed):x}"
        if key not in self.answer_cache.entries:
            turn = await self.sampler.generate_turn(messages, sampling, seed)
            entry = [turn.text, turn.stop, turn.tokens, turn.prompt_tokens, turn.template_prefill]
            self.answer_cache.add(key, entry, save_immediately=not self.sampler.is_deterministic)
        text, stop, completion_tokens, prompt_tokens, template_prefill = self.answer_cache.entries[key]
        turn = Turn(
            messages,
            text,
            stop,
            completion_tokens,
            notes={"format": answer_format.name},
            template_prefill=template_prefill,
        )
        answer = extract_final_answer(turn.reply, self.kind, truncated=stop == "length")
        return Candidate(answer_format.name, Episode(problem, [turn]), answer, prompt_tokens + completion_tokens)

    async def rate_candidate(self, candidate: Candidate) -> None:
        """Set `candidate.rating`, without showing the gold answer. An abstention keeps 0, with no model call."""
        if candidate.answer is None or candidate.is_rated:
            return
        context = quote_untrusted("problem", get_question_text(candidate.episode.problem))
        reply = candidate.episode.turns[0].reply
        rating, token_count = await self.scorer.rate_with_cost(context, reply, CORRECTNESS)
        candidate.rating = FALLBACK_RATING if rating is None else rating / CORRECTNESS.high
        candidate.is_rated, candidate.rating_tokens = True, token_count
        candidate.episode.metrics["unreadable_rating"] = float(rating is None)
        candidate.episode.turns[0].notes["rating"] = candidate.rating


async def mark_equal_answers(candidates: Sequence[Candidate]) -> None:
    """Set each candidate's `answer_class`, so that 0.5, 1/2 and a LaTeX fraction are one answer."""
    classes: dict[str, int] = {}
    representatives: list[str] = []  # the first answer of each class
    for candidate in candidates:
        if (answer := candidate.answer) is None:
            continue
        if answer not in classes:
            matches = [index for index, other in enumerate(representatives) if await _are_equal(answer, other)]
            classes[answer] = matches[0] if matches else len(representatives)
            if not matches:
                representatives.append(answer)
        candidate.answer_class = classes[answer]


async def _are_equal(first: str, second: str) -> bool:
    both_mathematical = MATH_PATTERN.search(first) and MATH_PATTERN.search(second)
    both_integers = INTEGER_PATTERN.fullmatch(first) and INTEGER_PATTERN.fullmatch(second)
    if both_integers or not both_mathematical:
        return first.casefold().split() == second.casefold().split()
    return await maths.verify_answer(f"\\boxed{{{first}}}", second, COMPARISON_TIMEOUT_SECONDS) == maths.Verdict.right


@dataclass
class _SamplingKey:
    """Sampling settings in a cache key. `derive_seed` hashes the repr, so stored keys need exactly this text."""

    config: SamplingConfig

    def __repr__(self) -> str:
        names = ("temperature", "top_p", "top_k", "min_tokens", "max_tokens")
        arguments = ", ".join(f"{name}={getattr(self.config, name)!r}" for name in names)
        return f"Sampling({arguments})"
