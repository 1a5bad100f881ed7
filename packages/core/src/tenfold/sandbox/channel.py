"""Inter-process messages as JSON lines. Unlike unpickling, reading one never executes code."""

import json
import socket
from contextlib import suppress
from typing import Any

MAX_MESSAGE_BYTES = 2**28


class Channel:
    """One endpoint of a bidirectional message stream over a socket."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.reader = connection, connection.makefile("rb")

    def send(self, message: Any) -> None:
        """Send `message`. If the peer has disconnected, the next `receive` returns None."""
        with suppress(ConnectionError):
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout_seconds: float | None = None) -> Any:
        """Return the next message, or None after a disconnect or invalid JSON. Raise TimeoutError on a timeout."""
        self.connection.settimeout(timeout_seconds)
        with suppress(ValueError, RecursionError, ConnectionError):
            return json.loads(self.reader.readline(MAX_MESSAGE_BYTES))
        return None

    def close(self) -> None:
        self.reader.close()
        self.connection.close()
