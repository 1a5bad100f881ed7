"""The combinations and the code of docs/extending.md, as they stand there."""

import os
import re
import tomllib
from pathlib import Path

import pytest

import command
from tenfold.utils.errors import TenfoldError

GUIDE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
RELEASED_GUIDE = (Path(__file__).parent / "stored/format-1/extending.md").read_text()
MOTIVATION, TRACES, JUDGED_TREE = (override.split() for override in re.findall(r"\| `(experiment=.*)` \|", GUIDE))


@pytest.fixture
def run_combination(tiny_model, tmp_path):
    def run_combination(overrides, *more):
        overrides = [override.replace("JUDGE", tiny_model()) for override in overrides]
        same = ["scale=smoke", f"model.name={tiny_model()}", "train.steps=1", "eval.every=0", "logger.transcripts=99"]
        command.run_in_process(tmp_path, *overrides, *same, *more)
        return command.read_metrics(tmp_path)[-1], command.read_transcripts(tmp_path)

    return run_combination


@pytest.mark.parametrize("rollout", ["independent", "tree_search"])
def test_motivation_with_step_credit(run_combination, rollout):
    step, episodes = run_combination(MOTIVATION, "task.max_moves=1", "task.turns=2", f"rollout={rollout}")
    assert step["prm/pairs"] > 0
    assert all("+10 if it is solved" in row["turns"][0]["shown"][0]["content"] for row in episodes)


def test_expert_traces_with_execution_alignment(run_combination):
    step, episodes = run_combination(TRACES, "sampling.max_tokens=64")
    assert step["train/traces_used"] > 0 and "records/harvested" in step and step["train/grad_norm"] > 0
    assert {row["score"] for row in episodes if row.get("sampled") is False} == {1}


def test_group_judge_with_a_search_tree(run_combination):
    step, _ = run_combination(JUDGED_TREE, "reward.judge.reading=probabilities", "reward.limit=null")
    assert step["train/tree_nodes"] == 6 and step["judge/spread"] > 0 and step["train/grad_norm"] > 0


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("experiment=oprl rollout=rl_plus loss=rl_plus", "worked solutions"),
        ("experiment=oprl problems=coderl_plus", "needs a code task"),
        ("experiment=oprl rollout=mid_conversation", "needs a role-play task"),
        ("experiment=oprl reward=comparative", "needs a judge"),
        ("experiment=cpo advantage=dpo", "loss.mean=constant"),
    ],
)
def test_combination_that_cannot_work_is_refused(run_combination, overrides, reason):
    with pytest.raises(TenfoldError, match=reason):
        run_combination(overrides.split())


def extract_files(guide):
    return tuple(re.findall(r"^`(mine/.*)`\n```\w+\n((?s:.*?))```", guide, re.MULTILINE))


@pytest.mark.parametrize("file_list", list(dict.fromkeys(map(extract_files, [RELEASED_GUIDE, GUIDE]))))
def test_current_and_released_guide_packages_train(tiny_model, tmp_path, file_list):
    files = dict(file_list)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    # What installing it would write, without changing this environment.
    ((name, module),) = tomllib.loads(files["mine/pyproject.toml"])["project"]["entry-points"]["tenfold.papers"].items()
    (installed := tmp_path / "mine/tenfold_mine-0.1.0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: tenfold-mine\nVersion: 0.1.0\n")
    (installed / "entry_points.txt").write_text(f"[tenfold.papers]\n{name} = {module}\n")
    arguments = ["experiment=mine", f"model.name={tiny_model()}", "runner=local", "logger=none", "train.steps=2"]
    path = os.pathsep.join([str(tmp_path / "mine"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command.run([*arguments, "advantage.blame=0", f"run_dir={tmp_path}/run"], environment={"PYTHONPATH": path})
    trained = [
        turn["advantage"]
        for row in command.read_transcripts(tmp_path / "run")
        if row["split"] == "train"
        for turn in row["turns"]
    ]
    assert min(trained) == 0 < max(trained) and command.read_metrics(tmp_path / "run")[1]["mine/blamed_turns"] > 0
