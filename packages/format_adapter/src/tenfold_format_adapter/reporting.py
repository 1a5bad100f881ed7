"""Save and report a run's answers, its per-format metrics, and each method against self-consistency."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, compress
from statistics import fmean, pstdev
from typing import Any

from tenfold.episode import Problem
from tenfold.evaluation.results import compute_sample_fractions
from tenfold.exhibits import Plot, Table
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.tasks.failures import describe_last_failure
from tenfold.utils.errors import PersistentFailureError
from tenfold.utils.files import format_jsonl, write_atomically
from tenfold.utils.statistics import compute_mean_interval, compute_paired_difference, format_with_interval
from tenfold_format_adapter.aggregation import CandidateGrid, MethodResult, aggregate_by_vote, build_answer_grid
from tenfold_format_adapter.candidates import get_question_text
from tenfold_format_adapter.formats import Format
from tenfold_format_adapter.selection import compute_objective, rank_formats

EQUAL_TOKENS, BASELINE = "_equal_tokens", "self_consistency"
REUSE_CAVEAT = (
    "Runs share their answers, so the time, tokens and judge calls fall on the one that came first. "
    "eval/tokens is what a method needs for each question."
)
MIN_RATING_STD = 0.01  # below this, the ratings do not distinguish the answers


def save_answers(run: Run, problems: Sequence[Problem], rows: CandidateGrid, adapter: MethodResult) -> None:
    """Write `answers.jsonl`, and record the episodes of all the formats."""
    lines = [
        {
            "problem": problem.id,
            "question": get_question_text(problem),
            "answer": prediction and prediction.answer,
            "formats": {
                candidate.format: {"answer": candidate.answer, "rating": candidate.rating} for candidate in row
            },
        }
        for problem, row, prediction in zip(problems, rows, adapter.predictions, strict=True)
    ]
    write_atomically(run.directory / "answers.jsonl", format_jsonl(lines))
    run.replace_episodes(0, Split.test, [candidate.episode for row in rows for candidate in row])


def report_formats(
    run: Run, formats: list[Format], rows: CandidateGrid, selected_indices: list[int], has_labels: bool
) -> dict[str, Any]:
    """Show each format's accuracy, rating and abstention rate, and return the selection's metrics."""
    rated = [candidate for row in rows for candidate in row if candidate.is_rated]
    if len(rated) > 1 and pstdev(candidate.rating for candidate in rated) < MIN_RATING_STD:
        run.log_message(
            "The scorer rates every answer alike, so only disagreement chose the formats. Try a larger scorer.model."
        )
    table_rows = [
        [
            f"{answer_format.name} (chosen)" if index in selected_indices else answer_format.name,
            f"{fmean(candidate.gold_score for candidate in column):.3f}" if has_labels else "",
            f"{fmean(candidate.rating for candidate in column):.3f}",
            f"{fmean(candidate.answer is None for candidate in column):.3f}",
        ]
        for index, (answer_format, column) in enumerate(zip(formats, zip(*rows, strict=True), strict=True))
    ]
    run.show(
        Table(
            "Formats", "formats.json has their instructions.", ["Format", "Accuracy", "Rating", "Abstains"], table_rows
        )
    )
    if has_labels:
        order = rank_formats(build_answer_grid(rows))
        curve = [[count, fmean(aggregate_by_vote(rows, order[:count]).scores)] for count in range(1, len(order) + 1)]
        run.show(
            Plot("Accuracy against the number of formats", "", "formats, best rated first", "accuracy", {"vote": curve})
        )
    metrics = {
        "formats": len(formats),
        "chosen": len(selected_indices),
        "objective": compute_objective(build_answer_grid(rows), selected_indices),
        "abstentions": fmean(candidate.answer is None for row in rows for candidate in row),
        "unreadable_ratings": sum(candidate.episode.metrics["unreadable_rating"] for candidate in rated),
    }
    run.log_metrics(0, {f"adapter/{name}": value for name, value in metrics.items()})
    return {"selection": metrics}


def _drop_unscored(
    problems: Sequence[Problem], results: dict[str, MethodResult]
) -> tuple[list[Problem], dict[str, MethodResult]]:
    """Keep the questions on which every method's prediction has a grade, so that the methods stay paired."""
    predictions_by_question = zip(*(result.predictions for result in results.values()), strict=True)
    is_scored = [
        all(prediction.episode.grade for prediction in predictions if prediction)
        for predictions in predictions_by_question
    ]
    if not any(is_scored):
        raise PersistentFailureError(f"None of the questions could be scored. {describe_last_failure()}")
    scored = {
        name: replace(result, predictions=list(compress(result.predictions, is_scored)))
        for name, result in results.items()
    }
    return list(compress(problems, is_scored)), scored


def report_methods(
    run: Run, problems: Sequence[Problem], results: dict[str, MethodResult], primary_method: str
) -> dict[str, Any]:
    """Show each method's accuracy and cost, and return the run's summary, scored by `primary_method`."""
    problems, results = _drop_unscored(problems, results)
    method_summaries, table_rows = {}, []
    for name, result in results.items():
        difference = None
        if BASELINE in results and name != BASELINE:
            difference = compute_paired_difference(result.scores, results[BASELINE].scores)
        method_summaries[str(name)] = {
            "score": fmean(result.scores),
            "samples": result.samples,
            "tokens": result.tokens,
            "against_self_consistency": difference,
        }
        accuracy = format_with_interval(fmean(result.scores), compute_mean_interval(result.scores))
        difference_text = format_with_interval(*difference.values()) if difference else ""
        table_rows.append(
            [name.replace("_", " "), accuracy, str(result.samples), f"{result.tokens:.0f}", difference_text]
        )
    note = "Samples and tokens are for each question; tokens count prompts, replies and ratings."
    run.show(
        Table("Methods", note, ["Method", "Accuracy", "Samples", "Tokens", "Against self-consistency"], table_rows)
    )
    scores = results[primary_method].scores
    run.log_metrics(0, {"eval/score": fmean(scores), "eval/tokens": results[primary_method].tokens})
    by_problem = {problem.id: score for problem, score in zip(problems, scores, strict=True)}
    return {
        "score": fmean(scores),
        "score_interval": compute_mean_interval(scores),
        "n": len(scores),
        **compute_sample_fractions(list(chain(*run.get_outcomes(0, Split.test).values()))),
        "methods": method_summaries,
        "scores": by_problem,
    }
