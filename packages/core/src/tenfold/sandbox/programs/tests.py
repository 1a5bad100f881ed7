"""The test formats. Each grades a program in the sandbox, and can export one case as a standalone script."""

import ast
import math
import re
import secrets
import socket
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from tenfold.sandbox.client import UNLIMITED_TEST_COUNT, ExitResult, Process, Sandbox
from tenfold.sandbox.programs import assertions
from tenfold.sandbox.programs import script as scripts
from tenfold.sandbox.programs.imports import list_imports
from tenfold.sandbox.programs.runners import SKIPPED
from tenfold.sandbox.programs.script import Script

MAX_SHOWN_CHARACTERS = 500
MAX_CACHED_PRELUDES = 8  # the number of (sandbox, prelude) keys that keep idle checker processes
DEFAULT_TEST_COUNT = 20  # sets the time limit when the tests have not been collected yet
LIMIT_MESSAGES = {"time": "The program ran out of time.", "disk": "The program wrote too much to disk."}
# Tests that mention these share state with the program: mocks, files, streams, random seeds or figures.
SHARED_STATE = re.compile(
    r"(?i:mock|patch|seed|stdout|stdin)|\b(?:os|sys|open|tempfile|shutil|pathlib|Path|plt|logging|warnings|socket"
    r"|assertWarns\w*|assertLogs|assertIs|assertIsNot|globals|threading|subprocess|sqlite3)\b"
)
# Values of these modules cross between processes as plain data.
PLAIN_DATA_MODULES = {
    *("unittest", "doctest", "bisect", "collections", "copy", "decimal", "fractions", "functools", "heapq"),
    *("itertools", "math", "operator", "random", "re", "string", "typing"),
}
RUN_ONE_TEST = """
def run_one_test(name):
    from tenfold.sandbox.programs.runners import run_unittest
    errors = run_unittest([name], globals(), lambda: None)
    if error := next(filter(None, errors.values()), None):
        raise error
    assert name in errors, "The test did not run."
"""

_idle_checkers: dict[tuple[str, str], list[Process]] = {}  # by (sandbox, prelude), least recently used first
_idle_checkers_lock = threading.Lock()


def _release_checker(key: tuple[str, str], checker: Process) -> None:
    """Return `checker` to the pool, and evict the least recently used key if there are too many."""
    with _idle_checkers_lock:
        _idle_checkers[key] = [*_idle_checkers.pop(key, []), checker]
        evicted = _idle_checkers.pop(next(iter(_idle_checkers))) if len(_idle_checkers) > MAX_CACHED_PRELUDES else []
    for process in evicted:
        process.close()


class Outcome(NamedTuple):
    """The result of running a program against its tests."""

    passed: bool
    case: Any = None  # the first failing case, as `build_script` and `format_case` take it
    error: str = ""
    timeout: bool = False


def _create_failure(case: Any, exit_result: ExitResult, error: Any) -> Outcome:
    if exit_result.limit:
        return Outcome(False, case, LIMIT_MESSAGES[exit_result.limit], timeout=exit_result.limit == "time")
    return Outcome(False, case, error if isinstance(error, str) else "The program ended too early.")


class Tests(ABC):
    """The test cases of one problem."""

    @property
    @abstractmethod
    def case_count(self) -> int:
        """The number of test cases."""

    @abstractmethod
    def run(self, program: str, sandbox: Sandbox) -> Outcome:
        """Run `program` against the tests. It passes only if every case reports success."""

    @abstractmethod
    def build_script(self, program: str, case: Any) -> Script:
        """Return `program` with one `case` as a single-process script, keeping its line numbers for a debugger."""

    @abstractmethod
    def format_case(self, case: Any) -> str:
        """Return the source of `case`, or its input and expected output, for use in a prompt."""

    def list_variants(self) -> list[Tests]:
        """Return the ways to run these tests, most isolated first. The first that the reference passes is used."""
        return [self]

    def select_variant(self) -> Tests:
        """Return the most isolated variant that is known to work without a reference solution to try."""
        return self

    def to_dict(self: Any) -> dict[str, Any]:
        """Serialize to JSON data, which `from_dict` reads."""
        return {"format": type(self).__name__} | asdict(self)

    @staticmethod
    def from_dict(data: dict[str, Any]) -> Tests:
        """Restore tests of any format from the output of `to_dict`."""
        formats: dict[str, Any] = {
            test_format.__name__: test_format for test_format in (Asserts, Stdio, UnitTests, Pytest)
        }
        return formats[data["format"]](**{name: value for name, value in data.items() if name != "format"})


@dataclass
class Asserts(Tests):
    """Statements that call the program. They run in a separate process, and can access only its `exports`."""

    cases: list[str]
    exports: list[str]
    setup: str = ""  # runs before the cases
    helpers: str = ""  # the test process's copy of code that the program also has
    prelude: str = ""

    @property
    def case_count(self) -> int:
        return len(self.cases)

    def run(self, program: str, sandbox: Sandbox) -> Outcome:
        arguments = {"program": program, "prelude": self.prelude, "seconds": sandbox.seconds}
        test_count = len(self.cases) + 1  # loading the program counts as one
        checker_end, program_end = socket.socketpair()
        with (
            checker_end,
            program_end,
            sandbox.start(assertions.serve_program, arguments, peer=program_end, test_count=test_count) as process,
        ):
            program_end.close()
            verdict = self._run_checker(checker_end, sandbox, test_count)
        if verdict["passed"] == len(self.cases) and not verdict["trace"]:
            return Outcome(True)
        limit = process.terminate().limit or ("time" if verdict["timeout"] else None)
        return _create_failure(min(verdict["passed"], len(self.cases) - 1), ExitResult(1, limit), verdict["trace"])

    def _run_checker(self, program_socket: socket.socket, sandbox: Sandbox, test_count: int) -> dict[str, Any]:
        key = repr(sandbox), self.prelude
        with _idle_checkers_lock:
            checker = _idle_checkers[key].pop() if _idle_checkers.get(key) else None
        if checker is None:
            checker = sandbox.start(assertions.serve_checks, {"prelude": self.prelude}, test_count=UNLIMITED_TEST_COUNT)
            checker.channel.receive()
        request = {name: getattr(self, name) for name in ("helpers", "setup", "cases", "exports")}
        with suppress(ConnectionError, TimeoutError):
            socket.send_fds(checker.channel.connection, [b"."], [program_socket.fileno()])
            checker.channel.send(
                request | {"seconds": sandbox.seconds, "wall_timeout_seconds": sandbox.wall_timeout_seconds}
            )
            if verdict := checker.channel.receive(sandbox.wall_timeout_seconds * (test_count + 1)):
                _release_checker(key, checker)
                return verdict
        checker.close()
        return {"passed": 0, "trace": "The test itself did not finish.", "timeout": True}

    def build_script(self, program: str, case: int) -> Script:
        return Script(f"{program.rstrip()}\n\n{self.format_case(case)}\n", prelude=self.prelude, main=False)

    def format_case(self, case: int) -> str:
        return f"{self.setup}\n{self.cases[case]}".strip()


@dataclass
class Stdio(Tests):
    """Runs the program once for each input, and compares its stdout. The expected output never enters the sandbox."""

    inputs: list[str]
    outputs: list[str]
    prelude: str = ""

    @property
    def case_count(self) -> int:
        return len(self.outputs)

    def run(self, program: str, sandbox: Sandbox) -> Outcome:
        for case, expected in enumerate(self.outputs):
            script = self.build_script(program, case)
            with sandbox.start(scripts.run, vars(script) | {"stdin": ""}, stdin=script.stdin) as process:
                error, exit_result = process.channel.receive(), process.wait()
                actual = process.read_output().decode(errors="replace")
            if exit_result.status or exit_result.limit:
                return _create_failure(case, exit_result, error)
            if not compare_output(actual, expected):
                return Outcome(False, case, f"Wrong output. The program printed:\n{actual[:MAX_SHOWN_CHARACTERS]}")
        return Outcome(True)

    def build_script(self, program: str, case: int) -> Script:
        return Script(program, self.inputs[case], self.prelude)

    def format_case(self, case: int) -> str:
        test_input, expected = (texts[case].strip()[:MAX_SHOWN_CHARACTERS] for texts in (self.inputs, self.outputs))
        return f"Input:\n{test_input}\nExpected output:\n{expected}"


def compare_output(actual: str, expected: str) -> bool:
    """Return whether each line has the same tokens. Decimals have a tolerance of 1e-6, and integers have none."""
    actual_lines = [line.split() for line in actual.strip().splitlines()]
    expected_lines = [line.split() for line in expected.strip().splitlines()]
    if actual_lines == expected_lines:
        return True
    if list(map(len, actual_lines)) != list(map(len, expected_lines)):
        return False
    return all(
        map(_compare_tokens, chain.from_iterable(actual_lines), chain.from_iterable(expected_lines), strict=True)
    )


def _compare_tokens(actual: str, expected: str) -> bool:
    if actual == expected:
        return True
    try:
        return "." in expected and math.isclose(float(actual), float(expected), rel_tol=1e-6, abs_tol=1e-6)
    except ValueError:
        return False


class _InProcessTests(Tests):
    """Tests that a runner executes in the program's process, which their mocks require."""

    def _collect_results(self, script: Script, sandbox: Sandbox, test_count: int) -> tuple[Any, ExitResult]:
        """Return each test's error or None, or else the error that aborted the run, with the exit result.

        The random nonce prevents a program from forging the results by writing to the channel.
        """
        nonce = secrets.token_hex(8)
        with sandbox.start(scripts.run, vars(script) | {"nonce": nonce}, test_count=test_count + 1) as process:
            message = process.channel.receive()
        results = message.get(nonce) if isinstance(message, dict) else message
        return results, process.terminate()

    def _grade_script(self, script: Script, sandbox: Sandbox, required: list[str]) -> Outcome:
        results, exit_result = self._collect_results(script, sandbox, len(required) or DEFAULT_TEST_COUNT)
        if not isinstance(results, dict) or not results:
            return _create_failure((required or script.tests)[0], exit_result, results or "No test ran to its end.")
        default_error = next(filter(None, results.values()), "The test did not run.")  # such as from setUpClass
        failed = [name for name in required or results if results.get(name, default_error) is not None]
        return Outcome(False, failed[0], str(results.get(failed[0], default_error))) if failed else Outcome(True)


@dataclass
class UnitTests(_InProcessTests):
    """unittest classes that follow the program in its file."""

    source: str
    entry: str | None = None  # the function under test
    starter: str = ""  # the problem's starter code, whose imports and constants the tests may use
    is_separate: bool = False  # whether they run in a separate process, and call `entry` through a proxy

    def list_variants(self) -> list[Tests]:
        is_separable = self.entry and not SHARED_STATE.search(self.source)
        return [replace(self, is_separate=True), self] if is_separable else [self]

    def select_variant(self) -> Tests:
        is_plain = list_imports(f"{self.starter}\n{self.source}") <= PLAIN_DATA_MODULES
        return self.list_variants()[0] if is_plain else self

    def _parse_test_classes(self) -> dict[str, dict[str, ast.stmt]]:
        classes = [node for node in ast.parse(self.source).body if isinstance(node, ast.ClassDef)]
        return {
            node.name: {member.name: member for member in node.body if isinstance(member, ast.FunctionDef)}
            for node in classes
            if any("TestCase" in ast.unparse(base) for base in node.bases)
        }

    @property
    def case_count(self) -> int:
        return len(self.names)

    @property
    def names(self) -> list[str]:
        """The test ids, as `Class.method`."""
        return sorted(
            f"{class_name}.{method_name}"
            for class_name, methods in self._parse_test_classes().items()
            for method_name in methods
            if method_name.startswith("test")
        )

    def run(self, program: str, sandbox: Sandbox) -> Outcome:
        names = self.names
        if self.is_separate and self.entry:
            cases = [f"run_one_test({name!r})" for name in names]
            outcome = Asserts(cases, [self.entry], f"{self.source}\n{RUN_ONE_TEST}", self.starter).run(program, sandbox)
            return outcome if outcome.passed else outcome._replace(case=names[outcome.case])
        script = Script(program, runner="unittest", tests=names, test_source=self.source, entry=self.entry)
        return self._grade_script(replace(script, starter=self.starter), sandbox, names)

    def build_script(self, program: str, case: str) -> Script:
        return Script(f"{program.rstrip()}\n\n{self.source}", runner="unittest", tests=[case])

    def format_case(self, case: str) -> str:
        class_name, _, test_name = case.partition(".")
        methods = self._parse_test_classes()[class_name]
        return "\n\n".join(ast.unparse(methods[name]) for name in ("setUp", test_name) if name in methods)


@dataclass
class Pytest(_InProcessTests):
    """pytest files that import the program from the file `name`."""

    name: str
    selected: list[str]  # files or test ids
    files: dict[str, str] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)  # the ids that must pass; by default all that are collected
    reject_wildcards: bool = True  # whether an object that equals anything fails the tests

    @property
    def case_count(self) -> int:
        return len(self.selected)

    def run(self, program: str, sandbox: Sandbox) -> Outcome:
        return self._grade_script(replace(self.build_script(program, ""), tests=self.selected), sandbox, self.required)

    def collect_errors(self, program: str, sandbox: Sandbox) -> dict[str, str | None]:
        """Return the error, or None for a pass, of each test that `program` does not skip."""
        script = replace(self.build_script(program, ""), tests=self.selected)
        results, _ = self._collect_results(script, sandbox, DEFAULT_TEST_COUNT)
        errors = results if isinstance(results, dict) else {}
        return {name: error for name, error in errors.items() if SKIPPED not in str(error)}

    def build_script(self, program: str, case: str) -> Script:
        script = Script(program, runner="pytest", tests=[case], name=self.name, files=self.files)
        return replace(script, reject_wildcards=self.reject_wildcards)

    def format_case(self, case: str) -> str:
        file, *path = case.partition("[")[0].split("::")
        source = self.files.get(file, "").lstrip("\ufeff")
        nodes = ast.walk(ast.parse(source)) if path else ()
        return next((ast.unparse(node) for node in nodes if getattr(node, "name", None) == path[-1]), source)
