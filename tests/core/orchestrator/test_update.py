from dataclasses import replace

import numpy as np
import pytest
import torch
from pytest import approx

import tiny
from episode_builders import get_local_worker, load_pipeline, make_episode, make_turn, record_gradients
from tenfold.episode import Batch, turns_of
from tenfold.orchestrator.metrics import compute_policy_metrics
from tenfold.orchestrator.update import update_policy
from tenfold.rl.config import RLTrainConfig
from tenfold.rl.loss import Aggregation, Loss, PolicySample, RatioLevel
from tenfold.types.samples import TokenScores, TrainingSample
from tenfold.types.sampling import SamplingParams

ADVANTAGES = [1.0, -0.5, 2.0, -1.0, 0.3, -2.0, 0.7, -0.1]


def make_batch(advantages=ADVANTAGES, step=1):
    """Groups of two one-turn episodes."""
    samples = tiny.create_random_samples(3, len(advantages))
    episodes = [
        make_episode(0, [make_turn(sample, advantage=value)]) for sample, value in zip(samples, advantages, strict=True)
    ]
    return Batch(step, [episodes[at : at + 2] for at in range(0, len(episodes), 2)])


def load_training_pipeline(model_directory, loss=None, **train):
    return load_pipeline(
        model_directory, loss=loss or Loss(), train=RLTrainConfig(**{"lr": 1e-2, "lora_rank": 0} | train)
    )


def record_calls(trainer, method):
    """A list that gains a copy of the samples of each call."""
    calls, original = [], getattr(trainer, method)

    def record_call(samples, *arguments, **options):
        calls.append([replace(sample) for sample in samples])
        return original(samples, *arguments, **options)

    setattr(trainer, method, record_call)
    return calls


def compute_stock_logprobs(model_directory, samples):
    model = tiny.load_stock_model(model_directory)
    return np.concatenate([tiny.compute_stock_logprobs(model, sample)[0].detach().numpy() for sample in samples])


def test_gradient_is_that_of_a_token_mean_which_counts_skipped_rows(tiny_model):
    batch = make_batch([1.0, 0.0, 0.0, -2.0, None, 0.5])
    with load_training_pipeline(tiny_model()) as pipeline:
        policy = pipeline.context.trainers["policy"]
        gradients, steps, passes = (
            record_gradients(policy),
            record_calls(policy, "train_step"),
            record_calls(policy, "compute_logprobs"),
        )
        update_policy(pipeline, batch)
    assert [sorted(sample.advantage for sample in samples) for samples in steps] == [[-2, 0.5, 1]]
    assert passes == []
    model = tiny.load_stock_model(tiny_model())
    turns = [turn for turn in turns_of(batch.groups) if turn.advantage is not None]
    torch.cat(
        [-turn.advantage * tiny.compute_stock_logprobs(model, turn.sample)[0] for turn in turns]
    ).mean().backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, [expected], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("mean", "ratio"),
    [
        (Aggregation.token, RatioLevel.token),
        (Aggregation.turn, RatioLevel.turn),
        (Aggregation.constant, RatioLevel.token),
    ],
)
def test_any_micro_batch_split_gives_the_same_gradient(tiny_model, mean, ratio):
    loss, rng = Loss(mean=mean, ratio=ratio, kl=0.1, entropy=0.05, correction_cap=1.1), np.random.default_rng(0)
    plain = tiny.create_random_samples(3, len(ADVANTAGES))
    weights = loss.compute_weights(np.array([len(sample.response) for sample in plain]), 16)
    with load_training_pipeline(tiny_model(), lr=0) as pipeline:
        policy = pipeline.context.trainers["policy"]
        samples = [
            PolicySample(
                sample.prompt,
                sample.response,
                sample.params,
                advantage,
                weight,
                *scores.logprobs + rng.normal(0, 0.3, (3, len(scores[0]))),
            )
            for sample, advantage, weight, scores in zip(
                plain, ADVANTAGES, weights, policy.compute_logprobs(plain), strict=True
            )
        ]
        gradients, values = record_gradients(policy), []
        for micro_tokens in (4096, 60, 1):
            get_local_worker(policy).micro_tokens = micro_tokens
            values.append(policy.train_step(samples, loss).loss)
    assert values == approx([values[0]] * 3, rel=1e-4)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2, atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("advantages", [[0.0, 0.0], [None, None]])
def test_batch_without_signal_takes_no_step(tiny_model, advantages):
    batch = make_batch(advantages)
    with load_training_pipeline(tiny_model(), weight_decay=0.1) as pipeline:
        update_policy(pipeline, batch)
        assert pipeline.context.trainers["policy"].version == 0
    assert batch.metrics == {"train/loss": 0, "train/grad_norm": 0}


def test_entropy_bonus_trains_rows_without_advantage(tiny_model):
    first, second = make_batch([0.0, 0.0, None]), make_batch([0.0, 0.0, None])
    with load_training_pipeline(tiny_model(), Loss(entropy=0.1), lr=1e-3) as pipeline:
        update_policy(pipeline, first)
        update_policy(pipeline, second)
    assert first.metrics["train/loss"] == approx(-0.1 * first.metrics["train/entropy"])
    assert second.metrics["train/entropy"] > first.metrics["train/entropy"]


def test_each_epoch_covers_the_batch_against_the_policy_from_before_the_step(tiny_model):
    batch = make_batch()
    with load_training_pipeline(tiny_model(), minibatch_size=3, epochs=2) as pipeline:
        steps, passes = (
            record_calls(pipeline.context.trainers["policy"], method) for method in ("train_step", "compute_logprobs")
        )
        update_policy(pipeline, batch)
    assert [len(samples) for samples in steps] == [2, 3, 3] * 2
    epochs = [[sample.advantage for samples in epoch for sample in samples] for epoch in (steps[:3], steps[3:])]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(ADVANTAGES) and epochs[0] != epochs[1]
    assert [sum(sample.weight * len(sample.response) for sample in samples) for samples in steps] == approx([1] * 6)
    assert [len(samples) for samples in passes] == [6]
    later = [sample for samples in steps[1:] for sample in samples]
    assert np.concatenate([sample.old_logprobs for sample in later]) == approx(
        compute_stock_logprobs(tiny_model(), later), abs=1e-4
    )
    assert batch.metrics["train/clip_fraction"] > 0


def test_order_of_mini_batches_follows_from_the_step(tiny_model):
    with load_training_pipeline(tiny_model()) as pipeline:
        steps = record_calls(pipeline.context.trainers["policy"], "train_step")
        for step in (1, 2, 1):
            update_policy(pipeline, make_batch(step=step))
    first, second, again = ([sample.advantage for sample in samples] for samples in steps)
    assert first == again != second


@pytest.mark.parametrize(("rank", "models"), [(4, ["policy"]), (0, ["policy", "reference"])])
def test_reference_stays_the_starting_model(tiny_model, rank, models):
    first, second = make_batch(), make_batch()
    with load_training_pipeline(tiny_model(), Loss(kl=0.1), lora_rank=rank) as pipeline:
        assert list(pipeline.context.trainers) == models
        update_policy(pipeline, first)
        steps = record_calls(pipeline.context.trainers["policy"], "train_step")
        update_policy(pipeline, second)
    (samples,) = steps
    assert np.concatenate([sample.ref_logprobs for sample in samples]) == approx(
        compute_stock_logprobs(tiny_model(), samples), abs=1e-4
    )
    assert first.metrics["train/kl_reference"] == approx(0, abs=1e-6)
    assert second.metrics["train/kl_reference"] > 0.01


def test_rollout_logprobs_affect_only_gap_metrics(tiny_model):
    plain, shifted = make_batch(), make_batch()
    for turn in turns_of(shifted.groups):
        turn.rollout_logprobs = compute_stock_logprobs(tiny_model(), [turn.sample]) - 0.25
    with load_training_pipeline(tiny_model(), lr=0, minibatch_size=4) as pipeline:
        update_policy(pipeline, plain)
        update_policy(pipeline, shifted)
    assert shifted.metrics.items() >= plain.metrics.items()
    gaps = shifted.metrics["train/sampler_gap"], shifted.metrics["train/sampler_gap_p99"]
    assert gaps == approx((0.25, 0.25), abs=1e-4)
    assert shifted.metrics["train/kl"] == approx(np.exp(0.25) - 1.25, abs=1e-4)


def test_end_token_that_is_also_the_pad_token_is_trained_on(tiny_model):
    sample = TrainingSample([5, 6], [7, 0], SamplingParams(end_ids=(0,)))
    with load_training_pipeline(tiny_model()) as pipeline:
        gradients = record_gradients(pipeline.context.trainers["policy"])
        update_policy(pipeline, Batch(1, [[make_episode(1, [make_turn(sample, advantage=1.0)])]]))
    model = tiny.load_stock_model(tiny_model())
    (-tiny.compute_stock_logprobs(model, sample)[0].mean()).backward()
    expected = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, [expected], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("ratio", "fraction"), [(RatioLevel.token, 0.5), (RatioLevel.turn, 0)])
def test_clip_fraction_uses_configured_ratio_level(ratio, fraction):
    sample = PolicySample([5], [6, 7], SamplingParams(), 1.0, 0.5, old_logprobs=np.array([-2.0, -2.0]))
    scores = TokenScores(np.array([-1.0, -3.0]), np.array([1.0, 2.0]))
    assert compute_policy_metrics([sample], [scores], Loss(ratio=ratio)) == {
        "train/entropy": 1.5,
        "train/clip_fraction": fraction,
    }
