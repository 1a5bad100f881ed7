"""`tenfold.run_experiment`, `run_study` and `load_run`, as scripts and notebooks call them."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from hydra import compose, initialize_config_dir

import command
import tenfold
from tenfold import TenfoldError
from tenfold.episode import Grade, Problem
from tenfold.tasks.base import Environment, Split, Task
from tenfold.tasks.qa import QuestionTask

ROOT = Path(__file__).parents[2]
ROWS = [{"question": f"What is {n} plus 1?", "answer": f"00{n + 1}", "points": n} for n in range(4)]
LOCAL = {"runner": "local", "runner.cpus": 1, "logger": "none"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def smoke(tiny_model):
    return {"scale": "smoke", "model.name": tiny_model(), "sampling.max_tokens": 4, **LOCAL}


def score_responses(overrides=None, **inputs):
    """Grade the answers 001, 002, wrong and wrong. This loads no model."""
    Path("responses.csv").write_text("index,response\n0,001\n1,002\n2,x\n3,x\n")
    inputs = inputs if "task" in inputs else {"dataset": ROWS} | inputs
    return tenfold.run_experiment("score", {"responses": "responses.csv", **LOCAL, **(overrides or {})}, **inputs)


@dataclass
class ConstantTask(Task):
    value: float

    def problems(self, split):
        return [Problem(str(index), None, self) for index in range(4 if split != Split.test else 2)]

    def environment(self, problem):
        return Environment([{"role": "user", "content": f"Question {problem.id}"}])

    async def grade(self, episode):
        return Grade(self.value, self.value)


def test_training_matches_the_command_line_with_files(smoke, tmp_path):
    result = tenfold.run_experiment(
        "grpo", smoke, ROWS[:3], ROWS[3:], reward=lambda completion_ids: [ids[0] % 7 for ids in completion_ids]
    )
    pd.DataFrame(ROWS[:3]).to_csv("train.csv", index=False)
    pd.DataFrame(ROWS[3:]).to_csv("test.csv", index=False)
    Path("reward.py").write_text("def f(completion_ids, **kwargs): return [ids[0] % 7 for ids in completion_ids]")
    overrides = [f"{key}={value}" for key, value in smoke.items()]
    files = ["task.path=train.csv", "task.eval_path=test.csv", "reward.path=reward.py"]
    expected_summary = command.run_in_process(tmp_path / "cli", "experiment=grpo", *overrides, *files)
    assert result.summary["score"] == expected_summary["score"]
    for key in ("train/reward", "train/grad_norm"):
        values = [row[key] for row in result.metrics[1:]]
        assert values == [row[key] for row in command.read_metrics(tmp_path / "cli")[1:]] and all(values)
    assert (result.model_dir / "adapter_config.json").is_file()
    assert tenfold.load_run(result.run_dir) == result


@pytest.mark.parametrize(
    "convert",
    [
        list,
        iter,
        pd.DataFrame,
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([3, 2, 1, 0]),
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        lambda rows: datasets.Dataset.from_dict({"n": range(4)}).with_transform(
            lambda batch: {key: [rows[n][key] for n in batch["n"]] for key in rows[0]}
        ),
        lambda rows: [row | {"points": np.int64(row["points"])} for row in rows],
    ],
    ids=["list", "iterator", "frame", "dataset", "selected", "formatted", "streamed", "transformed", "numpy"],
)
def test_dataset_cells_reach_the_reward_unchanged(convert):
    received = []
    score_responses(
        dataset=convert(ROWS), reward=lambda answer, points: received.extend(zip(answer, points, strict=True)) or points
    )
    assert received == [("001", 0), ("002", 1), ("003", 2), ("004", 3)]


def test_repeated_call_reuses_the_run_until_an_input_changes():
    namespace = {"__name__": "__main__", "SCALE": 1}
    exec("def get_scale(): return SCALE\ndef reward(points): return [get_scale() * n for n in points]", namespace)
    first = score_responses(reward=namespace["reward"])
    assert score_responses(reward=namespace["reward"]) == first and first.summary["score"] == 1.5
    namespace["SCALE"] = 2
    assert score_responses(reward=namespace["reward"]).summary["score"] == 3
    exec("def get_scale(): return 4", namespace)
    assert score_responses(reward=namespace["reward"]).summary["score"] == 6
    changed_rows = [row | {"points": 1} for row in ROWS]
    assert score_responses(reward=namespace["reward"], dataset=changed_rows).summary["score"] == 4


def test_file_that_a_reward_reads_is_an_input():
    def read_reward(points):
        return [float(Path("value.txt").read_text())] * len(points)

    for value in (1, 2):
        Path("value.txt").write_text(str(value))
        assert score_responses(reward=read_reward).summary["score"] == value


def test_reward_with_unpicklable_state_is_never_reused():
    lock = threading.Lock()
    results = [score_responses(reward=lambda points: [float(lock.locked())] * len(points))]
    with lock:
        results.append(score_responses(reward=lambda points: [float(lock.locked())] * len(points)))
    assert [result.summary["score"] for result in results] == [0, 1]


def test_lambdas_in_a_list_get_separate_weights_and_metrics():
    result = score_responses({"reward.weights": [1, 10]}, reward=[lambda points: points, lambda points: [1] * 4])
    assert result.summary["score"] == 11.5
    assert next(result.iterate_samples())["metrics"] == {"rewards/lambda": 0, "rewards/lambda_2": 1}


def test_task_object_trains_and_its_fields_are_fingerprinted(smoke):
    results = [tenfold.run_experiment("grpo", smoke, task=ConstantTask(value)) for value in (0.25, 0.75, 0.25)]
    assert [result.summary["score"] for result in results] == [0.25, 0.75, 0.25]
    assert results[0].run_dir == results[2].run_dir != results[1].run_dir


def test_task_object_rereads_a_changed_file():
    task = QuestionTask(path="questions.csv")
    for rows, expected_score in ((ROWS, 0.5), ([row | {"answer": "001"} for row in ROWS], 0.25)):
        pd.DataFrame(rows).to_csv("questions.csv", index=False)
        task.problems(Split.all)  # fills its cache
        assert score_responses(task=task).summary["score"] == expected_score


def call_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def call_in_running_loop(function):
    async def run_cell():
        return function()

    return asyncio.run(run_cell())


CALLERS = [lambda function: function(), call_in_thread, call_in_running_loop]


@pytest.mark.parametrize("call", CALLERS, ids=["script", "thread", "notebook"])
def test_reward_runs_in_the_calling_thread(call):
    def run_experiment():
        thread_ids = set()
        score_responses(reward=lambda points: thread_ids.add(threading.get_ident()) or points)
        return thread_ids == {threading.get_ident()}

    assert call(run_experiment)


@pytest.mark.parametrize("call", CALLERS, ids=["script", "thread", "notebook"])
def test_hanging_reward_times_out(call):
    def hang_on_first_row(points):
        while 0 in points:
            time.sleep(0.01)
        return points

    result = call(lambda: score_responses({"reward.timeout_seconds": 0.3}, reward=hang_on_first_row))
    assert (result.summary["score"], result.summary["unscored"]) == (2, 0.25)


@pytest.mark.parametrize("call", [CALLERS[0], call_in_running_loop], ids=["script", "notebook"])
def test_keyboard_interrupt_propagates_and_leaves_a_failed_run(call):
    def interrupt(points):
        raise KeyboardInterrupt

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        call(lambda: score_responses({"run_dir": "run"}, reward=interrupt))
    assert (tenfold.load_run("run").status, tenfold.load_run("run").summary) == ("failed", {})
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == handlers


def test_call_inside_another_hydra_program_leaves_it_working(tmp_path):
    (tmp_path / "config.yaml").write_text("name: mine")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert score_responses().summary["score"] == 0.5
        assert compose("config") == {"name": "mine"}


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"overrides": {"task.pth": "x"}}, "no key 'task.pth'. Did you mean 'path'"),
        ({"overrides": {"seed": "one"}}, "seed: Value 'one'"),
        ({"overrides": {"reward.path": print}}, "reward="),
        ({"dataset": []}, "dataset has no rows"),
        ({"dataset": {"question": ["One?"]}}, "list of rows"),
        ({"dataset": [ROWS[0], 3]}, r"dataset\[1\] is a int"),
        ({"dataset": [ROWS[0] | {"points": object()}]}, r"dataset\[0\] cannot be stored"),
        ({"reward": "reward.py"}, "reward.path"),
        ({"reward": lambda points: sys.exit(3)}, "SystemExit"),
        ({"task": ConstantTask}, "Task object"),
        ({"tools": [print]}, "not available"),
    ],
)
def test_invalid_input_raises_and_names_the_cause(inputs, message):
    with pytest.raises(TenfoldError, match=message):
        score_responses(**inputs)


def test_load_run_reads_a_released_run_without_changing_it(tmp_path):
    directory = shutil.copytree(ROOT / "tests/stored/format-1/run", tmp_path / "run")
    contents = {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    result = tenfold.load_run(directory)
    assert result.summary == command.read_summary(directory) and result.model_dir == directory / "final"
    assert [row["step"] for row in result.metrics] == list(range(result.summary["steps"] + 1))
    assert contents == {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    with pytest.raises(TenfoldError, match="not a run directory"):
        tenfold.load_run(tmp_path)


def test_study_from_an_unguarded_script_sends_its_lambda_to_the_jobs():
    Path("responses.csv").write_text("index,response\n0,a\n1,b\n2,c\n3,d\n")
    Path("study.yaml").write_text(
        "overrides: [experiment=score, responses=responses.csv]\nbaseline: plain\n"
        "arms: {plain: {}, doubled: {overrides: ['reward.weights=[2]']}}"
    )
    Path("script.py").write_text(
        f"import tenfold\nbonus = 1\nresult = tenfold.run_study('study.yaml', {LOCAL | {'seed': [5]}}, {ROWS}, "
        "reward=lambda points: [n + bonus for n in points])\n"
        "print({arm: [(r.config['seed'], r.summary['score']) for r in runs] for arm, runs in result.runs.items()})"
    )
    output = subprocess.check_output([sys.executable, "script.py"], text=True)
    assert output.splitlines()[-1] == "{'plain': [(5, 2.5)], 'doubled': [(5, 5.0)]}"
    assert not list(Path("outputs").rglob("*.pickle"))


def test_example_runs_twice_in_one_process_on_the_default_runner(tiny_model):
    script = f"""if True:
        import asyncio, runpy, sys, threading

        def run_example(steps):
            sys.argv[1:] = ["model.name={tiny_model()}", "logger=none", f"train.steps={{steps}}"]
            runpy.run_path("{ROOT}/examples/own_data_and_reward.py")

        async def run_cell():
            run_example(2)

        thread = threading.Thread(target=run_example, args=[1])
        thread.start()
        thread.join()
        asyncio.run(run_cell())
    """
    output = subprocess.check_output([sys.executable, "-c", script], text=True, env=os.environ)
    assert output.count("Held-out reward") == 2 and "Resuming after step 1" in output
