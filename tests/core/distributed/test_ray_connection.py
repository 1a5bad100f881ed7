"""Ray connections in a user's program. Each script runs in a new process, because Ray reads its settings on import."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

from tenfold.distributed import ray_connection
from tenfold.utils.errors import TenfoldError

PRELUDE = """
import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
import pytest
from tenfold.distributed.ray_connection import connect_to_ray, create_private_environment
from tenfold.distributed.ray_runner import RayRunner
from tenfold.utils.errors import TenfoldError

def run_worker():
    with RayRunner(cpus=1, gpus=0).reserve_resources({}) as start_workers, start_workers() as placement:
        assert placement.workers[0].run(os.getpid).result() != os.getpid()
"""


def run_script(source):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.slow
def test_repeated_runs_on_any_thread_restore_environment_and_signal_handlers():
    run_script("""
        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append("SIGTERM"))
        environment, interrupt_handler = dict(os.environ), signal.getsignal(signal.SIGINT)

        def assert_restored():
            assert dict(os.environ) == environment, os.environ.items() ^ environment.items()
            assert not sys.modules["ray"].is_initialized()
            assert signal.getsignal(signal.SIGINT) is interrupt_handler
            signal.raise_signal(signal.SIGTERM)
            assert received.pop() == "SIGTERM"

        with ThreadPoolExecutor(2) as executor:
            for future in [executor.submit(run_worker), executor.submit(run_worker)]:
                future.result()
        assert_restored()
        run_worker()
        assert_restored()
        with pytest.raises(TenfoldError, match="from a new process"), connect_to_ray("auto"):
            pass
        assert_restored()
    """)


@pytest.mark.slow
def test_existing_connection_is_used_and_left_open():
    run_script("""
        with create_private_environment() as variables:
            os.environ.update(variables)
            import ray

            ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=2**27)
            try:
                reference, environment = ray.put("value"), dict(os.environ)
                with ThreadPoolExecutor(1) as executor:
                    executor.submit(run_worker).result()
                assert ray.get(reference) == "value" and dict(os.environ) == environment
                assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
            finally:
                ray.shutdown()
    """)


def test_private_ray_is_rejected_after_an_earlier_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False))
    monkeypatch.setattr(ray_connection, "_is_imported_for_private_ray", False)
    environment = dict(os.environ)
    with pytest.raises(TenfoldError, match="Ray was imported before"), ray_connection.connect_to_ray(None):
        pass
    assert dict(os.environ) == environment


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
    ],
)
def test_cpu_count_respects_container_quota(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(ray_connection, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(ray_connection, "count_usable_cpus", lambda: 8)
    assert ray_connection._count_cpus() == expected
