"""The metrics of one training step."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np

from tenfold.episode import Batch, turns_of
from tenfold.evaluation.results import compute_mean_metrics
from tenfold.rl.advantage import build_outcome_returns
from tenfold.rl.loss import Loss, PolicySample, RatioLevel, get_rollout_logprobs
from tenfold.rl.losses.kl import estimate_kl
from tenfold.types.prefix_tree import count_distinct_tokens
from tenfold.types.samples import TokenScores


def compute_policy_metrics(
    samples: Sequence[PolicySample], scores: Sequence[TokenScores], loss: Loss
) -> dict[str, float]:
    """Return entropy, clipping and divergences, as means over the tokens that were trained on."""

    def expand(values: Sequence[Any]) -> np.ndarray:
        arrays = [np.broadcast_to(value, len(sample.response)) for sample, value in zip(samples, values, strict=True)]
        return np.concatenate(arrays)

    logprobs, entropy = np.hstack(scores)
    old_logprobs = expand([sample.old_logprobs for sample in samples])
    advantage = expand([sample.advantage for sample in samples])
    log_ratio = logprobs - old_logprobs
    if loss.ratio == RatioLevel.turn:
        pairs = zip(samples, scores, strict=True)
        log_ratio = expand([np.mean(sample_scores.logprobs - sample.old_logprobs) for sample, sample_scores in pairs])
    ratio = np.exp(log_ratio)
    low, high = loss.ratio_bounds
    is_clipped = ((advantage > 0) & (ratio > high)) | ((advantage < 0) & (ratio < low))
    metrics = {"train/entropy": float(entropy.mean()), "train/clip_fraction": float(is_clipped.mean())}

    rollout_logprobs = expand(list(map(get_rollout_logprobs, samples)))
    is_on_policy = ~np.isnan(rollout_logprobs)
    if is_on_policy.any():
        gaps = np.abs(old_logprobs - rollout_logprobs)[is_on_policy]
        metrics["train/kl"] = float(estimate_kl((logprobs - rollout_logprobs)[is_on_policy]).mean())
        metrics["train/sampler_gap"] = float(gaps.mean())
        metrics["train/sampler_gap_p99"] = float(np.quantile(gaps, 0.99))
    if loss.kl:
        ref_logprobs = expand([sample.ref_logprobs for sample in samples])
        metrics["train/kl_reference"] = float(estimate_kl(ref_logprobs - logprobs).mean())
    return metrics


def compute_batch_metrics(batch: Batch, previous_tokens: float, generated_tokens: int) -> dict[str, float]:
    """Return the step's row of metrics.jsonl. `previous_tokens` were generated in earlier steps."""
    # An expert's episodes would inflate the policy's scores, so they count only if there are no others.
    episodes = [episode for episode in batch.episodes if episode.sampled] or batch.episodes
    turns = turns_of([episodes])
    turn_count = max(len(turns), 1)
    response_tokens = sum(turn.tokens for turn in turns)
    generated_tokens = generated_tokens or response_tokens  # a search generates more than it keeps, and SFT nothing
    train_metrics = compute_mean_metrics([episode.metrics for episode in episodes]) | {
        "unscored": fmean(not episode.has_reward for episode in episodes),
        "truncated": sum(turn.stop == "length" for turn in turns) / turn_count,
        "turns": len(turns) / len(episodes),
        "response_tokens": response_tokens / turn_count,
    }
    if scores := [episode.grade.score for episode in episodes if episode.grade]:
        train_metrics["score"] = fmean(scores)
    if rewards := [episode.reward for episode in episodes if episode.has_reward]:
        train_metrics["reward"] = fmean(rewards)
        train_metrics["tied_groups"] = fmean(build_outcome_returns(group).is_tied for group in batch.graded_groups)
    inputs = [turn.get_sample().input_ids for turn in turns_of(batch.groups)]
    return {
        **{f"train/{name}": value for name, value in train_metrics.items()},
        **batch.metrics,
        "time/tokens_per_second": generated_tokens / batch.metrics["time/step"],
        "speed/prefix_sharing": sum(map(len, inputs)) / count_distinct_tokens(inputs) if inputs else 1.0,
        "cost/tokens": previous_tokens + generated_tokens,
    }


def compute_staleness_metrics(batch: Batch) -> dict[str, float]:
    """Return how many policy versions the batch's sampled tokens are behind the policy that trains on them."""
    versions = [turn.policy_versions for turn in turns_of(batch.groups) if turn.policy_versions is not None]
    if not any(map(len, versions)):
        return {}
    staleness = batch.step - 1 - np.concatenate(versions)
    return {"train/staleness": float(staleness.mean()), "train/staleness_max": float(staleness.max())}


@contextmanager
def record_time(batch: Batch, name: str) -> Iterator[None]:
    """Store the block's duration in seconds as the metric `time/NAME`."""
    start_time = time.perf_counter()
    yield
    batch.metrics[f"time/{name}"] = time.perf_counter() - start_time


def record_step_time(batch: Batch, step_seconds: float, sampling_seconds: float) -> None:
    """Store the step's duration, and the fractions of it in which the sampler and the trainer did nothing."""
    training_seconds = batch.metrics.get("time/advantage", 0) + batch.metrics.get("time/update", 0)
    batch.metrics |= {
        "time/step": step_seconds,
        "time/sampler_idle_fraction": max(0, 1 - sampling_seconds / step_seconds),
        "time/trainer_idle_fraction": 1 - training_seconds / step_seconds,
    }
