import json
import shutil
from dataclasses import asdict, replace

import pytest

from tenfold.run import checkpoints
from tenfold.run.directory import DirectoryChoice, ResumeMode, choose_run_directory
from tenfold.run.fingerprint import Fingerprint
from tenfold.utils.errors import TenfoldError

ORIGINAL = Fingerprint({"train.lr": 1, "task.path": "a.csv"}, {"task.path": "old"}, "old")
CHANGED = {
    "train.lr: 1 -> 2": replace(ORIGINAL, settings=ORIGINAL.settings | {"train.lr": 2}),
    "the contents of a.csv (task.path)": replace(ORIGINAL, files={"task.path": "new"}),
    "the source code": replace(ORIGINAL, source="new"),
}
NEW_SOURCE = CHANGED["the source code"]


@pytest.fixture
def base_path(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def second_path(tmp_path):
    return tmp_path / "run-2"


def make_run(path, status="finished", steps=10, checkpoint_step=None, fingerprint=ORIGINAL):
    path.mkdir()
    record = {"format": 1, "status": status, "steps": steps, "fingerprint": asdict(fingerprint)}
    (path / "run.json").write_text(json.dumps(record))
    if status == "finished":
        checkpoint_step = steps
        (path / "summary.json").write_text("{}")
    (path / "metrics.jsonl").write_text('{"step": 1}\n' if checkpoint_step else "")
    if checkpoint_step:
        with checkpoints.write_checkpoint(path, checkpoint_step, {}):
            pass


def test_missing_directory_or_one_with_unrelated_files_is_used(base_path):
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path)
    base_path.mkdir()
    (base_path / "questions.csv").touch()
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path)


@pytest.mark.parametrize("status", ["running", "failed"])
@pytest.mark.parametrize("steps", [4, 10, 20])
def test_unfinished_run_resumes(base_path, status, steps):
    make_run(base_path, status, checkpoint_step=4)
    assert choose_run_directory(base_path, ORIGINAL, steps, ResumeMode.auto) == DirectoryChoice(base_path)


def test_finished_run_is_reused_or_extended_but_not_shortened(base_path, second_path):
    make_run(base_path)
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path, finished=True)
    assert choose_run_directory(base_path, ORIGINAL, 20, ResumeMode.auto) == DirectoryChoice(base_path)
    assert (
        choose_run_directory(base_path, ORIGINAL, 5, ResumeMode.auto)
        == choose_run_directory(base_path, ORIGINAL, 5, ResumeMode.force)
        == DirectoryChoice(second_path)
    )
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.never) == DirectoryChoice(second_path)


def test_finished_run_is_preferred_to_later_extendable_run(base_path, second_path):
    make_run(base_path, steps=10)
    make_run(second_path, steps=5)
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path, finished=True)
    assert choose_run_directory(base_path, ORIGINAL, 5, ResumeMode.auto) == DirectoryChoice(second_path, finished=True)


def test_interrupted_repeat_resumes(base_path, second_path):
    make_run(base_path)
    make_run(second_path, "failed", checkpoint_step=2)
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(second_path)


@pytest.mark.parametrize("change", CHANGED)
def test_changed_finished_run_gets_new_directory(base_path, second_path, change):
    make_run(base_path)
    for steps, resume in [(10, ResumeMode.auto), (20, ResumeMode.auto), (10, ResumeMode.force)]:
        assert choose_run_directory(base_path, CHANGED[change], steps, resume) == DirectoryChoice(second_path)
    assert choose_run_directory(base_path, CHANGED[change], 20, ResumeMode.force) == DirectoryChoice(
        base_path, ignored_changes=(change,)
    )


@pytest.mark.parametrize("change", CHANGED)
def test_changed_unfinished_run_raises_and_suggests_force(base_path, second_path, change):
    make_run(base_path, "running", checkpoint_step=4)
    with pytest.raises(TenfoldError, match="resume=force") as error_info:
        choose_run_directory(base_path, CHANGED[change], 10, ResumeMode.auto)
    assert change in str(error_info.value)
    assert choose_run_directory(base_path, CHANGED[change], 10, ResumeMode.force) == DirectoryChoice(
        base_path, ignored_changes=(change,)
    )
    assert choose_run_directory(base_path, CHANGED[change], 10, ResumeMode.never) == DirectoryChoice(second_path)


def test_reverting_change_finds_original_run(base_path, second_path):
    make_run(base_path)
    make_run(second_path, "running", checkpoint_step=4, fingerprint=NEW_SOURCE)
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path, finished=True)


def test_run_without_results_is_overwritten(base_path):
    make_run(base_path, "failed")
    assert choose_run_directory(base_path, NEW_SOURCE, 10, ResumeMode.auto) == DirectoryChoice(base_path)


@pytest.mark.parametrize("resume", [ResumeMode.auto, ResumeMode.force])
def test_force_is_not_suggested_for_steps_below_checkpoint(base_path, resume):
    make_run(base_path, "failed", checkpoint_step=6)
    with pytest.raises(TenfoldError, match=r"checkpoint is at step 6\nRaise train\.steps") as error_info:
        choose_run_directory(base_path, ORIGINAL, 5, resume)
    assert "force" not in str(error_info.value).splitlines()[-1]


def test_finished_run_with_missing_files_is_not_overwritten(base_path, second_path):
    make_run(base_path)
    shutil.rmtree(base_path / "checkpoints")
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(base_path, finished=True)
    assert choose_run_directory(base_path, ORIGINAL, 20, ResumeMode.force) == DirectoryChoice(second_path)
    (base_path / "summary.json").unlink()
    assert choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto) == DirectoryChoice(second_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("metrics.jsonl", "", "is not a run, but contains metrics.jsonl"),
        ("run.json", "{", "not a valid run record"),
        ("run.json", "[]", "not a valid run record"),
        ("run.json", '{"format": 1}', "not a valid run record"),
        ("run.json", '{"format": 99}', "has format 99.*Upgrade"),
    ],
)
def test_foreign_or_invalid_files_are_rejected(base_path, name, text, message):
    base_path.mkdir()
    (base_path / name).write_text(text)
    with pytest.raises(TenfoldError, match=message):
        choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto)


def test_file_path_is_rejected(base_path):
    base_path.touch()
    with pytest.raises(TenfoldError, match="is a file"):
        choose_run_directory(base_path, ORIGINAL, 10, ResumeMode.auto)
