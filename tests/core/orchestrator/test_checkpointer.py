"""Background checkpoints of real trainers, against the files of a synchronous save."""

import errno
import threading
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.ray_runner import RayRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.modeling import background_write
from tenfold.orchestrator import checkpointer as checkpointer_module
from tenfold.orchestrator.checkpointer import Checkpointer
from tenfold.run.checkpoints import find_latest_checkpoint
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import WeightedSample
from tenfold.types.sampling import SamplingParams
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils.errors import TenfoldError


def create_trainer(placement, model_directory):
    return TrainWorkerGroup(placement, ModelConfig(model_directory, Precision.fp32), TrainConfig(lr=0.01, lora_rank=0))


def train_step(trainer):
    trainer.train_step([WeightedSample([5], [6], SamplingParams(), 1.0)], sum_weighted_logprobs)


def read_tensor_files(directory):
    """safetensors writes the keys of its metadata in random order, so a header is compared as sorted bytes."""
    files = {}
    for path in directory.iterdir():
        content = path.read_bytes()
        header_end = 8 + int.from_bytes(content[:8], "little")
        files[path.name] = (sorted(content[:header_end]), content[header_end:])
    assert files
    return files


@pytest.fixture(scope="module")
def trainer(tiny_model):
    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        yield create_trainer(placement, tiny_model())


@pytest.fixture
def may_write(monkeypatch):
    """An event that the workers' writes wait for."""
    event, write_files = threading.Event(), background_write._SnapshotWriter.write_files
    monkeypatch.setattr(
        background_write._SnapshotWriter, "write_files", lambda writer: event.wait(60) and write_files(writer)
    )
    yield event
    event.set()


def test_checkpoint_holds_the_state_at_save_while_training_continues(trainer, tmp_path, may_write):
    train_step(trainer)
    trainer.save_checkpoint(tmp_path / "expected")
    state = {"indices": [1]}
    with Checkpointer(tmp_path, {"policy": trainer}) as checkpointer:
        checkpointer.save(1, state)
        train_step(trainer)
        state["indices"].append(2)
        checkpointer.raise_if_failed()
        assert (checkpointer.saved_step, find_latest_checkpoint(tmp_path)) == (0, None)
        may_write.set()
    checkpoint = find_latest_checkpoint(tmp_path)
    assert (checkpointer.saved_step, checkpoint.step, checkpoint.state) == (1, 1, {"indices": [1]})
    assert read_tensor_files(checkpoint.path / "policy") == read_tensor_files(tmp_path / "expected")


def test_next_save_and_an_error_wait_for_the_pending_checkpoint(trainer, tmp_path, may_write):
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, {"policy": trainer}) as checkpointer:
        checkpointer.save(1, {})
        threading.Timer(0.05, may_write.set).start()
        checkpointer.save(2, {})
        assert (tmp_path / "checkpoints/step-00000001").exists()
        raise ZeroDivisionError
    assert find_latest_checkpoint(tmp_path).step == 2


@pytest.mark.parametrize("is_polled", [False, True])
def test_write_error_names_its_cause_and_keeps_the_previous_checkpoint(trainer, tmp_path, monkeypatch, is_polled):
    def raise_disk_full(writer):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        pytest.raises(TenfoldError, match=r"step-00000002.*No space left on device"),
        Checkpointer(tmp_path, {"policy": trainer}) as checkpointer,
    ):
        checkpointer.save(1, {})
        checkpointer.wait_until_saved()
        monkeypatch.setattr(background_write._SnapshotWriter, "write_files", raise_disk_full)
        checkpointer.save(2, {})
        deadline = time.monotonic() + 30
        while is_polled:
            checkpointer.raise_if_failed()
            assert time.monotonic() < deadline
            time.sleep(0.01)
    assert checkpointer.saved_step == 1
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


def test_write_is_synchronous_without_memory_for_a_snapshot(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr(background_write, "get_available_memory", lambda device: 1000)
    monkeypatch.setattr(background_write, "_copy_to_host", None)
    trainer.save_checkpoint(tmp_path / "expected")
    with Checkpointer(tmp_path, {"policy": trainer}) as checkpointer:
        checkpointer.save(1, {})
        train_step(trainer)
    actual = read_tensor_files(find_latest_checkpoint(tmp_path).path / "policy")
    assert actual == read_tensor_files(tmp_path / "expected")


def test_failed_run_does_not_wait_for_a_blocked_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpointer_module, "POLL_TIMEOUT_SECONDS", 0.01)
    blocked_write = SimpleNamespace(call=lambda select: Future())
    trainers = {"policy": SimpleNamespace(start_checkpoint=lambda directory: [blocked_write])}
    with pytest.raises(ZeroDivisionError), Checkpointer(tmp_path, trainers) as checkpointer:
        checkpointer.save(1, {})
        raise ZeroDivisionError
    assert not list((tmp_path / "checkpoints").iterdir())


@pytest.mark.slow
def test_sharded_checkpoint_equals_a_synchronous_one(tiny_model, tmp_path):
    with RayRunner(workers=2, cpus=1, gpus=0).reserve_resources({}) as start_workers, start_workers() as placement:
        trainer = create_trainer(placement, tiny_model())
        train_step(trainer)
        trainer.save_checkpoint(tmp_path / "expected")
        with Checkpointer(tmp_path, {"policy": trainer}) as checkpointer:
            checkpointer.save(1, {})
            train_step(trainer)
    expected = read_tensor_files(tmp_path / "expected")
    assert len(expected) == 2 and read_tensor_files(find_latest_checkpoint(tmp_path).path / "policy") == expected
