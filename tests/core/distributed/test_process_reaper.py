import os
import subprocess
import sys

from tenfold.distributed import process_reaper


def test_reaper_kills_only_its_ray_processes(tmp_path):
    def start_sleeper(*arguments, **environment):
        command = [sys.executable, "-c", "import time; time.sleep(60)", *arguments]
        return subprocess.Popen(command, env=os.environ | environment)

    (home := tmp_path / "home").mkdir()
    ray_processes = [
        start_sleeper(HOME=str(home)),
        start_sleeper(f"--object-store-name={home}/ray/sockets/plasma_store"),
    ]
    other_processes = [
        start_sleeper(f"{home}/ray/logs"),
        start_sleeper(f"--object-store-name={home}2/ray", HOME=f"{home}2"),
    ]
    try:
        with process_reaper.reap_on_exit(str(home)):
            assert all(process.poll() is None for process in ray_processes)
        assert [process.wait(5) for process in ray_processes] == [-9, -9] and not home.exists()
        assert all(process.poll() is None for process in other_processes)
    finally:
        for process in [*ray_processes, *other_processes]:
            process.kill()
            process.wait()
