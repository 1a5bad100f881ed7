"""Running the real `tenfold` command on a tiny model, and reading what it leaves."""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import yaml
from safetensors.torch import load_file

from tenfold.launch import compose
from tenfold.launch.job import Job
from tenfold.report import write_report
from tenfold.run.panels import get_panel_metrics, parse_panel_sections
from tenfold.utils.files import read_jsonl


def make_tiny_oprl_overrides(model, run_dir, *overrides):
    """Levels of one move, so that a random model both wins and loses and the reward model has pairs."""
    return [
        "experiment=oprl", "scale=smoke", f"model.name={model}", f"run_dir={run_dir}", "model.precision=fp32",
        "logger=none", "task.max_moves=1", "task.turns=3", "train.steps=6", "train.save_every=2", "train.lr=1e-3",
        "eval.every=2", *overrides,
    ]  # fmt: skip


class Command:
    """A process, and through a mark in the environment all that it starts, even after it has died."""

    def __init__(self, arguments, environment=None, prefix=()):
        self.mark = uuid.uuid4().hex
        # Ray overwrites the environment that /proc shows when it names a process, unless told not to.
        environment = os.environ | {"TEST_MARK": self.mark, "SPT_NOENV": "1"} | (environment or {})
        command = [*prefix, sys.executable, "-m", "tenfold", *map(str, arguments)]
        self.process = subprocess.Popen(
            command,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
        )
        self.seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()
        self.process.stdout.close()

    def list_processes(self):
        with suppress(psutil.Error):
            self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))
        self.seen |= {
            p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == self.mark
        }
        alive = []
        for process in self.seen:
            with suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive

    def wait_for(self, condition, seconds=240, pause=0.01):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, self.process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(pause)

    def interrupt(self):
        """As a terminal does on Ctrl-C."""
        os.killpg(self.process.pid, signal.SIGINT)

    def finish(self, status=0):
        output = self.process.communicate(timeout=400)[0]
        assert self.process.returncode == status, output
        return output

    def assert_no_processes_remain(self):
        deadline = time.monotonic() + 20
        while (left := self.list_processes()) and time.monotonic() < deadline:
            time.sleep(0.2)
        assert not left, [process.cmdline() for process in left]


def run(arguments, **options):
    with Command(arguments, **options) as command:
        output = command.finish()
        command.assert_no_processes_remain()
    return output


def run_in_process(run_dir, *overrides):
    """In this process, without Ray or W&B. Returns the summary."""
    job = Job(
        compose.compose_config(["runner=local", "runner.cpus=1", "logger=none", f"run_dir={run_dir}", *overrides])
    )
    if "stages_dir" in job.config:
        job.config.stages_dir = str(Path(run_dir).parent / "stages")
    job.execute(job.choose_directory())
    return read_summary(run_dir)


def render_report(directory):
    return write_report([Path(directory)]).path.read_text()


def read_transcripts(directory):
    return list(read_jsonl(Path(directory) / "samples.jsonl"))


def find_unlogged_panel_metrics(directory):
    panels = yaml.safe_load((Path(directory) / "config.yaml").read_text())["panels"]
    logged = {name for row in read_jsonl(Path(directory) / "metrics.jsonl") for name in row}
    return get_panel_metrics(parse_panel_sections(panels)) - logged


def read_metrics(directory):
    """Without the times."""
    rows = read_jsonl(Path(directory) / "metrics.jsonl")
    return [{name: value for name, value in row.items() if not name.startswith("time/")} for row in rows]


def read_summary(directory):
    return json.loads((Path(directory) / "summary.json").read_text())


def load_final_weights(directory):
    files = (Path(directory) / "final").glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}
