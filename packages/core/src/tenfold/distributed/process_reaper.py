"""Cleans up a private Ray after its driver is killed. Ray's agents would run on for a minute, and its files remain."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def reap_on_exit(home: str) -> Iterator[None]:
    """Kill the Ray whose `HOME` is `home`, and delete that directory, when the context exits or this process dies."""
    with subprocess.Popen([sys.executable, "-m", __name__, home], stdin=subprocess.PIPE, start_new_session=True):
        yield


def _find_ray_processes(home: str) -> list[psutil.Process]:
    """Workers have the user's `HOME`, and while starting they outlive Ray, so they are matched by command line."""
    return [
        process
        for process in psutil.process_iter(["environ", "cmdline"])
        if (process.info["environ"] or {}).get("HOME") == home
        or any(argument.startswith(f"--object-store-name={home}/") for argument in process.info["cmdline"] or ())
    ]


def _reap_after_parent_exits(home: str) -> None:
    sys.stdin.read()  # returns when the parent closes the pipe or dies
    while processes := _find_ray_processes(home):  # one may have spawned another
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=0.1)
    shutil.rmtree(home, ignore_errors=True)


if __name__ == "__main__":
    _reap_after_parent_exits(sys.argv[1])
