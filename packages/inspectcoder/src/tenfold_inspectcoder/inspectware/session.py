"""The debugger session and its state machine."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from tenfold.sandbox.client import UNLIMITED_TEST_COUNT, Process, Sandbox
from tenfold.sandbox.programs.script import Script
from tenfold_inspectcoder.inspectware import tracer

MAX_OUTPUT_BYTES = 100_000


class State(StrEnum):
    """The session's state. The values are shown to the model."""

    start = "Start"
    runtime = "Runtime State"
    runtime_error = "Runtime Error"  # injected code has raised; the frame is still alive
    post_mortem = "Post Mortem"
    done = "Done"  # the program ended, and has been restarted


@dataclass
class DebuggerResponse:
    """The result of a debugger command. `text` is written for the model."""

    text: str
    ok: bool = True  # false after an exception, a rejected command or a timeout
    timeout: bool = False


class _ProcessLostError(Exception):
    """The debugged process died or timed out."""

    def __init__(self, timeout: bool) -> None:
        self.timeout = timeout


class Session:
    """Debugs one script, initially paused before its first line. Use it as a context manager.

    Every command updates `state`, `stack` (function names and lines, outermost first), `variables` (short reprs
    from the paused frame), `breakpoints` and `lines` (the valid breakpoint lines).
    """

    def __init__(self, script: Script, sandbox: Sandbox | None = None) -> None:
        self.script, self.sandbox = script, sandbox or Sandbox()
        self.source = script.source.split("\n")
        self.breakpoints: set[int] = set()
        self.process: Process | None = None
        self._start_process(State.start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            self.process.__exit__()

    def _start_process(self, state: State) -> None:
        self.__exit__()
        arguments = {"script": vars(self.script), "seconds": self.sandbox.seconds}
        self.process = self.sandbox.start(
            tracer.run_debugger, arguments, stdin=self.script.stdin, test_count=UNLIMITED_TEST_COUNT
        )
        self.state, self.output_offsets = state, [0, 0]
        self.stack: list[tuple[str, int]] = []
        self.variables: dict[str, str] = {}
        self.lines: list[int] = (self.process.channel.receive() or {}).get("lines", [])

    def _send_command(self, command: dict[str, Any]) -> dict[str, Any]:
        assert self.process
        self.process.channel.send(command)
        try:
            reply = self.process.channel.receive(self.sandbox.wall_timeout_seconds)
            self.variables = dict(reply["variables"])
            self.stack = [(str(name), int(line)) for name, line in reply.get("stack", self.stack)]
        except (TimeoutError, TypeError, KeyError, ValueError) as error:
            raise _ProcessLostError(
                isinstance(error, TimeoutError) or self.process.terminate().limit == "time"
            ) from None
        return reply

    def _read_new_output(self) -> str:
        assert self.process
        offsets = self.output_offsets  # of stdout and stderr
        chunks = [self.process.read_output(stream, offset) for stream, offset in zip((1, 2), offsets, strict=True)]
        self.output_offsets = [offset + len(chunk) for offset, chunk in zip(offsets, chunks, strict=True)]
        text = b"".join(chunk[-MAX_OUTPUT_BYTES:] for chunk in chunks).decode(errors="replace").rstrip()
        return f"The program printed:\n{text}\n" if text else ""

    def _restart_after_failure(self, error: _ProcessLostError) -> DebuggerResponse:
        output = self._read_new_output()
        self._start_process(State.start)
        cause = "ran out of time" if error.timeout else "died"
        return DebuggerResponse(
            f"{output}The program {cause}, and is back at its top.", ok=False, timeout=error.timeout
        )

    def _format_location(self) -> str:
        if not self.stack:
            return "the top level"
        function, line = self.stack[-1]
        return f"line {line} in {function}: {''.join(self.source[line - 1 : line]).strip()}"

    def set_breakpoint(self, line: int) -> DebuggerResponse:
        """Set a one-shot breakpoint, which pauses before `line` runs."""
        if self.state == State.post_mortem:
            return DebuggerResponse("The program has crashed, so no breakpoint can be hit. Restart it first.", ok=False)
        if line not in self.lines:
            return DebuggerResponse(f"Line {line} is blank, a comment, or holds no code that runs.", ok=False)
        self.breakpoints.add(line)
        return DebuggerResponse(f"Breakpoint set at line {line}.")

    def remove_breakpoint(self, line: int) -> DebuggerResponse:
        """Remove the breakpoint at `line`."""
        if line not in self.breakpoints:
            return DebuggerResponse(f"There is no breakpoint at line {line}.", ok=False)
        self.breakpoints.remove(line)
        return DebuggerResponse(f"Breakpoint at line {line} removed.")

    def restart(self) -> DebuggerResponse:
        """Discard injected changes and reset stdin. Breakpoints that were not hit remain."""
        self._start_process(State.start)
        return DebuggerResponse("Paused before line 1.")

    def resume(self, step: bool = False) -> DebuggerResponse:
        """Run to a breakpoint, an uncaught exception or the end. With `step`, stop at the next line."""
        if self.state == State.post_mortem:
            return self.restart()
        try:
            reply = self._send_command({"breakpoints": sorted(self.breakpoints), "step": step})
        except _ProcessLostError as error:
            return self._restart_after_failure(error)
        output = self._read_new_output()
        if reply.get("event") == "line" and self.stack:
            self.state = State.runtime
            self.breakpoints.discard(self.stack[-1][1])
            return DebuggerResponse(f"{output}Paused before {self._format_location()}")
        if reply.get("event") == "exception":
            self.state = State.post_mortem
            return DebuggerResponse(
                f"{output}{reply.get('error')}\nFrozen after the exception, at {self._format_location()}", ok=False
            )
        self._start_process(State.done)
        return DebuggerResponse(f"{output}The program ended without an exception, and is back at its top.")

    def interact(self, code: str) -> DebuggerResponse:
        """Execute `code` in the paused frame. Its changes persist until a restart."""
        try:
            reply = self._send_command({"code": code})
        except _ProcessLostError as error:
            return self._restart_after_failure(error)
        traceback = reply.get("error")
        if self.state in (State.runtime, State.runtime_error):
            self.state = State.runtime_error if traceback else State.runtime
        return DebuggerResponse(
            f"{reply.get('printed')}{traceback or ''}".rstrip() or "It ran, and printed nothing.", ok=not traceback
        )
