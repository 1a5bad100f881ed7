"""Execution records: the labels of the alignment task, from running a program in the sandbox."""

import ast
from dataclasses import dataclass, field
from typing import Any

from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs.script import Script
from tenfold_coderl_plus.tracer import trace_variables

UNPARSABLE_COMPLEXITY = 999
BRANCH_NODES = (ast.If, ast.While, ast.For, ast.AsyncFor, ast.ExceptHandler)


@dataclass
class ExecutionRecord:
    """A program, its input, and the observed result of running it."""

    program: str
    stdin: str
    output: str  # the program's actual output, not the test's expected output
    variables: dict[str, Any]  # the final values, as JSON data
    sets: list[str] = field(default_factory=list)  # the names of the variables that are compared without order


def compute_complexity(program: str) -> int:
    """Return the cyclomatic complexity of `program`, or `UNPARSABLE_COMPLEXITY`."""
    try:
        nodes = list(ast.walk(ast.parse(program)))
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return UNPARSABLE_COMPLEXITY
    boolean_operator_count = sum(len(node.values) - 1 for node in nodes if isinstance(node, ast.BoolOp))
    return 1 + boolean_operator_count + sum(isinstance(node, BRANCH_NODES) for node in nodes)


def _execute_once(script: Script, sandbox: Sandbox, max_variables: int) -> ExecutionRecord | None:
    with sandbox.start(trace_variables, vars(script), stdin=script.stdin) as process:
        reported, exit_result = process.channel.receive(), process.wait()
        output = process.read_output().decode(errors="replace").strip()
    try:
        kept = [(str(name), value, is_set) for name, value, is_set in reported[max(0, len(reported) - max_variables) :]]
    except TypeError, ValueError, KeyError:
        return None
    if not output or exit_result.status:
        return None
    variables = {name: value for name, value, _ in kept}
    set_names = [name for name, _, is_set in kept if is_set]
    return ExecutionRecord(script.source, script.stdin, output, variables, set_names)


def record_execution(script: Script, sandbox: Sandbox, max_variables: int) -> ExecutionRecord | None:
    """Run `script` twice. Return None unless it exits with status 0, prints output, and both runs agree."""
    first = _execute_once(script, sandbox, max_variables)
    return first if first and first == _execute_once(script, sandbox, max_variables) else None
