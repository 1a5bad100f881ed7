"""W&B through its real client: offline files read back, and online against a fake server on the loopback interface."""

import json
import os
import struct
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from command import make_tiny_oprl_overrides, read_metrics, read_summary, run
from tenfold.run.directory import read_record
from tenfold.run.panels import get_panel_metrics, parse_panel_sections
from tenfold.utils.files import read_jsonl
from wandb_server import WandbServer

API_KEY = "c0ffee" * 6 + "c0ff"
# A run without a model, which logs each line of its input as [step, metrics] and fails on any other line.
SCRIPTED_RUN = """
import json, sys
from pathlib import Path
from tenfold.run.directory import DirectoryChoice
from tenfold.run.fingerprint import Fingerprint
from tenfold.run.run import Run
from tenfold.run.tracking import LoggerConfig, WandbMode

run = Run(DirectoryChoice(Path(sys.argv[1])), LoggerConfig(WandbMode(sys.argv[2]), timeout_seconds=float(sys.argv[3])))
with run.open({"experiment": "scripted", "seed": 0}, Fingerprint({}, {}, ""), 0):
    for line in sys.stdin:
        run.log_metrics(*json.loads(line))
    run.write_summary({"score": 1.0})
"""


def read_wandb_file(path):
    """W&B's log is in LevelDB's format: blocks of 32 KiB, holding records in one or more fragments."""
    data, offset, pending, records = path.read_bytes(), len(b":W&B..."), b"", []
    while offset + 7 <= len(data):
        if (block_remainder := -offset % 2**15) < 7:
            offset += block_remainder
        _, length, kind = struct.unpack_from("<IHB", data, offset)
        pending += data[offset + 7 : offset + 7 + length]
        offset += 7 + length
        if kind in (1, 4):  # a complete record, or the last fragment
            records.append(Record.FromString(pending))
            pending = b""
    return records


def read_newest_log(directory):
    return read_wandb_file(next((directory / "wandb/latest-run").glob("*.wandb")))


def filter_records(records, kind):
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def parse_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def get_history(records):
    return [parse_items(row.item) for row in filter_records(records, "history")]


def merge_by_step(rows):
    """Merge the rows of each step, without W&B's internal keys."""
    steps = {}
    for row in rows:
        if metrics := {key: value for key, value in row.items() if "/" in key}:
            steps.setdefault(row["step"], {"step": row["step"]}).update(metrics)
    return list(steps.values())


def find_files_with_key(directory):
    return [path for path in directory.rglob("*") if path.is_file() and API_KEY.encode() in path.read_bytes()]


@pytest.fixture
def server():
    with WandbServer() as server:
        yield server


@pytest.fixture
def environment(server, tmp_path):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    return inherited | server.get_environment(tmp_path) | {"WANDB_API_KEY": API_KEY, "NETRC": str(tmp_path / "netrc")}


@pytest.fixture
def scripted_run(environment, tmp_path):
    """A context manager that starts a run in `tmp_path/run`, and yields a function that sends it a line."""

    @contextmanager
    def start_run(mode="auto", timeout_seconds=30, status=0):
        command = [sys.executable, "-c", SCRIPTED_RUN, tmp_path / "run", mode, str(timeout_seconds)]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, text=True) as process:
            try:
                yield lambda *line: print(json.dumps(line), file=process.stdin, flush=True)
                process.communicate(timeout=90)
            finally:
                process.kill()
        assert process.returncode == status

    return start_run


@pytest.fixture(scope="module")
def offline_run(tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("offline")
    arguments = make_tiny_oprl_overrides(
        tiny_model(), directory / "run", "logger=offline", "runner=local", "train.steps=3"
    )
    with WandbServer() as server:
        run(arguments, environment=server.get_environment(directory) | {"WANDB_API_KEY": API_KEY})
    assert not server.runs
    return directory / "run"


def test_offline_log_contains_config_metrics_and_summary(offline_run):
    records = read_newest_log(offline_run)
    (start,) = filter_records(records, "run")
    assert start.run_id == read_record(offline_run)["id"]
    assert parse_items(start.config.update).items() >= yaml.safe_load((offline_run / "config.yaml").read_text()).items()
    assert merge_by_step(get_history(records)) == list(read_jsonl(offline_run / "metrics.jsonl"))
    assert [(metric.glob_name, metric.step_metric) for metric in filter_records(records, "metric")] == [("*", "step")]
    final = parse_items(item for update in filter_records(records, "summary") for item in update.update)
    assert final["score"] == read_summary(offline_run)["score"]
    assert [end.exit_code for end in filter_records(records, "exit")] == [0]


def test_offline_log_contains_transcripts(offline_run):
    (row,) = [row for row in get_history(read_newest_log(offline_run)) if "transcripts.path" in row]
    table = json.loads((offline_run / "wandb/latest-run/files" / row["transcripts.path"]).read_text())
    samples = list(read_jsonl(offline_run / "samples.jsonl"))
    assert len(table["data"]) == len(samples) > 0
    for cells, sample in zip(table["data"], samples, strict=True):
        table_row = dict(zip(table["columns"], cells, strict=True))
        assert (table_row["problem"], table_row["score"]) == (sample["problem"], sample["score"])
        assert table_row["transcript"].endswith(f"assistant: {sample['turns'][-1]['response']}")


def test_every_panel_metric_is_logged(offline_run):
    panel_metrics = get_panel_metrics(
        parse_panel_sections(yaml.safe_load((offline_run / "config.yaml").read_text())["panels"])
    )
    assert {"prm/loss", "train/entropy"} <= panel_metrics
    assert not panel_metrics - {name for row in get_history(read_newest_log(offline_run)) for name in row}


def test_offline_run_does_not_store_api_key(offline_run):
    assert not find_files_with_key(offline_run)


def test_resumed_run_keeps_id_and_sends_missing_rows(scripted_run, server, tmp_path):
    with scripted_run(status=1) as log:
        log(1, {"train/loss": 0.1})
        log(2, {"train/loss": 0.2})
        log("a failure")
    (remote,) = server.runs.values()
    assert remote.exit_code == 1
    with scripted_run("disabled") as log:  # these never reach W&B, as after a kill
        log(2, {"eval/score": 0.5})
        log(3, {"train/loss": 0.3})
    with scripted_run() as log:
        log(4, {"train/loss": 0.4})
    assert list(server.runs) == [read_record(tmp_path / "run")["id"]]
    assert remote.exit_code == 0
    assert merge_by_step(remote.history) == read_metrics(tmp_path / "run")
    assert [row["step"] for row in remote.history if "train/loss" in row] == [1, 2, 3, 4]
    assert not find_files_with_key(tmp_path / "run")


def test_newest_offline_log_has_every_step_without_login(scripted_run, server, environment, tmp_path):
    del environment["WANDB_API_KEY"]
    with scripted_run(status=1) as log:
        log(1, {"train/loss": 0.1})
        log("a failure")
    first = read_newest_log(tmp_path / "run")
    with scripted_run() as log:
        log(2, {"train/loss": 0.2})
    second = read_newest_log(tmp_path / "run")
    assert not server.runs
    assert [filter_records(records, "exit")[0].exit_code for records in (first, second)] == [1, 0]
    assert filter_records(first, "run")[0].run_id == filter_records(second, "run")[0].run_id
    assert [row["step"] for row in get_history(second)] == [1, 2]


def run_logged_sync_command(directory, environment):
    sync_command = (directory / "log.txt").read_text().split("`")[-2].split()
    assert sync_command[:2] == ["wandb", "sync"]
    subprocess.run([sys.executable, "-m", *sync_command], env=environment, check=True, timeout=90, cwd=directory.parent)


def test_outage_at_start_loses_no_metrics(scripted_run, server, environment, tmp_path):
    server.stop()
    with scripted_run(timeout_seconds=1) as log:
        log(1, {"train/loss": 0.1})
    assert read_record(tmp_path / "run")["status"] == "finished"
    assert not find_files_with_key(tmp_path / "run")
    server.start()
    run_logged_sync_command(tmp_path / "run", environment)
    (remote,) = server.runs.values()
    assert merge_by_step(remote.history) == [{"step": 1, "train/loss": 0.1}]


def test_outage_during_run_loses_no_metrics(scripted_run, server, environment, tmp_path):
    with scripted_run(timeout_seconds=3) as log:
        log(1, {"train/loss": 0.1})
        server.wait_until(lambda: any(remote.history for remote in server.runs.values()))
        server.stop()
        log(2, {"train/loss": 0.2})
    assert read_record(tmp_path / "run")["status"] == "finished"
    (remote,) = server.runs.values()
    assert len(remote.history) == 1
    server.start()
    run_logged_sync_command(tmp_path / "run", environment)
    assert merge_by_step(remote.history) == read_metrics(tmp_path / "run")
    assert remote.exit_code == 0


def test_login_in_netrc_is_used(scripted_run, server, environment):
    del environment["WANDB_API_KEY"]
    Path(environment["NETRC"]).write_text(f"machine 127.0.0.1:{server.port} login user password {API_KEY}\n")
    with scripted_run() as log:
        log(1, {"train/loss": 0.1})
    assert [remote.exit_code for remote in server.runs.values()] == [0]


IN_PROCESS_RUNS = """
import os, psutil, wandb
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tenfold.run.directory import DirectoryChoice
from tenfold.run.fingerprint import Fingerprint
from tenfold.run.run import Run
from tenfold.run.tracking import LoggerConfig

def execute_run(name):
    run = Run(DirectoryChoice(Path(name)), LoggerConfig())
    with run.open({"experiment": "scripted", "seed": 0}, Fingerprint({}, {}, ""), 0):
        run.log_metrics(1, {"train/loss": 0.1})
        run.write_summary({"score": 1.0})

environment = dict(os.environ)
with ThreadPoolExecutor() as executor:
    for names in (["first"], ["second", "third"]):
        list(executor.map(execute_run, names))
        assert dict(os.environ) == environment and wandb.run is None
        assert not [child for child in psutil.Process().children() if "wandb" in child.name()]

with wandb.init() as caller_run:
    execute_run("nested")
    assert wandb.run is caller_run
    caller_run.log({"step": 1, "train/loss": 0.1})
"""


def test_in_process_runs_release_wandb_and_keep_run_of_caller(server, environment, tmp_path):
    subprocess.run([sys.executable, "-c", IN_PROCESS_RUNS], env=environment, cwd=tmp_path, check=True, timeout=180)
    results = [(remote.exit_code, merge_by_step(remote.history)) for remote in server.runs.values()]
    assert results == [(0, [{"step": 1, "train/loss": 0.1}])] * 5
