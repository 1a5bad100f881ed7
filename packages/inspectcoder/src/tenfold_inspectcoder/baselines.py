"""Repair methods without an interactive debugger, with the same patch budget."""

from dataclasses import dataclass

from tenfold.tasks.datasets.code_layouts import format_code_block
from tenfold_inspectcoder.formatting import build_messages, truncate_middle
from tenfold_inspectcoder.inspectware.baseline_tools import format_block_trace
from tenfold_inspectcoder.repair import Dialogue, RepairMethod, RepairState

EXPLAIN_PROMPT = "Explain what this program does, line by line, and then say why it fails its test. Write no code."
JUDGE_BLOCKS_PROMPT = (
    "You are shown the blocks that a failing run went through, with the variables after each. "
    "Say which block first goes wrong, and why. Write no code."
)


def _format_overview(state: RepairState) -> str:
    return f"{state.requirement}\n\n{format_code_block(state.program)}\n{state.failure}"


@dataclass
class ErrorOnly(RepairMethod):
    """Gives the Coder only the failing test and its error."""

    def write_plan(self, state: RepairState) -> Dialogue[str]:
        yield from ()
        return ""


@dataclass
class Explain(RepairMethod):
    """Uses a line-by-line explanation of the program as the plan."""

    def write_plan(self, state: RepairState) -> Dialogue[str]:
        return (yield from state.query_model("Explainer", build_messages(EXPLAIN_PROMPT, _format_overview(state))))


@dataclass
class BlockTrace(RepairMethod):
    """Plans from the variables after each basic block, as in LDB (Zhong et al., 2024)."""

    def write_plan(self, state: RepairState) -> Dialogue[str]:
        trace = truncate_middle(format_block_trace(state.script, state.program, state.sandbox), 100)
        return (
            yield from state.query_model(
                "Block judge", build_messages(JUDGE_BLOCKS_PROMPT, f"{_format_overview(state)}\n\n{trace}")
            )
        )
