import asyncio
import json
import re

import numpy as np
import pytest
import torch
from pytest import approx

import tiny
from episode_builders import create_pipeline, get_advantages, load_pipeline, make_episode, make_turn, record_gradients
from scripted import attach_scripted_sampler
from tenfold.agents.judge import Judge
from tenfold.episode import Batch
from tenfold.orchestrator.update import update_policy
from tenfold.rl.config import RLTrainConfig
from tenfold.rl.estimators import GRPO
from tenfold.rl.loss import Aggregation, Loss
from tenfold_cpo.baselines import DPOAdvantage, RFTAdvantage
from tenfold_cpo.reward import ComparativeReward, SampleWiseReward, compute_length_penalty


def run_judged_group(stage, scores, lengths):
    """Each reply's text is a score, which the scripted judge returns. Return the batch and the judge's call count."""

    def generate_verdict(messages):
        entries = re.findall(r"<entry (\d)>(.*?)<", messages[1]["content"])
        if entries:
            return json.dumps(
                {"analysis": "", "entries": [{"id": int(n), "rank": 1, "score": float(s)} for n, s in entries]}
            )
        return json.dumps({"reasons": "", "score": float(re.search("<reply>(.*?)<", messages[1]["content"])[1])})

    batch = Batch(1, [[make_episode(None) for _ in scores]])
    for episode, score, length in zip(batch.episodes, scores, lengths, strict=True):
        episode.turns[0].text, episode.turns[0].tokens = str(score), length
    pipeline = create_pipeline(reward=stage(judge=Judge("x")), estimator=GRPO(ddof=0))
    attach_scripted_sampler(pipeline.reward.judge, generate_verdict)
    asyncio.run(pipeline.reward(batch))
    pipeline.advantage(batch)
    return batch, len(pipeline.reward.judge.sampler.prompts)


@pytest.mark.parametrize(("stage", "calls"), [(ComparativeReward, 1), (SampleWiseReward, 4)])
def test_rewards_and_advantages_match_worked_example(stage, calls):
    batch, call_count = run_judged_group(stage, [0.8, 0.6, 0.9, 0.3], [50, 68, 98, 128])
    assert [episode.reward for episode in batch.episodes] == approx([0.8, 0.6, 0.4, 0])
    assert get_advantages(batch.episodes) == approx([1.183212, 0.507091, -0.169030, -1.521273], abs=1e-6)
    assert call_count == calls
    assert compute_length_penalty(129, 128, 60) == -1


def test_advantages_match_paper_figure_with_population_std():
    batch, _ = run_judged_group(ComparativeReward, [0.5, 0.51, 0.5], [1] * 3)
    assert get_advantages(batch.episodes) == approx([-0.707107, 1.414214, -0.707107], abs=1e-3)


def test_failed_verdict_leaves_episodes_unscored():
    batch, _ = run_judged_group(ComparativeReward, [0.2, 7, 0.4], [1] * 3)
    assert (get_advantages(batch.episodes), batch.metrics["judge/dropped_groups"]) == ([None] * 3, 1)
    assert get_advantages(run_judged_group(SampleWiseReward, [0.2, 7, 0.4], [1] * 3)[0].episodes) == [
        approx(-1, abs=1e-4),
        None,
        approx(1, abs=1e-4),
    ]


def test_rft_trains_only_on_best_reply():
    batch = Batch(1, [[make_episode(reward) for reward in (0.2, 0.7, None)]])
    create_pipeline(advantage=RFTAdvantage()).advantage(batch)
    assert get_advantages(batch.episodes) == [None, 1, None]


def test_dpo_gradient_matches_autograd(tiny_model, tmp_path):
    def make_batch(seed):
        samples = iter(tiny.create_random_samples(seed))
        return Batch(
            1,
            [
                [make_episode(reward, [make_turn(next(samples))]) for reward in group]
                for group in ([1, 3, 2], [5, 4], [1, 1])
            ],
        )

    settings = {"advantage": DPOAdvantage(), "loss": Loss(mean=Aggregation.constant, length=1)}
    with load_pipeline(tiny_model(), train=RLTrainConfig(lr=1e-2, lora_rank=0), **settings) as pipeline:
        gradients = record_gradients(pipeline.context.trainers["policy"])
        for batch in (make_batch(0), make_batch(1)):
            pipeline.context.trainers["policy"].export_model(tmp_path)
            pipeline.advantage(batch)
            update_policy(pipeline, batch)
    policy, reference = tiny.load_stock_model(tmp_path), tiny.load_stock_model(tiny_model())

    def compute_log_ratio(episode):
        return (
            tiny.compute_stock_logprobs(policy, episode.turns[0].sample)[0]
            - tiny.compute_stock_logprobs(reference, episode.turns[0].sample)[0]
        ).sum()

    first, second, _ = batch.groups
    margins = torch.stack(
        [
            compute_log_ratio(first[1]) - compute_log_ratio(first[0]),
            compute_log_ratio(second[0]) - compute_log_ratio(second[1]),
        ]
    )
    loss = -torch.nn.functional.logsigmoid(0.1 * margins).mean()
    loss.backward()
    assert batch.metrics["dpo/loss"] == approx(loss.item(), abs=1e-5) != np.log(2)
    torch.testing.assert_close(
        gradients[1], {name: weight.grad for name, weight in policy.named_parameters()}, atol=1e-5, rtol=1e-3
    )
