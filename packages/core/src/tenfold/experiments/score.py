"""`experiment=score`: grades a file of responses, with no model."""

import time
from dataclasses import dataclass
from typing import Any

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.evaluation.results import EvalResult
from tenfold.experiments.base import Experiment
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.responses import read_responses
from tenfold.tasks.replay import replay_episode
from tenfold.utils import deterministic_batching

CHUNK_SIZE = 128  # problems that are graded concurrently, and recorded together


@dataclass
class ScoreExperiment(Experiment):
    """Grades given responses."""

    responses: str = MISSING  # a table of responses, each with its problem's id, question or row index
    task: Any = MISSING  # a `tasks.base.Task`
    reward: Any = MISSING  # an `rl.reward.Reward`

    def prepare(self) -> None:
        self.problems = self.task.problems(Split.all)
        self.responses_by_index = read_responses(self.responses, self.problems)
        self.reward.prepare([self.problems[index] for index in self.responses_by_index], self.steps)

    def list_episode_problems(self) -> list[Problem]:
        return [self.problems[index] for index in self.responses_by_index]

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        total_count = len(self.problems)
        if missing_count := total_count - len(self.responses_by_index):
            run.log_message(f"{missing_count} of the task's {total_count} problems have no response, and are left out.")
        answered = [(self.problems[index], texts) for index, texts in sorted(self.responses_by_index.items())]
        sample_counts = {problem.id: len(texts) for problem, texts in answered}
        graded_ids = run.retain_complete_problems(0, Split.test, sample_counts)
        pending = [(problem, texts) for problem, texts in answered if problem.id not in graded_ids]
        start_time = time.perf_counter()
        self.agents.start(run, placement)
        for chunk in run.iterate_chunks("grading", pending, CHUNK_SIZE, len(answered) - len(pending)):
            async with self.agents.generation_session():
                episodes = await deterministic_batching.gather(
                    replay_episode(problem, [text]) for problem, texts in chunk for text in texts
                )
                await self.reward.grade(episodes, 0)
            run.record_episodes(0, Split.test, episodes)
            run.add_costs(self.agents.pop_usage())
        result = EvalResult.from_outcomes(run.get_outcomes(0, Split.test), [problem for problem, _ in answered])
        seconds = run.sum_metric("time/eval") + time.perf_counter() - start_time
        run.log_metrics(0, result.compute_metrics("eval") | {"time/eval": seconds})
        cost = {"seconds": seconds, "tokens": 0, "judge_calls": int(run.sum_metric("cost/judge_calls"))}
        return result.build_summary() | {"cost": cost}
