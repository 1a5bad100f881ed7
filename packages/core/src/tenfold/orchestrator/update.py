"""The policy update of one step: mini-batches, and the log-probs that they need."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from tenfold.episode import Batch, Turn, turns_of
from tenfold.orchestrator.metrics import compute_policy_metrics
from tenfold.rl.config import RLConfig
from tenfold.rl.loss import Loss, PolicySample
from tenfold.rl.pipeline import Pipeline
from tenfold.utils.seeds import derive_seed

Minibatch = list[tuple[Turn, PolicySample]]


def update_policy(pipeline: Pipeline, batch: Batch) -> None:
    """Take one optimizer step for each mini-batch, and add the metrics to `batch.metrics`."""
    config, context, loss = pipeline.config, pipeline.context, pipeline.loss
    policy = context.trainers["policy"]
    minibatches = [_create_minibatch(turns, loss, config) for turns in iterate_minibatch_turns(batch, config)]
    minibatches = [minibatch for minibatch in minibatches if minibatch]
    if not minibatches:
        batch.metrics |= {"train/loss": 0.0, "train/grad_norm": 0.0}
        return
    pairs = [pair for minibatch in minibatches for pair in minibatch]
    turns_by_id = {id(turn): turn for turn, _ in pairs}  # each turn once, however many epochs there are
    if loss.kl:
        ref_logprobs = dict(zip(turns_by_id, context.compute_ref_logprobs(list(turns_by_id.values())), strict=True))
        for turn, sample in pairs:
            sample.ref_logprobs = ref_logprobs[id(turn)]

    # The first mini-batch runs on the old policy, so its training pass also gives its old log-probs.
    first, *remaining = minibatches
    first_ids = {id(turn) for turn, _ in first}
    context.compute_old_logprobs([turn for turn_id, turn in turns_by_id.items() if turn_id not in first_ids])
    results = [policy.train_step([sample for _, sample in first], loss)]
    for (turn, sample), scores in zip(first, results[0].scores, strict=True):
        sample.old_logprobs = turn.old_logprobs = scores.logprobs
    for minibatch in remaining:
        for turn, sample in minibatch:
            sample.old_logprobs = turn.old_logprobs
        results.append(policy.train_step([sample for _, sample in minibatch], loss))

    batch.metrics["train/loss"] = fmean(result.loss for result in results)
    batch.metrics["train/grad_norm"] = fmean(result.grad_norm for result in results)
    all_scores = [scores for result in results for scores in result.scores]
    batch.metrics |= compute_policy_metrics([sample for _, sample in pairs], all_scores, loss)


def iterate_minibatch_turns(batch: Batch, config: RLConfig) -> Iterator[list[Turn]]:
    """Shuffle the groups in each epoch. A group's turns stay adjacent, so most still share their prefixes."""
    for epoch in range(config.train.epochs):
        rng = np.random.default_rng(derive_seed(config.seed, "minibatches", batch.step, epoch))
        groups = [batch.groups[index] for index in rng.permutation(len(batch.groups))]
        turns = [turn for turn in turns_of(groups) if turn.advantage is not None]
        if not turns:
            return
        count = math.ceil(len(turns) / (config.train.minibatch_size or len(turns)))
        for index in range(count):
            yield turns[index * len(turns) // count : (index + 1) * len(turns) // count]


def _create_minibatch(turns: list[Turn], loss: Loss, config: RLConfig) -> Minibatch:
    """Drop the turns that have no gradient. They still count in the weights of the others."""
    samples = loss.create_samples(turns, config.sampling.max_tokens)
    return [(turn, sample) for turn, sample in zip(turns, samples, strict=True) if loss.has_gradient(sample)]
