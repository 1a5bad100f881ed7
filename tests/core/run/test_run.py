"""A run opens on any thread, repeatedly, and leaves no global state behind."""

import asyncio
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import command
from data_files import make_rows, write_jsonl
from tenfold.run.directory import DirectoryChoice, read_record
from tenfold.run.fingerprint import Fingerprint
from tenfold.run.inputs import open_with_input_tracking
from tenfold.run.run import Run
from tenfold.run.tracking import LoggerConfig, WandbMode
from tenfold.utils import opened_files
from tenfold.utils.errors import StoppedError
from tenfold.utils.hung_threads import DaemonThreadExecutor
from tenfold.utils.timeouts import call_with_timeout, stop_watchdog


@contextmanager
def open_run(directory):
    run = Run(DirectoryChoice(directory), LoggerConfig(WandbMode.disabled), quiet=True)
    with open_with_input_tracking(run, {"experiment": "demo", "seed": 0}, Fingerprint({}, {}, ""), 0):
        run.stop_on_sigterm()
        yield run


def get_global_state():
    logger = logging.getLogger("tenfold")
    return {
        "signal_handlers": [signal.getsignal(signal_number) for signal_number in (signal.SIGTERM, signal.SIGVTALRM)],
        "timer": signal.getitimer(signal.ITIMER_VIRTUAL),
        "logging": (list(logger.handlers), logger.propagate),
        "environment": dict(os.environ),
        "input_trackers": list(opened_files._trackers),
    }


@pytest.mark.parametrize("is_main_thread", [True, False])
@pytest.mark.parametrize("status", ["finished", "failed"])
def test_closing_run_restores_global_state(tmp_path, is_main_thread, status):
    def execute_run(directory):
        threads_before = set(threading.enumerate())
        with suppress(KeyError), open_run(directory):
            asyncio.run(call_with_timeout(dict, 5, "key"))
            if status == "failed":
                raise KeyError
        assert set(threading.enumerate()) <= threads_before

    stop_watchdog()  # other tests make calls outside a run
    expected = get_global_state()
    for directory in (tmp_path / "first", tmp_path / "second"):
        if is_main_thread:
            execute_run(directory)
        else:
            with ThreadPoolExecutor() as executor:
                executor.submit(execute_run, directory).result()
        assert read_record(directory)["status"] == status
        assert get_global_state() == expected


def test_sigterm_requests_stop_while_run_is_open(tmp_path):
    with pytest.raises(StoppedError), open_run(tmp_path) as run:
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)
        run.raise_if_stop_requested()


def test_concurrent_runs_keep_logs_and_inputs_separate(tmp_path):
    barrier, expected_state = threading.Barrier(2, timeout=30), get_global_state()

    def execute_run(name):
        (tmp_path / f"{name}.png").touch()
        with open_run(tmp_path / name):
            barrier.wait()
            logging.getLogger("tenfold.tasks").warning(name)
            opened_files.record_input_file(tmp_path / f"{name}.png")
            barrier.wait()

    with ThreadPoolExecutor() as executor:
        list(executor.map(execute_run, ["first", "second"]))
    for name in ("first", "second"):
        assert (tmp_path / name / "log.txt").read_text() == f"{name}\n"
        input_paths = read_record(tmp_path / name)["fingerprint"]["opened_files"]
        assert [Path(path).name for path in input_paths] == [f"{name}.png"]
    assert get_global_state() == expected_state


HANGING_REWARD = """
def score(completions, answer, **kwargs):
    while "1" in answer:
        pass
    return [1.0] * len(completions)
"""


def test_job_off_main_thread_times_out_hanging_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(HANGING_REWARD)
    write_jsonl(Path("rows.jsonl"), make_rows(range(4)))
    write_jsonl(Path("responses.jsonl"), [{"response": "0"}] * 4)
    overrides = ["experiment=score", "responses=responses.jsonl", "task.path=rows.jsonl", "reward.path=reward.py"]
    future = DaemonThreadExecutor().submit(command.run_in_process, "run", *overrides, "reward.timeout_seconds=0.2")
    summary = future.result(timeout=120)
    assert (summary["score"], summary["unscored"]) == (1, 0.25)
    assert "reward.timeout_seconds=0.2" in Path("run/log.txt").read_text()
