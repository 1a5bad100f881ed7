"""Aggregate each question's candidates into one prediction per method, and count the method's tokens."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from tenfold_format_adapter.candidates import Candidate
from tenfold_format_adapter.selection import RatedAnswer, find_vote_winner, select_formats

CandidateGrid = Sequence[Sequence[Candidate]]  # indexed by question, then by format or sample
AnswerConverter = Callable[[Candidate], RatedAnswer]
ABLATIONS = ("no_selection", "no_scoring", "no_disagreement", "gold_scores", "oracle")


@dataclass
class MethodResult:
    """One method's prediction for each question, and its cost."""

    predictions: list[Candidate | None]  # None where every candidate abstains
    samples: int  # per question
    tokens: float  # per question: prompts, completions and ratings

    @property
    def scores(self) -> list[float]:
        return [prediction.gold_score if prediction else 0.0 for prediction in self.predictions]


def compute_mean_tokens(rows: CandidateGrid, include_ratings: bool) -> float:
    """Return the mean token count per question."""
    return fmean(
        sum(candidate.tokens + (candidate.rating_tokens if include_ratings else 0) for candidate in row) for row in rows
    )


def to_unrated_answer(candidate: Candidate) -> RatedAnswer:
    """Give every answer the same rating, and an abstention 0."""
    return RatedAnswer(candidate.answer_class, 0.0 if candidate.answer_class is None else 0.5)


def aggregate_by_vote(
    rows: CandidateGrid, format_indices: Sequence[int] = (), convert: AnswerConverter | None = None
) -> MethodResult:
    """Take the majority vote of `format_indices`, by default of all. Ratings break ties, unless `convert` is given."""
    predictions: list[Candidate | None] = []
    for row, answers in zip(rows, build_answer_grid(rows, convert), strict=True):
        voter_indices = format_indices or range(len(row))
        winner_index = find_vote_winner(answers, voter_indices)
        voters = [row[index] for index in voter_indices]
        predictions.append(None if winner_index is None else _select_representative(row[winner_index], voters))
    return MethodResult(predictions, len(rows[0]), compute_mean_tokens(rows, include_ratings=convert is None))


def _select_representative(winner: Candidate, voters: list[Candidate]) -> Candidate:
    """Return the candidate to grade: one with the most common spelling of the winning answer."""
    spellings = Counter(candidate.answer for candidate in voters if candidate.answer_class == winner.answer_class)
    return max(voters, key=lambda candidate: (spellings[candidate.answer], candidate.episode.turns[0].text.isascii()))


def aggregate_by_rating(rows: CandidateGrid) -> MethodResult:
    """Predict each question's highest-rated answer (best-of-M)."""
    predictions = [
        max(
            (candidate for candidate in row if candidate.answer is not None),
            key=lambda candidate: candidate.rating,
            default=None,
        )
        for row in rows
    ]
    return MethodResult(predictions, len(rows[0]), compute_mean_tokens(rows, include_ratings=True))


def build_answer_grid(rows: CandidateGrid, convert: AnswerConverter | None = None) -> list[list[RatedAnswer]]:
    """Convert candidates to the input of the selection, by default with the scorer's ratings."""
    return [[convert(candidate) if convert else candidate.rated_answer for candidate in row] for row in rows]


def compute_ablations(rows: CandidateGrid) -> dict[str, MethodResult]:
    """Compute every one of `ABLATIONS` from the existing answers and ratings."""

    def to_gold_answer(candidate: Candidate) -> RatedAnswer:
        return RatedAnswer(candidate.answer_class, candidate.gold_score)

    results = [
        aggregate_by_vote(rows),
        aggregate_by_vote(rows, select_formats(build_answer_grid(rows, to_unrated_answer)), to_unrated_answer),
        aggregate_by_vote(rows, select_formats(build_answer_grid(rows), disagreement=False)),
        aggregate_by_vote(rows, select_formats(build_answer_grid(rows, to_gold_answer)), to_gold_answer),
        MethodResult(
            [max(row, key=lambda candidate: candidate.gold_score) for row in rows],
            len(rows[0]),
            compute_mean_tokens(rows, include_ratings=False),
        ),
    ]
    return dict(zip(ABLATIONS, results, strict=True))
