"""Sweeps through the real command."""

import json
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from cluster import start_cluster
from command import Command, make_tiny_oprl_overrides, read_metrics, read_summary, run
from tenfold.run.directory import read_record
from tenfold.sweep.study import run_study
from tenfold.utils.errors import TenfoldError
from wandb_server import WandbServer

TWO_CORES = {"SLURM_CPUS_PER_TASK": "2"}  # so that a third job queues on any machine
REWARDS = """
import os

def score_length(completions, **_):
    return [len(str(completion)) * float(os.environ["PER_LETTER"]) for completion in completions]

def raise_error(completions, **_):
    raise ValueError("reward error")

def exit_process(completions, **_):
    os._exit(1)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rewards.py").write_text(REWARDS)


def read_jobs(directory):
    path = Path(directory) / "sweep.json"
    records = json.loads(path.read_text())["jobs"] if path.exists() else []
    return [SimpleNamespace(**job, path=Path(directory) / job["directory"]) for job in records]


def get_status(job):
    return (read_record(job.path) or {}).get("status")


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*") if path.is_file()}


def has_trained(directory):
    return any(len(read_metrics(job.path)) > 1 for job in read_jobs(directory))


@pytest.fixture(scope="module")
def killed_and_resumed(tiny_model, tmp_path_factory):
    """Three seeds on Ray, killed once one has finished and run again, with W&B online."""
    directory = tmp_path_factory.mktemp("sweep")
    sweep_directory = directory / "out"
    arguments = [
        "-m",
        *make_tiny_oprl_overrides(tiny_model(), sweep_directory, "logger=wandb", "train.steps=2", "seed=0,1,2"),
    ]
    with WandbServer() as server:
        environment = server.get_environment(directory) | TWO_CORES
        with Command(arguments, environment) as command:
            command.wait_for(lambda: any(job.exit_code == 0 for job in server.runs.values()))
            command.list_processes()
            command.process.kill()
            command.assert_no_processes_remain()
        statuses = [get_status(job) for job in read_jobs(sweep_directory)]
        finished = {
            job.path: get_modification_times(job.path)
            for job in read_jobs(sweep_directory)
            if get_status(job) == "finished"
        }
        output = run(arguments, environment=environment)
    return SimpleNamespace(
        sweep_directory=sweep_directory, statuses=statuses, finished=finished, output=output, server=server
    )


@pytest.mark.slow
def test_three_seeds_produce_three_runs_and_one_report(killed_and_resumed):
    sweep_directory, output = killed_and_resumed.sweep_directory, killed_and_resumed.output
    assert [(job.arm, job.seed, job.error, get_status(job)) for job in read_jobs(sweep_directory)] == [
        ("oprl", seed, None, "finished") for seed in range(3)
    ]
    assert len({json.dumps(read_metrics(job.path)) for job in read_jobs(sweep_directory)}) == 3
    assert list(sweep_directory.rglob("report.html")) == [sweep_directory / "report.html"]
    assert f"Report: {sweep_directory / 'report.html'}" in output
    assert "3 of 3 jobs ended" in output


@pytest.mark.slow
def test_resumed_sweep_skips_finished_jobs(killed_and_resumed):
    finished = killed_and_resumed.finished
    assert 1 <= len(finished) < 3
    assert {path: get_modification_times(path) for path in finished} == finished
    assert killed_and_resumed.output.count("Started ") == 3 - len(finished)


@pytest.mark.slow
def test_resumed_sweep_keeps_thread_count_per_job(killed_and_resumed):
    assert all(killed_and_resumed.statuses[:2])  # both had started when the first one finished
    assert all(
        "1 threads" in read_summary(job.path)["hardware"] for job in read_jobs(killed_and_resumed.sweep_directory)
    )


@pytest.mark.slow
def test_each_job_has_wandb_run_in_sweep_group(killed_and_resumed):
    runs = killed_and_resumed.server.runs
    assert {key: wandb_run.config["seed"] for key, wandb_run in runs.items()} == {
        read_record(job.path)["id"]: job.seed for job in read_jobs(killed_and_resumed.sweep_directory)
    }
    (group,) = {wandb_run.group for wandb_run in runs.values()}
    assert group.startswith("oprl-")
    for wandb_run in runs.values():
        assert (wandb_run.config["arm"], wandb_run.exit_code) == ("oprl", 0)
        assert {row["step"] for row in wandb_run.history if "train/loss" in row} == {1, 2}


@pytest.fixture(scope="module")
def study(tiny_model, tmp_path_factory):
    """With runner=local: an arm that fails, and then an arm with a grid."""
    directory = tmp_path_factory.mktemp("study")
    (directory / "rewards.py").write_text(REWARDS)
    arms = {
        "broken": {"overrides": [f"reward.path={directory}/rewards.py", "reward.name=raise_error"]},
        "tuned": {"grid": {"advantage.alpha": [0.5, 2.0]}},
    }
    (directory / "mine.yaml").write_text(yaml.safe_dump({"arms": arms, "baseline": "tuned", "seeds": [5]}))
    sweep_directory = directory / "out"
    overrides = make_tiny_oprl_overrides(tiny_model(), sweep_directory, "logger=wandb", "train.steps=1", "runner=local")
    with (
        WandbServer() as server,
        Command(["study", directory / "mine.yaml", *overrides], server.get_environment(directory)) as command,
    ):
        command.wait_for(lambda: any(job.error for job in read_jobs(sweep_directory)))
        statuses = [get_status(job) for job in read_jobs(sweep_directory)]
        output = command.finish(status=1)
        command.assert_no_processes_remain()
    return SimpleNamespace(sweep_directory=sweep_directory, statuses=statuses, output=output, server=server)


def test_failed_job_is_reported_immediately_and_others_continue(study):
    assert study.statuses == ["failed", None, None]
    assert study.output.index("The reward raise_error failed") < study.output.index("Started tuned")
    assert "FAILED broken seed=5: " in study.output and "1 of 3 jobs failed" in study.output
    assert [get_status(job) for job in read_jobs(study.sweep_directory)] == ["failed", "finished", "finished"]
    assert "reward error" in read_jobs(study.sweep_directory)[0].error
    assert "reward error" in (study.sweep_directory / "report.html").read_text()
    codes = sorted((wandb_run.config["arm"], wandb_run.exit_code) for wandb_run in study.server.runs.values())
    assert codes == [("broken", 1), ("tuned", 0), ("tuned", 0)]


def test_grid_point_is_chosen_by_validation_score(study):
    points = read_jobs(study.sweep_directory)[1:]
    assert [job.grid for job in points] == [{"advantage.alpha": 0.5}, {"advantage.alpha": 2.0}]
    best = max(points, key=lambda job: read_summary(job.path)["validation_score"])
    assert f"advantage.alpha={best.grid['advantage.alpha']}" in (study.sweep_directory / "report/table.md").read_text()


@pytest.mark.slow
def test_unsatisfiable_resource_request_fails_before_download():
    start_time = time.monotonic()
    with Command(
        ["-m", *make_tiny_oprl_overrides("nobody/nothing", "out", "runner.cpus=1,9999")], {"HF_HUB_OFFLINE": "1"}
    ) as command:
        assert "asks for 0 GPUs and 9999 CPUs" in command.finish(status=1)
        command.assert_no_processes_remain()
    assert time.monotonic() - start_time < 60
    assert not read_jobs("out")


@pytest.mark.slow
def test_sigterm_checkpoints_running_jobs_and_starts_no_more(tiny_model):
    arguments = [
        "-m",
        *make_tiny_oprl_overrides(tiny_model(), "out", "train.steps=9999", "train.save_every=0", "seed=0,1,2"),
    ]
    with Command(arguments, TWO_CORES) as command:
        command.wait_for(lambda: has_trained("out"))
        trained = [job for job in read_jobs("out") if len(read_metrics(job.path)) > 1]
        command.process.terminate()
        assert "Stopped on request" in command.finish(status=143)
        command.assert_no_processes_remain()
    for job in trained:
        assert (job.path / f"checkpoints/step-{read_metrics(job.path)[-1]['step']:08}").is_dir()
    assert get_status(read_jobs("out")[2]) is None
    assert not any(job.error for job in read_jobs("out"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "signal_number", "exit_status"),
    [("ray", signal.SIGINT, 130), ("local", signal.SIGINT, 130), ("local", 9, -9)],
)
def test_no_process_outlives_launcher(tiny_model, runner, signal_number, exit_status):
    arguments = [
        "-m",
        *make_tiny_oprl_overrides(tiny_model(), "out", "train.steps=9999", f"runner={runner}", "logger=offline"),
    ]
    with Command(arguments) as command:
        command.wait_for(lambda: has_trained("out"))
        command.list_processes()
        command.process.send_signal(signal_number)
        command.finish(status=exit_status)
        command.assert_no_processes_remain()


@pytest.mark.slow
def test_cluster_job_inherits_directory_and_environment_and_crash_is_recorded(tiny_model, tmp_path):
    overrides = ["logger=wandb", "train.steps=1", "reward.path=rewards.py", "reward.name=exit_process,score_length"]
    with start_cluster() as nodes, WandbServer() as server:
        nodes.add_node(cpus=1)
        Path("elsewhere").mkdir()
        Path("rewards.py").rename("elsewhere/rewards.py")
        environment = nodes.environment | server.get_environment(tmp_path) | {"PER_LETTER": "0.01"}
        arguments = [
            "-m",
            *make_tiny_oprl_overrides(tiny_model(), "out", *overrides, f"runner.address={nodes.address}"),
        ]
        with Command(arguments, environment, prefix=["env", "-C", "elsewhere"]) as command:
            assert "FAILED reward.name=exit_process seed=0: The job's process died" in command.finish(status=1)
    assert [get_status(job) for job in read_jobs("elsewhere/out")] == ["failed", "finished"]
    codes = {wandb_run.config["arm"]: wandb_run.exit_code for wandb_run in server.runs.values()}
    assert codes == {"reward.name=exit_process": 1, "reward.name=score_length": 0}


@pytest.mark.parametrize("runner", ["local", "ray"])
@pytest.mark.slow
def test_each_job_runs_in_separate_process(runner):
    Path("pid.py").write_text("import os\ndef pid(completions, **_): return [float(os.getpid())] * len(completions)")
    Path("r.jsonl").write_text('{"response": "1"}')
    keys = ["experiment=score", "task=arithmetic", "responses=r.jsonl", "reward.path=pid.py", "logger=none"]
    run(["-m", *keys, f"runner={runner}", "seed=0,1,2", "run_dir=out"])
    assert len({read_summary(job.path)["score"] for job in read_jobs("out")}) == 3


def run_study_on_thread(reward_name):
    Path("r.jsonl").write_text('{"response": "1"}')
    Path("study.yaml").write_text(yaml.safe_dump({"arms": {"only": {}}, "baseline": "only", "seeds": [0]}))
    overrides = ["experiment=score", "task=arithmetic", "responses=r.jsonl", "logger=none", "runner=local"]
    overrides += ["reward.path=rewards.py", f"reward.name={reward_name}"]
    with ThreadPoolExecutor() as executor:
        return executor.submit(run_study, ["study.yaml"], overrides).result()


def test_study_off_main_thread_returns_directory_and_keeps_caller_processes(monkeypatch):
    monkeypatch.setenv("PER_LETTER", "0.01")
    caller_process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600], daemon=True)
    caller_process.start()
    try:
        directory = run_study_on_thread("score_length")
        assert caller_process.is_alive()
    finally:
        caller_process.kill()
    assert [get_status(job) for job in read_jobs(directory)] == ["finished"]
    assert (directory / "report.html").exists()


def test_study_off_main_thread_raises_tenfold_error_for_crashed_job():
    with pytest.raises(TenfoldError, match=r"(?s)1 of 1 jobs failed.*process died"):
        run_study_on_thread("exit_process")
