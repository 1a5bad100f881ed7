import asyncio
import base64
import json
import pickle
import venv
import zlib

import pytest

from benchmarks import DATA, needs_data
from tenfold.episode import Episode, Turn
from tenfold.launch import compose
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.code_layouts import format_code_block
from tenfold.tasks.replay import replay_episode
from tenfold.utils.errors import TenfoldError

SOLUTION = "class Solution:\n    def add(self, xs: List[int], n):\n        return tuple(x + n for x in xs)"


def build_task(name, path):
    task, *overrides = name.split()
    return compose.build_experiment(
        compose.compose_config(["experiment=eval", f"task={task}", f"task.path={path}", *overrides])
    ).task


def score_replies(task, pairs):
    async def score_reply(problem, reply):
        grade = await task.grade(await replay_episode(problem, [reply]))
        return grade and grade.score

    async def score_all():
        return await asyncio.gather(*(score_reply(*pair) for pair in pairs))

    return asyncio.run(score_all())


@pytest.fixture
def grade(tmp_path):
    def grade_replies(name, row, *replies):
        (tmp_path / "rows.jsonl").write_text(json.dumps(row))
        task = build_task(name, tmp_path / "rows.jsonl")
        return score_replies(task, [(task.problems(Split.all)[0], reply) for reply in replies])

    return grade_replies


@needs_data
@pytest.mark.parametrize(
    ("name", "file", "count"),
    [
        ("humaneval", "humaneval/HumanEval.jsonl", 123),
        pytest.param("mbpp", "mbpp/mbpp.jsonl", 731, marks=pytest.mark.slow),
        ("cruxeval", "cruxeval/cruxeval.jsonl", 800),
        pytest.param("mbpp", "mbpp/sanitized-mbpp.json", 321, marks=pytest.mark.slow),
        pytest.param("humanevalfix", "humanevalfix/humanevalpack.jsonl", 123, marks=pytest.mark.slow),
        pytest.param("cruxeval task.asked=input", "cruxeval/cruxeval.jsonl", 800, marks=pytest.mark.slow),
    ],
)
def test_every_reference_solution_passes(name, file, count):
    task = build_task(name, DATA / file)
    assert (
        score_replies(task, [(problem, problem.data.solution) for problem in task.problems(Split.all)]) == [1] * count
    )


@needs_data
def test_every_buggy_program_fails():
    task = build_task("humanevalfix task.sandbox.seconds=1", DATA / "humanevalfix/humanevalpack.jsonl")
    assert (
        score_replies(task, [(problem, format_code_block(problem.data.buggy)) for problem in task.problems(Split.all)])
        == [0] * 123
    )


@needs_data
def test_bigcodebench_loads_and_runs():
    task = build_task("bigcodebench", DATA / "bigcodebench/BigCodeBench.jsonl")
    problems = task.problems(Split.all)
    assert len(problems) == 200 and all(task.get_tests(problem).case_count for problem in problems)
    assert score_replies(
        task, [(problems[1], problems[1].data.solution), (problems[1], problems[2].data.solution)]
    ) == [1, 0]


def test_humaneval_extended_tests_replace_original_tests(grade):
    row = {"prompt": "def f(x):\n", "entry_point": "f", "test": "def check(c):\n    assert c(1) == 1"}
    assert grade("humaneval", row, "    return 1") == [1]
    extended = row | {"test_case_list": ["assert f(1) == 1", "assert f(2) == 2"]}
    assert grade("humaneval", extended, "    return 1", "def f(x): return x") == [0, 1]


def test_livecodebench_unpickles_private_tests_without_loading_globals(grade, caplog):
    def make_row(private):
        packed = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
        public = json.dumps([{"input": "[1]\n0", "output": "[1]"}])
        tests = {"public_test_cases": public, "private_test_cases": packed, "metadata": '{"func_name": "add"}'}
        return {"question_content": "Add.", "starter_code": "class Solution:"} | tests

    private = json.dumps([{"input": "[1, 2]\n3", "output": "[4, 5]"}])
    assert grade("livecodebench", make_row(private), SOLUTION, SOLUTION.replace("x + n", "x")) == [1, 0]
    assert grade("livecodebench", make_row(print), SOLUTION) == [None]
    assert f"would load {print.__module__}.{print.__name__}" in caplog.text  # Ray replaces print


@pytest.mark.parametrize(
    ("ground_truth", "reply"),
    [
        ({"inputs": ["2\n", ["3"]], "outputs": ["4\n", ["6"]]}, "print(2 * int(input()))"),
        ({"inputs": [[[1], 2]], "outputs": [[[3]]], "fn_name": "add"}, SOLUTION),
        ({"inputs": ["[1]\n2"], "outputs": ["[3]"], "fn_name": "add"}, "def add(xs, n): return [xs[0] + n]"),
    ],
)
def test_verl_layout_grades_stdio_and_function_tests(grade, ground_truth, reply):
    row = {"prompt": [{"role": "user", "content": "?"}], "reward_model": {"ground_truth": json.dumps(ground_truth)}}
    assert grade("prime_code", row, format_code_block(reply), "print(4)") == [1, 0]


def test_leetcode_grades_contest_and_dataset_rows(grade):
    contest = {"prompt_sft": "Add.", "test": "s = Solution()\nassert s.add(**{'xs': [1], 'n': 1}) == (2,)"}
    assert grade("leetcode", contest, SOLUTION, "") == [1, 0]
    nodes = "class ListNode:\n    def __init__(self, val, next=None): self.val, self.next = val, next"
    test = "def check(candidate):\n    assert candidate(head=ListNode(1, ListNode(2))).val == 2"
    row = {
        "prompt": nodes,
        "entry_point": "Solution().rest",
        "test": test,
        "problem_description": "",
        "starter_code": "",
    }
    replies = [f"class Solution:\n    def rest(self, head): return {value}" for value in ("head.next", "head")]
    assert grade("leetcode", row, *replies) == [1, 0]


def test_prediction_task_grades_outputs_and_inputs(grade):
    code = {"code": "def f(x):\n    return [x, x]", "input": "'a'", "output": "['a', 'a']"}
    replies = [
        'So <answer>["a", "a"]</answer>',
        "```python\nassert f('a') == ['a', 'a']\n```",
        "<answer>f('a')</answer>",
    ]
    assert grade("cruxeval", code, *replies, "<answer>['a']</answer>") == [1, 1, 0, 0]
    assert grade("cruxeval task.asked=input", code, *replies, "<answer>f('b')</answer>") == [0, 1, 1, 0]
    assert grade("livecodebench_execution", code | {"function_name": "f", "input": "f(x='a')"}, replies[0]) == [1]
    test = json.dumps([{"input": "[1]\n2", "output": "true"}])
    row = {"question_content": "?", "starter_code": "", "function_name": "has", "test": test}
    assert grade("livecodebench_test_output", row, "<answer>True</answer>", "False") == [1, 0]


def test_missing_column_error_names_row_and_layout(grade):
    with pytest.raises(TenfoldError, match=r"row 1 has no 'entry_point'.*task\.layout=humaneval.*\['prompt'\]"):
        grade("humaneval", {"prompt": "x"}, "")


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ({"inputs": [], "outputs": []}, "no tests"),
        ({"inputs": ["1"], "outputs": []}, "cannot be read"),
        ({"inputs": ["not json"], "outputs": ["1"], "fn_name": "f"}, "cannot be read"),
    ],
)
def test_row_with_unreadable_tests_is_unscored(grade, caplog, tests, message):
    assert grade("code", {"question": "q"} | tests, "print(1)") == [None]
    assert message in caplog.text


def test_integers_beyond_4300_digits_are_read(grade):
    row = {"question": "q", "inputs": ["5000"], "outputs": ["1" + "0" * 5000], "fn_name": "power"}
    assert grade("code", row, "def power(n): return 10**n", "def power(n): return 1") == [1, 0]


CUBE = "def cube(n):\n    return n**3\n"
CUBE_ROW = {"question": "q", "fn_name": "cube", "inputs": [[2], [-3]], "outputs": [8, -27]}


@pytest.mark.parametrize(
    "reply",
    [
        f"{format_code_block(CUBE)}\nFor instance:\n{format_code_block('print(cube(3))')}",
        format_code_block(CUBE + "n = int(input())\nprint(cube(n))"),
        format_code_block("n = int(input())\n" + CUBE + "assert cube(2) == 9"),
        format_code_block(CUBE + "def main():\n    print(cube(int(input())))\nmain()"),
        format_code_block(CUBE + "import unittest\nunittest.main()\nwhile True:\n    pass"),
        format_code_block(CUBE + "from solution import cube\nimport absent_library\ndata = open('example.csv').read()"),
        format_code_block(CUBE + ">>> cube(2)\n8"),
        format_code_block("def cube(n):\n    return pow(n, 3)\npow = cube(2)"),
        format_code_block("calls = []\ndef cube(n):\n    calls.append(n)\n    return n**3 * (len(calls) < 3)\ncube(1)"),
        # The function depends on what follows it in these.
        format_code_block(
            "def cube(n):\n    return TABLE[n]\nTABLE = {}\nfor i in range(-5, 5):\n    TABLE[i] = i**3\ncube(9)"
        ),
        format_code_block("def cube(n):\n    return n**P\ndef setup():\n    global P\n    P = 3\nsetup()\nexit()"),
        format_code_block(
            "def cube(n):\n    return n\ndef cubed(f):\n    return lambda n: f(n) ** 3\ncube = cubed(cube)"
        ),
        format_code_block("def cube(n):\n    return n * square(n)")
        + "\n"
        + format_code_block("def square(n):\n    return n * n"),
    ],
)
def test_usage_examples_do_not_fail_correct_function(grade, reply):
    assert grade("code", CUBE_ROW, reply) == [1]


def test_stdin_program_is_chosen_among_other_blocks(grade):
    row = {"question": "q", "inputs": ["ab\n"], "outputs": ["ba\n"]}
    program, function = (
        format_code_block("print(input()[::-1])"),
        format_code_block("def main():\n    print(input()[::-1])"),
    )
    replies = [
        f"{program}\n{format_code_block("'abc'[::-1]")}",
        f"{program}\n{format_code_block('word = input()')}\n{format_code_block('print(1)')}",
        f"{function}\n{format_code_block('main()')}",
        f"{program}\nCorrected:\n{format_code_block('print(input())')}",
    ]
    assert grade("code", row, *replies) == [1, 1, 1, 0]


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (CUBE, 0),
        (f"```python\n{CUBE}", 0),
        (f"<think>{format_code_block(CUBE)}", 0),
        (f"{format_code_block(CUBE)}\n```python\ndef cube(", 1),
    ],
)
def test_truncated_reply_needs_a_closed_block(tmp_path, reply, expected):
    (tmp_path / "rows.jsonl").write_text(json.dumps(CUBE_ROW))
    task = build_task("code", tmp_path / "rows.jsonl")
    episode = Episode(task.problems(Split.all)[0], [Turn([], reply, "length", 1)])
    assert asyncio.run(task.grade(episode)).score == expected


def make_unittest_row(imports, **columns):
    test = "import unittest\nclass TestCases(unittest.TestCase):\n    def test(self): self.assertEqual(f(), 1)"
    return {"instruct_prompt": "q", "entry_point": "f", "code_prompt": f"{imports}\ndef f():\n", "test": test} | columns


NO_PRELOAD = "bigcodebench task.sandbox.preload=[]"


@pytest.mark.parametrize("columns", [{}, {"canonical_solution": "    return 1"}])
def test_problem_with_a_missing_library_is_unscored(grade, caplog, columns):
    assert grade(NO_PRELOAD, make_unittest_row("import absent_library", **columns), "    return 1") == [None]
    assert "pip install absent_library" in caplog.text


def test_only_the_reference_makes_a_problem_unscored(grade):
    assert grade(NO_PRELOAD, make_unittest_row("", canonical_solution="    return 2"), "    return 1") == [None]
    row = make_unittest_row("", canonical_solution="    return 1")
    assert grade(NO_PRELOAD, row, "    import absent_library", "    return 1") == [0, 1]


def test_sandbox_python_supplies_the_libraries(grade, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "local_library.py").write_text("ONE = 1")
    row, name = make_unittest_row("import local_library"), f"{NO_PRELOAD} task.sandbox.python={tmp_path}/env"
    assert grade(name, row, "    return local_library.ONE", "    import numpy; return 1") == [1, 0]
    with pytest.raises(TenfoldError, match=r"task\.sandbox\.python: .* neither an executable"):
        grade(f"{name}/absent", row, "")


@pytest.mark.parametrize("columns", [{}, {"canonical_solution": "    return 1"}])
def test_unittest_runs_in_a_separate_process_where_it_can(grade, columns):
    reply = "    import sys\n    return int(not hasattr(sys.modules['solution'], 'TestCases'))"
    assert grade(NO_PRELOAD, make_unittest_row("", **columns), reply) == [1]
