"""The outer loop that all methods share: test, plan, patch, and test again."""

import ast
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tenfold.sandbox.client import Sandbox
from tenfold.sandbox.programs.script import Script
from tenfold.sandbox.programs.tests import Asserts, Outcome, Tests, UnitTests
from tenfold.tasks.datasets.code_layouts import format_code_block
from tenfold.tasks.graders.answers import strip_reasoning
from tenfold.tasks.graders.code_extraction import extract_code_blocks
from tenfold.tasks.graders.code_pruning import remove_usage_examples
from tenfold.types.messages import Message, get_prefill
from tenfold.utils.errors import require
from tenfold_inspectcoder.formatting import build_messages, truncate_middle
from tenfold_inspectcoder.preservation import describe_code_loss

CODER_PROMPT = (
    "You repair Python programs. You are shown each version so far, how it failed, and any plan for mending it. "
    "Reply with the whole corrected program in one ```python block, without the tests."
)


class ModelRequest(NamedTuple):
    """One model call. If `choices` is not empty, the completion must be one of them."""

    role: str
    messages: list[Message]
    choices: Sequence[str] = ()


type Dialogue[Result] = Generator[ModelRequest, str, Result]  # yields each model request, and is sent the completion


class BudgetExhaustedError(Exception):
    """The step budget is used up, or a prompt does not fit the context."""


@dataclass
class RepairState:
    """One repair in progress. It holds only the visible tests, so hidden tests cannot leak into a prompt."""

    requirement: str
    program: str
    tests: Tests
    sandbox: Sandbox
    fits_context: Callable[[list[Message]], bool]
    reject_code_loss: bool = False  # rejects a patch that deletes part of the original program
    names: list[str] = field(default_factory=list)  # the functions that the tests call
    original: str = field(init=False)  # the program before any patch
    is_reply_truncated: Callable[[], bool] = bool  # whether the model's latest reply hit the length limit
    outcome: Outcome = field(init=False)  # of the latest `run_tests`
    counts: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.original = self.program

    def run_tests(self) -> bool:
        """Run the visible tests on the current program, store the outcome, and return whether they pass."""
        self.outcome = self.tests.run(self.program, self.sandbox)
        return self.outcome.passed

    def apply_patch(self, reply: str) -> str | None:
        """Replace the program by the one in the Coder's `reply` and test it, or return why it was rejected."""
        has_open_fence = len(re.findall(r"`{3,}", reply)) % 2 == 1
        is_truncated = self.is_reply_truncated() or (self.reject_code_loss and has_open_fence)
        blocks = extract_code_blocks(reply, is_truncated)
        if is_truncated and not blocks:
            return "The patch was cut off, so it was not applied."
        patch = restore_imports((blocks or [strip_reasoning(reply)])[0], self.program)
        if isinstance(self.tests, Asserts | UnitTests) and self.names:
            patch = remove_usage_examples(patch, self.names)
        if self.reject_code_loss and (loss := describe_code_loss(patch, self.original, self.failure)):
            return loss
        self.program = patch
        self.run_tests()
        return None

    @property
    def script(self) -> Script:
        return self.tests.build_script(self.program, self.outcome.case)

    @property
    def failure(self) -> str:
        test_source = truncate_middle(self.tests.format_case(self.outcome.case), max_lines=60)
        return f"Failing test:\n{test_source}\n\n{truncate_middle(self.outcome.error)}"

    def query_model(self, role: str, messages: list[Message], choices: Sequence[str] = ()) -> Dialogue[str]:
        """Request one completion, and return it with the prefill of `messages`."""
        if not self.fits_context(messages):
            raise BudgetExhaustedError
        self.counts["model_calls"] += 1
        return get_prefill(messages) + (yield ModelRequest(role, messages, choices))


@dataclass
class RepairMethod(ABC):
    """The repair loop. A subclass defines how the plan for each patch is written."""

    patches: int = 5  # the patch budget of a task
    start_replies: bool = False  # prefills the Coder's opening code fence, which an endpoint may not support

    def __post_init__(self) -> None:
        require(self.patches >= 1, "repair.patches must be at least 1.")

    @abstractmethod
    def write_plan(self, state: RepairState) -> Dialogue[str]:
        """Return what the Coder is told about the current failure, in addition to the error."""

    def repair(self, state: RepairState) -> Dialogue[None]:
        """Patch until the visible tests pass or a budget ends. A patch replaces the program even if it is worse."""
        versions: list[str] = []
        with suppress(BudgetExhaustedError):
            while not state.outcome.passed and state.counts["patches"] < self.patches:
                plan = yield from self.write_plan(state)
                versions.append(f"{format_code_block(state.program)}\n{state.failure}")
                if plan:
                    versions[-1] += f"\n\nPlan: {plan.strip()}"
                reply = yield from state.query_model("Coder", self._build_coder_prompt(state, versions))
                state.counts["patches"] += 1
                if rejection := state.apply_patch(reply):
                    versions[-1] += f"\n\n{rejection}"

    def _build_coder_prompt(self, state: RepairState, versions: list[str]) -> list[Message]:
        """Build the Coder's messages, omitting the oldest `versions` if not all fit the context."""
        sections = [f"Version {version}:\n{text}" for version, text in enumerate(versions, 1)]
        prefill = "```python\n" if self.start_replies else ""
        for start in range(len(versions)):
            request = "\n\n".join([state.requirement, *sections[start:], "Write the corrected program."])
            messages = build_messages(CODER_PROMPT, request, prefill)
            if state.fits_context(messages):
                break
        return messages


def _parse_statements(program: str) -> list[Any]:
    try:
        return ast.parse(program.lstrip("\ufeff")).body
    except SyntaxError, ValueError, RecursionError, MemoryError:
        return []


def _list_bound_names(statement: Any) -> list[str]:
    """List the names that an import or a definition binds."""
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    return [statement.name] if hasattr(statement, "name") else []


def restore_imports(patch: str, old: str) -> str:
    """Restore the top-level imports of `old` that `patch` dropped and still needs."""
    nodes = [node for statement in _parse_statements(patch) for node in ast.walk(statement)]
    bound_names = {name for node in nodes if isinstance(node, ast.stmt) for name in _list_bound_names(node)}
    unbound_names = {"*", *(node.id for node in nodes if isinstance(node, ast.Name))} - bound_names
    imports = [node for node in _parse_statements(old) if isinstance(node, ast.Import | ast.ImportFrom)]
    dropped = [ast.unparse(node) for node in imports if unbound_names.intersection(_list_bound_names(node))]
    lines = [*dropped, *patch.rstrip().split("\n")]
    if dropped:
        lines.sort(key=lambda line: not line.startswith("from __future__"))
    return "\n".join(lines) + "\n"
