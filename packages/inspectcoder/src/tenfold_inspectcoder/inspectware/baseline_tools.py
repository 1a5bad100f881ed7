"""The debugging tools of the baselines and ablations: a basic-block trace, and unmodified pdb."""

import ast
from contextlib import suppress

from tenfold.sandbox.client import UNLIMITED_TEST_COUNT, Sandbox
from tenfold.sandbox.programs.script import Script
from tenfold_inspectcoder.inspectware import tracer

MAX_BLOCKS = 10
DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)


def _is_executable(statement: ast.stmt) -> bool:
    """Return whether `statement` is neither a definition nor a bare constant, such as a docstring."""
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not (is_constant or isinstance(statement, DEFINITIONS))


def find_block_starts(program: str) -> list[int]:
    """Return the first line of each basic block: a body's start, a loop header, or what follows a branch."""
    starts = set()
    with suppress(SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(program)):
            for body in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
                statements = list(filter(_is_executable, body)) if isinstance(body, list) else []
                for previous, statement in zip([None, *statements], statements, strict=False):
                    if previous is None or hasattr(previous, "body") or isinstance(statement, ast.For | ast.While):
                        starts.add(statement.lineno)
    return sorted(starts)


def format_block_trace(script: Script, program: str, sandbox: Sandbox) -> str:
    """Format the first and last blocks of the failing run, `MAX_BLOCKS` in all, with the variables after each."""
    arguments = {"script": vars(script), "starts": find_block_starts(program), "max_blocks": MAX_BLOCKS}
    with sandbox.start(tracer.trace_blocks, arguments, stdin=script.stdin) as process:
        blocks = process.channel.receive()
    source, parts = script.source.split("\n"), []
    with suppress(TypeError, KeyError, IndexError, AttributeError):
        for block_number, block in enumerate(blocks, 1):
            values = ", ".join(f"{name} = {value}" for name, value in block["variables"].items())
            parts += [
                f"Block {block_number}:",
                *(source[line - 1] for line in dict.fromkeys(block["lines"])),
                f"# then {values}",
            ]
    return "\n".join(parts) or "The run gave no trace."


class RawPdb:
    """A pdb process without state tracking, restarts or output filtering."""

    def __init__(self, script: Script, sandbox: Sandbox) -> None:
        arguments = {"script": vars(script), "seconds": sandbox.seconds}
        self.process = sandbox.start(tracer.run_raw_pdb, arguments, stdin=script.stdin, test_count=UNLIMITED_TEST_COUNT)
        self.timeout_seconds, self.output_offset = sandbox.wall_timeout_seconds, 0
        self.is_alive = self.process.channel.receive() is not None

    def close(self) -> None:
        """Terminate the pdb process."""
        self.process.__exit__()

    def send_command(self, command: str) -> str:
        """Send one line to pdb, and return its new output."""
        if self.is_alive:
            self.process.channel.send(command)
            try:
                self.is_alive = self.process.channel.receive(self.timeout_seconds) is not None
            except TimeoutError:
                self.is_alive = False
        output = self.process.read_output(1, self.output_offset)
        self.output_offset += len(output)
        text = output.decode(errors="replace")
        return text if self.is_alive else f"{text}\npdb has exited."
