"""A repair as an episode. Each model call is a turn, so it runs on any sampler and appears in the report."""

import difflib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from tenfold.episode import Episode, Grade, Problem
from tenfold.sandbox.client import run_in_thread
from tenfold.sandbox.programs.script import SOLUTION_FILE
from tenfold.tasks.base import Environment, Feedback, Split, Task
from tenfold.tasks.code import UngradableError
from tenfold.tasks.graders.code_extraction import extract_code_blocks
from tenfold.types.messages import Message
from tenfold_inspectcoder.repair import Dialogue, ModelRequest, RepairMethod, RepairState
from tenfold_inspectcoder.user_file import UserFileTask

COUNT_METRICS = ("model_calls", "steps", "debugger_calls", "malformed_steps", "patches")


@dataclass
class RepairTask(Task):
    """Wraps a code task, so that an episode is one run of `method` on a buggy program."""

    concurrency: ClassVar[int] = 64  # each open session is two processes

    code: Any  # the code task, whose problems have a `buggy` program
    method: RepairMethod
    fits_context: Callable[[list[Message]], bool]

    def problems(self, split: Split) -> Sequence[Problem]:
        return [replace(problem, task=self) for problem in self.code.problems(split)]

    def environment(self, problem: Problem) -> Environment:
        return _RepairEnvironment(partial(self._run_dialogue, problem))

    def _run_dialogue(self, problem: Problem, is_truncated: Callable[[], bool]) -> Dialogue[Feedback]:
        data, sandbox = problem.data, self.code.sandbox
        try:
            all_tests = self.code.validate_tests(problem)
        except UngradableError:
            return Feedback(metrics={"passed_at_start": 0.0, "ungradable": 1.0})
        visible_tests = all_tests if data.visible_tests == data.tests else data.visible_tests
        is_user_file = isinstance(self.code, UserFileTask)
        state = RepairState(
            data.requirement,
            data.buggy,
            visible_tests,
            sandbox,
            self.fits_context,
            is_user_file,
            data.names,
            is_truncated,
        )
        metrics = {"passed_at_start": float(state.run_tests()), "ungradable": 0.0}
        if state.outcome.passed:
            return Feedback(metrics=metrics)
        yield from self.method.repair(state)
        passes_visible_tests = state.outcome.passed
        resolved = passes_visible_tests and (all_tests == state.tests or all_tests.run(state.program, sandbox).passed)
        metrics |= {name: state.counts[name] for name in COUNT_METRICS}
        metrics |= {"resolved": float(resolved), "passes_visible_tests": float(passes_visible_tests)}
        return Feedback(
            metrics=metrics,
            notes={"diff": format_diff(data.buggy, state.program, getattr(state.tests, "name", SOLUTION_FILE))},
        )

    async def grade(self, episode: Episode) -> Grade | None:
        """Return no grade if there was nothing to repair, or if the tests cannot run on this machine."""
        resolved = episode.metrics.get("resolved")
        if resolved:
            # Only the turn includes reasoning that the chat template opened, so truncation is checked again here.
            turn = episode.turns[-1]
            if turn.stop == "length" and not extract_code_blocks(turn.reply, truncated=True):
                resolved = episode.metrics["resolved"] = 0.0
        return None if resolved is None else Grade(resolved, resolved)


def format_diff(old: str, new: str, name: str) -> str:
    """Format a unified diff for `patch -p1` and `git apply`, with the line endings of `old`."""
    new = new.replace("\r\n", "\n").replace("\n", "\r\n") if "\r\n" in old else new
    lines = difflib.unified_diff(_split_lines(old), _split_lines(new), f"a/{name}", f"b/{name}")
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)


def _split_lines(text: str) -> list[str]:
    """Split at line feeds only, and keep them."""
    *terminated_lines, remainder = text.split("\n")
    lines = [f"{line}\n" for line in terminated_lines]
    return [*lines, remainder] if remainder else lines


class _RepairEnvironment(Environment):
    def __init__(self, start_dialogue: Callable[[Callable[[], bool]], Dialogue[Feedback]]) -> None:
        super().__init__([])
        self.dialogue, self.role = start_dialogue(lambda: self.truncated), ""

    def _advance_dialogue(self, reply: Any) -> ModelRequest | Feedback:
        try:
            return self.dialogue.send(reply)
        except StopIteration as stop:
            return stop.value

    async def start(self) -> Feedback:
        return await self.step(None)

    async def step(self, reply: Any) -> Feedback:
        result, notes = await run_in_thread(self._advance_dialogue, reply), {"role": self.role}
        if isinstance(result, Feedback):
            return replace(result, notes=notes | result.notes)
        self.role, self.messages, self.choices = result
        return Feedback(done=False, notes={**notes})

    def close(self) -> None:
        if not self.dialogue.gi_running:  # type: ignore[attr-defined]  # else a cancelled run is about to end
            self.dialogue.close()
