"""Parsers for the row layouts of code benchmarks."""

import ast
import base64
import io
import json
import pickle
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache
from typing import Any

from tenfold.sandbox.programs.imports import list_imports
from tenfold.sandbox.programs.tests import Asserts, Stdio, Tests, UnitTests
from tenfold.tasks.datasets.table import Record
from tenfold.tasks.graders.code_extraction import build_stub
from tenfold.tasks.graders.code_pruning import parse_program
from tenfold.types.messages import Message

# The imports that LeetCode and LiveCodeBench provide to a solution, and their comparison of results.
PRELUDE = """
from typing import *
from bisect import *
from collections import *
from copy import deepcopy
from functools import *
from heapq import *
from itertools import *
from math import *
from operator import *
from random import *
from statistics import *
from string import *
from sys import maxsize, stdin, stdout
import bisect, collections, copy, datetime, functools, heapq, itertools, json, math, operator
import random, re, statistics, string, sys
sys.setrecursionlimit(50000)

def same_value(actual, *acceptable):
    def is_equal(actual, expected):
        if isinstance(expected, list):
            has_same_length = isinstance(actual, (list, tuple)) and len(actual) == len(expected)
            return has_same_length and all(map(is_equal, actual, expected))
        if isinstance(expected, dict) and isinstance(actual, dict):
            actual = {str(key): value for key, value in actual.items()}
            return actual.keys() == expected.keys() and all(is_equal(actual[key], expected[key]) for key in expected)
        if isinstance(expected, float) and isinstance(actual, (int, float)):
            return math.isclose(actual, expected, rel_tol=1e-6, abs_tol=1e-6)
        return actual == expected
    return any(is_equal(actual, expected) for expected in acceptable)
"""
FUNCTION_INSTRUCTION = "Give the whole code in one ```python block."
SCRIPT_INSTRUCTION = (
    "Read from standard input and write to standard output. Give the whole program in one ```python block."
)


@dataclass
class CodeProblem:
    """The data of one code generation or repair problem."""

    question: str | list[Message]
    read_tests: Callable[[], Tests]  # lazy, because some datasets have gigabytes of tests
    names: list[str] = field(default_factory=list)  # that the program must define
    starter_code: str = ""  # code that a reply may complete
    reference: str | None = None  # a correct program
    buggy: str | None = None  # the program to fix, in a repair dataset
    statement: str | None = None  # the requirement alone, if `question` has further instructions
    read_visible_tests: Callable[[], Tests] | None = None  # the subset shown during repair; by default all tests
    benchmark: str = ""
    columns: Record = field(default_factory=dict)
    # `CodeTask.validate_tests` sets one of these.
    variant_index: int | None = field(default=None, compare=False)  # into `tests.list_variants()`
    ungradable_reason: str | None = field(default=None, compare=False)

    @property
    def tests(self) -> Tests:
        return _load_cached_tests(self.read_tests)

    @property
    def visible_tests(self) -> Tests:
        return self.read_visible_tests() if self.read_visible_tests else self.tests

    @property
    def libraries(self) -> list[str]:
        """The modules that the row lists, or that its starter code, reference or tests import."""
        sources = [self.starter_code, self.reference, self.columns.get("test")]
        imports = list_imports("\n".join(source for source in sources if isinstance(source, str)))
        return sorted(imports.union(re.findall(r"(?<![\w.])\w+", str(self.columns.get("libs") or ""))))

    @property
    def solution(self) -> str | None:
        """The reference program as a reply."""
        return self.reference and format_code_block(self.reference)

    @property
    def requirement(self) -> str:
        """The problem statement without the instruction on the reply's format."""
        text = self.question if isinstance(self.question, str) else self.question[-1]["content"]
        return self.statement or text.removesuffix(FUNCTION_INSTRUCTION).strip()


@lru_cache(maxsize=256)  # enough for the problems of one training step
def _load_cached_tests(read_tests: Callable[[], Tests]) -> Tests:
    return read_tests()


def format_code_block(code: str) -> str:
    """Wrap `code` in a Markdown Python fence."""
    return f"```python\n{code.strip(chr(10)).rstrip()}\n```"


def _parse_json_cell(cell: Any) -> Any:
    """Return a list or a mapping, which a text format stores as JSON."""
    return json.loads(cell) if isinstance(cell, str) else cell


def _parse_check_function(test: str, entry: str, **fields: Any) -> Asserts:
    """Parse a `check(candidate)` function. If it has only assertions, each becomes a separate case."""
    module = ast.parse(test)
    (check,) = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    setup_nodes = [
        node for node in module.body if node is not check and not ast.unparse(node).startswith(("check(", "META"))
    ]
    statements = [node for node in check.body if not isinstance(getattr(node, "value", None), ast.Constant)]
    cases = [f"{ast.unparse(check)}\ncheck({entry})"]
    if statements and all(isinstance(node, ast.Assert) for node in statements):
        for node in ast.walk(check):
            if isinstance(node, ast.Name) and node.id == check.args.args[0].arg:
                node.id = entry
        cases = [ast.unparse(node) for node in statements]
    return Asserts(cases, re.findall(r"^\w+", entry), "\n".join(map(ast.unparse, setup_nodes)), **fields)


def parse_humaneval(row: Record) -> CodeProblem:
    """Parse a HumanEval row. A `test_case_list`, as in HumanEval-ET, replaces its tests."""
    starter_code, entry, test, extended_cases = (
        row["prompt"],
        row["entry_point"],
        row["test"],
        row.get("test_case_list"),
    )

    def read_tests() -> Tests:
        if extended_cases:
            return Asserts(_parse_json_cell(extended_cases), [entry], helpers=build_stub(starter_code))
        return _parse_check_function(test, entry, helpers=build_stub(starter_code))

    reference = row.get("canonical_solution")
    question = f"Complete this function.\n\n{format_code_block(starter_code)}\n\n{FUNCTION_INSTRUCTION}"
    statement = row.get("instruction") or f"Implement this function.\n\n{format_code_block(starter_code)}"
    return CodeProblem(
        question, read_tests, [entry], starter_code, reference and starter_code + reference, statement=statement
    )


def parse_humanevalfix(row: Record) -> CodeProblem:
    """Parse a HumanEvalFix row. As in the benchmark, the prompt has the tests but no docstring."""
    problem = parse_humaneval(row)
    problem.buggy = row["declaration"].lstrip("\n") + row["buggy_solution"]
    code_blocks = f"{format_code_block(problem.buggy)}\n\n{format_code_block(row['test'])}"
    problem.question = f"This function fails its tests. Fix it.\n\n{code_blocks}\n\n{FUNCTION_INSTRUCTION}"
    return problem


def parse_mbpp(row: Record) -> CodeProblem:
    """Parse an MBPP row. The prompt shows its first three assertions."""
    reference, cases = row["code"].replace("\r\n", "\n"), _parse_json_cell(row["test_list"])
    setup = (row.get("test_setup_code") or "").replace("\r\n", "\n")
    defined_names = re.findall(r"^(?:def|class)\s+(\w+)", reference, re.MULTILINE)
    names = [name for name in dict.fromkeys(defined_names) if re.search(rf"\b{name}\b", setup + "\n".join(cases))]
    imports = [
        *_parse_json_cell(row.get("test_imports") or []),
        *re.findall(r"^import [\w, ]+", reference, re.MULTILINE),
    ]
    tests = Asserts(cases, names, "\n".join([*imports, setup]).strip())
    examples = format_code_block("\n".join(cases[:3]))
    question = f"{row.get('text') or row['prompt']}\nIt must pass these tests:\n\n{examples}\n\n{FUNCTION_INSTRUCTION}"
    return CodeProblem(question, lambda: tests, names, reference=reference)


def parse_bigcodebench(row: Record) -> CodeProblem:
    """Parse a BigCodeBench row. If it has a `private_test`, its `test` is only the visible subset."""
    entry, starter_code = row["entry_point"], row.get("code_prompt") or ""
    stub = build_stub(starter_code) if parse_program(build_stub(starter_code)) else ""
    tests, private_test = UnitTests(row["test"], entry, stub), row.get("private_test")
    reference = row.get("canonical_solution") and starter_code + row["canonical_solution"]
    question = f"{row['instruct_prompt']}\n\n{FUNCTION_INSTRUCTION}"
    problem = CodeProblem(question, lambda: tests, [entry], starter_code, reference, row.get("buggy_solution"))
    if private_test:
        problem.read_tests, problem.read_visible_tests = lambda: UnitTests(private_test, entry, stub), lambda: tests
    return problem


def parse_leetcode(row: Record) -> CodeProblem:
    """Parse a row of LeetCodeDataset, or of DeepSeek-Coder's contest set, which has a `prompt_sft`."""
    test = row["test"]
    if "prompt_sft" in row:
        tests = Asserts([test], ["Solution"], prelude=PRELUDE)
        return CodeProblem(f"{row['prompt_sft']}\n\n{FUNCTION_INSTRUCTION}", lambda: tests, ["Solution"])
    entry, prelude = row["entry_point"], f"{PRELUDE}\n{row['prompt']}"
    question = f"{row['problem_description']}\n\n{format_code_block(row['starter_code'])}\n\n{FUNCTION_INSTRUCTION}"
    return CodeProblem(
        question,
        lambda: _parse_check_function(test, entry, prelude=prelude),
        ["Solution"],
        reference=row.get("completion"),
    )


def _format_assertion(function: str, arguments: list[Any], *acceptable: Any) -> str:
    return f"assert same_value({function}({repr(arguments)[1:-1]}), {repr(list(acceptable))[1:-1]})"


def parse_json_lines(text: str) -> list[Any]:
    """Parse one JSON value from each line."""
    return [json.loads(line) for line in text.strip().splitlines()]


class _RestrictedUnpickler(pickle.Unpickler):
    """Refuses every global, so that loading a pickle executes no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"its private tests would load {module}.{name}")


def parse_livecodebench(row: Record) -> CodeProblem:
    """Parse a LiveCodeBench row, whose tests use either standard input or a `Solution` method."""
    starter, name = row.get("starter_code"), _parse_json_cell(row.get("metadata") or {}).get("func_name")
    public, private = row["public_test_cases"], row.get("private_test_cases") or []

    def read_tests(*cells: Any) -> Tests:
        cases = []
        for cell in cells:
            if isinstance(cell, str) and not cell.lstrip().startswith("["):  # a compressed pickle of the JSON
                cell = _RestrictedUnpickler(io.BytesIO(zlib.decompress(base64.b64decode(cell)))).load()
            cases += _parse_json_cell(cell)
        if not name:
            return Stdio([case["input"] for case in cases], [case["output"] for case in cases], PRELUDE)
        calls = [
            _format_assertion(f"Solution().{name}", parse_json_lines(case["input"]), json.loads(case["output"]))
            for case in cases
        ]
        return Asserts(calls, ["Solution"], prelude=PRELUDE)

    instruction = (
        f"Start from this code.\n\n{format_code_block(starter)}\n\n{FUNCTION_INSTRUCTION}"
        if starter
        else SCRIPT_INSTRUCTION
    )
    question = f"{row['question_content']}\n\n{instruction}"
    names = ["Solution"] if starter else []
    return CodeProblem(
        question, lambda: read_tests(public, private), names, read_visible_tests=lambda: read_tests(public)
    )


def parse_input_output(row: Record) -> CodeProblem:
    """Parse `inputs`, `outputs` and an optional `fn_name`, as columns or in verl's `reward_model.ground_truth`."""
    ground_truth = (row.get("reward_model") or {}).get("ground_truth")
    question = row["prompt"] if ground_truth else row.get("question") or row["prompt"]
    cell = ground_truth or {"inputs": row["inputs"], "outputs": row["outputs"], "fn_name": row.get("fn_name")}

    def format_stream(value: Any) -> str:
        return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)

    def read_tests() -> Tests:
        test_data = _parse_json_cell(cell)
        pairs = list(zip(_parse_json_cell(test_data["inputs"]), _parse_json_cell(test_data["outputs"]), strict=True))
        if not (name := test_data.get("fn_name")):
            inputs = [format_stream(test_input) for test_input, _ in pairs]
            outputs = [format_stream(expected) for _, expected in pairs]
            return Stdio(inputs, outputs, PRELUDE)
        calls = []
        for test_input, expected in pairs:
            if isinstance(test_input, str):
                test_input, expected = parse_json_lines(test_input), json.loads(expected)
            acceptable = [expected]
            if isinstance(expected, list) and len(expected) == 1:  # APPS wraps most results in a list
                acceptable.append(expected[0])
            calls.append(_format_assertion("function", test_input, *acceptable))
        setup = f"function = Solution().{name} if 'Solution' in globals() else globals()[{name!r}]"
        return Asserts(calls, ["Solution", name], setup, prelude=PRELUDE)

    return CodeProblem(question, read_tests, reference=row.get("solution"))


def parse_repair_set(row: Record) -> CodeProblem:
    """Parse a row that `experiment=repair_set` wrote."""
    tests, visible = row["tests"], row.get("visible_tests") or row["tests"]
    return CodeProblem(
        row["requirement"],
        lambda: Tests.from_dict(_parse_json_cell(tests)),
        _parse_json_cell(row.get("names") or []),
        buggy=row["buggy_solution"],
        read_visible_tests=lambda: Tests.from_dict(_parse_json_cell(visible)),
    )


class CodeLayout(StrEnum):
    """The values of `task.layout`."""

    humaneval = "humaneval"
    humanevalfix = "humanevalfix"
    mbpp = "mbpp"
    bigcodebench = "bigcodebench"
    leetcode = "leetcode"
    livecodebench = "livecodebench"
    input_output = "input_output"
    repair_set = "repair_set"

    def parse_row(self, row: Record) -> CodeProblem:
        return PARSERS[self](row)


PARSERS: dict[CodeLayout, Callable[[Record], CodeProblem]] = {
    CodeLayout.humaneval: parse_humaneval,
    CodeLayout.humanevalfix: parse_humanevalfix,
    CodeLayout.mbpp: parse_mbpp,
    CodeLayout.bigcodebench: parse_bigcodebench,
    CodeLayout.leetcode: parse_leetcode,
    CodeLayout.livecodebench: parse_livecodebench,
    CodeLayout.input_output: parse_input_output,
    CodeLayout.repair_set: parse_repair_set,
}
