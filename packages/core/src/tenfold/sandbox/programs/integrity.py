"""Inside the sandbox: detect a program that tampers with the tests that share its process."""

from __future__ import annotations

import ast
import builtins
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import wraps
from itertools import chain, islice
from operator import attrgetter, contains, eq, is_, methodcaller, ne
from types import CodeType, FunctionType, ModuleType
from typing import Any

FRAMEWORK_PACKAGES = ("unittest", "_pytest", "pytest", "pluggy", "numpy.testing", "pandas.testing", "pandas._testing")
HARNESS_PACKAGES = ("builtins", "json", "math", "contextlib", "tenfold")
# These audit events give access to frames or to arbitrary objects, and so to the harness's own state.
INTROSPECTION_EVENTS = (
    *("sys._getframe", "sys._current_frames", "sys.settrace", "sys.setprofile", "sys.addaudithook"),
    *("sys.monitoring.register_callback", "gc.get_objects", "gc.get_referrers", "gc.get_referents"),
)
FRAME_ATTRIBUTES = frozenset(["tb_frame", "gi_frame", "cr_frame", "ag_frame"])
FRAME_ACCESSORS = frozenset(["currentframe", "stack", "trace", "walk_stack", "walk_tb"])
# No legitimate value equals both members of a pair.
PROBE_PAIRS = [(-987654321, 123456789), (-9e99, 7e77), ("\0a", "\0b"), (["\0a"], ["\0b"]), ({"\0a": 0}, {"\0b": 0})]
MAX_PROBED_ITEMS, MAX_PROBED_DEPTH, MAX_PROBED_RETURNS = 20, 4, 1000
MONITORING_TOOL_ID = 4
WILDCARD_VIOLATION = "The result claims to equal anything."


def list_modules(packages: Iterable[str]) -> list[ModuleType]:
    """Return the imported modules of `packages`."""
    prefixes = tuple(f"{package}." for package in packages)
    return [module for name, module in list(sys.modules.items()) if module and f"{name}.".startswith(prefixes)]


def _is_behavior(value: Any) -> bool:
    return callable(value) or isinstance(value, (ModuleType, property, classmethod, staticmethod))


def _get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))  # noqa: B912  (strict= needs Python 3.14)


class Snapshot:
    """The functions, classes and methods of some namespaces at one moment. Data, such as a cache, may change."""

    def __init__(self, namespaces: Iterable[Mapping[str, Any]]) -> None:
        self.namespaces = list(namespaces)
        self.module_count = len(self.namespaces)
        classes = {
            id(value): vars(value)
            for namespace in self.namespaces
            for value in namespace.values()
            if issubclass(type(value), type)
            and _get_package(value.__module__) == _get_package(namespace.get("__name__")) != "builtins"
        }
        self.namespaces += classes.values()
        members = self._list_members()
        self.functions = [member for member in members if type(member) is FunctionType]
        self.refresh()

    def _list_members(self) -> list[Any]:
        return list(chain.from_iterable(map(methodcaller("values"), self.namespaces)))

    def refresh(self) -> None:
        """Accept the current state, such as a test's own mocks."""
        self.copies = list(map(methodcaller("copy"), self.namespaces))
        self.members = self._list_members()
        self.codes = list(map(attrgetter("__code__"), self.functions))

    def find_change(self) -> str | None:
        """Return the name of something that was replaced, removed or shadowed since `refresh`."""
        members = self._list_members()
        if not _are_identical(self.codes, list(map(attrgetter("__code__"), self.functions))):
            return "a function's __code__"
        if _are_identical(members, self.members):
            return None
        for index, (namespace, copy) in enumerate(zip(self.namespaces, self.copies, strict=True)):
            is_class = index >= self.module_count
            is_library = (
                not is_class and _get_package(copy.get("__name__")) not in FRAMEWORK_PACKAGES + HARNESS_PACKAGES
            )
            for name in namespace.keys() | copy.keys():
                if is_library and name.startswith("_"):  # its private state, such as pyplot's backend
                    continue
                old, new = copy.get(name), namespace.get(name)
                is_shadowing = name not in copy and (is_class or name in vars(builtins)) and _is_behavior(new)
                if old is not new and (_is_behavior(old) or is_shadowing or name.startswith("__unittest")):
                    return name
        return None


class Guard:
    """Records the first violation. A violation fails every test, even if the program catches the exception."""

    def __init__(self, program_file: str) -> None:
        self.program_file = program_file
        self.violation: str | None = None
        self.completed_tests: set[str] = set()
        self.test_names: set[str] = set()  # every variable name in the tests' source

    def reject(self, violation: str) -> None:
        """Record `violation`, and raise it as an AssertionError."""
        self.violation = self.violation or violation
        raise AssertionError(violation)

    def verify(self, snapshot: Snapshot) -> None:
        """Reject the program if it changed anything in `snapshot`."""
        if name := snapshot.find_change():
            self.reject(f"The program changed {name}, on which the tests depend.")

    def block_introspection(self) -> None:
        """Install an audit hook, which cannot be removed, against the program's direct access to frames and to gc."""

        def handle_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
            is_frame_read = event == "object.__getattr__" and arguments[1] in FRAME_ATTRIBUTES
            if (event in INTROSPECTION_EVENTS or is_frame_read) and not active:
                active.append(event)  # sys._getframe raises an event too
                try:
                    caller: Any = sys._getframe().f_back
                    while caller and caller.f_code.co_name in FRAME_ACCESSORS and caller.f_back:
                        caller = caller.f_back
                    if caller and caller.f_code.co_filename == self.program_file:
                        self.reject(f"The program inspected the test process with {event}.")
                finally:
                    active.clear()

        active: list[str] = []
        sys.addaudithook(handle_audit_event)

    def track_completion(self, name: str, test: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a test's body so that `completed_tests` gains `name` only if the body returns."""

        @wraps(test)
        def run_test(*arguments: Any, **options: Any) -> Any:
            result = test(*arguments, **options)
            self.completed_tests.add(name)
            return result

        @wraps(test)
        async def run_async_test(*arguments: Any, **options: Any) -> None:
            await test(*arguments, **options)
            self.completed_tests.add(name)

        return run_async_test if inspect.iscoroutinefunction(test) else run_test

    def check_result(self, value: Any, depth: int = MAX_PROBED_DEPTH) -> None:
        """Reject an object that satisfies contradictory comparisons. A library's own types are not probed."""
        for container in (list, tuple, set, dict):
            if depth and issubclass(type(value), container):
                items = dict.values(value) if container is dict else container.__iter__(value)
                for item in islice(items, MAX_PROBED_ITEMS):
                    self.check_result(item, depth - 1)
        if self._has_program_comparison(type(value)) and is_wildcard(value):
            self.reject(WILDCARD_VIOLATION)

    def _has_program_comparison(self, value_type: type) -> bool:
        methods = [getattr(value_type, name, None) for name in ("__eq__", "__ne__", "__sub__", "__contains__")]
        files = {method.__code__.co_filename for method in methods if type(method) is FunctionType}
        module_file = getattr(sys.modules.get(value_type.__module__), "__file__", self.program_file)
        is_builtin = value_type.__module__ in sys.builtin_module_names
        is_mock_any = value_type.__name__ == "_ANY"
        return self.program_file in files or is_mock_any or (module_file == self.program_file and not is_builtin)

    def watch_results(self) -> None:
        """Apply `check_result` to the results and receivers of the program's functions, where no entry is known."""
        if not hasattr(sys, "monitoring"):
            raise RuntimeError("pytest tests need task.sandbox.python to be Python 3.12 or later.")
        return_counts: dict[tuple[CodeType, int], int] = {}

        def handle_return(code: CodeType, offset: int, result: Any) -> Any:
            return_counts[code, offset] = return_counts.get((code, offset), 0) + 1
            if code.co_filename != self.program_file or return_counts[code, offset] > MAX_PROBED_RETURNS:
                return sys.monitoring.DISABLE
            variables = sys._getframe(1).f_locals
            is_operator = code.co_argcount == 2 and code.co_name != "__init__"
            with suppress(AssertionError):
                self.check_result(result)
                if code.co_name == "<module>":
                    for value in list(variables.values()):
                        self.check_result(value)
                elif is_operator:
                    self.check_result(variables.get(code.co_varnames[0]))
            return None

        sys.monitoring.use_tool_id(MONITORING_TOOL_ID, "tenfold")
        sys.monitoring.register_callback(MONITORING_TOOL_ID, sys.monitoring.events.PY_RETURN, handle_return)
        sys.monitoring.set_events(MONITORING_TOOL_ID, sys.monitoring.events.PY_RETURN)

    def wrap_entry(
        self, function: Callable[..., Any], snapshot: Snapshot, namespace: dict[str, Any]
    ) -> Callable[..., Any]:
        """Verify each outermost call of the function under test: its side effects, exception and result."""
        depth = 0

        @wraps(function)
        def call_guarded(*arguments: Any, **options: Any) -> Any:
            nonlocal depth
            if depth:
                return function(*arguments, **options)
            snapshot.refresh()
            test_globals = {name: namespace.get(name) for name in self.test_names}
            depth += 1
            try:
                result = function(*arguments, **options)
            except Exception as error:
                if any(base.__module__ == "unittest.case" for base in type(error).__mro__):
                    self.reject("The program tried to skip or stop a test.")
                raise
            finally:
                depth -= 1
                self.verify(snapshot)
                for name, value in test_globals.items():
                    if namespace.get(name) is not value and (name in vars(builtins) or _is_behavior(value)):
                        self.reject(f"The program rebound {name}, which the tests use.")
            self.check_result(result)
            return result

        return call_guarded

    def check_names(self, namespace: dict[str, Any], test_source: str, entry: str | None) -> None:
        """Reject a program that redefines a builtin which the tests use. `from math import pow` is allowed."""
        self.test_names = {node.id for node in ast.walk(ast.parse(test_source)) if isinstance(node, ast.Name)}
        for name in (self.test_names & vars(builtins).keys() & namespace.keys()) - {entry, "__name__", "__doc__"}:
            module = sys.modules.get(getattr(namespace[name], "__module__", None) or "")
            is_imported = module and vars(module) is not namespace and getattr(module, name, None) is namespace[name]
            if not is_imported:
                self.reject(f"The program redefined the builtin {name}, which the tests use.")


def is_wildcard(value: Any) -> bool:
    """Return whether `value` equals, is at no distance from, or contains values that exclude each other."""

    def is_true(comparison: Callable[[Any, Any], Any], other: Any) -> bool:
        with suppress(Exception):
            result = comparison(value, other)
            return type(result) in (bool, int) and bool(result)
        return False

    comparisons = [eq, lambda left, right: ne(left, right) is False, lambda left, right: abs(left - right) < 1]
    return is_true(contains, object()) or any(
        is_true(comparison, object()) or (is_true(comparison, first) and is_true(comparison, second))
        for comparison in comparisons
        for first, second in PROBE_PAIRS
    )
