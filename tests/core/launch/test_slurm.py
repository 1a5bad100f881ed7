"""cluster/slurm.sh on two loopback nodes, with stand-ins for srun and scontrol."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

import command
from cluster import RAY_CLI
from command import Command, make_tiny_oprl_overrides
from tenfold.cli import main
from tenfold.launch.compose import build_experiment, compose_config
from tenfold.utils.errors import TenfoldError

CLUSTER_DIRECTORY = Path(__file__).parents[3] / "cluster"
SCONTROL = """#!/bin/sh
case "$1 $2 $3" in
    "show hostnames node[1-2]") printf 'node1\\nnode2\\n' ;;
    "show hostnames node1") echo node1 ;;
    "show node node2") echo "NodeName=node2 Arch=x86_64"; echo "   NodeAddr=127.0.0.1 NodeHostName=node2" ;;
    *) echo "Invalid hostlist: $3" >&2; exit 1 ;;
esac
"""
# It runs the node's module in its own process, with the Ray command that allows a second node on loopback.
SRUN = f"""#!{sys.executable}
import importlib, os, sys
index = sys.argv.index("-m")
if f"--nodelist={{os.environ.get('FAILING_NODE')}}" in sys.argv:
    sys.exit("srun: error: the node is down")
print("a task prolog's output", flush=True)
node = importlib.import_module(sys.argv[index + 1])
node.RAY_COMMAND[:] = [sys.executable, "-u", "-c", {RAY_CLI!r}]
sys.exit(node.run_node(*sys.argv[index + 2 :]))
"""


@pytest.fixture
def slurm_environment(tmp_path):
    directory = tmp_path / "bin"
    directory.mkdir()
    tenfold = f'#!/bin/sh\nexec {sys.executable} -m tenfold "$@"\n'
    for name, text in {"scontrol": SCONTROL, "srun": SRUN, "tenfold": tenfold}.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    return {
        "PATH": f"{directory}{os.pathsep}{os.environ['PATH']}",
        "TENFOLD_COMMAND": "tenfold",
        "SLURM_JOB_NODELIST": "node[1-2]",
        "SLURMD_NODENAME": "node1",
        "SLURM_CPUS_PER_TASK": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds every port to loopback
    }


def submit_job(arguments, environment, prefix=()):
    """The shell drops `python -m tenfold` from the command line, and passes the rest to the script."""
    script = ["sh", "-c", 'shift 3 && exec "$0" "$@"', str(CLUSTER_DIRECTORY / "slurm.sh")]
    return Command(arguments, environment, [*prefix, *script])


def find_processes(job, text):
    processes = []
    for process in job.list_processes():
        try:
            processes += [process] * (text in process.cmdline()[0])
        except psutil.Error, IndexError:
            continue
    return processes


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ([], {}, "usage: tenfold slurm"),
        (["report", "outputs"], {}, "usage: tenfold slurm"),
        (["experiment=grpo", "runner.address=auto"], {}, "Remove runner.address=auto"),
        (["experiment=grpo"], {"SLURM_JOB_NODELIST": ""}, "SLURM_JOB_NODELIST is not set"),
        (["experiment=grpo"], {"SLURM_JOB_NODELIST": "node["}, "Invalid hostlist"),
        (["experiment=grpo"], {"SLURMD_NODENAME": "login"}, "SLURMD_NODENAME is login"),
        (["experiment=grpo"], {"FAILING_NODE": "node1"}, "could not start on the node node1"),
    ],
)
def test_invalid_job_raises_with_cause(slurm_environment, monkeypatch, arguments, variables, message):
    for name, value in (slurm_environment | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(TenfoldError, match=message):
        main._run_on_slurm(arguments)


def test_single_node_job_starts_no_cluster(slurm_environment, monkeypatch):
    for name, value in (slurm_environment | {"SLURM_JOB_NODELIST": "node1", "FAILING_NODE": "node1"}).items():
        monkeypatch.setenv(name, value)
    commands = []
    monkeypatch.setattr(main, "_run_command", commands.append)
    main._run_on_slurm(["experiment=grpo"])
    assert commands == [["experiment=grpo"]]


@pytest.mark.slow
def test_kuberay_entrypoint_requests_its_gpus():
    _, job = yaml.safe_load_all((CLUSTER_DIRECTORY / "kuberay.yaml").read_text())
    runner = build_experiment(compose_config(job["spec"]["entrypoint"].split()[1:])).runner
    (group,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = group["template"]["spec"]["containers"]
    assert runner.workers * runner.gpus == group["replicas"] * container["resources"]["limits"]["nvidia.com/gpu"]


@pytest.mark.slow
def test_job_checkpoints_on_sigterm_cleans_up_and_resumes(slurm_environment, tiny_model, tmp_path):
    directory = tmp_path / "run"
    arguments = make_tiny_oprl_overrides(
        tiny_model(), directory, "runner.workers=2", "train.save_every=0", "eval.every=0"
    )
    with submit_job([*arguments, "train.steps=1000"], slurm_environment) as job:
        job.wait_for(lambda: command.read_metrics(directory), seconds=600, pause=0.2)
        raylets, workers = find_processes(job, "raylet/raylet"), find_processes(job, "ray::WorkerProcess")
        assert len(raylets) == 2 and {worker.ppid() for worker in workers} == {raylet.pid for raylet in raylets}
        (token,) = {raylet.environ()["RAY_AUTH_TOKEN"] for raylet in raylets}
        homes = [Path(raylet.environ()["HOME"]) for raylet in raylets]
        assert all((home / "ray_bootstrap_config.yaml").exists() for home in homes)
        assert {worker.environ()["HOME"] for worker in workers} == {str(Path.home())}
        assert not [process for process in job.list_processes() if token in " ".join(process.cmdline())]
        address = re.search(r"--gcs-address=(\S+)", " ".join(raylets[0].cmdline()))[1]
        other_token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "0" * 64}
        plan_arguments = ["plan", *arguments, f"run_dir={tmp_path / 'other'}", f"runner.address={address}"]
        with Command(plan_arguments, slurm_environment | other_token) as client:
            assert "cannot join the Ray cluster" in client.finish(1)
        for process in (*raylets, *workers, job.process):  # Slurm may signal every process
            process.send_signal(signal.SIGTERM)
        output = job.finish(143)
        job.assert_no_processes_remain()
    assert token not in output and not any(home.exists() for home in homes)
    (record,) = directory.glob("checkpoints/*/checkpoint.json")
    step = json.loads(record.read_text())["step"]
    with submit_job([*arguments, f"train.steps={step + 1}"], slurm_environment) as job:
        assert f"Resuming after step {step}" in job.finish()
        job.assert_no_processes_remain()
    assert command.read_summary(directory)["steps"] == step + 1


@pytest.mark.slow
def test_failed_node_stops_head(slurm_environment):
    with submit_job(["experiment=grpo"], slurm_environment | {"FAILING_NODE": "node2"}) as job:
        output = job.finish(1)
        job.assert_no_processes_remain()
    assert "the node is down" in output and "could not start on the node node2" in output


@pytest.mark.slow
def test_nodes_stop_when_batch_process_is_killed(slurm_environment, tiny_model, tmp_path):
    with submit_job(make_tiny_oprl_overrides(tiny_model(), tmp_path / "run"), slurm_environment) as job:
        job.wait_for((tmp_path / "run/run.json").exists)
        homes = [Path(raylet.environ()["HOME"]) for raylet in find_processes(job, "raylet/raylet")]
        job.process.kill()
        job.assert_no_processes_remain()
    assert len(homes) == 2 and not any(home.exists() for home in homes)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's network namespaces")
def test_sweep_job_connects_to_nodes_only(slurm_environment, tiny_model, tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "strace", "-V"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and strace")
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", str(tmp_path / "trace")]
    arguments = [*make_tiny_oprl_overrides(tiny_model(), tmp_path / "sweep", "train.steps=1", "seed=0,1"), "-m"]
    with submit_job(arguments, slurm_environment, isolated + trace) as job:
        job.finish()
    assert len(list(tmp_path.glob("sweep/*/summary.json"))) == 2
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert calls and not [line for line in calls if '127.0.0.1"' not in line and '"::1"' not in line]
