"""Joining a cluster, placing workers on it, and recovering from lost workers and nodes."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import psutil
import pytest
import torch

import command
from cluster import start_cluster
from command import Command, make_tiny_oprl_overrides

PLACEMENT_SCRIPT = """
import json, os, sys
from tenfold.distributed.base import ReplicaSpec, gather_results
from tenfold.distributed.ray_runner import RayRunner

def get_devices(handles):
    return gather_results(handle.run(os.getenv, "CUDA_VISIBLE_DEVICES") for handle in handles)

for workers, replicas in [(8, ReplicaSpec(4, 2, is_colocated=True)), (4, ReplicaSpec(2, 2, is_colocated=False))]:
    runner = RayRunner(workers=workers, address=sys.argv[1])
    with runner.reserve_resources({"policy": replicas}) as start_workers, start_workers() as placement:
        print("placed", json.dumps([get_devices(placement.workers), get_devices(placement.replicas["policy"])]))
"""


@pytest.mark.slow
def test_placement_uses_only_allocated_gpus(monkeypatch, tmp_path):
    allowed = [str(gpu) for gpu in range(2, 10)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(allowed))
    with start_cluster() as cluster:
        cluster.add_node(cpus=8, gpus=8)
        environment = os.environ | cluster.environment
        output = subprocess.check_output(
            [sys.executable, "-c", PLACEMENT_SCRIPT, cluster.address], env=environment, text=True
        )
        arguments = ["experiment=oprl", "scale=paper", "runner.workers=16", f"runner.address={cluster.address}"]
        with Command([*arguments, "logger=none", "task.rooms=100", f"run_dir={tmp_path}"], cluster.environment) as run:
            error_output = run.finish(1)
    colocated, dedicated = (json.loads(line[7:]) for line in output.splitlines() if line.startswith("placed"))
    assert sorted(colocated[0]) == allowed
    assert colocated[1] == [",".join(colocated[0][rank : rank + 2]) for rank in range(0, 8, 2)]
    assert sorted(dedicated[0] + ",".join(dedicated[1]).split(",")) == allowed
    assert "asks for 16 GPUs" in error_output and "there are 8 GPUs" in error_output


def test_unreachable_cluster_fails_immediately(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with Command(["experiment=oprl", f"runner.address={address}", f"run_dir={tmp_path}", "logger=none"]) as run:
            assert f"no Ray cluster answers at {address}" in run.finish(1)


@pytest.mark.slow
def test_run_survives_worker_and_node_loss(tiny_model, tmp_path):
    with start_cluster() as cluster:
        cluster.add_node(cpus=1)
        second = cluster.add_node(cpus=1)

        def make_overrides(name):
            runner_overrides = [f"runner.address={cluster.address}", "runner.workers=2", "runner.wait_seconds=90"]
            return make_tiny_oprl_overrides(tiny_model(), tmp_path / name, *runner_overrides, "train.steps=8")

        command.run(make_overrides("uninterrupted"), environment=cluster.environment)
        with Command(make_overrides("interrupted"), cluster.environment) as run:
            run.wait_for(lambda: len(command.read_metrics(tmp_path / "interrupted")) > 3)
            (worker,) = [
                child for child in second.children(recursive=True) if "WorkerProcess" in " ".join(child.cmdline())
            ]
            worker.kill()
            run.wait_for(lambda: len(command.read_metrics(tmp_path / "interrupted")) > 5)
            cluster.kill(second)
            cluster.add_node(cpus=1)
            output = run.finish()
    assert output.count("Starting the workers again") == 2
    assert command.read_metrics(tmp_path / "interrupted") == command.read_metrics(tmp_path / "uninterrupted")
    weights = [command.load_final_weights(tmp_path / name) for name in ("interrupted", "uninterrupted")]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.slow
def test_concurrent_runs_are_isolated(tiny_model, tmp_path):
    first, second = (make_tiny_oprl_overrides(tiny_model(), tmp_path / name, "runner.cpus=1") for name in "ab")
    with Command([*first, "train.steps=1000"]) as killed, Command(second) as survivor:
        killed.wait_for(lambda: command.read_metrics(tmp_path / "a"))
        with Command([*first, "train.steps=1000"]) as duplicate:
            assert "Another process is running in" in duplicate.finish(1)
        killed.process.kill()
        survivor.finish()
    assert command.read_metrics(tmp_path / "b")[-1]["step"] == 6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's network namespaces")
def test_default_run_with_cached_model_uses_only_loopback(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*isolated, "strace", "-V"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and strace")
    arguments = ["experiment=oprl", "scale=smoke", f"run_dir={tmp_path}/run"]
    command.run(["download", *arguments])
    trace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", str(tmp_path / "trace")]
    command.run(arguments, prefix=isolated + trace)
    calls = [line for line in (tmp_path / "trace").read_text().splitlines() if "sa_family=AF_INET" in line]
    assert calls and not [line for line in calls if '127.0.0.1"' not in line and '"::1"' not in line]


BLOCKING_REWARD = """
import time

def reward(completions):
    time.sleep(1)
    return [len(str(completion)) % 3 for completion in completions]
"""


def kill_actors(nodes, class_name):
    """Kill the actors of one class on `nodes`, and return whether there were any."""
    killed_count = 0
    for process in [child for node in nodes for child in node.children(recursive=True)]:
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(f"ray::{class_name}"):
                process.kill()
                killed_count += 1
    return killed_count > 0


@pytest.mark.slow
def test_asynchronous_run_survives_the_loss_of_each_kind_of_worker(tiny_model, tmp_path):
    step_count, prompt_count, group_size, run_directory = 12, 2, 4, tmp_path / "run"
    (tmp_path / "reward.py").write_text(BLOCKING_REWARD)
    with start_cluster() as cluster:
        cluster.add_node(cpus=1)
        second = cluster.add_node(cpus=1)
        overrides = [
            "experiment=grpo", "scale=smoke", "task=sokoban", f"model.name={tiny_model()}", "model.precision=fp32",
            f"run_dir={run_directory}", "logger=none", "logger.transcripts=100", "eval.every=0",
            f"runner.address={cluster.address}", "runner.workers=2", "runner.wait_seconds=90",
            f"train.steps={step_count}", f"train.prompts={prompt_count}", f"train.group_size={group_size}",
            "train.max_staleness=2", "train.save_every=2", "task.turns=3", "task.environment_workers=1",
            f"reward.path={tmp_path / 'reward.py'}",
        ]  # fmt: skip
        with Command(overrides, cluster.environment) as run:
            for row_count, nodes, class_name in [
                (1, cluster.nodes, "ConcurrentPoolProcess"),
                (3, cluster.nodes, "PoolProcess"),
                (7, [second], "WorkerProcess"),
            ]:
                run.wait_for(lambda row_count=row_count: len(command.read_metrics(run_directory)) >= row_count, 600)
                assert kill_actors(nodes, class_name)
            output = run.finish()
    assert "One of task.environment_workers died" in output and "One of reward.workers died" in output
    assert output.count("Starting the workers again") == 1 and "Resuming after step" in output
    assert [row["step"] for row in command.read_metrics(run_directory)] == list(range(1, step_count + 1))
    transcripts = command.read_transcripts(run_directory)
    episode_counts = Counter(transcript["problem"] for transcript in transcripts)
    assert list(episode_counts.values()) == [group_size] * (step_count * prompt_count)
    for transcript in transcripts:
        assert (
            transcript["reward"]
            == len(str([{"role": "assistant", "content": transcript["turns"][-1]["response"]}])) % 3
        )
