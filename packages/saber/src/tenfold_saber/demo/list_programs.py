"""`task=list_programs`: generated functions over a list. Each has several correct forms, and a mix of them fails."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from operator import add, eq, gt, lt, mul, ne, sub
from typing import Any

from tenfold.sandbox.programs.tests import Asserts
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.code_layouts import CodeProblem
from tenfold.tasks.datasets.table import Record

BOUNDS, AMOUNTS = range(2, 10), range(10, 90, 10)
# By name: the operator, the operator for swapped operands, and the function that computes expected outputs.
FILTERS = {"above": (">", "<", gt), "below": ("<", ">", lt), "except": ("!=", "!=", ne), "matching": ("==", "==", eq)}
CHANGES = {"plus": ("+", "+", add), "minus": ("-", None, sub), "times": ("*", "*", mul)}
RESULTS: dict[str, Any] = {"sum": sum, "list": list, "sorted": sorted, "tuple": tuple}
TEMPLATES = [
    "def solve(items):\n    found = []\n    for x in items:\n        if {test}:\n            found.append({value})\n"
    "    return {result}(found)",
    "def keep(x):\n    return {test}\n\ndef solve(items):\n    kept = filter(keep, items)\n"
    "    return {result}({value} for x in kept)",
    "def solve(items):\n    kept = [x for x in items if {test}]\n    changed = [{value} for x in kept]\n"
    "    return {result}(changed)",
]
INPUTS = [[], [7, 2, 9, 4, 1, 8, 3, 6, 5, 10, 0], [12, 35, 16, 27, 14, 5, 5, 2, 18]]


def sample_program(row: Record, rng: random.Random) -> str:
    """Return a random correct program for `row`."""

    def format_operation(symbol: str, swapped: str | None, operand: int) -> str:
        return f"{operand} {swapped} x" if swapped and rng.random() < 0.5 else f"x {symbol} {operand}"

    test = format_operation(*FILTERS[row["filter"]][:2], row["bound"])
    value = format_operation(*CHANGES[row["change"]][:2], row["amount"])
    return rng.choice(TEMPLATES).format(test=test, value=value, result=row["result"])


def _build_tests(row: Record) -> Asserts:
    predicate, transform, aggregate = FILTERS[row["filter"]][2], CHANGES[row["change"]][2], RESULTS[row["result"]]
    expected_outputs = (
        aggregate(transform(x, row["amount"]) for x in items if predicate(x, row["bound"])) for items in INPUTS
    )
    return Asserts(list(map("assert solve({}) == {}".format, INPUTS, expected_outputs, strict=True)), ["solve"])


@dataclass(eq=False, kw_only=True)
class ListProgramsTask(CodeTask):
    """One problem for each combination of a filter, an arithmetic operation and an aggregation."""

    validation_share: float = 0.05  # the fraction of problems in the validation split

    def generate_records(self) -> list[Record]:
        keys = ("filter", "bound", "change", "amount", "result")
        return [dict(zip(keys, values, strict=True)) for values in product(FILTERS, BOUNDS, CHANGES, AMOUNTS, RESULTS)]

    def parse_questions(self, records: Sequence[Record], key: str, source: str) -> list[CodeProblem]:
        if key != "task":
            return super().parse_questions(records, key, source)
        return [
            CodeProblem(
                "Numbers {filter} {bound}, {change} {amount}, result: {result}".format(**row),
                partial(_build_tests, row),
                ["solve"],
                reference=sample_program(row, random.Random(0)),
                columns=row,
            )
            for row in records
        ]
