"""One node of the cluster of `tenfold slurm`. It runs Ray until its standard input closes."""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from importlib.util import find_spec

from tenfold.distributed.process_reaper import reap_on_exit
from tenfold.distributed.ray_connection import OBJECT_STORE_BYTES, create_private_environment
from tenfold.utils.machine import count_usable_cpus

HEAD, WORKER = "head", "worker"
READY_LINE = "tenfold: the Ray node is ready"
RAY_COMMAND = [sys.executable, "-u", "-m", "ray.scripts.scripts"]
# The other variables of a private Ray restrict it to loopback, or hold a token that only this node knows.
PRIVATE_VARIABLES = ("HOME", "PYTHONUSERBASE", "RAY_TMPDIR", "RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL")


def find_source_ip(host: str) -> str:
    """Return this machine's IPv4 address on the route to `host`. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return probe.getsockname()[0]


def build_start_arguments(role: str, head_address: str, temporary_directory: str) -> list[str]:
    """Return the arguments of `ray start`. The system assigns every port, so that two jobs can share a node."""
    head_ip, _, port = head_address.rpartition(":")
    head_arguments = ["--head", f"--port={port}", "--include-dashboard=false"]
    if find_spec("grpc"):  # only then does Ray start a Ray Client server, and accept this option
        head_arguments.append("--ray-client-server-port=0")
    return [
        *(head_arguments if role == HEAD else [f"--address={head_address}"]),
        f"--node-ip-address={head_ip if role == HEAD else find_source_ip(head_ip)}",
        f"--num-cpus={count_usable_cpus()}",
        f"--object-store-memory={OBJECT_STORE_BYTES}",
        f"--temp-dir={temporary_directory}",
        "--min-worker-port=0",
        "--max-worker-port=0",
        "--dashboard-agent-listen-port=0",
        "--disable-usage-stats",
        "--block",
    ]


def run_node(role: str, head_address: str) -> int:
    """Run Ray until standard input closes or Ray exits, and then delete its processes and files. Return a status."""
    # Ray's processes inherit this mask, and so they keep running until the checkpoint is saved.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with create_private_environment() as variables, reap_on_exit(variables["HOME"]):
        # Without SPT_NOENV, the process titles of Ray's agents overwrite the environment that the reaper matches.
        environment = os.environ | {name: variables[name] for name in PRIVATE_VARIABLES} | {"SPT_NOENV": "1"}
        ray = subprocess.Popen(
            [*RAY_COMMAND, "start", *build_start_arguments(role, head_address, f"{variables['HOME']}/ray")],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        is_stopping = threading.Event()

        def forward_readiness() -> None:
            for line in ray.stdout or ():
                last_lines.append(line)
                if "Ray runtime started" in line:
                    print(READY_LINE, flush=True)

        def stop_when_input_closes() -> None:
            while os.read(sys.stdin.fileno(), 4096):
                pass
            is_stopping.set()
            ray.kill()

        last_lines: deque[str] = deque(maxlen=40)
        reader = threading.Thread(target=forward_readiness, daemon=True)
        reader.start()
        threading.Thread(target=stop_when_input_closes, daemon=True).start()
        status = ray.wait()
        if is_stopping.is_set():
            return 0
        reader.join(1)  # Ray's other processes may hold the pipe open
        print(
            f"Ray exited with status {status} on {socket.gethostname()}:\n", *last_lines.copy(), sep="", file=sys.stderr
        )
        return 1


if __name__ == "__main__":
    sys.exit(run_node(*sys.argv[1:]))
