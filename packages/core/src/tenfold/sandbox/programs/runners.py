"""Inside the sandbox: run unittest or pytest tests in the program's own process."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from tenfold.sandbox.programs.integrity import FRAMEWORK_PACKAGES, HARNESS_PACKAGES, Guard, Snapshot, list_modules

SKIPPED = "The test was skipped."
INCOMPLETE = "The test did not run to its end."

TestErrors = dict[str, BaseException | None]  # by test name; None is a pass


def import_test_modules(*sources: str) -> list[Any]:
    """Import what `sources` import, before the program can replace it, and return those modules."""
    nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module]
    modules = []
    for name in dict.fromkeys(["unittest", *names]):
        with suppress(ImportError):  # the tests report it when they run
            modules.append(import_module(name))
    return modules


def snapshot_framework(*namespaces: Mapping[str, Any]) -> Snapshot:
    """Record the test frameworks, the builtins, this harness and `namespaces`."""
    return Snapshot([*map(vars, list_modules(FRAMEWORK_PACKAGES + HARNESS_PACKAGES)), *namespaces])


def run_unittest(
    names: list[str], namespace: dict[str, Any], on_test_start: Callable[[], object], guard: Guard | None = None
) -> TestErrors:
    """Run the methods `Class.test` of `namespace`. A skip by a decorator passes, and any other skip has no result."""
    import unittest

    errors: TestErrors = {}

    def get_name(test: Any) -> str:
        return f"{type(test).__name__}.{getattr(test, '_testMethodName', test)}"

    class Recorder(unittest.TestResult):
        def startTest(self, test: Any) -> None:
            on_test_start()

        def addSuccess(self, test: Any) -> None:
            is_complete = guard is None or get_name(test) in guard.completed_tests
            errors.setdefault(get_name(test), None if is_complete else AssertionError(INCOMPLETE))

        def addExpectedFailure(self, test: Any, error: Any) -> None:
            errors.setdefault(get_name(test), None)

        def addError(self, test: Any, error: Any) -> None:
            errors[get_name(test)] = errors.get(get_name(test)) or error[1]

        def addSubTest(self, test: Any, _: Any, error: Any) -> None:
            if error:
                self.addError(test, error)

        def addSkip(self, test: Any, reason: str) -> None:
            if get_name(test) in skipped:
                errors.setdefault(get_name(test), None)

        addFailure = addError  # type: ignore[assignment]

    tests, skipped = [], set()
    for name in names:
        class_name, _, method_name = name.partition(".")
        tests.append(test := namespace[class_name](method_name))
        method = getattr(test, method_name)
        if any(getattr(owner, "__unittest_skip__", False) for owner in (test, method)):
            skipped.add(name)
        if guard:
            setattr(test, method_name, guard.track_completion(name, method))
    unittest.TestSuite(tests).run(Recorder())
    return errors


def run_pytest(selected: list[str], on_test_start: Callable[[], object], guard: Guard | None = None) -> TestErrors:
    """Run the `selected` files or test ids of the working directory."""
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    import unittest  # noqa: F401  (so that the snapshot covers it)

    import pytest

    errors: TestErrors = {}
    failures: dict[
        str, BaseException
    ] = {}  # separate, because a test whose subtest failed is itself reported as passed
    snapshots = [Snapshot(map(vars, list_modules(("unittest", *HARNESS_PACKAGES))))]

    def verify_snapshots() -> None:
        for snapshot in snapshots if guard else ():
            with suppress(AssertionError):  # the guard has recorded it
                guard.verify(snapshot)  # type: ignore[union-attr]

    class Recorder:
        def pytest_collection(self) -> None:  # pytest has finished patching itself
            snapshots.append(snapshot_framework())

        def pytest_collection_finish(self, session: Any) -> None:
            errors.update({item.nodeid: RuntimeError(INCOMPLETE) for item in session.items})
            modules = {item.module for item in session.items if hasattr(item, "module")}
            snapshots.append(Snapshot(map(vars, modules)))
            verify_snapshots()

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_call(self, item: Any) -> None:
            if guard:
                item.obj = guard.track_completion(item.nodeid, item.obj)

        def pytest_runtest_logreport(self, report: Any) -> None:
            on_test_start()
            if report.failed:
                errors[report.nodeid] = failures.setdefault(report.nodeid, AssertionError(report.longreprtext[-500:]))
            elif report.skipped:  # a skip during setup comes from the test, not from the program
                errors[report.nodeid] = None if report.when == "setup" else RuntimeError(SKIPPED)
            elif report.when == "call" and (guard is None or report.nodeid in guard.completed_tests):
                errors[report.nodeid] = None

        def pytest_sessionfinish(self) -> None:  # every fixture's mocks are undone
            verify_snapshots()

        def pytest_exception_interact(self, node: Any, call: Any) -> None:
            error = call.excinfo.value
            failures[node.nodeid] = (type(error).__name__ == "CollectError" and error.__cause__) or error

    options = f"-s -p no:cacheprovider -p no:terminal -c {os.devnull} --rootdir=. --confcutdir=.".split()
    pytest.main([*options, *selected], [Recorder()])
    return errors | failures
