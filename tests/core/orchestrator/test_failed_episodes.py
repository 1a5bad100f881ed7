"""Rewards and environments that raise or hang, in training, evaluation and scoring."""

import asyncio
import json
import signal
import sys
import time
from dataclasses import dataclass
from textwrap import dedent, indent

import pytest
import torch

import command
from endpoint import MockEndpoint, make_completion_response
from tenfold.config import register
from tenfold.episode import Grade, Problem
from tenfold.evaluation.summary import format_summary
from tenfold.run import checkpoints
from tenfold.tasks.base import Environment, Feedback, Task
from tenfold.tasks.environment_calls import read_first_prompt
from tenfold.utils.errors import TenfoldError


class FaultyEnvironment(Environment):
    def __init__(self, fault):
        self.fault = fault
        self.trigger_fault("create")
        super().__init__([{"role": "user", "content": "Guess."}], choices=["0", "1"])

    def trigger_fault(self, operation):
        if self.fault == operation:
            raise ConnectionError(f"simulator failed in {operation}")

    async def start(self):
        self.trigger_fault("start")
        return Feedback(done=False)

    async def step(self, reply):
        self.trigger_fault("step")
        time.sleep(60 * (self.fault == "block"))
        await asyncio.sleep(60 * (self.fault == "wait"))
        return Feedback(reward=float("nan" if self.fault == "nan" else reply == "1"))

    def close(self):
        self.trigger_fault("close")


@dataclass
class FaultyTask(Task):
    faults: str = ""  # one per problem, separated by underscores

    def problems(self, split):
        return [Problem(str(index), fault, self) for index, fault in enumerate(self.faults.split("_"))]

    def environment(self, problem):
        return FaultyEnvironment(problem.data)

    async def grade(self, episode):
        if episode.problem.data == "grade":
            raise KeyError("grader failed")
        return Grade(episode.turns[-1].reward, episode.turns[-1].reward)


register("task", "faulty", FaultyTask)


@pytest.fixture
def write_reward(tmp_path, monkeypatch):
    """Write a TRL reward from a body that scores one completion, and a file of questions. Return the overrides."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)

    def write(body, row_count=4):
        source = "import os, time\ndef _score(text, index, step):\n" + indent(dedent(body), "    ")
        source += "\ndef reward(completions, index, trainer_state, **kwargs):\n"
        source += "    return [_score(*pair, trainer_state.global_step) for pair in zip(completions, index)]\n"
        (tmp_path / "reward.py").write_text(source)
        rows = [
            {"question": f"Q{index}?", "answer": "1", "index": index, "response": "1"} for index in range(row_count)
        ]
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        return ["task=qa", "task.path=rows.json", "reward.path=reward.py"]

    return write


@pytest.fixture
def training(tiny_model):
    model = [f"model.name={tiny_model()}", "model.precision=fp32", "sampling.max_tokens=3", "eval.every=0"]
    return ["experiment=grpo", "scale=smoke", *model, "train.prompts=4", "train.group_size=2", "train.save_every=100"]


SCORE = ["experiment=score", "responses=rows.json"]
VARIED_REWARD = "return sum(text.encode()) % 7"


@pytest.mark.parametrize("fault", ["1 / 0", "exit(3)", "time.sleep(60)", "float('inf')", "'text'"])
def test_score_leaves_only_the_failed_episode_unscored(write_reward, tmp_path, fault):
    overrides = write_reward(f"return {fault} if index == 2 else 1")
    summary = command.run_in_process("run", *SCORE, *overrides, "reward.timeout_seconds=0.2")
    assert (summary["score"], summary["n"], summary["unscored"], summary["truncated"]) == (1, 3, 0.25, 0)
    assert summary["metrics"]["reward_error"] == 0.25
    assert "Problem 2: The reward reward failed" in (tmp_path / "run/log.txt").read_text()


def test_adjacent_failures_do_not_stop_a_working_reward(write_reward):
    overrides = write_reward("return 1 / (not 10 <= index < 90)", row_count=100)
    assert command.run_in_process("run", *SCORE, *overrides)["unscored"] == 0.8


def test_reward_outage_stops_scoring_and_resume_repeats_the_failed_problems(write_reward, tmp_path):
    body = """
        if index == 130 and not os.path.exists("repaired"):
            open("down", "w").close()
        if os.path.exists("down") and not os.path.exists("repaired"):
            raise ConnectionError("server is down")
        return 1
    """
    overrides = write_reward(body, row_count=150)
    with pytest.raises(TenfoldError, match="ConnectionError: server is down"):
        command.run_in_process("run", *SCORE, *overrides)
    (tmp_path / "repaired").touch()
    summary = command.run_in_process("run", *SCORE, *overrides)
    assert (summary["n"], summary["unscored"]) == (150, 0)


def test_resume_repeats_an_evaluation_that_scored_nothing(write_reward, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "made-up-for-this-test")
    overrides = write_reward("assert os.path.exists('repaired'), os.environ['JUDGE_KEY']\nreturn 1")
    with pytest.raises(TenfoldError, match=r"None of the evaluated.*AssertionError: HIDDEN \(line 3 of"):
        command.run_in_process("run", *SCORE, *overrides)
    (tmp_path / "repaired").touch()
    assert command.run_in_process("run", *SCORE, *overrides)["n"] == 4
    assert "made-up" not in (tmp_path / "run/log.txt").read_text()


def test_training_continues_past_a_failed_problem_and_a_failed_step(write_reward, training):
    overrides = write_reward(f"assert index != 2 and step != 1\n{VARIED_REWARD}")
    command.run_in_process("run", *training, *overrides, "task.test_share=0", "train.steps=3")
    assert [row["train/unscored"] for row in command.read_metrics("run")] == [0.25, 1, 0.25]
    assert [row["train/grad_norm"] > 0 for row in command.read_metrics("run")] == [True, False, True]


@pytest.mark.parametrize("step_count", [4, 8])
def test_persistent_failure_saves_the_last_scored_step(write_reward, training, tmp_path, step_count):
    overrides = write_reward(f"assert step < 2 or os.path.exists('repaired'), 'out of credit'\n{VARIED_REWARD}")
    overrides += [*training, f"train.steps={step_count}", "train.save_every=3"]
    with pytest.raises(TenfoldError, match=r"No episode of steps 3 to .*out of credit"):
        command.run_in_process("run", *overrides)
    assert checkpoints.find_latest_checkpoint(tmp_path / "run").step == 2
    (tmp_path / "repaired").touch()
    command.run_in_process("run", *overrides)
    command.run_in_process("unbroken", *overrides)
    assert command.read_metrics("run") == command.read_metrics("unbroken")
    torch.testing.assert_close(
        command.load_final_weights("run"), command.load_final_weights("unbroken"), atol=0, rtol=0
    )


@pytest.mark.parametrize("step_count", [1, 1000])
def test_reward_that_never_scores_is_an_error(write_reward, training, tmp_path, step_count):
    with pytest.raises(TenfoldError, match="returned no score"):
        command.run_in_process("run", *training, *write_reward("return None"), f"train.steps={step_count}")
    assert not (tmp_path / "run/final").exists()


def test_sigterm_interrupts_a_hung_reward_and_saves(write_reward, training, tmp_path):
    overrides = write_reward(f"if step == 2:\n    open('hung', 'w').close()\n    time.sleep(600)\n{VARIED_REWARD}")
    arguments = [*training, *overrides, "train.steps=5", "runner=local", "runner.cpus=1", "logger=none", "run_dir=run"]
    with command.Command(arguments) as running:
        running.wait_for((tmp_path / "hung").exists)
        running.process.send_signal(signal.SIGTERM)
        assert running.process.wait(60) == 143
    assert checkpoints.find_latest_checkpoint(tmp_path / "run").step == 2


def test_environment_failures_are_unscored_in_training_and_evaluation(training, tmp_path):
    faults = "task.faults=create_start_step_close_block_wait_nan_grade_none_none"
    overrides = ["task=faulty", faults, "task.timeout_seconds=0.2", "train.prompts=10", "train.steps=1"]
    summary = command.run_in_process(tmp_path, *training, *overrides, "eval.every=1", "eval.problems=null")
    step = command.read_metrics(tmp_path)[1]
    assert (step["train/unscored"], step["train/environment_error"], step["train/reward_error"]) == (0.8, 0.7, 0.1)
    assert (summary["unscored"], summary["n"]) == (0.8, 2)
    assert "timed out after task.timeout_seconds=0.2" in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize(("fault", "problem_count"), [("start", 4), ("step", 100), ("wait", 20)])
def test_environment_that_always_fails_stops_with_the_cause(training, tmp_path, fault, problem_count):
    faults = "_".join([fault] * problem_count)
    overrides = ["task=faulty", f"task.faults={faults}", "task.timeout_seconds=0.2", f"train.prompts={problem_count}"]
    with pytest.raises(TenfoldError, match=f"simulator failed in {fault}|task.timeout_seconds=0.2"):
        command.run_in_process(tmp_path, *training, *overrides, "train.steps=100")


@pytest.mark.parametrize(("fault", "expected"), [("create", []), ("none", [{"role": "user", "content": "Guess."}])])
def test_first_prompt_is_empty_if_the_environment_cannot_be_created(fault, expected):
    assert read_first_prompt(Problem("0", fault, FaultyTask())) == expected


def test_evaluation_prints_and_stores_truncated_and_unscored(write_reward, tmp_path):
    responses = {
        "Q0?": make_completion_response("1", "length"),
        "Q1?": make_completion_response("", "content_filter", tokens=0),
    }
    with MockEndpoint(
        lambda request: responses.get(request["messages"][-1]["content"], make_completion_response("1"))
    ) as endpoint:
        overrides = ["sampler=openai", f"sampler.base_url={endpoint.url}", *write_reward("return 1")]
        summary = command.run_in_process("run", "experiment=eval", *overrides)
    assert (summary["truncated"], summary["unscored"], len(endpoint.requests)) == (0.25, 0.25, 4)
    assert "truncated: 25.0% of the episodes\nunscored: 25.0% of the episodes" in format_summary(summary)
    assert "eval/truncated 0.250  eval/unscored 0.250" in (tmp_path / "run/log.txt").read_text()
    assert "Truncated" in command.render_report("run")


@pytest.mark.parametrize("key", ["task.timeout_seconds", "reward.timeout_seconds"])
def test_timeout_must_be_positive(write_reward, key):
    with pytest.raises(TenfoldError, match=f"{key} must be above 0"):
        command.run_in_process("run", *SCORE, *write_reward("return 1"), f"{key}=0")
