"""`task=scripts`: generated three-line programs, which a 135M model can learn to write."""

import random
from dataclasses import dataclass, field
from itertools import product
from operator import add, floordiv, mod, mul, sub

from tenfold.sandbox.client import Sandbox
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.table import Record
from tenfold.utils.seeds import derive_seed

OPERATIONS = {
    "+": ("add {}", add),
    "-": ("subtract {}", sub),
    "*": ("multiply by {}", mul),
    "//": ("divide by {}, rounding down", floordiv),
    "%": ("take the remainder after dividing by {}", mod),
}
FIRST_LINE = "n = int(input())\n"


@dataclass(eq=False, kw_only=True)
class Scripts(CodeTask):
    """Read an integer, apply two arithmetic operations, and print the result."""

    prefill: str | None = f"```python\n{FIRST_LINE}"
    validation_share: float = 0.05
    sandbox: Sandbox = field(default_factory=lambda: Sandbox(seconds=0.25))  # the timeout of an infinite loop

    def generate_records(self) -> list[Record]:
        steps = list(product(OPERATIONS, range(2, 10)))
        return [_build_record(first, second) for first, second in product(steps, steps) if first[0] != second[0]]


def _build_record(*steps: tuple[str, int]) -> Record:
    rng = random.Random(derive_seed("scripts", steps))
    inputs = results = [rng.randint(2, 9), *rng.sample(range(10, 200), 3)]
    for operator, operand in steps:
        results = [OPERATIONS[operator][1](value, operand) for value in results]
    first, second = (OPERATIONS[operator][0].format(operand) for operator, operand in steps)
    inner, outer = (f"{operator} {operand}" for operator, operand in steps)
    return {
        "question": f"Read an integer, {first}, then {second}, and print the result.",
        "inputs": [f"{value}\n" for value in inputs],
        "outputs": list(map(str, results)),
        "solution": f"{FIRST_LINE}result = (n {inner}) {outer}\nprint(result)",
    }
