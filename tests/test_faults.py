"""Every paper's experiment under each fault. Whatever happens, the same command must end with the unbroken result."""

import errno
import functools
import json
import random
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import command
from command import Command
from endpoint import MockEndpoint, make_agent_overrides, make_completion_response, make_logprobs_response
from tenfold.utils import files
from tenfold.utils.errors import TenfoldError

TINY, RL = "model.name=TINY model.precision=fp32", "train.steps=4 eval.every=2"
FAILING_PROGRAM = 'task.prefill="```python\nn=input()\nprint(n*9)\n```\n"'  # gives CodeRL+ records
PAPERS = {
    "oprl": f"{TINY} {RL} task.max_moves=1 task.turns=3",
    "merf": f"{TINY} {RL} sampling.max_tokens=80",
    "rl_plus": f"{TINY} {RL} sampling.max_tokens=64",
    "coderl_plus": f"{TINY} {RL} train.prompts=5 train.group_size=2 sampling.max_tokens=4 {FAILING_PROGRAM}",
    "cpo": f"{TINY} {RL} task.partner.model=TINY",
    "reposearch_r1": f"{TINY} {RL} train.prompts=2 rollout.iterations=4",
    "selective_w2sg": f"{TINY} weak.model.name=TINY stages_dir=STAGES",
    "saber": "pretrain.steps=12 stages_dir=STAGES",
    "format_adapter": f"{TINY} stages_dir=STAGES",
    "inspectcoder": f"{TINY} eval.temperature=1 eval.problems=4 sampling.max_tokens=4",
}
# Saber's checkpoints are those of its small model's stage, which are removed once that is complete.
WITH_CHECKPOINTS = [name for name in PAPERS if name not in ("saber", "format_adapter", "inspectcoder")]


def parametrize_papers(names=PAPERS, quick=()):
    marked = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("paper", marked)


class Case:
    """One experiment in a separate directory."""

    def __init__(self, paper, model, directory, *more):
        self.directory, self.run = directory, directory / "run"
        paper_keys = [
            key.replace("TINY", model).replace("STAGES", f"{directory}/stages") for key in PAPERS[paper].split(" ")
        ]
        self.keys = [f"experiment={paper}", "scale=smoke", *paper_keys, *more]
        self.arguments = [*self.keys, "logger=none", "runner.cpus=1", f"run_dir={self.run}"]

    def finish(self, *more):
        if not (self.run / "run.json").exists() or self.record["status"] != "finished":
            command.run_in_process(self.run, *self.keys, *more)
        return self

    @property
    def record(self):
        return json.loads((self.run / "run.json").read_bytes())

    def mark_unfinished(self):
        (self.run / "run.json").write_text(json.dumps(self.record | {"status": "running"}))

    @property
    def log(self):
        return (self.run / "log.txt").read_text() if (self.run / "log.txt").exists() else ""

    @property
    def is_saving(self):
        with suppress(FileNotFoundError):
            return any(self.directory.rglob(".step-*.partial"))

    def assert_equals(self, other):
        """Costs may differ: an attempt that is cut short has one too."""

        def result(run):
            rows = [{k: v for k, v in row.items() if not k.startswith("cost/")} for row in command.read_metrics(run)]
            return (
                rows,
                command.read_transcripts(run),
                command.read_summary(run)["score"],
                command.read_summary(run)["n"],
            )

        assert result(self.run) == result(other.run)
        torch.testing.assert_close(
            command.load_final_weights(self.run), command.load_final_weights(other.run), atol=0, rtol=0
        )


@pytest.fixture(scope="module")
def unbroken_runs(tiny_model, tmp_path_factory):
    return functools.cache(lambda paper: Case(paper, tiny_model(), tmp_path_factory.mktemp(paper)).finish())


@pytest.fixture
def unbroken(paper, unbroken_runs):
    return unbroken_runs(paper)


@pytest.fixture
def case(paper, tiny_model, tmp_path):
    return Case(paper, tiny_model(), tmp_path / "disk")


@pytest.fixture
def chance(request):
    return random.Random(request.node.name)


def wait_until_at_work(running, case, unbroken, chance):
    """For a random part of the run's records to be written, and then a moment more."""

    def count_written_bytes(directory):
        with suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in directory.rglob("*.jsonl"))

    least = (
        chance.uniform(0, 0.8) * count_written_bytes(unbroken.directory) * (len(command.read_metrics(unbroken.run)) > 1)
    )
    running.wait_for(lambda: " on 1 x " in case.log and (count_written_bytes(case.directory) or 0) >= least)
    time.sleep(chance.uniform(0, 0.03))


@parametrize_papers()
@pytest.mark.parametrize("moment", ["at work", "while saving", "while starting"])
def test_sigkill(paper, case, unbroken, chance, moment):
    with Command(case.arguments) as running:
        if moment == "while starting":
            running.wait_for((case.run / "run.json").exists)
            time.sleep(chance.uniform(0, 5))
        elif moment == "while saving" and paper in [*WITH_CHECKPOINTS, "saber"]:
            for _ in range(chance.randint(1, 2)):
                running.wait_for(lambda: not case.is_saving, pause=0.001)
                running.wait_for(lambda: case.is_saving, pause=0.001)
        else:
            wait_until_at_work(running, case, unbroken, chance)
        running.process.kill()
        running.assert_no_processes_remain()
    assert case.record["status"] == "running"
    case.finish().assert_equals(unbroken)


@parametrize_papers()
def test_ctrl_c(case, unbroken, chance):
    with Command(case.arguments) as running:
        wait_until_at_work(running, case, unbroken, chance)
        running.interrupt()
        output = running.finish(130)
        running.assert_no_processes_remain()
    assert "Interrupted" in output and "Traceback" not in output
    case.finish().assert_equals(unbroken)


@parametrize_papers()
def test_dead_worker_is_restarted(case, unbroken, chance):
    with Command(case.arguments) as running:
        running.wait_for(lambda: " on 1 x " in case.log)
        workers = [
            process for process in running.list_processes() if process.cmdline()[0].startswith("ray::WorkerProcess")
        ]
        for worker in workers:
            worker.kill()
        output = running.finish()
        running.assert_no_processes_remain()
    assert "Starting the workers again (1 of 3)" in output
    case.assert_equals(unbroken)


@parametrize_papers(quick=["oprl"])
@pytest.mark.slow
def test_full_disk_is_resumable(case, unbroken, chance, tmp_path):
    """A real one: a small file system in a private mount namespace."""
    if not shutil.which("unshare") or subprocess.call(["unshare", "-rm", "mount", "-t", "tmpfs", "none", tmp_path]):
        pytest.skip("needs user and mount namespaces")
    needed = sum(path.stat().st_blocks * 512 for path in unbroken.directory.rglob("*") if path.is_file())
    case.directory.mkdir()
    script = f'mount -t tmpfs -o size={int(chance.uniform(0.3, 0.9) * needed)} none "$0" && "$@"'
    script += '; status=$?; cp -r "$0" "$0-kept"; exit $status'
    with Command(
        [*case.arguments, "runner=local"],
        {"TENFOLD_SKIP_PREFLIGHT": "1"},  # as if another program had filled the disk after the check
        prefix=["unshare", "-rm", "sh", "-c", script, case.directory],
    ) as full:
        output = full.finish(1)
        full.assert_no_processes_remain()
    assert "No space left on device" in output and "Traceback" not in output
    Path(f"{case.directory}-kept").replace(case.directory)
    case.finish().assert_equals(unbroken)


def test_full_disk_leaves_no_partial_line(tmp_path, monkeypatch):
    def fail(path):
        raise OSError(errno.ENOSPC, "full")

    files.append_jsonl(path := tmp_path / "rows.jsonl", [{"step": 1}])
    monkeypatch.setattr(files, "_flush", fail)
    with pytest.raises(OSError, match="full"):
        files.append_jsonl(path, [{"step": 2}])
    assert path.read_text() == '{"step": 1}\n'


@parametrize_papers(WITH_CHECKPOINTS, quick=["coderl_plus", "selective_w2sg"])
def test_truncated_checkpoint_is_skipped(case, unbroken, chance):
    shutil.copytree(unbroken.directory, case.directory)
    case.mark_unfinished()
    older, newer = sorted((case.run / "checkpoints").iterdir())
    victim = chance.choice(sorted(path for path in newer.rglob("*") if path.is_file()))
    victim.write_bytes(victim.read_bytes()[: victim.stat().st_size // 2])
    case.finish().assert_equals(unbroken)
    assert "is damaged" in case.log and f"after step {int(older.name[5:])}." in case.log


@parametrize_papers(quick=["saber"])
def test_second_run_and_a_changed_config_touch_nothing(case, unbroken):
    shutil.copytree(unbroken.directory, case.directory)
    case.mark_unfinished()
    before = {path: path.read_bytes() for path in case.run.rglob("*") if path.is_file()}
    with files.lock_directory(case.run, ""), pytest.raises(TenfoldError, match="Another process is running"):
        case.finish()
    with pytest.raises(TenfoldError, match=r"(?s)seed: 0 -> 1.*resume=force"):
        case.finish("seed=1")
    assert {path: path.read_bytes() for path in before} == before
    case.finish().assert_equals(unbroken)


@pytest.mark.parametrize("paper", ["inspectcoder", "oprl"])
def test_endpoint_outage_is_resumable(paper, tiny_model, tmp_path):
    """CPO's and Format-Adapter's are in their papers' tests."""
    state = SimpleNamespace(last=None)

    def answer(request):
        if state.last is not None and len(endpoint.requests) > state.last:
            return 503
        return (
            make_logprobs_response(Yes=0.1 + len(str(request["messages"])) % 7 / 10, No=0.1)
            if request.get("logprobs")
            else make_completion_response("Hm.")
        )

    with MockEndpoint(answer) as endpoint:
        keys = ["sampler=openai", f"sampler.base_url={endpoint.url}", "sampler.retries=0", "sampler.concurrency=1"]
        keys = [*keys, "repair=error_only"] if paper == "inspectcoder" else make_agent_overrides(endpoint, "task.judge")
        intact, broken = (Case(paper, tiny_model(), tmp_path / name, *keys) for name in ("whole", "broken"))
        if paper == "oprl":
            for case in (intact, broken):
                case.keys = [key for key in case.keys if not key.startswith("task.max_moves")] + ["task=sotopia"]
        intact.finish()
        state.last = len(endpoint.requests) * 3 // 2
        with pytest.raises(TenfoldError, match="503"):
            broken.finish()
        assert command.read_transcripts(broken.run)
        state.last = None
        broken.finish().assert_equals(intact)
