"""The Inspector with constrained decoding, for a model that is too small to write valid tool calls."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from tenfold.utils.errors import require
from tenfold_inspectcoder import prompts
from tenfold_inspectcoder.inspector import DebuggerKind, Inspector, Step
from tenfold_inspectcoder.inspectware import Session, State
from tenfold_inspectcoder.repair import Dialogue, RepairState

CONTINUE, PROPOSE = 'control_execution("continue")', "propose_repair("
SYSTEM_PROMPT = "You find the cause of a bug in a Python program by driving a debugger."


@dataclass
class GuidedInspector(Inspector):
    """Chooses each action from a list of valid ones, and generates only the plan freely."""

    steps_per_patch: int = 4  # including the final step, which writes the plan

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.debugger == DebuggerKind.inspectware,
            "repair=guided requires repair.debugger=inspectware, whose state gives its choices.",
        )

    def build_system_prompt(self) -> str:
        return f"{SYSTEM_PROMPT}\n\n{prompts.TOOLS}"

    def list_valid_actions(self, state: RepairState, steps: list[Step], session: Session) -> list[str]:
        """List the valid actions that have not been taken yet.

        A new breakpoint is offered only if a step remains to inspect a variable there. The plan is offered after
        an inspection, or when nothing else is.
        """
        source = state.program.split("\n")
        body_lines = [line for line in session.lines if line <= len(source) and not source[line - 1].startswith("def ")]
        past_actions = [step.action for step in steps]
        inspections_at_pause = list(
            takewhile(lambda action: action.startswith("interact_code"), reversed(past_actions))
        )
        inspections = [f'interact_code("print({name})")' for name in session.variables]
        inspections = [action for action in inspections if action not in inspections_at_pause]

        breakpoint_actions = []
        if self.count_remaining_steps(state, steps) > 2:
            restart = 'control_execution("restart")\n' if session.state == State.post_mortem else ""
            breakpoint_actions = [f"{restart}set_breakpoint({line})\n{CONTINUE}" for line in body_lines]
            breakpoint_actions = [action for action in breakpoint_actions if action not in past_actions]
        if inspections_at_pause:
            return [*inspections, *breakpoint_actions, PROPOSE]
        return inspections or breakpoint_actions or [PROPOSE]

    def count_remaining_steps(self, state: RepairState, steps: list[Step]) -> int:
        """Count the steps left for this patch, within the budget of the whole task."""
        return min(self.steps_per_patch - len(steps), self.steps - state.counts["steps"])

    def choose_action(self, state: RepairState, steps: list[Step], debugger: Any) -> Dialogue[tuple[str, str]]:
        is_last_step = self.count_remaining_steps(state, steps) <= 1
        choices = [PROPOSE] if is_last_step else self.list_valid_actions(state, steps, debugger)
        if choices != [PROPOSE]:
            messages = self.build_prompt(state, steps, self.format_status(state, debugger), prefill="### ACTION\n")
            action = (yield from state.query_model("Inspector", messages, choices)).removeprefix("### ACTION\n")
            if action != PROPOSE:
                return "", action
        messages = self.build_prompt(state, steps, "In one sentence: what is the bug?", prefill="The bug is that")
        plan = (yield from state.query_model("Inspector", messages)).split("\n")[0]
        return "", f"{PROPOSE}{plan!r})"
