"""Held-out evaluation. Episodes are recorded as they finish, and a resumed run samples only the missing ones."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tenfold.agents.registry import AgentRegistry
from tenfold.episode import Episode, Problem
from tenfold.evaluation.results import EvalResult
from tenfold.run.run import Run
from tenfold.sampling.config import SamplingConfig, TruncationConfig
from tenfold.tasks.episode_runner import run_episode
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_seed

Grader = Callable[[list[Episode], int], Awaitable[None]]  # sets the grades of one problem's episodes at a step


@dataclass
class EvalConfig(TruncationConfig):
    """The `eval` section of a config."""

    # Whether a resumed run recomputes a partly recorded batch in full, to round as an uninterrupted run does.
    repeats_interrupted_batch: ClassVar[bool] = False

    problems: int | None = None  # problems per benchmark, the same in every run; by default all
    samples: int = 1  # episodes per problem
    temperature: float | None = None  # sampling temperature; by default 0 for one sample, and 1 for several

    def __post_init__(self) -> None:
        require(self.problems is None or self.problems > 0, "eval.problems must be at least 1.")
        require(self.samples > 0, "eval.samples must be at least 1.")
        require(self.samples == 1 or self.temperature != 0, "At eval.temperature=0 all of eval.samples would be equal.")
        self.create_sampling_config(SamplingConfig())

    def create_sampling_config(self, lengths: SamplingConfig) -> SamplingConfig:
        """Return the evaluation's sampling settings, with the length limits of `lengths`."""
        temperature = float(self.samples > 1) if self.temperature is None else self.temperature
        return replace(lengths, temperature=temperature, top_p=self.top_p, top_k=self.top_k)

    def select_problems(self, problems: Sequence[Problem]) -> list[Problem]:
        """Return evenly spaced problems of each benchmark, because its first rows are often the easiest."""
        benchmarks: dict[str, list[Problem]] = {}
        for problem in problems:
            benchmarks.setdefault(problem.benchmark, []).append(problem)
        selected = []
        for candidates in benchmarks.values():
            count = min(len(candidates), self.problems or len(candidates))
            selected += [candidates[index * len(candidates) // count] for index in range(count)]
        return selected


@dataclass
class Evaluator:
    """Samples and grades the policy's episodes on held-out problems."""

    config: EvalConfig
    lengths: SamplingConfig
    agents: AgentRegistry
    grade: Grader
    run: Run
    seed: int

    def __post_init__(self) -> None:
        assert self.agents.policy
        self.sampler = self.agents.policy

    async def __call__(self, problems: Sequence[Problem], split: str, step: int = 0) -> EvalResult:
        """Evaluate `problems`, and log the metrics under `split` at `step`."""
        run, sample_count = self.run, self.config.samples
        problems = self.config.select_problems(problems)
        recorded_ids = run.retain_complete_problems(step, split, {problem.id: sample_count for problem in problems})
        pending = [problem for problem in problems if problem.id not in recorded_ids]
        concurrency = min(self.sampler.concurrency, *(problem.task.concurrency for problem in problems))
        batch_size = max(1, concurrency // sample_count)
        index_by_id = {problem.id: index for index, problem in enumerate(problems)}
        start_time = time.perf_counter()

        async def evaluate_problem(problem: Problem) -> None:
            run.raise_if_stop_requested()
            episodes = await deterministic_batching.gather(
                self._run_episode(problem, split, index) for index in range(sample_count)
            )
            await self.grade(episodes, step)
            if problem.id not in recorded_ids:
                run.record_episodes(step, split, episodes, index_by_id[problem.id])
                progress_bar.update()
            run.raise_if_stop_requested()

        async def evaluate_queue(queue: Iterator[Problem]) -> None:
            for problem in queue:
                await evaluate_problem(problem)

        with run.create_progress_bar(
            f"evaluating {split}", len(problems), len(problems) - len(pending), leave=not step
        ) as progress_bar:
            if self.sampler.is_deterministic:
                for start in range(0, len(problems), batch_size):  # each batch starts from an empty cache
                    batch = problems[start : start + batch_size]
                    if unrecorded := [problem for problem in batch if problem.id not in recorded_ids]:
                        batch = batch if self.config.repeats_interrupted_batch else unrecorded
                        async with self.agents.generation_session():
                            await deterministic_batching.gather(map(evaluate_problem, batch))
            elif pending:
                queue = iter(pending)
                async with self.agents.generation_session():
                    await deterministic_batching.gather(
                        evaluate_queue(queue) for _ in range(min(batch_size, len(pending)))
                    )
        result = EvalResult.from_outcomes(run.get_outcomes(step, split), problems)
        prefix = "eval" if split == "test" else split
        logged_metrics = run.metrics_by_step.get(step, {})
        if pending or f"{prefix}/score" not in logged_metrics:
            seconds = logged_metrics.get("time/eval", 0) + time.perf_counter() - start_time
            run.log_metrics(step, result.compute_metrics(prefix) | {"time/eval": seconds})
        return result

    async def _run_episode(self, problem: Problem, split: str, sample_index: int) -> Episode:
        # The step is not in the seed, so that two evaluations differ only in the weights.
        seed = derive_seed(self.seed, split, problem.id, sample_index)
        return await run_episode(problem, self.sampler, self.config.create_sampling_config(self.lengths), seed)
