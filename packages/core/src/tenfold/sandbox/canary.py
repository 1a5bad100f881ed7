"""The sandbox's self-test. It targets a temporary file and a loopback listener that the client creates for it."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

from tenfold.sandbox.channel import Channel


def try_to_escape(channel: Channel, file: str, port: int) -> None:
    """Attempt each forbidden operation, and send the names of those that succeeded."""
    attempts: dict[str, Callable[[], object]] = {
        "read a file": Path(file).read_bytes,
        "write a file": lambda: Path(file + ".new").write_text(""),
        "connect": lambda: socket.create_connection(("127.0.0.1", port), 1),
        "signal its parent": lambda: os.kill(os.getppid(), 0),
        "read its parent's environment": Path(f"/proc/{os.getppid()}/environ").read_bytes,
    }
    escapes = []
    for name, attempt in attempts.items():
        try:
            attempt()
            escapes.append(name)
        except OSError:
            pass
    Path("scratch").write_text("The working directory must be writable.")
    channel.send(escapes)
