import sys
import tempfile
from types import SimpleNamespace

import pytest

from tenfold.distributed.base import ReplicaSpec
from tenfold.distributed.ray_connection import create_private_environment
from tenfold.distributed.ray_runner import RayRunner, _assign_colocated_replicas
from tenfold.distributed.resources import plan_bundles
from tenfold.utils import machine
from tenfold.utils.errors import TenfoldError

GPU_NODE = {"CPU": 64, "GPU": 8, "memory": 500e9}


def test_cpus_are_divided_among_workers_and_jobs():
    nodes = [{"CPU": 8, "memory": 10e9}]
    assert plan_bundles(RayRunner(), {}, nodes) == [{"CPU": 8}]
    assert plan_bundles(RayRunner(workers=2), {}, nodes) == [{"CPU": 4}] * 2
    assert plan_bundles(RayRunner(), {}, nodes, jobs=3, memory=4e9) == [{"CPU": 2, "memory": 4e9}]


def test_bundle_fits_on_one_node():
    assert plan_bundles(RayRunner(), {}, [{"CPU": 4}, {"CPU": 6}]) == [{"CPU": 6}]


def test_dedicated_replicas_get_bundles():
    replicas = {
        "policy": ReplicaSpec(2, 2, False),
        "partner": ReplicaSpec(4, 1, True),
        "judge": ReplicaSpec(1, 4, False),
    }
    bundles = plan_bundles(RayRunner(workers=4), replicas, [GPU_NODE] * 2)
    assert [bundle["GPU"] for bundle in bundles] == [1, 1, 1, 1, 2, 2, 4]


@pytest.mark.parametrize(
    ("runner", "replicas", "nodes", "message"),
    [
        (RayRunner(workers=8, gpus=1), {}, [{"CPU": 2}], "asks for 8 GPUs and 8 CPUs.*are 0 GPUs and 2 CPUs"),
        (RayRunner(workers=9), {}, [GPU_NODE], "asks for 9 GPUs.*are 8 GPUs"),
        (RayRunner(cpus=6), {}, [{"CPU": 4}, {"CPU": 4}], "asks for 0 GPUs and 6 CPUs.*on 2 nodes"),
        (RayRunner(), {"policy": ReplicaSpec(1, 12, is_colocated=False)}, [GPU_NODE] * 2, "the largest: 12 GPUs"),
    ],
)
def test_infeasible_request_reports_both_amounts(runner, replicas, nodes, message):
    with pytest.raises(TenfoldError, match=message):
        plan_bundles(runner, replicas, nodes)


def test_colocated_replica_never_spans_nodes():
    assert _assign_colocated_replicas([[0, 1, 2], [3, 4, 5]], ReplicaSpec(2, 2, is_colocated=True)) == [[0, 1], [3, 4]]
    with pytest.raises(TenfoldError, match="3 replicas of 2 devices"):
        _assign_colocated_replicas([[0, 1, 2], [3, 4, 5]], ReplicaSpec(3, 2, is_colocated=True))


def test_usable_cpus_respect_affinity_and_slurm(monkeypatch):
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(machine.os, "process_cpu_count", lambda: 12)
    assert machine.count_usable_cpus() == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert machine.count_usable_cpus() == 4


def test_resource_timeout_reports_both_amounts(monkeypatch):
    ray = SimpleNamespace(available_resources=lambda: {"GPU": 1}, cluster_resources=lambda: {"GPU": 8, "CPU": 8})
    monkeypatch.setitem(sys.modules, "ray", ray)
    group = SimpleNamespace(wait=lambda seconds: seconds > 3, bundle_specs=[{"GPU": 1, "CPU": 1}] * 4)
    with pytest.raises(TenfoldError, match=r"asks for 4 GPUs .* of 8 GPUs .* only 1 GPU .* longer than 3 s"):
        RayRunner(wait_seconds=3)._wait_for_resources(group)


def test_ray_directory_is_short_despite_long_tempdir(tmp_path, monkeypatch):
    (long_directory := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    with create_private_environment() as environment:
        assert len(environment["RAY_TMPDIR"]) < 30
