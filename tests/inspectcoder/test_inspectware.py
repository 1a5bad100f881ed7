from importlib.util import find_spec

import pytest

from benchmarks import DATA, needs_data
from tenfold.sandbox.client import Sandbox, thread_pool
from tenfold.sandbox.programs.tests import Pytest, Stdio, UnitTests
from tenfold.tasks.base import Split
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.code_layouts import CodeLayout
from tenfold_inspectcoder.inspectware import Script, Session, State
from tenfold_inspectcoder.inspectware.baseline_tools import RawPdb, format_block_trace

PROGRAM = "def mean(xs):\n    total = 0\n    for x in xs[1:]:\n        total += x\n    return total / len(xs)\n"
EXAMPLE = Script(PROGRAM + '\nassert mean([2, 4, 6]) == 4\nprint("ok")\n')
UNITTEST_SOURCE = """
import unittest
class TestMean(unittest.TestCase):
    def setUp(self): self.xs = []
    def test_empty(self): self.assertEqual(mean(self.xs), 0)
"""
PYTEST_SOURCE = (
    "import pytest\nfrom my import mean\n@pytest.fixture\ndef xs(): return []\ndef test_empty(xs): assert mean(xs) == 0"
)


def pause_at(session, line):
    session.set_breakpoint(line)
    return session.resume()


def test_session_transitions_match_worked_example():
    with Session(EXAMPLE) as session:
        assert (session.set_breakpoint(6).ok, session.state) == (False, State.start)
        assert "line 5 in mean" in pause_at(session, 5).text
        assert (session.state, session.breakpoints) == (State.runtime, set())
        assert session.stack == [("<module>", 7), ("mean", 5)]
        assert session.interact("total, len(xs)").text == "(10, 3)"
        crash = session.resume()
        assert "AssertionError" in crash.text and "line 7" in crash.text and session.state == State.post_mortem
        assert (session.interact("mean([3])").text, session.state) == ("0.0", State.post_mortem)
        assert not session.set_breakpoint(2).ok
        assert (session.resume().text, session.state) == ("Paused before line 1.", State.start)
        pause_at(session, 5)
        assert "printed nothing" in session.interact("total = 12").text
        assert session.interact("[total for _ in 'a']").text == "[12]"
        assert "ok" in session.resume().text and session.state == State.done
        assert "AssertionError" in session.resume().text


def test_injected_code_stops_at_first_error_and_keeps_frame():
    with Session(EXAMPLE) as session:
        pause_at(session, 4)
        reply = session.interact("print(x)\ntotal = 2\n1 / 0\ntotal = 99")
        assert (
            reply.text.startswith("4\n") and "ZeroDivisionError" in reply.text and session.state == State.runtime_error
        )
        assert not session.interact("input()").ok
        assert "line 3" in session.resume(step=True).text and session.variables["total"] == "6"
        assert "ok" in session.resume().text


def test_restart_discards_changes_resets_stdin_and_keeps_breakpoints():
    with Session(Stdio(["1\n2\n"], ["3"]).build_script("a = input()\nb = input()\nprint(a + b)", 0)) as session:
        session.set_breakpoint(3)
        pause_at(session, 2)
        session.interact("a = 'x'")
        session.restart()
        session.resume()
        assert session.variables == {"a": "'1'", "b": "'2'"}
        assert "12" in session.resume().text


@pytest.mark.parametrize(("code", "timeout"), [("while True: pass", True), ("import os; os._exit(0)", False)])
def test_timeout_or_process_exit_restarts_session(code, timeout):
    with Session(Script(f"x = 1\n{code}"), Sandbox(seconds=0.3)) as session:
        for reply in (session.resume(), pause_at(session, 2) and session.interact(code)):
            assert (reply.ok, reply.timeout, session.state) == (False, timeout, State.start)


@pytest.mark.parametrize(
    "tests", [UnitTests(UNITTEST_SOURCE), Pytest("my.py", ["test_my.py"], {"test_my.py": PYTEST_SOURCE})]
)
def test_failure_under_test_runner_enters_post_mortem(tests):
    with Session(tests.build_script(PROGRAM, tests.run(PROGRAM, Sandbox()).case)) as session:
        assert "ZeroDivisionError" in session.resume().text and session.stack[-1] == ("mean", 5)
        assert session.variables == {"xs": "[]", "total": "0"}
        session.restart()
        pause_at(session, 5)
        session.interact("xs = [0]")
        session.resume()
        assert session.state == State.done


def test_syntax_error_enters_post_mortem():
    with Session(Script("def (")) as session:
        assert "SyntaxError" in session.resume().text and session.state == State.post_mortem


def test_block_trace_and_raw_pdb_report_variables():
    trace = format_block_trace(EXAMPLE, PROGRAM, Sandbox())
    assert "        total += x\n# then xs = [2, 4, 6], total = 10, x = 6" in trace
    pdb = RawPdb(EXAMPLE, Sandbox())
    replies = [pdb.send_command(command) for command in ("b solution.py:5", "c", "p total", "c")]
    pdb.close()
    assert replies[2].startswith("10\n") and "AssertionError" in replies[3]


def inspect_failure(task, problem):
    """Run to the failure, restart, and read the locals at the function's first line. Return the outcome's label."""
    data = problem.data
    outcome = data.tests.run(data.buggy, task.sandbox)
    if outcome.passed:
        return "passes here"
    with Session(data.tests.build_script(data.buggy, outcome.case), task.sandbox) as session:
        if session.resume().timeout:
            return "timeout"
        assert session.state == State.post_mortem and session.interact("sorted(locals())").ok, problem.id
        session.restart()
        start = next(
            line_number
            for line_number, line in enumerate(session.source, 1)
            if line.startswith(f"def {data.names[0]}(")
        )
        for line in session.lines:
            if start < line <= data.buggy.count("\n") + 1 and session.source[line - 1].startswith(" "):
                session.set_breakpoint(line)
        while session.resume().ok and session.stack[-1][0] != data.names[0]:
            pass
        if session.state != State.runtime:
            return "fails before the function"
        assert all(session.interact(f"print(type({name}))").ok for name in session.variables), problem.id
        return "read"


@needs_data
def test_session_debugs_every_humanevalfix_program():
    task = CodeTask(path=str(DATA / "humanevalfix/humanevalpack.jsonl"), layout=CodeLayout.humanevalfix)
    task.sandbox.seconds = 0.5
    outcomes = list(thread_pool.map(lambda problem: inspect_failure(task, problem), task.problems(Split.all)))
    print({name: outcomes.count(name) for name in outcomes})
    assert set(outcomes) == {"read", "timeout"} and outcomes.count("read") > 115


@needs_data
@pytest.mark.slow
def test_session_debugs_bigcodebench_r_programs_with_installed_libraries():
    sandbox = Sandbox(seconds=20, memory_mb=8192, preload=["numpy", "pandas", "matplotlib.pyplot"])
    task = CodeTask(
        path=str(DATA / "bigcodebench_r/BigCodeBench-R.csv"), layout=CodeLayout.bigcodebench, sandbox=sandbox
    )
    problems = [problem for problem in task.problems(Split.all) if all(map(find_spec, problem.data.libraries))]
    outcomes = list(thread_pool.map(lambda problem: inspect_failure(task, problem), problems))
    print(
        {
            name: [problem.id for problem, kind in zip(problems, outcomes, strict=True) if kind == name]
            for name in outcomes
        }
    )
    assert outcomes.count("read") > 0.8 * len(problems)
