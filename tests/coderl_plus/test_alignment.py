import json

import numpy as np
import pytest

from tenfold.rl.advantage import Returns
from tenfold.rl.estimators import GRPO
from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs.script import Script
from tenfold_coderl_plus.alignment import AlignmentTask, Scoring, is_equal, parse_prediction
from tenfold_coderl_plus.records import ExecutionRecord, compute_complexity, record_execution

WRONG_SUM = """\
n = int(input())
total = 0
seen = []
for i in range(1, n):
    total += i
    seen.append(total)
print(total)
"""


def record_program(program, max_variables=3):
    return record_execution(Script(program, "4\n"), Sandbox(seconds=0.5), max_variables)


def format_reply(output, **variables):
    return "Let me trace it.\n" + json.dumps({"final_output": output, "variables": variables})


@pytest.mark.parametrize(
    ("scoring", "rewards", "advantages"),
    [
        (Scoring.code, [1, 0.775, 0.1, 0], [1.075689, 0.620103, -0.746654, -0.949137]),
        (Scoring.paper, [1, 2 / 3, 0, 0], [1.166664, 0.499999, -0.833332, -0.833332]),
    ],
)
def test_rewards_and_advantages_match_worked_example(scoring, rewards, advantages):
    record = record_program(WRONG_SUM)
    assert (record.output, record.variables) == ("6", {"total": 6, "seen": [1, 3, 6], "i": 3})
    replies = [
        format_reply(6, total=6, seen=[1, 3, 6], i=3, extra=0) + "\n```",
        format_reply("6", total=6, seen=[1, 3, 6], i=4),
        format_reply(10, total=10, seen=[1, 3, 6, 10], i=4),
        format_reply(6, total=6, seen=[1, 3, 6], i=3) + "\nThat is all.",
    ]
    actual = np.array([AlignmentTask(scoring).compute_reward(parse_prediction(reply), record) for reply in replies])
    assert actual == pytest.approx(rewards)
    assert GRPO()([Returns(actual, actual, np.ones(4))])[0] == pytest.approx(advantages, abs=1e-6)


def test_entry_function_locals_are_recorded_after_exit():
    program = "import sys\ndef twice(x):\n    y = 2 * x\n    return y\ndef main():\n    a = twice(int(input()))\n"
    assert record_program(program + "    print(a)\n    sys.exit()\nmain()").variables == {"a": 8}


def test_helper_function_locals_are_not_recorded():
    assert record_program(
        "def read():\n    n = k = int(input())\n    return n\nn = read() * 2\nprint(n)"
    ).variables == {"n": 8}


def test_unserializable_variable_is_skipped_and_sets_are_unordered():
    record = record_program("_p = 1\nd = {(1, 2): 3}\nt = (1, {2: 3})\ns = {1, 2}\nf = len\nprint(0)", max_variables=9)
    assert record.variables == {"t": [1, {"2": 3}], "s": [1, 2]}
    assert AlignmentTask().compute_reward(parse_prediction(format_reply(0, t=[1, {"2": 3}], s=[2, 1])), record) == 1
    assert record_program("x = 1\nprint(x)", max_variables=0).variables == {}


@pytest.mark.parametrize(
    "program", ["x = 1", "print(1); 1 / 0", "print(1)\nwhile True: pass", "import random; print(random.random())"]
)
def test_silent_failing_infinite_or_random_program_has_no_record(program):
    assert record_program(program) is None


@pytest.mark.parametrize(
    ("predicted", "label", "expected"),
    [("None", None, True), ("true", True, True), ("0.5", 0.5, True), (" a ", "a", True), (10**17 + 1, 10**17, False)],
)
def test_is_equal_normalizes_scalars(predicted, label, expected):
    assert is_equal(predicted, label) == expected


def test_compute_complexity_counts_branches_and_boolean_operators():
    assert compute_complexity("for x in y:\n    try:\n        if a and b and c: pass\n    except E: pass") == 1 + 3 + 2
    assert compute_complexity("def (") == 999


def test_prompt_has_valid_template_and_no_labels():
    record = ExecutionRecord("print(x)", "1", "secret", {"x": "hidden"})
    text = AlignmentTask().build_messages(record)[1]["content"]
    assert parse_prediction(text.partition("Form: ")[2]) and "secret" not in text and "hidden" not in text
    assert (
        AlignmentTask(Scoring.paper).compute_reward(
            parse_prediction(format_reply("1")), ExecutionRecord("", "", "1", {})
        )
        == 1
    )
