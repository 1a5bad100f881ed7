"""Parse the Inspector's completion. Tool calls take literal arguments only, and are never evaluated."""

import ast
import re
import textwrap
from typing import Any, NamedTuple

from tenfold.tasks.graders.code_extraction import extract_code_blocks

HEADING_PATTERN = r"^\W{{0,6}}{}\b[ \t:*]*"


class ToolCall(NamedTuple):
    """A parsed call with its single literal argument."""

    tool: str
    argument: Any


class MalformedActionError(Exception):
    """An action cannot be parsed. The message is shown to the model."""


def _split_at_heading(text: str, heading: str) -> list[str]:
    return re.split(HEADING_PATTERN.format(heading), text, maxsplit=1, flags=re.MULTILINE)


def parse_sections(reply: str) -> tuple[str, str]:
    """Return the thought and the action of `reply`, without any hallucinated observation."""
    before_observation = _split_at_heading(reply, "OBSERVATION")[0]
    thought, *action = _split_at_heading(before_observation, "ACTION")
    return _split_at_heading(thought, "THOUGHT")[-1].strip(), "".join(action).strip("\n").rstrip()


def parse_tool_calls(action: str) -> list[ToolCall]:
    """Parse one call per statement of `action`, or raise `MalformedActionError`."""
    code = re.sub(r"(?m)^`(.*)`$", r"\1", (extract_code_blocks(action) or [action])[0])
    try:
        calls = []
        for statement in ast.parse(textwrap.dedent(code)).body:
            call = getattr(statement, "value", None)
            if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)):
                raise ValueError("a line is not a call")
            (argument,) = [*call.args, *(keyword.value for keyword in call.keywords)]
            calls.append(ToolCall(call.func.id, ast.literal_eval(argument)))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError) as error:
        raise MalformedActionError(
            "The action could not be read. Write calls with one literal argument each."
        ) from error
    if not calls:
        raise MalformedActionError("The reply had no call under ### ACTION.")
    return calls


def suppress_stdout(code: str) -> str:
    """Wrap `code` so that it runs without printing, for `repair.inspection=false`."""
    return f"import contextlib as _c\nwith _c.redirect_stdout(None):\n{textwrap.indent(code, '    ')}\n    pass"
