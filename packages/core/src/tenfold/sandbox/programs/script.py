"""Inside the sandbox: run a program, as a script or under a test runner."""

import atexit
import bisect  # noqa: F401  (the fork server preloads what programs commonly import)
import builtins
import copy  # noqa: F401
import gc
import heapq  # noqa: F401
import inspect
import io
import linecache
import os
import random  # noqa: F401
import signal
import statistics  # noqa: F401
import string  # noqa: F401
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from tenfold.sandbox.channel import Channel
from tenfold.sandbox.programs.integrity import Guard
from tenfold.sandbox.programs.runners import (
    TestErrors,
    import_test_modules,
    run_pytest,
    run_unittest,
    snapshot_framework,
)

SOLUTION_FILE, TEST_FILE = "solution.py", "test.py"
MAX_TRACE_FRAMES, MAX_TRACE_CHARACTERS = 8, 4000


@dataclass
class Script:
    """A program and how to run it in one process. Without a `runner`, `source` runs as a script."""

    source: str
    stdin: str = ""
    prelude: str = ""  # its names become builtins, so the line numbers of `source` do not change
    runner: str | None = None  # "unittest" for the classes in the source, or "pytest" for those in `files`
    tests: list[str] = field(default_factory=list)  # the test ids, in the runner's format
    test_source: str = ""  # for grading under unittest: the test classes, compiled separately from `source`
    starter: str = ""  # for grading under unittest: the starter code, whose imports the tests may use
    entry: str | None = None  # for grading under unittest: the function under test
    reject_wildcards: bool = True  # for grading under pytest: whether an object that equals anything fails the tests
    name: str = SOLUTION_FILE  # the file name of `source`
    files: dict[str, str] = field(default_factory=dict)  # the contents of other files, by relative path
    main: bool = True  # whether its __name__ is "__main__"


def install_prelude(prelude: str) -> None:
    """Execute `prelude`, and add the names that it defines to the builtins."""
    sys.set_int_max_str_digits(0)
    names: dict[str, Any] = {}
    exec(prelude, names)
    vars(builtins).update({name: value for name, value in names.items() if not hasattr(builtins, name)})


def create_module_namespace(name: str) -> dict[str, Any]:
    """Register an empty module as `name`, and return its namespace."""
    module = sys.modules[name] = ModuleType(name)
    return vars(module)


def run_source(source: str, namespace: dict[str, Any], file: str = SOLUTION_FILE) -> None:
    """Execute `source` in `namespace`. Tracebacks show its lines under the name `file`."""
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec", dont_inherit=True), namespace)


def format_traceback(error: BaseException) -> str:
    """Format `error` with only the frames of the program and its tests, under reproducible relative paths."""
    scratch_prefix = f"{Path.cwd()}{os.sep}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [
        f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {(frame.line or "")[:300]}\n'
        for frame in frames
        if frame.filename.startswith(scratch_prefix) or not frame.filename.startswith((os.sep, "<frozen"))
    ]
    message = "".join(traceback.format_exception_only(error))[:MAX_TRACE_CHARACTERS]
    return "".join([*lines[-MAX_TRACE_FRAMES:], message]).replace(scratch_prefix, "").rstrip()


def prepare_namespace(script: Script) -> dict[str, Any]:
    """Install the script's prelude and files, and return the namespace in which its source will run."""
    install_prelude(script.prelude)
    sys.argv = [script.name]
    if script.runner == "pytest":
        for name, text in (script.files | {script.name: script.source}).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        sys.path[:0] = [str(directory.resolve()) for directory in reversed(Path(script.name).parents)]
    return create_module_namespace("__main__" if script.main and not script.runner else Path(SOLUTION_FILE).stem)


def run_as_script(script: Script, namespace: dict[str, Any]) -> None:
    """Run the source, then shut down as the interpreter does: join threads, run exit handlers, flush files."""
    try:
        run_source(script.source, namespace, script.name)
    except SystemExit as error:
        if error.code not in (None, 0):
            raise
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    atexit._run_exitfuncs()
    for file_type in (io.TextIOWrapper, io.BufferedWriter):  # such as open(1, "w"), which was never closed
        for file in [value for value in gc.get_objects() if type(value) is file_type]:
            with suppress(ValueError):
                file.flush()


def run_tests(script: Script, namespace: dict[str, Any], guard: Guard | None = None) -> TestErrors:
    """Run the script's tests, each with the full time limit. A debugger passes no `guard`."""
    restart_timer = partial(signal.setitimer, signal.ITIMER_PROF, signal.getitimer(signal.ITIMER_PROF)[0])
    if script.runner == "pytest":
        return run_pytest(script.tests, restart_timer, guard)
    if guard is None:
        run_source(script.source, namespace, script.name)
        return run_unittest(script.tests, namespace, restart_timer)
    modules = import_test_modules(script.starter, script.test_source)
    snapshot = snapshot_framework(*map(vars, modules))
    run_source(script.source, namespace, script.name)
    guard.verify(snapshot)
    guard.check_names(namespace, script.test_source, script.entry)
    sys.modules.update({module.__name__: module for module in modules})
    run_source(script.test_source, namespace, TEST_FILE)
    test_classes = {name: namespace[name] for name in (test.partition(".")[0] for test in script.tests)}
    test_namespace = test_classes | {"__name__": namespace["__name__"]}
    if callable(entry := namespace.get(script.entry or "")) and not inspect.isclass(entry):
        call_snapshot = snapshot_framework(test_namespace, *map(vars, modules))
        namespace[str(script.entry)] = guard.wrap_entry(entry, call_snapshot, namespace)
    final_snapshot = snapshot_framework(test_namespace)
    errors = run_unittest(script.tests, namespace, restart_timer, guard)
    guard.verify(final_snapshot)
    return errors


def _run_guarded_tests(script: Script, namespace: dict[str, Any]) -> dict[str, str | None]:
    """Return each test's error. A violation of the guard fails every test."""
    guard = Guard(str(Path(script.name).resolve()) if script.runner == "pytest" else script.name)
    if script.runner == "unittest":
        guard.block_introspection()
    elif script.reject_wildcards:
        guard.watch_results()
    errors = run_tests(script, namespace, guard)
    reports = {name: [format_traceback(error) if error else None, guard.violation] for name, error in errors.items()}
    return {name: "\n".join(filter(None, report)) or None for name, report in reports.items()}


def run(channel: Channel, nonce: str = "", **fields: Any) -> int:
    """Run `Script(**fields)` and return an exit status. Send any traceback, or with a runner `{nonce: errors}`."""
    script = Script(**fields)
    namespace = prepare_namespace(script)
    try:
        if script.runner:
            channel.send({nonce: _run_guarded_tests(script, namespace)})
        else:
            run_as_script(script, namespace)
    except BaseException as error:
        channel.send(format_traceback(error))
        return 1
    return 0
