"""`experiment=judge_check`: a judge's agreement with reference scores, sample-wise, group-wise and pairwise."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from statistics import StatisticsError, correlation, fmean
from typing import Any

import numpy as np
from omegaconf import MISSING

from tenfold.agents.judged import JudgeInput
from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.evaluation.evaluator import EvalConfig
from tenfold.exhibits import Table
from tenfold.experiments.base import Experiment
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.tasks.replay import replay_episode
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold.utils.statistics import compute_mean_interval, format_with_interval
from tenfold_cpo.role_play import RolePlay

SAMPLE_WISE, GROUP_WISE, PAIRWISE = "sample_wise", "group_wise", "pairwise"
CONTEXTS_PER_CHUNK = 12
LabeledInputs = list[tuple[JudgeInput, float]]  # the replies to one context, with their reference scores


@dataclass
class JudgeResult:
    """The result of judging one context in one mode."""

    scores: list[tuple[float, float]]  # normalized (reference, predicted) pairs
    pair_accuracies: list[float]  # per pair with different reference scores: 1 if in order, 0.5 if tied, else 0

    @classmethod
    def from_scores(cls, labeled_inputs: LabeledInputs, predictions: Sequence[float | None]) -> JudgeResult:
        """Compare the judge's `predictions` with the reference scores. A prediction of None is skipped."""
        scores = []
        for (judge_input, reference), predicted in zip(labeled_inputs, predictions, strict=True):
            if predicted is not None:
                normalize = judge_input.criterion.normalize_score
                scores.append((normalize(reference), normalize(predicted)))
        pair_accuracies = [
            (np.sign(predicted_a - predicted_b) + 1) / 2
            for (reference_a, predicted_a), (reference_b, predicted_b) in permutations(scores, 2)
            if reference_a > reference_b
        ]
        return cls(scores, pair_accuracies)


def compute_agreement(results: Sequence[JudgeResult]) -> dict[str, Any]:
    """Return the Pearson correlation and the pairwise accuracy over the `results` of all contexts."""
    accuracies = [float(fmean(result.pair_accuracies)) for result in results if result.pair_accuracies]
    scores = [pair for result in results for pair in result.scores]
    try:
        pearson = correlation([reference for reference, _ in scores], [predicted for _, predicted in scores])
    except StatisticsError:  # too few, or all equal
        pearson = None
    pair_count = sum(len(result.pair_accuracies) for result in results)
    metrics: dict[str, Any] = {"pearson": pearson, "replies": len(scores), "pairs": pair_count, "accuracy": None}
    if accuracies:
        metrics |= {"accuracy": fmean(accuracies), "interval": compute_mean_interval(accuracies)}
    return metrics


@dataclass
class JudgeCheck(Experiment):
    """Scores `task.judge` by its group-wise accuracy, or by its correlation if each context has one reply."""

    task: Any = MISSING  # a role-play task with labeled replies
    contexts: int | None = None  # the maximum number of contexts per benchmark; default: all

    def prepare(self) -> None:
        require(isinstance(self.task, RolePlay), "The check needs task=role_play or task=character_bench.")
        require(self.contexts is None or self.contexts > 0, "contexts must be at least 1.")
        self.task.judge.require_model()
        self.labeled_replies: dict[tuple[str, str], list[tuple[str, float]]] = {}
        problem_by_context: dict[tuple[str, str], Problem] = {}
        for problem in self.task.problems(Split.all):
            if problem.data.labeled_replies:
                key = (problem.benchmark, problem.data.context)
                problem_by_context.setdefault(key, problem)
                self.labeled_replies.setdefault(key, []).extend(problem.data.labeled_replies)
        require(problem_by_context, "task.path needs the columns `response` and `score`, with a row for each reply.")
        self.problems = EvalConfig(self.contexts).select_problems(list(problem_by_context.values()))

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        self.agents.start(run, placement)
        results: list[dict[str, JudgeResult]] = []
        with run.track_costs(self.agents.pop_usage):
            for chunk in run.iterate_chunks("judging", self.problems, CONTEXTS_PER_CHUNK):
                async with self.agents.generation_session():
                    results += await deterministic_batching.gather(map(self._judge_context, chunk))
        metrics_by_mode = {
            mode: compute_agreement([context_results[mode] for context_results in results if mode in context_results])
            for mode in (SAMPLE_WISE, GROUP_WISE, PAIRWISE)
        }
        require(metrics_by_mode[SAMPLE_WISE]["replies"], "The judge gave no usable verdict.")
        run.show(_build_table(metrics_by_mode))
        has_groups = metrics_by_mode[GROUP_WISE]["accuracy"] is not None
        run.log_message(f"The score is the {'group-wise accuracy' if has_groups else 'sample-wise correlation'}.")
        score = (
            metrics_by_mode[GROUP_WISE]["accuracy"] if has_groups else metrics_by_mode[SAMPLE_WISE]["pearson"] or 0.0
        )
        reply_count = sum(
            len(self.labeled_replies[problem.benchmark, problem.data.context]) for problem in self.problems
        )
        return {
            "score": score,
            "score_interval": metrics_by_mode[GROUP_WISE].get("interval"),
            "n": len(results),
            "truncated": 0.0,  # the replies are given; a truncated verdict is retried, and then counts as unscored
            "unscored": 1 - metrics_by_mode[SAMPLE_WISE]["replies"] / reply_count,
            "cost": run.get_costs(),
        } | metrics_by_mode

    async def _judge_context(self, problem: Problem) -> dict[str, JudgeResult]:
        judge = self.task.judge
        labeled_replies = self.labeled_replies[problem.benchmark, problem.data.context]
        episodes = [await replay_episode(problem, [reply]) for reply, _ in labeled_replies]
        labeled_inputs = [
            (self.task.build_judge_input(episode), score)
            for episode, (_, score) in zip(episodes, labeled_replies, strict=True)
        ]
        sample_scores = await deterministic_batching.gather(map(self.task.rate_episode, episodes))
        results = {SAMPLE_WISE: JudgeResult.from_scores(labeled_inputs, sample_scores)}
        if len(labeled_inputs) > 1:
            context, _, criterion = labeled_inputs[0][0]
            entries = [judge_input.entry for judge_input, _ in labeled_inputs]
            group_scores = await judge.rate_group(context, entries, criterion, derive_seed(self.seed, problem.id))
            results[GROUP_WISE] = JudgeResult.from_scores(labeled_inputs, group_scores or [None] * len(entries))
            pairs = [(a.entry, b.entry) for (a, high), (b, low) in permutations(labeled_inputs, 2) if high > low]
            verdicts = await deterministic_batching.gather(judge.prefer(context, a, b, criterion) for a, b in pairs)
            results[PAIRWISE] = JudgeResult([], [verdict for verdict in verdicts if verdict is not None])
        return results


def _build_table(metrics_by_mode: dict[str, dict[str, Any]]) -> Table:
    rows = [
        [
            mode.replace("_", "-"),
            "" if metrics["accuracy"] is None else format_with_interval(metrics["accuracy"], metrics["interval"]),
            str(metrics["pairs"]),
            "" if metrics["pearson"] is None else f"{metrics['pearson']:.3f}",
        ]
        for mode, metrics in metrics_by_mode.items()
        if metrics["pairs"] or metrics["replies"]
    ]
    note = "Accuracy is the fraction of pairs that the judge puts in their known order. Chance is 0.5."
    return Table("The judge against known scores", note, ["Judging", "Accuracy", "Pairs", "Pearson"], rows)
