"""CodeRL+'s only change to RL: part of each batch asks the policy to predict the execution of its failed programs."""

import random
from collections import deque
from dataclasses import dataclass, replace
from enum import StrEnum
from statistics import fmean
from typing import Any

from tenfold.episode import Batch, Episode, Problem
from tenfold.rl.dataset import select_shuffled_batch
from tenfold.rl.problems import Problems
from tenfold.sandbox.client import Sandbox, thread_pool
from tenfold.sandbox.programs.script import Script
from tenfold.sandbox.programs.tests import Stdio
from tenfold.tasks.base import Split
from tenfold.tasks.code import CodeTask
from tenfold.tasks.graders.code_extraction import extract_code_blocks, extract_program
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed
from tenfold_coderl_plus.alignment import AlignmentTask, Scoring
from tenfold_coderl_plus.records import ExecutionRecord, compute_complexity, record_execution


class BufferSampling(StrEnum):
    """Which records of the buffer a batch samples from."""

    recent = "recent"  # the latest step's records, plus older ones if there are too few
    random = "random"  # the entire buffer


@dataclass
class Mixture(Problems):
    """Mixes generation problems with alignment problems from a buffer of execution records."""

    share: float = 0.4  # the fraction of alignment prompts in a batch; 0 is the baseline
    variables: int = 3  # the maximum number of variables per prompt; 0 asks only for the output
    scoring: Scoring = Scoring.code  # the alignment reward
    reasoning: bool = True  # false prefills the start of the JSON, for a model too small to trace a program
    draw: BufferSampling = BufferSampling.recent  # which records of the buffer to sample from
    failed_only: bool = True  # record only programs with zero reward
    offline_steps: int = 0  # if above 0, collect records only before training, from this many batches
    capacity: int = 20_000  # the maximum number of records in the buffer
    max_complexity: int = 100  # the maximum cyclomatic complexity of a recorded program
    max_prompt_tokens: int = 1024  # the maximum length of an alignment prompt
    seconds: float = 5  # the timeout of each execution of a recorded program

    def __post_init__(self) -> None:
        require(0 <= self.share < 1, "problems.share must be 0 or more, and under 1.")
        for key in ("variables", "offline_steps", "capacity"):
            require(getattr(self, key) >= 0, f"problems.{key} must be 0 or more.")
        self.buffer: deque[ExecutionRecord] = deque(maxlen=self.capacity)
        self.latest_count = 0  # the number of records from the latest step that produced any
        self.alignment_task = AlignmentTask(self.scoring, self.reasoning)

    def check(self) -> None:
        problems = self.context.dataset[Split.train]
        require(
            not self.share or any(_get_stdio_tests(problem) for problem in problems),
            "CodeRL+ needs a code task whose programs read standard input, such as task=prime_code.",
        )
        require(
            not (self.share and self.context.reward.functions),
            "reward.path would replace CodeRL+'s alignment reward too.",
        )

    async def begin(self) -> None:
        config = self.context.config
        for step in range(1, self.offline_steps + 1):
            seed = derive_seed(config.seed, "offline")
            problems = select_shuffled_batch(self.context.dataset[Split.train], seed, step, config.train.prompts)
            async with self.context.agents.generation_session():
                batch = Batch(0, await self.context.rollout(problems, -step))
                await self.context.reward.grade(batch.episodes, 0)
            self._collect_records(batch)

    def __call__(self, step: int) -> list[Problem]:
        config = self.context.config
        rng = random.Random(derive_seed(config.seed, "mixture", step))
        problems = self.context.dataset[Split.train]
        alignment_count = int(config.train.prompts * self.share + 1e-9)
        batch = select_shuffled_batch(problems, config.seed, step, config.train.prompts - alignment_count)
        if len(self.buffer) < alignment_count:
            batch += rng.choices(problems, k=alignment_count)
        else:
            candidates = list(self.buffer)
            if self.draw == BufferSampling.recent and not self.offline_steps:
                candidates = candidates[-max(self.latest_count, alignment_count) :]
            batch += [
                Problem(f"alignment/{index}", record, self.alignment_task)
                for index, record in enumerate(rng.sample(candidates, alignment_count))
            ]
        rng.shuffle(batch)
        return batch

    def observe(self, batch: Batch) -> None:
        generation_episodes = [episode for episode in batch.episodes if episode.problem.task is not self.alignment_task]
        if scores := [episode.grade.score for episode in generation_episodes if episode.grade]:
            batch.metrics["train/generation_score"] = fmean(scores)
        if self.share and not self.offline_steps:
            self._collect_records(batch)
        batch.metrics["records/buffer"] = len(self.buffer)
        batch.metrics["records/batch_share"] = 1 - len(generation_episodes) / len(batch.episodes)

    def _collect_records(self, batch: Batch) -> None:
        """Execute the batch's eligible programs, and append the distinct records to the buffer."""
        executions: dict[tuple[str, str], tuple[Script, Sandbox]] = {}
        for script, sandbox in filter(None, map(self._prepare_execution, batch.episodes)):
            executions[script.source, script.stdin] = script, sandbox
        results = thread_pool.map(lambda pair: record_execution(pair[0], pair[1], self.variables), executions.values())
        distinct: dict[tuple[str, str], ExecutionRecord] = {}
        for record in filter(None, results):
            distinct.setdefault((record.stdin, record.output), record)
        count_tokens = self.context.sampler.count_prompt_tokens
        records = [
            record
            for record in distinct.values()
            if count_tokens(self.alignment_task.build_messages(record)) <= self.max_prompt_tokens
        ]
        self.buffer += records
        self.latest_count = len(records) or self.latest_count
        batch.metrics["records/harvested"] = len(records)
        if records:
            batch.metrics["records/without_variables"] = fmean(not record.variables for record in records)

    def _prepare_execution(self, episode: Episode) -> tuple[Script, Sandbox] | None:
        """Return the script and sandbox with which to record the episode's program, or None if it is filtered out."""
        if not episode.has_reward or (self.failed_only and episode.reward):
            return None
        tests, reply = _get_stdio_tests(episode.problem), episode.turns[-1].reply
        if not (tests and extract_code_blocks(reply)):
            return None
        task: Any = episode.problem.task
        program = extract_program(reply)
        if compute_complexity(program) > self.max_complexity:
            return None
        return tests.build_script(program, 0), replace(task.sandbox, seconds=self.seconds)

    def supports_staleness(self) -> bool:
        """Only `observe` changes the buffer, in step order. Prompts then come from programs that are a little older."""
        return True

    def state(self) -> Any:
        return {"buffer": list(map(vars, self.buffer)), "latest": self.latest_count}

    def restore(self, state: Any) -> None:
        self.buffer += (ExecutionRecord(**record) for record in state["buffer"])
        self.latest_count = state["latest"]


def _get_stdio_tests(problem: Problem) -> Stdio | None:
    tests = problem.task.get_tests(problem) if isinstance(problem.task, CodeTask) else None
    return tests if isinstance(tests, Stdio) else None
