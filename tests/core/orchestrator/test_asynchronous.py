"""`train.max_staleness`: bounded staleness, overlap, and resumption."""

import asyncio
from collections import Counter
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import command
import tenfold
import tiny
from episode_builders import create_pipeline, load_pipeline
from tenfold.distributed.base import Placement
from tenfold.episode import Grade, Problem, turns_of
from tenfold.launch import compose
from tenfold.orchestrator import loop
from tenfold.rl.config import RLTrainConfig
from tenfold.rl.problems import Problems
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Environment, Feedback, Split, Task
from tenfold.types.samples import WeightedSample
from tenfold.types.training import sum_weighted_logprobs
from tenfold.utils.errors import TenfoldError

PROMPTS, STEPS = 2, 6


class ToolEnvironment(Environment):
    def __init__(self, problem):
        super().__init__([{"role": "user", "content": f"Problem {problem.id}"}])
        self.problem = problem

    async def step(self, reply):
        await self.problem.task.call_tool(self.problem)
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Again."}]
        return Feedback(done=len(self.messages) > 3)


@dataclass
class ToolTask(Task):
    """Two turns. One epoch is the whole run."""

    def problems(self, split):
        return [Problem(f"{split}-{n}", None, self) for n in range(PROMPTS * STEPS if split == Split.train else 1)]

    def environment(self, problem):
        return ToolEnvironment(problem)

    async def call_tool(self, problem):
        await asyncio.sleep(0)

    async def grade(self, episode):
        return Grade(0, episode.turns[0].sample.response[0] % 5)


@pytest.fixture
def train(tiny_model, tmp_path, monkeypatch):
    """Runs a task asynchronously. `train.batches` lists the batches in the order of their updates."""
    monkeypatch.chdir(tmp_path)
    update_policy = loop.update_policy

    def train(task, overrides=None):
        settings = {
            "model.name": tiny_model(), "runner": "local", "runner.cpus": 1, "logger": "none", "run_dir": "run",
            "resume": "force", "sampling.max_tokens": 4, "eval.every": 0, "train.max_staleness": 2,
            "train": {"steps": STEPS, "prompts": PROMPTS, "group_size": 2, "save_every": 1, "lr": 0.01},
        }  # fmt: skip
        return tenfold.run_experiment("grpo", settings | (overrides or {}), task=task)

    train.batches = []
    monkeypatch.setattr(loop, "update_policy", lambda *args: update_policy(*args) or train.batches.append(args[1]))
    return train


def count_trained_groups(batches):
    return Counter(group[0].problem.id for batch in batches for group in batch.groups)


def test_slow_episode_blocks_no_other_and_is_trained_within_the_bound(train):
    started_ids = set()

    class SlowTask(ToolTask):
        async def call_tool(self, problem):
            if problem.id.startswith("test"):
                return
            is_first = not started_ids
            started_ids.add(problem.id)
            while is_first and len(started_ids) < 3 * PROMPTS:  # a synchronous run would never get past this
                await asyncio.sleep(0.01)

    result = train(SlowTask(timeout_seconds=30), {"eval.every": 3})
    assert count_trained_groups(train.batches) == {f"train-{n}": 1 for n in range(PROMPTS * STEPS)}
    assert all(len(episode.turns) == 2 for batch in train.batches for episode in batch.episodes)
    for batch, row in zip(train.batches, result.metrics[1:], strict=True):
        staleness = batch.step - 1 - np.concatenate([turn.policy_versions for turn in turns_of(batch.groups)])
        assert staleness.min() >= 0 and staleness.max() == row["train/staleness_max"] <= 2
    assert max(row["train/staleness_max"] for row in result.metrics[1:]) == 2
    assert result.summary["cost"]["tokens"] == sum(turn.tokens for b in train.batches for turn in turns_of(b.groups))


def test_resume_trains_on_each_problem_once(train, tmp_path):
    class StoppingTask(ToolTask):
        async def call_tool(self, problem):
            if len(train.batches) == 1:
                (tmp_path / "run/stop").touch()

    with pytest.raises(TenfoldError, match="Stopped"):
        train(StoppingTask())
    assert 1 < len(train.batches) < STEPS
    train(ToolTask())
    assert count_trained_groups(train.batches) == {f"train-{n}": 1 for n in range(PROMPTS * STEPS)}
    assert [row["step"] for row in command.read_metrics(tmp_path / "run")] == list(range(1, STEPS + 1))


def test_completion_that_spans_an_update_has_each_versions_logprobs(tiny_model, tmp_path):
    with load_pipeline(tiny_model(), train=RLTrainConfig(lr=0.05, lora_rank=0)) as pipeline:
        policy, sampler = pipeline.context.trainers["policy"], pipeline.sampler
        sampler.is_asynchronous = True
        sampler.start(pipeline.config.model, Placement([]), policy)

        def generate(length):
            sampling = SamplingConfig(min_tokens=length, max_tokens=length)
            return asyncio.create_task(sampler.generate_turn([{"role": "user", "content": "Go."}], sampling, length))

        async def sample_across_update():
            async with sampler.generation_session():
                long_turn, short_turn = generate(200), await generate(40)
            policy.train_step([WeightedSample(**vars(short_turn.sample), weight=1.0)], sum_weighted_logprobs)
            sampler.policy_version = 1
            async with sampler.generation_session():
                return await long_turn

        turn = asyncio.run(sample_across_update())
        policy.export_model(tmp_path)
    with torch.no_grad():
        old, new = (
            tiny.compute_stock_logprobs(tiny.load_stock_model(directory), turn.sample)[0].numpy()
            for directory in (tiny_model(), tmp_path)
        )
    assert set(turn.policy_versions) == {0, 1} and np.abs(old - new).mean() > 0.1
    np.testing.assert_allclose(turn.rollout_logprobs, np.where(turn.policy_versions, new, old), atol=1e-3)


@pytest.mark.parametrize(
    ("overrides", "expected_cap"),
    [
        ("", None),
        ("train.max_staleness=1", 2),
        ("sampler=vllm", 2),
        ("sampler=vllm loss.correction_cap=null", None),
        ("experiment=rl_plus scale=paper", 2),
    ],
)
def test_importance_correction_is_on_when_sampling_is_off_policy(overrides, expected_cap):
    assert compose.compose_config(["experiment=grpo", *overrides.split()]).loss.correction_cap == expected_cap


def test_stage_with_state_refuses_staleness_unless_it_opts_in():
    @dataclass
    class Curriculum(Problems):
        def state(self):
            return {"cursor": 0}

    pipeline = create_pipeline(problems=Curriculum(), task=SimpleNamespace())
    pipeline.check_stages()
    pipeline.config.train = replace(pipeline.config.train, max_staleness=1)
    with pytest.raises(TenfoldError, match=r"Curriculum needs synchronous training: set train\.max_staleness=0"):
        pipeline.check_stages()
