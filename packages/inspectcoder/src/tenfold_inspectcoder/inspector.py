"""The Program Inspector: one model call per step, with the prompt rebuilt for each."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from tenfold.types.messages import Message
from tenfold.utils.errors import require
from tenfold_inspectcoder import prompts
from tenfold_inspectcoder.actions import (
    MalformedActionError,
    ToolCall,
    parse_sections,
    parse_tool_calls,
    suppress_stdout,
)
from tenfold_inspectcoder.formatting import add_line_numbers, build_messages, truncate_middle
from tenfold_inspectcoder.inspectware import DebuggerResponse, Session
from tenfold_inspectcoder.inspectware.baseline_tools import RawPdb
from tenfold_inspectcoder.repair import BudgetExhaustedError, Dialogue, RepairMethod, RepairState

REMINDER_STEPS = 2  # the prompt shows the remaining steps from this count down


class DebuggerKind(StrEnum):
    """What answers the Inspector's tool calls."""

    inspectware = "inspectware"
    raw = "raw"  # unmodified pdb
    imagined = "imagined"  # the model simulates the debugger's output


@dataclass
class Step:
    """One ReAct step of the Inspector."""

    thought: str
    action: str
    observation: str

    def __str__(self) -> str:
        parts = {"THOUGHT": self.thought, "ACTION": self.action, "OBSERVATION": self.observation}
        return "\n".join(f"### {heading}\n{text}" for heading, text in parts.items() if text)


def iterate_truncated_histories(steps: list[Step]) -> Iterator[list[Step]]:
    """Yield progressively shorter versions of `steps`, always with the newest step intact.

    From the oldest step on, thoughts and observations are cleared. Then whole steps are dropped.
    """
    steps = list(steps)
    yield steps
    for index in range(len(steps) - 1):
        for part in ("thought", "observation"):
            steps[index] = replace(steps[index], **{part: ""})
            yield steps
    for first in range(1, len(steps)):
        yield steps[first:]


@dataclass
class Inspector(RepairMethod):
    """Drives a debugger on the failing test until it proposes a repair plan."""

    steps: int = 20  # the step budget of a task, over all its patches
    debugger: DebuggerKind = DebuggerKind.inspectware  # `raw` and `imagined` are ablations
    inspection: bool = True  # false suppresses the output of injected code
    modification: bool = True  # false omits state modification from the system prompt

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.steps >= 1, "repair.steps must be at least 1.")

    def build_system_prompt(self) -> str:
        """Build the instructions for the configured debugger and ablations."""
        if self.debugger == DebuggerKind.raw:
            return "\n\n".join([prompts.ROLE, prompts.RAW_TOOLS, prompts.PROPOSING])
        sections = [prompts.ROLE, prompts.TOOLS]
        if self.inspection:
            sections.append(prompts.INSPECTING)
        if self.modification:
            sections.append(prompts.MODIFYING)
        return "\n\n".join([*sections, prompts.PROPOSING])

    def build_prompt(
        self, state: RepairState, steps: list[Step], status: str, system: str = "", prefill: str = ""
    ) -> list[Message]:
        """Build the messages of the next step, with as much of the history as fits the context."""
        script = state.script
        # Line numbers refer to the debugged file. With a test runner, the test code is omitted to save context.
        listing = add_line_numbers(state.program if script.runner else script.source)
        task_description = f"{state.requirement}\n\n{listing}\n\n{state.failure}"
        for history in iterate_truncated_histories(steps):
            messages = build_messages(
                system or self.build_system_prompt(),
                "\n\n".join([task_description, *map(str, history), status]).strip(),
                prefill,
            )
            if state.fits_context(messages):
                break
        return messages

    def format_status(self, state: RepairState, debugger: Any) -> str:
        """Describe the debugger's state and, near the end, the remaining step budget."""
        lines = []
        if isinstance(debugger, Session):
            stack = " > ".join(f"{name} (line {line})" for name, line in debugger.stack) or "empty"
            lines.append(f"State: {debugger.state}. Stack: {stack}. Breakpoints: {sorted(debugger.breakpoints)}.")
        if (remaining_steps := self.steps - state.counts["steps"]) <= REMINDER_STEPS:
            lines.append(f"Steps left: {remaining_steps}. Call propose_repair before they run out.")
        return "\n".join(lines)

    def write_plan(self, state: RepairState) -> Dialogue[str]:
        steps: list[Step] = []
        with ExitStack() as stack:
            debugger: Session | RawPdb | None = None
            if self.debugger == DebuggerKind.inspectware:
                debugger = stack.enter_context(Session(state.script, state.sandbox))
            elif self.debugger == DebuggerKind.raw:
                debugger = stack.enter_context(closing(RawPdb(state.script, state.sandbox)))
            while state.counts["steps"] < self.steps:
                thought, action = yield from self.choose_action(state, steps, debugger)
                state.counts["steps"] += 1
                steps.append(step := Step(thought, action, ""))
                try:
                    plan = self._execute_calls(state, parse_tool_calls(action), debugger, step)
                except MalformedActionError as error:
                    state.counts["malformed_steps"] += 1
                    plan, step.observation = None, str(error)
                if plan is not None:
                    return plan
                if not step.observation:
                    messages = self.build_prompt(state, steps, "", prompts.IMAGINING)
                    step.observation = truncate_middle((yield from state.query_model("Imagined debugger", messages)))
        raise BudgetExhaustedError

    def choose_action(self, state: RepairState, steps: list[Step], debugger: Any) -> Dialogue[tuple[str, str]]:
        """Query the model for the next step's thought and action."""
        return parse_sections(
            (
                yield from state.query_model(
                    "Inspector", self.build_prompt(state, steps, self.format_status(state, debugger))
                )
            )
        )

    def _execute_calls(
        self, state: RepairState, calls: list[ToolCall], debugger: Session | RawPdb | None, step: Step
    ) -> str | None:
        """Run `calls` and set `step.observation`. Return the plan if a call proposes one."""
        results = []
        for call_count, call in enumerate(calls, 1):
            if call.tool == "propose_repair":
                return str(call.argument)
            if debugger is None:
                continue
            reply = self._execute_call(call, debugger)
            state.counts["debugger_calls"] += 1
            results.append(truncate_middle(reply.text))
            if not reply.ok and call_count < len(calls):
                results.append(f"The {len(calls) - call_count} calls after this one were cancelled.")
                break
        step.observation = "\n".join(results)
        return None

    def _execute_call(self, call: ToolCall, debugger: Session | RawPdb) -> DebuggerResponse:
        if isinstance(debugger, RawPdb):
            is_valid = call.tool == "pdb"
            return DebuggerResponse(
                debugger.send_command(str(call.argument)) if is_valid else "The tools are pdb and propose_repair.",
                is_valid,
            )
        match call:
            case "set_breakpoint", int(line):
                return debugger.set_breakpoint(line)
            case "remove_breakpoint", int(line):
                return debugger.remove_breakpoint(line)
            case "control_execution", "continue" | "step over" as command:
                return debugger.resume(step=command != "continue")
            case "control_execution", "restart":
                return debugger.restart()
            case "interact_code", str(code):
                return debugger.interact(code if self.inspection else suppress_stdout(code))
        return DebuggerResponse(f"That is not a valid call. {prompts.TOOLS}", ok=False)
