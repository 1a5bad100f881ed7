"""The vote, the error measure J, and the greedy selection of formats. None of them uses gold answers."""

from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

MIN_IMPROVEMENT = 1e-9


class RatedAnswer(NamedTuple):
    """One format's answer to one question, with its rating from 0 to 1."""

    answer: Hashable | None  # equal for equivalent answers; None abstains
    score: float


AnswerGrid = Sequence[Sequence[RatedAnswer]]  # by question, then by format


def find_vote_winner(row: Sequence[RatedAnswer], format_indices: Sequence[int]) -> int | None:
    """Return the first index with the majority answer, or None if all abstain.

    Ties go to the larger summed score, and then to the lower index.
    """
    voters_by_answer: dict[Hashable, list[int]] = {}
    for format_index in sorted(format_indices):
        if row[format_index].answer is not None:
            voters_by_answer.setdefault(row[format_index].answer, []).append(format_index)
    winners = max(
        voters_by_answer.values(),
        key=lambda voters: (len(voters), round(sum(row[index].score for index in voters), 9)),
        default=None,
    )
    return winners[0] if winners else None


def compute_objective(grid: AnswerGrid, format_indices: Sequence[int], disagreement: bool = True) -> float:
    """Compute J: the formats' mean error minus their mean disagreement with the vote. Abstaining is not disagreeing."""

    def compute_question_error(row: Sequence[RatedAnswer]) -> float:
        winner = find_vote_winner(row, format_indices)
        agreeing = (None, None if winner is None else row[winner].answer)
        return fmean(
            1 - row[index].score - (disagreement and row[index].answer not in agreeing) for index in format_indices
        )

    return fmean(map(compute_question_error, grid))


def rank_formats(grid: AnswerGrid) -> list[int]:
    """Return the format indices by descending mean rating."""
    return sorted(
        range(len(grid[0])), key=lambda format_index: -round(fmean(row[format_index].score for row in grid), 9)
    )


def select_formats(grid: AnswerGrid, disagreement: bool = True) -> list[int]:
    """Select greedily: try each format once, best rated first, and keep it if it lowers J."""
    first, *others = rank_formats(grid)
    selected, best_error = [first], compute_objective(grid, [first], disagreement)
    for format_index in others:
        if (error := compute_objective(grid, [*selected, format_index], disagreement)) < best_error - MIN_IMPROVEMENT:
            selected, best_error = [*selected, format_index], error
    return sorted(selected)
