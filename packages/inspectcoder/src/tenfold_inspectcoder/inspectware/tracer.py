"""The debugger's side inside the sandbox. It communicates over a channel, separately from the program's output."""

import ast
import io
import reprlib
import signal
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from tenfold.sandbox.channel import Channel
from tenfold.sandbox.programs.script import Script, format_traceback, prepare_namespace, run_as_script, run_tests

MAX_OUTPUT_CHARACTERS = 100_000
MAX_FRAMES = 12

short_repr = reprlib.Repr()
short_repr.maxstring = short_repr.maxother = 200
short_repr.maxlist = short_repr.maxtuple = short_repr.maxset = short_repr.maxdict = 12


def iterate_code_lines(code: CodeType) -> Iterator[int]:
    """Yield the executable line numbers of `code` and of its nested code objects."""
    yield from (line for _, _, line in code.co_lines() if line)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_lines(constant)


def execute_script(script: Script, namespace: dict[str, Any]) -> BaseException | None:
    """Run `script`, and return its first exception, including one that a test runner caught."""
    try:
        if not script.runner:
            return run_as_script(script, namespace)  # type: ignore[func-returns-value]
        return next(filter(None, dict(run_tests(script, namespace)).values()), None)
    except BaseException as error:
        return error


def format_variables(variables: dict[str, Any]) -> dict[str, str]:
    """Return short reprs of `variables`, without dunder names, callables and modules."""
    return {
        name: short_repr.repr(value)
        for name, value in variables.items()
        if name.isidentifier() and not name.startswith("__") and not (callable(value) or isinstance(value, type(sys)))
    }


class _BlockedStdin(io.TextIOBase):
    def read(self, *_: Any) -> str:
        raise RuntimeError("Injected code may not read the program's input.")

    readline = readlines = read  # type: ignore[assignment]
    buffer = property(lambda self: self)


def execute_injected_code(code: str, frame_globals: dict[str, Any], frame_locals: dict[str, Any]) -> dict[str, Any]:
    """Execute `code` up to its first error, printing the value of each bare expression, and write changes back."""
    # One merged namespace, since a comprehension cannot see the locals that are given to exec.
    namespace = frame_globals if frame_locals is frame_globals else frame_globals | frame_locals
    initial_namespace = dict(namespace)
    output, error = io.StringIO(), None
    stdin, sys.stdin = sys.stdin, _BlockedStdin()
    try:
        with redirect_stdout(output), redirect_stderr(output):
            for statement in ast.parse(textwrap.dedent(code)).body:
                if not isinstance(statement, ast.Expr):
                    exec(compile(ast.Module([statement], []), "<injected>", "exec"), namespace)
                    continue
                value = eval(compile(ast.Expression(statement.value), "<injected>", "eval"), namespace)
                if value is not None:
                    print(repr(value))
    except BaseException as raised:
        error = format_traceback(raised)
    finally:
        sys.stdin = stdin
    for name, value in list(namespace.items()):
        if name not in initial_namespace or initial_namespace[name] is not value:
            is_global = name in frame_globals and name not in frame_locals
            scope = frame_globals if is_global else frame_locals
            scope[name] = value
    return {"printed": output.getvalue()[:MAX_OUTPUT_CHARACTERS], "error": error}


class Tracer:
    """Runs a script under `sys.settrace`, and serves the session's commands at each pause."""

    def __init__(self, channel: Channel, script: Script, seconds: float) -> None:
        self.channel, self.script, self.seconds = channel, script, seconds
        self.namespace = prepare_namespace(script)
        self.files = {script.name, str(Path(script.name).resolve())}
        self.breakpoints: set[int] = set()
        self.step_frames: list[FrameType] | None = None  # where a step may end; [] is any frame, None is no step

    def serve_commands(self, event: str, stack: list[tuple[FrameType, int]], **extra_fields: Any) -> None:
        """Pause, and serve commands until one resumes the program. `stack` has the outermost frame first."""
        script_stack = [(frame, line) for frame, line in stack if frame.f_code.co_filename in self.files]
        frame = (script_stack or stack)[-1][0] if stack else None
        frame_globals, frame_locals = (frame.f_globals, frame.f_locals) if frame else (self.namespace, self.namespace)
        if frame and len(script_stack) > 1 and frame.f_code.co_name == "<genexpr>":
            # A generator expression's frame has only the names that it uses.
            frame_locals = dict(script_stack[-2][0].f_locals) | dict(frame_locals)
        calls = [[frame.f_code.co_name, line] for frame, line in script_stack[-MAX_FRAMES:]]
        reply = {"event": event, "stack": calls} | extra_fields
        while True:
            with suppress(ValueError, OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            self.channel.send(reply | {"variables": format_variables(frame_locals)})
            command = self.channel.receive()
            signal.setitimer(signal.ITIMER_PROF, self.seconds)
            if "code" not in command:
                self.breakpoints = set(command["breakpoints"])
                self.step_frames = [frame for frame, _ in stack] if command["step"] else None
                return
            reply = execute_injected_code(command["code"], frame_globals, frame_locals)

    def on_call(self, frame: FrameType, *_: Any) -> Any:
        """Trace only the frames of the debugged file."""
        return self.on_line if frame.f_code.co_filename in self.files else None

    def on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        """Pause at a breakpoint or at the end of a step."""
        is_step_target = self.step_frames is not None and (not self.step_frames or frame in self.step_frames)
        if event == "line" and (is_step_target or frame.f_lineno in self.breakpoints):
            self.serve_commands("line", list(traceback.walk_stack(frame))[::-1])
        return self.on_line

    def run(self) -> None:
        """Run the script, with a pause before it starts and after it ends or raises."""
        lines = []
        with suppress(SyntaxError, ValueError):  # reported when the program runs
            lines = sorted(set(iterate_code_lines(compile(self.script.source, self.script.name, "exec"))))
        self.serve_commands("start", [], lines=lines)
        if self.breakpoints or self.step_frames is not None:  # otherwise the program never pauses, so skip tracing
            sys.settrace(self.on_call)
        error = execute_script(self.script, self.namespace)
        sys.settrace(None)
        if error is None:
            self.serve_commands("end", [])
        else:
            self.serve_commands(
                "exception", list(traceback.walk_tb(error.__traceback__)), error=format_traceback(error)
            )


def run_debugger(channel: Channel, script: dict[str, Any], seconds: float) -> None:
    """Serve a `Session` over `channel`, with `seconds` of CPU time per command."""
    Tracer(channel, Script(**script), seconds).run()


def trace_blocks(channel: Channel, script: dict[str, Any], starts: list[int], max_blocks: int) -> None:
    """Send the executed blocks that begin at the lines `starts`, each with the variables after it."""
    tracer, blocks = Tracer(channel, Script(**script), 0), []
    open_blocks: dict[FrameType, list[int]] = {}

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        ends_block = event == "return" or (event == "line" and frame.f_lineno in starts)
        if ends_block and (lines := open_blocks.pop(frame, None)):
            blocks.append({"lines": lines, "variables": format_variables(frame.f_locals)})
            if len(blocks) > max_blocks:
                del blocks[max_blocks // 2]  # keep the first and the last blocks
        if event == "line" and (frame.f_lineno in starts or frame in open_blocks):
            open_blocks.setdefault(frame, []).append(frame.f_lineno)
        return on_line

    def on_call(frame: FrameType, *_: Any) -> Any:
        is_anonymous = frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>"
        return on_line if tracer.on_call(frame) and not is_anonymous else None

    sys.settrace(on_call)
    execute_script(tracer.script, tracer.namespace)
    sys.settrace(None)
    channel.send(blocks)


def run_raw_pdb(channel: Channel, script: dict[str, Any], seconds: float) -> None:
    """Run unmodified pdb, reading its commands from `channel`."""
    import pdb

    class CommandReader:
        def readline(self) -> str:
            sys.stdout.flush()
            channel.send("waiting")
            signal.setitimer(signal.ITIMER_PROF, seconds)
            return f"{channel.receive()}\n"

    target = Script(**script)
    namespace, commands = prepare_namespace(target), CommandReader()
    Path(target.name).write_text(target.source)
    sys.path.append(str(Path.cwd()))  # where pdb looks for the file of a breakpoint
    skipped_modules = ["sandboxed_*", "tenfold.*", "unittest.*", "_pytest.*", "pluggy.*", "importlib.*"]
    debugger = pdb.Pdb(stdin=commands, stdout=sys.stdout, skip=skipped_modules, readrc=False, nosigint=True)  # type: ignore[arg-type]
    if error := debugger.runcall(execute_script, target, namespace):
        print(format_traceback(error))
        debugger.reset()
        debugger.interaction(None, error.__traceback__)
