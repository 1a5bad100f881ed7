import json
import re

import pytest

import command
from tenfold.launch import compose
from tenfold.orchestrator import update
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_rl_plus.demo.chains import Chains

TRACES = {"used": "<think>\nso</think>right", "wrong": "</think>other", "too_long": "x" * 99, "missing": None}


@pytest.fixture
def train(tmp_path, tiny_model):
    def run_training(traces, *overrides):
        rows = [{"question": name, "answer": "right", "solution": trace} for name, trace in traces.items()]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = [f"task.{key}={tmp_path}/rows.jsonl" for key in ("path", "eval_path")]
        base_overrides = ["experiment=rl_plus", "scale=smoke", f"model.name={tiny_model()}", "task.validation_share=0"]
        return command.run_in_process(tmp_path / "run", *base_overrides, *files, "logger.transcripts=99", *overrides)

    return run_training


def test_only_valid_trace_replaces_sample_and_is_excluded_from_metrics(train, tmp_path, monkeypatch):
    samples, compute_policy_metrics = [], update.compute_policy_metrics
    monkeypatch.setattr(
        update,
        "compute_policy_metrics",
        lambda batch_samples, *rest: samples.extend(batch_samples) or compute_policy_metrics(batch_samples, *rest),
    )
    summary = train(TRACES, "train.prompts=4", "train.steps=1", 'task.prefill="<think>\n"')
    episodes = command.read_transcripts(tmp_path / "run")
    (expert,) = [row for row in episodes if row.get("sampled") is False]
    assert (expert["split"], expert["turns"][0]["response"]) == ("train", "so</think>right")
    group = [row["turns"][0]["advantage"] for row in episodes if (row["split"], row["problem"]) == ("train", "0")]
    assert group == [0.75, -0.25, -0.25, -0.25]
    assert sum(row["split"] == "train" for row in episodes) == 16

    (trace,) = [row for row in samples if row.source == "expert"]
    assert trace.response[-1] == 0 and len(trace.response) == len("so</think>right") + 1
    assert trace.old_logprobs.max() < -1  # computed by the trainer, not zero-filled

    step = command.read_metrics(tmp_path / "run")[1]
    assert [step[f"train/traces_{name}"] for name in TRACES] == [0.25] * 4
    assert step["train/score"] == summary["score"] == 0
    assert not command.find_unlogged_panel_metrics(tmp_path / "run")


def test_task_without_usable_traces_is_rejected(train):
    with pytest.raises(TenfoldError, match="worked solutions"):
        train({"Which?": None})
    with pytest.raises(TenfoldError, match=r"2 are longer than sampling\.max_tokens"):
        train({"Which?": "x" * 99})


def test_chain_solution_steps_are_correct():
    for problem in Chains(operations=4, count=200).problems(Split.all):
        steps = re.findall(r"(.*) = (\d+)", problem.data.solution)
        assert len(steps) == 4 and all(eval(left) == int(right) for left, right in steps)
        assert [str(eval(problem.data.question[8:-1]))] == problem.data.answers == [steps[-1][1]]


def test_paper_benchmarks_use_training_prompt():
    task = compose.build_experiment(compose.compose_config(["experiment=rl_plus", "scale=paper"])).task
    assert list(task.members) == ["aime24", "aime25", "amc", "math500", "minerva", "olympiadbench"]
    assert len({(member.system, member.prefill) for member in [*task.members.values(), *task.trained.values()]}) == 1
