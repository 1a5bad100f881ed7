"""Runs inside the sandbox: executes a program, and reports the final values of its variables."""

import json
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from tenfold.sandbox.channel import Channel
from tenfold.sandbox.programs.script import Script, prepare_namespace, run_as_script

SERIALIZABLE_TYPES = (int, float, str, bool, list, dict, tuple, set, type(None))
CO_OPTIMIZED = 1  # the `co_flags` bit that distinguishes a function from a module or a class body
MAX_VALUE_CHARACTERS = 2000  # a longer value would not fit in a response


def trace_variables(channel: Channel, **fields: Any) -> None:
    """Execute the script, and send [name, JSON value, is_set] for each variable, in order of first assignment."""
    script = Script(**fields)
    namespace = prepare_namespace(script)
    entry_locals: dict[bool, dict[str, Any]] = {True: {}, False: {}}  # keyed by whether the function returned a value

    def trace_call(frame: FrameType, *_: Any) -> Any:
        """Trace only entry functions, such as `main()`, which the top level calls without arguments."""
        caller, code = frame.f_back, frame.f_code
        is_function = code.co_flags & CO_OPTIMIZED and not code.co_name.startswith("<")
        is_user_function = is_function and frame.f_globals is namespace
        if is_user_function and not code.co_argcount and caller and caller.f_code.co_name == "<module>":
            frame.f_trace_lines = False
            return trace_return
        return None

    def trace_return(frame: FrameType, event: str, result: Any) -> Any:
        if event == "return":
            entry_locals[result is not None] = dict(frame.f_locals)
        return trace_return

    sys.settrace(trace_call)
    run_as_script(script, namespace)
    sys.settrace(None)
    # Globals come first in the order, and take precedence over the entry function's locals.
    variables = _serialize_variables(namespace | entry_locals[False] | namespace)
    # A function that returns a value, as in `n = read()`, is a helper: its locals are only a fallback.
    channel.send(variables or _serialize_variables(entry_locals[True]))


def _serialize_variables(namespace: dict[str, Any]) -> list[Any]:
    variables = []
    for name, value in namespace.items():
        if type(value) in SERIALIZABLE_TYPES and not name.startswith("_"):
            with suppress(TypeError, ValueError, RecursionError):  # skip only this variable
                text = json.dumps(list(value) if type(value) is set else value, allow_nan=False)
                if len(text) <= MAX_VALUE_CHARACTERS:
                    variables.append([name, json.loads(text), type(value) is set])
    return variables
