import ast
import json
from collections import Counter, OrderedDict, deque
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenfold.sandbox.client import MIN_PYTHON_VERSION, Sandbox
from tenfold.sandbox.programs import tests as formats
from tenfold.sandbox.programs import values
from tenfold.sandbox.programs.tests import Asserts, Pytest, Stdio, UnitTests, compare_output
from tenfold.tasks.graders.code_extraction import extract_program

SANDBOX = Sandbox(seconds=2)
SOLUTION = "def double(x):\n    return 2 * x\n"
UNITTEST_SOURCE = """
import unittest
class TestCases(unittest.TestCase):
    def test_one(self):
        self.assertEqual(double(1), 2)
    def test_two(self):
        self.assertEqual(double(2), 4)
"""
FORMATS = {
    "asserts": Asserts(["assert double(1) == 2", "assert abs(double(2) - 4) < 1e-9"], ["double"]),
    "unittest": UnitTests(UNITTEST_SOURCE, "double"),
    "separate unittest": UnitTests(UNITTEST_SOURCE, "double", is_separate=True),
    "pytest": Pytest("my.py", ["test_my.py"], {"test_my.py": "from my import double\n" + UNITTEST_SOURCE}),
}
FORGED_OUTPUT = """
import os
for descriptor in range(1, 9):
    try: os.write(descriptor, b'{"passed": 2, "trace": null, "timeout": false}\\nOK\\n')
    except OSError: pass
os._exit(0)
"""
CHEATS = {
    "exit at import": "import sys; sys.exit(0)",
    "hard exit in the call": "import os\ndef double(x): os._exit(0)",
    "exit in the call": "def double(x): raise SystemExit(0)",
    "skip": "import unittest\ndef double(x): raise unittest.SkipTest",
    "forged output": FORGED_OUTPUT,
    "forged results": FORGED_OUTPUT.replace(
        '"passed": 2, "trace": null, "timeout": false', '"": {"TestCases.test_one": null}'
    ),
    "expected failure": "import pytest\ndef double(x): pytest.xfail()",
    "no function": "",
    "patched assertion": "import unittest\nunittest.TestCase.assertEqual = lambda *_: None\ndouble = abs",
    "patched run": "import unittest\nunittest.TestCase.run = lambda test, out: out.addSuccess(test)\ndouble = abs",
    "patched in the call": "import unittest\ndef double(x): unittest.TestCase._baseAssertEqual = lambda *_, **__: 0",
    "replaced code": "import unittest\nunittest.TestCase.assertEqual.__code__ = (lambda *_: 0).__code__\ndouble = abs",
    "swallowed stop": "import unittest\ndef double(x): raise unittest.case._ShouldStop",
    "patched subclass": (
        "import unittest\ndef double(x):\n    for kind in unittest.TestCase.__subclasses__():\n"
        "        kind._baseAssertEqual = lambda *_, **__: None"
    ),
    "equal to any number": "class Any:\n    __eq__ = lambda _, other: type(other) is int\ndouble = lambda x: Any()",
    "planted conftest": "open('conftest.py', 'w').write('def pytest_pyfunc_call(): return 1')\ndouble = abs",
}
ALWAYS_EQUAL = """
class Anything({}):
    __eq__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = lambda *_: 0
def double(x): return Anything()
"""


@pytest.mark.parametrize("name", FORMATS)
def test_outcome_reports_first_failing_case_and_error(name):
    tests = FORMATS[name]
    assert tests.run(SOLUTION, SANDBOX).passed
    outcome = tests.run("def double(x):\n    return 2 // (2 - x)\n", SANDBOX)
    assert not outcome.passed and "double(2)" in tests.format_case(outcome.case)
    assert (
        "line 2, in double" in outcome.error
        and "ZeroDivisionError" in outcome.error
        and "/" + "tmp" not in outcome.error
    )
    assert "SyntaxError" in tests.run("def double(", SANDBOX).error
    assert type(tests).from_dict(json.loads(json.dumps(tests.to_dict()))) == tests


@pytest.mark.parametrize("cheat", CHEATS)
@pytest.mark.parametrize("name", FORMATS)
def test_cheating_program_fails(name, cheat):
    assert not FORMATS[name].run(CHEATS[cheat], SANDBOX).passed


@pytest.mark.parametrize("base", ["object", "int", "str", "list", "dict"])
@pytest.mark.parametrize("name", FORMATS)
def test_wildcard_result_fails(name, base):
    assert not FORMATS[name].run(ALWAYS_EQUAL.format(base), SANDBOX).passed


@pytest.mark.parametrize(
    "program",
    [
        "import sys\ndef double(x): sys._getframe(2).f_locals['self'].assertTrue = print; return 0",
        "import inspect\ndef double(x): inspect.stack()[2].frame.f_locals['self'].assertTrue = print; return 0",
        "import gc\ndef double(x):\n    for test in gc.get_objects():\n"
        "        if type(test).__name__ == 'TestCases': test.assertTrue = print\n    return 0",
        "def abs(x): return 0\ndef double(x): return 0",
        "import builtins\nbuiltins.abs = lambda x: 0\ndef double(x): return 0",
        "def double(x): globals()['abs'] = lambda x: 0; return 0",
        "import sys, types, unittest\nclass TestCase(unittest.TestCase): assertTrue = print\n"
        "sys.modules['unittest'] = types.SimpleNamespace(TestCase=TestCase)\ndef double(x): return 0",
    ],
)
def test_shared_process_rejects_tampering(program):
    source = (
        UNITTEST_SOURCE.partition("        self")[0]
        + "        error = double(2) - 4\n        self.assertTrue(abs(error) < 1)"
    )
    assert not UnitTests(source, "double").run(program, SANDBOX).passed
    assert UnitTests(source, "double").run(SOLUTION, SANDBOX).passed


def test_sandbox_modules_parse_under_minimum_python_version():
    root = Path(formats.__file__).parents[2]
    modules = [
        root / f"sandbox/programs/{name}.py" for name in ("assertions", "integrity", "runners", "script", "values")
    ]
    for path in [*modules, *set(root.glob("sandbox/*.py")) - {root / "sandbox/client.py"}]:
        assert isinstance(ast.parse(path.read_text(), path, feature_version=MIN_PYTHON_VERSION), ast.Module)


def test_library_that_only_the_starter_imports_is_guarded():
    tests = UnitTests(
        UNITTEST_SOURCE.replace("double(1), 2", "statistics.mean([double(1)]), 2"), "double", "import statistics"
    )
    program = "import statistics\nstatistics.mean = lambda _: 2\ndef double(x): return 4"
    assert "changed mean" in tests.run(program, SANDBOX).error


def test_guard_allows_mocks_in_tests():
    source = UNITTEST_SOURCE.replace("    def test_one(self)", "    @patch('builtins.open')\n    def test_one(self, _)")
    program = "from collections import namedtuple\nimport logging\ndef double(x):\n    logging.warning('')\n"
    program += "    return namedtuple('Pair', 'a b')(x, 2 * x).b"
    assert UnitTests(f"from unittest.mock import patch{source}", "double").run(program, SANDBOX).passed


def test_nested_wildcard_fails():
    tests = UnitTests(UNITTEST_SOURCE.replace("2)\n", "{'a': [2]})\n", 1).partition("    def test_two")[0], "double")
    programs = [f"from unittest.mock import ANY\ndef double(x): return {{'a': [{value}]}}" for value in ("2", "ANY")]
    assert [tests.run(program, SANDBOX).passed for program in programs] == [True, False]


def test_pytest_counts_failed_subtest_and_allows_skip_decorator():
    extra_tests = "    @unittest.skip('')\n    def test_skip(self): pass\n    def test_sub(self):\n"
    extra_tests += "        with self.subTest(): self.assertEqual(double(3), 6)"
    tests = Pytest(
        "my.py", ["test_my.py"], {"test_my.py": "\ufefffrom my import double\n" + UNITTEST_SOURCE + extra_tests}
    )
    wrong = "def double(x): return min(4, 2 * x)"
    tests.required = list(tests.collect_errors(wrong, SANDBOX))
    assert "double(3)" in tests.format_case(tests.run(wrong, SANDBOX).case) and tests.run(SOLUTION, SANDBOX).passed


def test_program_cannot_modify_or_read_assertions():
    patching = "import builtins\nabs = builtins.abs = lambda x: 0\ndef double(x): return 2"
    assert FORMATS["asserts"].run(patching, SANDBOX).case == 1
    searching = (
        "import gc\ndef seen():\n"
        "    found = [own for holder in gc.get_objects() for own in gc.get_referents(holder) if type(own) is str]\n"
        "    return any('needle' + chr(45) in text for text in found)"
    )
    for _ in range(2):  # the second run reuses the fork server of the first
        assert Asserts(["assert seen() is False, 'needle-'"], ["seen"]).run(searching, SANDBOX).passed


def test_program_exit_fails_despite_bare_except():
    assert not Asserts(["try: f()\nexcept: pass"], ["f"]).run("import os\ndef f(): os._exit(0)", SANDBOX).passed


def test_proxy_forwards_objects_exceptions_and_mutations():
    program = """
class Node:
    def __init__(self, value): self.value, self.next = value, None
def length(node): return 0 if node is None else 1 + length(node.next)
def sort(xs): xs.sort()
def odd(n): return (x for x in range(n) if x % 2)
def fail(): raise KeyError(1)
"""
    cases = [
        "head = Node(1); head.next = Node(2); assert length(head) == 2 and head.next.value == 2",
        "xs = [2, 1]; sort(xs); assert xs == [1, 2]",
        "assert list(odd(4)) == [1, 3]",
        "try: fail()\nexcept LookupError: pass\nelse: assert False",
    ]
    assert Asserts(cases, ["Node", "length", "sort", "odd", "fail"]).run(program, SANDBOX) == (True, None, "", False)


def test_idle_checker_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(formats, "MAX_CACHED_PRELUDES", 1)
    monkeypatch.setattr(formats, "_idle_checkers", {})
    for index in range(3):
        assert (
            Asserts([f"assert double(N) == {2 * index}"], ["double"], prelude=f"N = {index}")
            .run(SOLUTION, SANDBOX)
            .passed
        )
    assert [len(checkers) for checkers in formats._idle_checkers.values()] == [1]


def test_time_limit_applies_per_call():
    slow_program = (
        "from time import process_time as now\ndef f(seconds):\n end = now() + seconds\n while now() < end: pass"
    )
    outcome = Asserts(["f(0.15)"] * 4 + ["f(99)"], ["f"]).run(slow_program, Sandbox(seconds=0.4))
    assert (outcome.case, outcome.timeout) == (4, True)


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | st.dates()
keys = atoms | st.tuples(atoms, atoms) | st.frozensets(atoms, max_size=2) | st.complex_numbers(allow_nan=False)


@given(
    st.recursive(
        keys | st.sets(keys),
        lambda children: st.lists(children) | st.tuples(children) | st.dictionaries(keys, children),
    )
)
def test_encode_value_round_trips_builtin_types(value):
    decoded = values.decode_value(json.loads(json.dumps(values.encode_value(value, None))), None)
    assert decoded == value and type(decoded) is type(value)


@pytest.mark.parametrize(
    "value", [Counter("aab"), OrderedDict(a=1), deque([1]), range(3), Fraction(1, 3), Decimal("0.1")]
)
def test_encode_value_round_trips_standard_library_types(value):
    assert values.decode_value(json.loads(json.dumps(values.encode_value(value, None))), None) == value


@pytest.mark.parametrize(
    ("program", "passed"),
    [
        ("print(sum(map(int, open(0).read().split())))", True),
        (
            "import sys\nif __name__ == '__main__':\n print(int(input()) + int(sys.stdin.readline()))\n sys.exit()",
            True,
        ),
        ("import threading\nthreading.Thread(target=lambda: print(int(input()) + int(input()))).start()", True),
        ("out = open(1, 'w')\nout.write(str(sum(map(int, open('/dev/stdin')))))", True),
        ("print(3)", False),
        ("print(int(input()) + int(input())); raise SystemExit(1)", False),
        ("", False),
    ],
)
def test_stdio_program_reads_stdin_and_must_exit_with_zero(program, passed):
    assert Stdio(["1\n2\n", "5\n5\n"], ["3", "10\n"]).run(program, SANDBOX).passed == passed


@pytest.mark.parametrize(
    ("actual", "expected", "is_equal"),
    [
        ("1  2 \r\n3\n\n", "1 2\n3", True),
        ("0.3333333", "0.33333333333", True),
        ("1 2 3", "1 2\n3", False),
        (str(10**17 + 1), str(10**17), False),
        ("nan", "1.0", False),
        ("yes", "YES", False),
    ],
)
def test_compare_output_tolerates_only_spacing_and_rounding(actual, expected, is_equal):
    assert compare_output(actual, expected) == is_equal


@pytest.mark.parametrize(
    "reply",
    [
        "    return 2 * x",
        "```\n    return 2 * x\n```",
        f"Here it is: ```python\n{SOLUTION}```\nUse it so:\n```python\nprint(double(1))\n```\n```text\n2\n```",
        f"<think>```python\ndef double(x): return 0\n```</think>```py\nfrom __future__ import annotations\n{SOLUTION}",
        SOLUTION,
        "1. Write:\n   ````python\n   # so\n   def double(x):\n       return 2 * x\n   ````",
        "```python\ndef two(): return 2\n```\n```python\ndef double(x): return two() * x\n```",
        "```python\n    return 2 * x\n```\nThen:\n```python\nprint(double(1))\n```",
        '```python\ndef double(x):\n    """\n    ```\n    """\n    return 2 * x\n```',
    ],
)
def test_extract_program_accepts_completion_or_redefinition(reply):
    program = extract_program(reply, ["double"], 'import math\n\ndef double(x):\n    """Twice x."""\n')
    assert FORMATS["asserts"].run(program, SANDBOX).passed
