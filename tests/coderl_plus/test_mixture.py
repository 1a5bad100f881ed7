import asyncio
import json
from types import SimpleNamespace

import numpy as np
import pytest

import command
from tenfold.episode import Batch
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold.tasks.replay import replay_episode
from tenfold.utils.errors import TenfoldError
from tenfold_coderl_plus.probe import build_example, compute_layer_errors
from tenfold_coderl_plus.records import ExecutionRecord


def prepare_experiment(*overrides):
    experiment = compose.build_experiment(compose.compose_config(["experiment=coderl_plus", *overrides]))
    experiment.prepare()
    experiment.problems.context.sampler = SimpleNamespace(count_prompt_tokens=lambda messages: len(str(messages)) // 4)
    return experiment


def observe_programs(experiment, *programs):
    problem = experiment.task.problems(Split.train)[0]
    episodes = [asyncio.run(replay_episode(problem, [program or problem.data.solution])) for program in programs]
    asyncio.run(experiment.reward.grade(episodes, 0))
    experiment.problems.observe(batch := Batch(1, [episodes]))
    return batch.metrics


def get_sampled_outputs(experiment, step=2):
    return sorted(
        int(problem.data.output) for problem in experiment.problems(step) if isinstance(problem.data, ExecutionRecord)
    )


def test_record_collection_applies_each_filter():
    dropped = [
        None,
        "print(1000)  # the same output",
        "1 / 0",
        "pass",
        "print(5)" + " or 0" * 100,
        "print(6) #" + "x" * 5000,
    ]
    experiment = prepare_experiment()
    assert observe_programs(experiment, "print(1000)", *dropped)["records/harvested"] == 1
    assert experiment.problems.buffer[0].program == "n = int(input())\nprint(1000)"
    assert (
        observe_programs(prepare_experiment("problems.failed_only=false"), "print(1000)", *dropped)["records/harvested"]
        == 2
    )


def test_batch_has_no_alignment_problems_until_buffer_is_large_enough():
    experiment = prepare_experiment("train.prompts=128")
    experiment.problems.buffer += [ExecutionRecord("", "", str(n), {}) for n in range(50)]
    assert (len(experiment.problems(1)), get_sampled_outputs(experiment)) == (128, [])
    experiment.problems.buffer.append(ExecutionRecord("", "", "50", {}))
    assert (len(experiment.problems(1)), get_sampled_outputs(experiment)) == (128, list(range(51)))


def test_recent_sampling_backfills_older_records_and_survives_checkpoint():
    experiment = prepare_experiment()
    observe_programs(experiment, *(f"print({n})" for n in range(1000, 1006)))
    observe_programs(experiment, "print(2000)")
    observe_programs(experiment, "pass")
    assert get_sampled_outputs(experiment) == [1003, 1004, 1005, 2000]
    resumed = prepare_experiment()
    resumed.problems.restore(json.loads(json.dumps(experiment.problems.state())))
    assert [problem.data for problem in resumed.problems(5) if problem.id[0] == "a"] == [
        problem.data for problem in experiment.problems(5) if problem.id[0] == "a"
    ]
    resumed.problems.draw = "random"
    assert len({output for step in range(1, 20) for output in get_sampled_outputs(resumed, step)}) == 7


def test_task_without_stdin_programs_is_rejected():
    with pytest.raises(TenfoldError, match="standard input"):
        prepare_experiment("task=arithmetic")


@pytest.mark.parametrize(
    ("overrides", "first_fraction"), [(["estimator=rloo"], 0), (["problems.offline_steps=1"], 0.4)]
)
def test_run_trains_on_collected_records(tiny_model, tmp_path, overrides, first_fraction):
    # Whatever the random model writes follows a closed block, which prints the test's input and so fails.
    prefill = 'task.prefill="```python\nn = input()\nprint(n * 9)\n```\n"'
    settings = ["experiment=coderl_plus", "scale=smoke", f"model.name={tiny_model()}", "train.prompts=5", prefill]
    command.run_in_process(tmp_path, *settings, "train.group_size=2", "sampling.max_tokens=4", *overrides)
    assert [row["records/batch_share"] for row in command.read_metrics(tmp_path)[1:]] == pytest.approx(
        [first_fraction, 0.4]
    )
    assert first_fraction or not command.find_unlogged_panel_metrics(tmp_path)


def test_probe_locates_variable_at_last_assignment():
    example = build_example(
        ExecutionRecord("é = 1\ntotal = 2\né, total = 3, total + 1\ns = 'a'", "", "", {"total": 3, "s": "a"})
    )
    ((offset, value),) = example.values.items()
    assert (example.text[: offset + 1].rpartition("\n")[2], value) == ("é, total", 3)


def test_probe_error_is_low_only_in_informative_layer():
    rng = np.random.default_rng(0)
    states, values = rng.normal(size=(200, 2, 8)), rng.uniform(0, 50, 200)
    states[:, 1, 3] = values
    uninformative, informative = compute_layer_errors(states, values, np.arange(200) < 40, 0)
    assert informative["probe/mse"] < 0.01 * informative["probe/mse_of_mean"]
    assert min(uninformative["probe/mse"], informative["probe/mse_shuffled"]) > 0.7 * informative["probe/mse_of_mean"]


def test_probe_logs_one_row_per_layer(tiny_model, tmp_path):
    command.run_in_process(tmp_path, "experiment=probe", f"model.name={tiny_model()}", "programs=60")
    assert [row["step"] for row in command.read_metrics(tmp_path)] == [0, 1, 2]
    assert not command.find_unlogged_panel_metrics(tmp_path)
