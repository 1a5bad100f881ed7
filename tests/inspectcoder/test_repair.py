"""The repair loop end to end, with a scripted model behind a loopback endpoint."""

import json
import subprocess
from types import SimpleNamespace

import pytest

import command
from endpoint import MockEndpoint, make_completion_response
from tenfold.launch import compose
from tenfold.launch.job import Job
from tenfold.report import write_report
from tenfold.sandbox.programs.tests import Asserts
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_inspectcoder.actions import MalformedActionError, parse_sections, parse_tool_calls
from tenfold_inspectcoder.demo.easy_bugs import EasyBugsTask, load_bugs
from tenfold_inspectcoder.formatting import truncate_middle
from tenfold_inspectcoder.guided import CONTINUE, GuidedInspector
from tenfold_inspectcoder.inspector import Step, iterate_truncated_histories
from tenfold_inspectcoder.inspectware import State
from tenfold_inspectcoder.repair import restore_imports

BUGGY = "import math\ndef total(xs):\n    s = math.floor(1.5)\n    return s + sum(xs)\n"
FIXED = "```python\ndef total(xs):\n    return math.floor(sum(xs))\n```"
INSPECT = """### THOUGHT
Suspect s.
### ACTION
set_breakpoint(4)
control_execution("continue")
interact_code("print(s * 77)")
"""
PROPOSE = '### ACTION\npropose_repair("Start at # zero.")'


@pytest.fixture
def run_repair(tmp_path):
    def run_repair(answer, *overrides, experiment="inspectcoder"):
        """Run the experiment. `answer` is a function of the system and user messages, or a list of completions."""
        visible, hidden = "assert total([1]) == 1", "assert total([31337]) == 31337"
        tests = {"visible_tests": Asserts([visible], ["total"]), "tests": Asserts([visible, hidden], ["total"])}
        row = {"requirement": "Add up.", "buggy_solution": BUGGY} | {
            key: suite.to_dict() for key, suite in tests.items()
        }
        (tmp_path / "set.jsonl").write_text(json.dumps(row))
        replies = None if callable(answer) else iter(answer)

        def handle_request(request):
            texts = [message["content"] for message in request["messages"]]
            return make_completion_response(next(replies) if replies else answer(*texts))

        task = [] if "task=" in " ".join(overrides) else ["task=repair_set", f"task.path={tmp_path}/set.jsonl"]
        with MockEndpoint(handle_request) as endpoint:
            sampler = ["scale=paper", "sampler=openai", f"sampler.base_url={endpoint.url}"]
            summary = command.run_in_process(
                tmp_path / experiment, f"experiment={experiment}", *sampler, *task, *overrides
            )
        prompts = [request["messages"][-1]["content"] for request in endpoint.requests]
        assert not any("31337" in prompt for prompt in prompts)
        return summary, prompts

    return run_repair


def test_inspector_sees_runtime_values_and_coder_sees_only_plan(run_repair, tmp_path):
    summary, (first, second, coder) = run_repair([INSPECT + "\n### OBSERVATION\nmade up", PROPOSE, FIXED])
    assert "4 |     return s + sum(xs)" in first and "State: Start" in first and "returned 2" in first
    assert "\n77\n" in second and "State: Runtime State" in second and "total (line 4)" in second
    assert "made up" not in second
    assert "Start at # zero." in coder and "77" not in coder and "Suspect" not in coder
    assert summary["score"] == 1 and summary["fixes_per_hour"] > 0  # the dropped import was restored
    assert [summary["metrics"][name] for name in ("model_calls", "steps", "debugger_calls")] == [3, 2, 3]
    assert "Paused before line 4" in write_report([tmp_path / "inspectcoder"]).path.read_text()
    assert not command.find_unlogged_panel_metrics(tmp_path / "inspectcoder")


def test_patch_that_fails_hidden_test_is_unresolved(run_repair):
    summary, _ = run_repair([PROPOSE, "def total(xs): return 1"])
    assert (summary["score"], summary["metrics"]["passes_visible_tests"]) == (0, 1)


def test_step_budget_is_20_with_reminder_in_last_two_steps(run_repair):
    summary, prompts = run_repair(lambda system, user: "No action.")
    assert summary["metrics"]["malformed_steps"] == len(prompts) == 20
    assert ["Steps left" in prompt for prompt in prompts[-3:]] == [False, True, True]


def test_worse_patch_replaces_program_and_resets_history(run_repair):
    def generate_reply(system, user):
        return "def total(xs): return -5" if "You repair" in system else PROPOSE if "OBSERVATION" in user else INSPECT

    summary, prompts = run_repair(generate_reply)
    assert (summary["metrics"]["patches"], summary["metrics"]["steps"], len(prompts)) == (5, 10, 15)
    assert "return -5" in prompts[3] and "OBSERVATION" not in prompts[3] and "floor" not in prompts[3]
    assert prompts[-1].count("Plan: Start") == 5


def test_unknown_tool_lists_valid_tools_and_cancels_remaining_calls(run_repair):
    _, prompts = run_repair(['### ACTION\nlook(1)\ninteract_code("print(77 * 77)")', PROPOSE, FIXED])
    assert "set_breakpoint(line)" in prompts[1] and "cancelled" in prompts[1] and "5929" not in prompts[1]


@pytest.mark.parametrize(
    ("override", "replies", "expected", "unexpected"),
    [
        ("repair=error_only", [], "AssertionError", "Plan:"),
        ("repair=explain", ["It adds one."], "Plan: It adds one.", "Block 1"),
        ("repair=block_trace", ["Block 1."], "# then xs = [1], s = 1", "OBSERVATION"),
        ("repair.inspection=false", [INSPECT, PROPOSE], "printed nothing", "\n77\n"),
        ("repair.debugger=imagined", [INSPECT, "I see 5.", PROPOSE], "OBSERVATION\nI see 5.", "\n77\n"),
        (
            "repair.debugger=raw",
            ['### ACTION\npdb("b solution.py:4")\npdb("c")\npdb("p s * 77")', PROPOSE],
            "77\n(Pdb)",
            "State:",
        ),
    ],
)
def test_baselines_and_ablations_control_prompt_content(run_repair, override, replies, expected, unexpected):
    summary, prompts = run_repair([*replies, FIXED], override)
    assert summary["score"] == 1 and expected in "".join(prompts) and unexpected not in "".join(prompts)


def test_prompt_over_context_length_leaves_task_unresolved(run_repair):
    summary, prompts = run_repair([], "model.context=100")
    assert (summary["score"], prompts) == (0, [])


def test_user_file_repair_writes_diff_and_leaves_files_unchanged(run_repair, tmp_path):
    files = {
        "src/pack/__init__.py": "",
        "src/pack/start.py": "START = 1",
        "src/pack/sums.py": "from .start import START\r\ndef total(xs):\r\n    return START + sum(xs)",
        "tests/test_sums.py": "from pack.sums import total\ndef test_one():\n    assert total([1]) == 1",
    }
    for name, text in files.items():
        (tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "project" / name).write_bytes(text.encode())
    overrides = [
        "task=own_file",
        f"task.path={tmp_path}/project/src/pack/sums.py",
        f"task.test_path={tmp_path}/project/tests/test_sums.py",
    ]
    _, prompts = run_repair(
        [INSPECT.replace("(4)", "(3)").replace("s *", "START *"), PROPOSE, "def total(xs): return sum(xs)"], *overrides
    )
    assert "\n77\n" in prompts[1]
    final_files = {
        str(path.relative_to(tmp_path / "project")): path.read_bytes().decode()
        for path in tmp_path.glob("project/**/*.*")
    }
    assert final_files == files
    subprocess.run(["git", "apply", tmp_path / "inspectcoder/fix.diff"], cwd=tmp_path / "project", check=True)
    with pytest.raises(TenfoldError, match="pass already"):
        run_repair([], *overrides)


def test_change_to_test_dependency_changes_fingerprint(tmp_path):
    for name, text in {"my.py": "", "test_my.py": "import my", "conftest.py": "", "data.txt": ""}.items():
        (tmp_path / name).write_text(text)
    keys = [f"task.{key}={tmp_path / name}" for key, name in {"path": "my.py", "test_path": "test_my.py"}.items()]
    keys += ["experiment=inspectcoder", "task=own_file", f"task.files=[{tmp_path}/data.txt]"]
    for name in ("conftest.py", "data.txt"):
        before = Job(compose.compose_config(keys)).fingerprint
        (tmp_path / name).write_text("1")
        assert "(task.files)" in Job(compose.compose_config(keys)).fingerprint.list_changes_since(before)[0]


def test_patch_that_deletes_user_code_writes_no_diff(run_repair, tmp_path):
    (tmp_path / "my.py").write_text("def f(): return 0\ndef g():\n    x = 1\n    return x\n")
    (tmp_path / "test_my.py").write_text("from my import f\ndef test_f(): assert f() == 1")
    overrides = [
        "task=own_file",
        f"task.path={tmp_path}/my.py",
        f"task.test_path={tmp_path}/test_my.py",
        "repair=error_only",
    ]
    replies = ["def f(): return 1", "```python\ndef f(): return 1\ndef g():\n    x = 1"]
    summary, prompts = run_repair(replies, *overrides, "repair.patches=2")
    assert summary["score"] == 0 and "left out g" in prompts[1] and not (tmp_path / "inspectcoder/fix.diff").exists()


def test_restore_imports_adds_only_imports_still_used():
    old = "import re\nfrom math import sqr\n"
    assert (
        restore_imports("import requests, math\nre.x(math.sqrt)", old)
        == "import re\nimport requests, math\nre.x(math.sqrt)\n"
    )


def test_repair_set_contains_failing_programs_of_model(run_repair, tmp_path):
    rows = [{"question": f"Print {n}.", "inputs": [""], "outputs": [str(n)]} for n in (1, 2)]
    (tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    run_repair(lambda user: "print(1)", "task=code", f"task.path={tmp_path}/code.jsonl", experiment="repair_set")
    (row,) = map(json.loads, (output_path := tmp_path / "repair_set/repair_set.jsonl").read_text().splitlines())
    assert (row["requirement"], row["buggy_solution"]) == ("Print 2.", "print(1)") and "SmolLM2" in row["generator"]
    assert run_repair([PROPOSE, "print(2)"], "task=repair_set", f"task.path={output_path}")[0]["score"] == 1


def test_guided_inspector_emits_only_valid_actions(tiny_model, tmp_path):
    settings = ["scale=smoke", f"model.name={tiny_model()}", "eval.temperature=1", "sampling.max_tokens=4"]
    metrics = command.run_in_process(tmp_path, "experiment=inspectcoder", *settings)["metrics"]
    assert metrics["malformed_steps"] == 0 and metrics["debugger_calls"] >= 3 and metrics["patches"] == 1


def test_guided_actions_reset_at_breakpoint_and_respect_step_budget():
    session = SimpleNamespace(lines=[3, 4], variables=["s"], state=State.post_mortem)
    inspection, run_to_line = (
        'interact_code("print(s)")',
        'control_execution("restart")\nset_breakpoint({})\n' + CONTINUE,
    )

    def list_actions(limit, *past_actions):
        state = SimpleNamespace(program=BUGGY, counts={"steps": len(past_actions)})
        return GuidedInspector(steps_per_patch=limit).list_valid_actions(
            state, [Step("", action, "") for action in past_actions], session
        )

    assert list_actions(4, inspection) == [run_to_line.format(3), run_to_line.format(4), "propose_repair("]
    assert list_actions(4, inspection, run_to_line.format(3)) == [inspection]
    assert list_actions(4, run_to_line.format(3), inspection) == ["propose_repair("]
    assert list_actions(5, run_to_line.format(3), inspection) == [run_to_line.format(4), "propose_repair("]


def test_each_easy_bug_fails_visible_test_and_reference_passes():
    task = EasyBugsTask(part=Split.all)
    for problem, bug in zip(task.problems(Split.all), load_bugs(), strict=True):
        assert not problem.data.visible_tests.run(problem.data.buggy, task.sandbox).passed
        assert problem.data.tests.run(bug["code"], task.sandbox).passed


def test_tool_calls_are_parsed_without_evaluation():
    thought, action = parse_sections("**THOUGHT:** so\n**ACTION**\n```python\ninteract_code(code=\"a = '#'\\nb\")\n```")
    assert (thought, parse_tool_calls(action)) == ("so", [("interact_code", "a = '#'\nb")])
    for action in ("", "set_breakpoint(1 + f())", "x = 1", "set_breakpoint(1, 2)"):
        with pytest.raises(MalformedActionError):
            parse_tool_calls(action)


def test_truncation_keeps_text_ends_and_newest_step():
    assert truncate_middle("\n".join("abcdefg"), max_lines=4).split("\n") == ["a", "b", "[3 lines left out]", "f", "g"]
    assert truncate_middle("abcdefghijkl", max_width=6) == "abc...jkl"
    histories = [
        " ".join("".join(vars(step).values()) for step in history)
        for history in iterate_truncated_histories([Step(*"tao")] * 3)
    ]
    assert histories == ["tao tao tao", "ao tao tao", "a tao tao", "a ao tao", "a a tao", "a tao", "tao"]
