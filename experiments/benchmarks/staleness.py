"""Seconds per step of synchronous and asynchronous training when rewards or tools are slow, on the default runner."""

import argparse
import asyncio
import contextlib
import math
import sys
import tempfile
import time
from dataclasses import dataclass
from statistics import NormalDist, fmean

import tenfold
from tenfold.episode import Grade, Problem
from tenfold.tasks.base import Environment, Feedback, Task
from tenfold.utils.seeds import derive_fraction

DELAY_SECONDS = 4
GROUPS_PER_STEP = 4
TOOL_TURNS = 4
TOOL_MEDIAN_SECONDS, TOOL_SIGMA = 0.3, 1.3  # log-normal, so the 99th percentile is 6 s


def reward_with_delay(completions, is_slow, **kwargs):
    """A blocking function, as written for TRL. It waits once if the call includes a slow problem."""
    time.sleep(DELAY_SECONDS * any(is_slow))
    return [len(completion) % 3 for completion in completions]


class DelayedEnvironment(Environment):
    def __init__(self, problem):
        super().__init__([{"role": "user", "content": f"Name a number near {problem.id}."}])
        self.problem, self.turn_count = problem, 0

    async def step(self, reply):
        task, self.turn_count = self.problem.task, self.turn_count + 1
        if task.has_long_tail:
            quantile = derive_fraction(self.seed, self.turn_count)
            await asyncio.sleep(TOOL_MEDIAN_SECONDS * math.exp(NormalDist(0, TOOL_SIGMA).inv_cdf(quantile)))
        elif int(self.problem.id) % 4 == 0:
            await asyncio.sleep(DELAY_SECONDS)
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "Another."}]
        return Feedback(done=self.turn_count == (TOOL_TURNS if task.has_long_tail else 1))


@dataclass
class DelayedTask(Task):
    has_long_tail: bool

    def problems(self, split):
        return [Problem(str(index), None, self) for index in range(GROUPS_PER_STEP)]

    def environment(self, problem):
        return DelayedEnvironment(problem)

    async def grade(self, episode):
        return Grade(0, len(episode.turns[-1].text) % 3)


ROWS = [{"prompt": f"Name a number near {index}.", "is_slow": index % 4 == 0} for index in range(GROUPS_PER_STEP)]
CASES = {
    "environment": {"task": DelayedTask(has_long_tail=False)},
    "reward": {"dataset": ROWS, "eval_dataset": [{"prompt": "Unused."}], "reward": reward_with_delay},
    "tools": {"task": DelayedTask(has_long_tail=True)},
}


def measure_case(case, max_staleness, steps, overrides):
    """Return the means over all steps, including the first, in which the pipeline fills."""
    settings = [
        f"train.steps={steps}", f"train.max_staleness={max_staleness}", f"train.prompts={GROUPS_PER_STEP}",
        "train.group_size=4", "train.save_every=0", "sampling.max_tokens=4", "eval.every=0", "logger=none",
    ]  # fmt: skip
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(sys.stderr),
    ):
        rows = tenfold.run_experiment("grpo", [*settings, *overrides], **CASES[case]).metrics
    keys = ("time/step", "time/update", "time/sampler_idle_fraction", "time/trainer_idle_fraction", "train/staleness")
    return {key.partition("/")[2]: round(fmean(row[key] for row in rows), 2) for key in keys}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    for case in arguments.cases:
        results = [measure_case(case, staleness, arguments.steps, arguments.overrides) for staleness in (0, 2)]
        speedup = results[0]["step"] / results[1]["step"]
        print(f"{case}: {speedup:.2f}x\n  staleness 0: {results[0]}\n  staleness 2: {results[1]}", flush=True)


if __name__ == "__main__":
    main()
