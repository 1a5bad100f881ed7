"""`experiment=inspectcoder`, and `experiment=repair_set`, which collects a model's own failures for it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.experiments.eval import EvalExperiment
from tenfold.run.run import Run
from tenfold.sandbox.client import thread_pool
from tenfold.tasks.code import CodeTask
from tenfold.types.messages import Message
from tenfold.utils.errors import require
from tenfold.utils.files import format_jsonl, read_jsonl, write_atomically
from tenfold_inspectcoder.task import RepairTask
from tenfold_inspectcoder.user_file import UserFileTask

DEFAULT_ENDPOINT_CONTEXT = 32_768  # tokens; model.context overrides it


@dataclass
class RepairExperiment(EvalExperiment):
    """Evaluates a repair method on a code task whose problems have a buggy program."""

    repair: Any = MISSING  # the repair method, from the `repair` config group

    def prepare(self) -> None:
        require(isinstance(self.task, CodeTask), "Repairs need a code task, such as task=humanevalfix.")
        super().prepare()
        require(
            all(problem.data.buggy for problem in self.problems),
            "Not every problem has a `buggy_solution` to repair. experiment=repair_set makes a file that does.",
        )
        if isinstance(self.task, UserFileTask):
            min_tokens = len(self.problems[0].data.buggy) // 3 + 16
            require(
                min_tokens <= self.sampling.max_tokens,
                f"A patch is the whole file. Raise sampling.max_tokens to {min_tokens}.",
            )
        task = RepairTask(self.task, self.repair, self._fits_context)
        task.caveat = self.task.caveat
        self.problems = [replace(problem, task=task) for problem in self.problems]

    def _fits_context(self, messages: list[Message]) -> bool:
        context = (
            self.sampler.renderer.context_length
            if self.sampler.needs_weights
            else self.model.context or DEFAULT_ENDPOINT_CONTEXT
        )
        return self.sampler.count_prompt_tokens(messages) + min(self.sampling.max_tokens, context // 2) <= context

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        summary = await super().run(run, placement)
        fixes_per_hour = 3600 * summary["score"] * summary["n"] * self.eval.samples / summary["cost"]["seconds"]
        run.log_metrics(0, {"eval/fixes_per_hour": fixes_per_hour})
        metrics = summary["metrics"]
        run.log_message(
            f"{fixes_per_hour:.1f} fixes an hour. For each task: {metrics['model_calls']:.1f} model calls, "
            f"{metrics['debugger_calls']:.1f} debugger calls"
        )
        if isinstance(self.task, UserFileTask):
            fixes = [row["turns"][-1]["notes"]["diff"] for row in read_jsonl(run.samples_path) if row["score"]]
            if fixes:
                write_atomically(run.directory / "fix.diff", fixes[0])
                run.log_message(
                    f"{fixes[0]}\nTo apply it: patch --binary -p1 -d {self.task.root} < {run.directory}/fix.diff"
                )
            else:
                run.log_message("No patch passed the tests. The report shows the attempts.")
        return summary | {"fixes_per_hour": fixes_per_hour}


@dataclass
class RepairSetExperiment(EvalExperiment):
    """Saves each problem's first incorrect sample if it fails a visible test, with the name of its model."""

    def prepare(self) -> None:
        require(isinstance(self.task, CodeTask), "A repair set needs a code task, such as task=bigcodebench.")
        super().prepare()

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        summary = await super().run(run, placement)
        failed_samples = {
            row["problem"]: row for row in reversed(list(read_jsonl(run.samples_path))) if row["score"] == 0
        }

        def build_repair_record(problem: Any) -> dict[str, Any] | None:
            data, reply = problem.data, (self.task.prefill or "") + failed_samples[problem.id]["turns"][0]["response"]
            program = self.task.extract_program(problem, reply)
            if not program.strip() or data.visible_tests.run(program, self.task.sandbox).passed:
                return None
            tests = {
                "tests": json.dumps(data.tests.to_dict()),
                "visible_tests": json.dumps(data.visible_tests.to_dict()),
            }
            row = {"task_id": problem.id, "requirement": data.requirement, "buggy_solution": program}
            return row | tests | {"names": data.names, "libs": data.libraries, "generator": self.model.name}

        failed_problems = [problem for problem in self.problems if problem.id in failed_samples]
        rows = list(filter(None, thread_pool.map(build_repair_record, failed_problems)))
        path = run.directory / "repair_set.jsonl"
        write_atomically(path, format_jsonl(rows))
        run.log_message(
            f"{len(rows)} failing programs. To repair them: experiment=inspectcoder task=repair_set task.path={path}"
        )
        return summary | {"failing_programs": len(rows)}
