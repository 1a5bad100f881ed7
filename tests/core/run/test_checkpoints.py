import json
import shutil
from pathlib import Path

import pytest

from tenfold.run import checkpoints
from tenfold.utils.errors import TenfoldError


def save_steps(run_directory, *steps):
    for step in steps:
        with checkpoints.write_checkpoint(run_directory, step, {"stage": [step]}) as directory:
            (directory / "policy").mkdir()
            (directory / "policy" / "weights").write_bytes(b"12345678")


def list_checkpoint_names(run_directory):
    return sorted(path.name for path in (run_directory / "checkpoints").iterdir())


def test_find_latest_returns_newest_and_two_are_kept(tmp_path):
    assert checkpoints.find_latest_checkpoint(tmp_path) is None
    save_steps(tmp_path, 8, 9, 10)
    checkpoint = checkpoints.find_latest_checkpoint(tmp_path)
    assert (checkpoint.step, checkpoint.state) == (10, {"stage": [10]})
    assert (checkpoint.path / "policy" / "weights").read_bytes() == b"12345678"
    assert list_checkpoint_names(tmp_path) == ["step-00000009", "step-00000010"]


def test_failed_save_keeps_existing_checkpoints(tmp_path):
    def raise_disk_full(directory):
        (directory / "half").touch()
        raise OSError("no space left")

    save_steps(tmp_path, 1, 2)
    with pytest.raises(OSError, match="no space"), checkpoints.write_checkpoint(tmp_path, 3, {}) as directory:
        raise_disk_full(directory)
    assert list_checkpoint_names(tmp_path) == ["step-00000001", "step-00000002"]


def test_partial_checkpoint_is_ignored_and_pruned(tmp_path):
    save_steps(tmp_path, 1, 7)
    (tmp_path / "checkpoints/step-00000007").rename(tmp_path / "checkpoints/.step-00000007.partial")
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 1
    save_steps(tmp_path, 2)
    assert list_checkpoint_names(tmp_path) == ["step-00000001", "step-00000002"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("policy/weights", None),
        ("policy/weights", "1234"),
        ("checkpoint.json", None),
        ("checkpoint.json", '{"format": 1, "st'),
        ("checkpoint.json", "{}"),
        ("checkpoint.json", "null"),
    ],
)
def test_damaged_checkpoint_is_skipped_with_message_and_replaced(tmp_path, name, content):
    save_steps(tmp_path, 10, 20)
    path, messages = tmp_path / "checkpoints/step-00000020" / name, []
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    assert checkpoints.find_latest_checkpoint(tmp_path, messages.append).step == 10
    assert len(messages) == 1 and "step-00000020 is damaged" in messages[0]
    save_steps(tmp_path, 15)
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 15
    save_steps(tmp_path, 20)
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 20


def test_newer_format_raises_instead_of_being_skipped(tmp_path):
    save_steps(tmp_path, 1, 2)
    (tmp_path / "checkpoints/step-00000002/checkpoint.json").write_text(
        json.dumps({"format": checkpoints.FORMAT_VERSION + 1})
    )
    with pytest.raises(TenfoldError, match="Upgrade Tenfold"):
        checkpoints.find_latest_checkpoint(tmp_path)


def test_renamed_copy_is_neither_loaded_nor_pruned(tmp_path):
    save_steps(tmp_path, 1)
    for name in ("step-00000001-copy", "step-best"):
        shutil.copytree(tmp_path / "checkpoints/step-00000001", tmp_path / "checkpoints" / name)
    save_steps(tmp_path, 2, 3, 4)
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 4
    assert list_checkpoint_names(tmp_path) == ["step-00000001-copy", "step-00000003", "step-00000004", "step-best"]


@pytest.mark.parametrize("name", ["policy/weights", "checkpoint.json"])
def test_any_flipped_bit_falls_back_to_the_previous_checkpoint(tmp_path, name):
    save_steps(tmp_path, 10, 20)
    path = tmp_path / "checkpoints/step-00000020" / name
    original = path.read_bytes()
    for index in range(len(original)):
        path.write_bytes(original[:index] + bytes([original[index] ^ (1 << index % 8)]) + original[index + 1 :])
        assert checkpoints.find_latest_checkpoint(tmp_path).step == 10, index
    path.write_bytes(original)
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 20


def test_damaged_checkpoint_does_not_displace_a_valid_one(tmp_path):
    save_steps(tmp_path, 10, 20)
    (tmp_path / "checkpoints/step-00000020/policy/weights").write_bytes(b"87654321")
    assert checkpoints.find_latest_checkpoint(tmp_path).step == 10
    save_steps(tmp_path, 25)
    assert "step-00000010" in list_checkpoint_names(tmp_path)
    save_steps(tmp_path, 30)
    assert list_checkpoint_names(tmp_path) == ["step-00000025", "step-00000030"]


def test_zeroed_header_is_detected_without_checksums(tmp_path):
    run_directory = shutil.copytree(Path(__file__).parents[2] / "stored/format-1/run", tmp_path / "run")
    checkpoint = checkpoints.find_latest_checkpoint(run_directory)
    assert checkpoint.step == 2
    with next(checkpoint.path.rglob("*.safetensors")).open("r+b") as file:
        file.write(bytes(64))
    assert checkpoints.find_latest_checkpoint(run_directory) is None
