"""`tenfold slurm`: a Ray cluster on the nodes of a Slurm allocation, for the duration of one command."""

import json
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tenfold.distributed.environment import override_environment
from tenfold.launch import ray_node
from tenfold.utils.errors import StoppedError, TenfoldError, require
from tenfold.utils.hung_threads import DaemonThreadExecutor
from tenfold.utils.signals import handle_signal

START_TIMEOUT_SECONDS = 300
STOP_TIMEOUT_SECONDS = 30
HEAD_IP_VARIABLE = "TENFOLD_HEAD_IP"


def list_hosts() -> list[str]:
    """Return the allocation's nodes, starting with the one that this process runs on."""
    node_list, this_host = os.environ.get("SLURM_JOB_NODELIST"), os.environ.get("SLURMD_NODENAME")
    require(node_list, "SLURM_JOB_NODELIST is not set. Submit the command with `sbatch cluster/slurm.sh ...`.")
    hosts = _run_scontrol("show", "hostnames", str(node_list)).split()
    require(
        this_host in hosts,
        f"This process must run on one of the nodes {node_list}, but SLURMD_NODENAME is {this_host}. Use sbatch.",
    )
    return sorted(hosts, key=lambda host: host != this_host)


@contextmanager
def start_cluster(hosts: list[str]) -> Iterator[str]:
    """Start Ray on `hosts`, with its head on this one, and yield the head's address. On exit, stop every node."""
    head_ip = os.environ.get(HEAD_IP_VARIABLE) or _find_head_ip(hosts[1])
    with socket.create_server((head_ip, 0)) as listener:
        address = f"{head_ip}:{listener.getsockname()[1]}"
    variables = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # srun passes it in the environment, which other users cannot read
        # Ray runs with a temporary HOME. `ray.init` merges this, and so the workers get the user's model cache.
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {"HOME": str(Path.home())}}}),
    }
    steps: dict[str, subprocess.Popen[str]] = {}
    with ExitStack() as stack:
        stack.enter_context(override_environment(variables))
        stack.enter_context(handle_signal(signal.SIGTERM, _raise_stopped))  # a run installs its own handler
        stack.callback(_stop_steps, steps)
        for role, group in ((ray_node.HEAD, hosts[:1]), (ray_node.WORKER, hosts[1:])):
            for host in group:
                steps[host] = _start_step(host, role, address)
            _wait_until_ready({host: steps[host] for host in group})
        print(f"Ray runs on {len(hosts)} nodes, with its head at {address}.", flush=True)
        yield address


def _raise_stopped(*_: object) -> None:
    raise StoppedError("Stopped on request. The same command resumes the run.")


def _run_scontrol(*arguments: str) -> str:
    result = subprocess.run(["scontrol", *arguments], capture_output=True, text=True)
    require(not result.returncode, f"`scontrol {' '.join(arguments)}` failed: {result.stderr.strip()}")
    return result.stdout


def _find_head_ip(peer_host: str) -> str:
    """Return this node's address on the route to `peer_host`. Its own name often resolves to 127.0.1.1."""
    match = re.search(r"\bNodeAddr=(\S+)", _run_scontrol("show", "node", peer_host))
    peer = match[1] if match else peer_host
    try:
        return ray_node.find_source_ip(peer)
    except OSError as error:
        raise TenfoldError(
            f"There is no route to the node {peer} ({error}). Set {HEAD_IP_VARIABLE} to the first node's IPv4 address."
        ) from error


def _start_step(host: str, role: str, address: str) -> subprocess.Popen[str]:
    """Each node has its own job step, so that the loss of one does not end the others."""
    options = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--export=ALL"]
    if cpu_count := os.environ.get("SLURM_CPUS_PER_TASK"):  # some Slurm releases do not pass it on to srun
        options.append(f"--cpus-per-task={cpu_count}")
    return subprocess.Popen(
        ["srun", *options, sys.executable, "-P", "-m", ray_node.__name__, role, address],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # a signal to this process's group must not stop Ray before the checkpoint is saved
    )


def _wait_until_ready(steps: dict[str, subprocess.Popen[str]]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    for host, step in steps.items():
        # A site's task prolog may print other lines first.
        result = DaemonThreadExecutor().submit(any, (ray_node.READY_LINE in line for line in step.stdout or ()))
        try:
            is_ready = result.result(max(0, deadline - time.monotonic()))
        except TimeoutError:
            raise TenfoldError(f"Ray did not start on the node {host} within {START_TIMEOUT_SECONDS} s.") from None
        require(is_ready, f"Ray could not start on the node {host}. The cause is printed above.")


def _stop_steps(steps: dict[str, subprocess.Popen[str]]) -> None:
    """A node stops when its standard input closes, which also happens if this process is killed."""
    for step in steps.values():
        assert step.stdin
        step.stdin.close()
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    for step in steps.values():
        try:
            step.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            step.kill()
            step.wait()
