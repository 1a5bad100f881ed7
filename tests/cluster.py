"""A Ray cluster of several nodes on loopback, with simulated resources."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from socket import create_server

import psutil

from tenfold.distributed.ray_connection import create_private_environment

# The switch that keeps Ray on loopback also makes its command refuse a second node. Only the command sees it off.
RAY_CLI = """
from types import SimpleNamespace
from ray.scripts import scripts
scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""


class Cluster:
    def __init__(self, private_environment):
        self.private_environment = private_environment
        with create_server(("127.0.0.1", 0)) as free_socket:
            self.port = free_socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.nodes = []

    @property
    def environment(self):
        """The environment variables that a user of this cluster would set."""
        return {name: value for name, value in self.private_environment.items() if name != "HOME"}

    def add_node(self, cpus, gpus=0):
        role_arguments = (
            [f"--address={self.address}"]
            if self.nodes
            else ["--head", f"--port={self.port}", "--include-dashboard=false"]
        )
        resources = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--object-store-memory={2**27}"]
        node = psutil.Popen(
            [sys.executable, "-u", "-c", RAY_CLI, "start", "--block", *role_arguments, *resources],
            env=os.environ | self.private_environment,  # the private home keeps the head from probing cloud addresses
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.nodes.append(node)
        assert any("Ray runtime started" in line for line in node.stdout)
        return node

    def kill(self, node):
        with suppress(psutil.Error):
            for process in [*node.children(recursive=True), node]:
                with suppress(psutil.Error):
                    process.kill()
        time.sleep(0.5)


@contextmanager
def start_cluster():
    with create_private_environment() as private_environment:
        cluster = Cluster(private_environment)
        try:
            yield cluster
        finally:
            for node in cluster.nodes:
                cluster.kill(node)
