"""Tasks with injectable faults, in a module that worker processes can import."""

import asyncio
import gc
import os
import re
import threading
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from tenfold.agents.judge import Judge
from tenfold.episode import Grade, Problem
from tenfold.tasks.base import Environment, Feedback, Task

BARRIER_LOCK = threading.Lock()


@cache
def get_barrier(party_count):
    return threading.Barrier(party_count)


def count_instances():
    gc.collect()
    return sum(type(value) is Counter for value in gc.get_objects())


class Counter(Environment):
    """Sums three replies. Its problem's fault occurs in the second step."""

    def __init__(self, task, problem_id):
        self.task, self.problem_id, self.step_count = task, problem_id, 0
        prompt = f"Problem {problem_id}. {os.getpid() if task.shows_process_id else ''}"
        super().__init__([{"role": "user", "content": prompt}], list("0123456789"))

    @property
    def state(self):
        return self.total

    async def start(self):
        self.total = 0
        instance_count = count_instances() if self.task.counts_instances else 0
        return Feedback(done=False, metrics={"process_id": os.getpid(), "instance_count": instance_count})

    async def step(self, reply):
        self.step_count += 1
        if self.step_count == 2:
            await self.inject_fault(self.task.faults.get(self.problem_id))
        self.total += int(reply)
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": f"Sum: {self.total}"}]
        return Feedback(self.step_count == 3, int(reply) / 10, notes={"seed": str(self.seed)})

    async def inject_fault(self, fault):
        marker = Path(self.task.directory) / "exited"
        match fault:
            case "raise":
                raise ValueError("an injected error")
            case "sleep":
                time.sleep(20)
            case "await":
                await asyncio.sleep(600)
            case "loop":
                any(False for _ in iter(int, 1))
            case "regex":
                re.fullmatch("(a+)+b", "a" * 60)
            case "barrier":
                with BARRIER_LOCK:
                    barrier = get_barrier(self.task.problem_count)
                barrier.wait()
            case "exit":
                os._exit(1)
            case "exit_once" if not marker.exists():
                marker.touch()
                os._exit(1)
            case "judge":
                self.task.judge.require_model()

    def close(self):
        with (Path(self.task.directory) / "closed").open("a") as file:
            file.write(f"{self.problem_id} {os.getpid()}\n")


@dataclass
class Counting(Task):
    directory: str = ""
    problem_count: int = 6
    faults: dict[str, str] = field(default_factory=dict)  # by problem id
    shows_process_id: bool = False  # makes a replay in another process differ
    counts_instances: bool = False  # adds the number of live environments to the first feedback

    def problems(self, split):
        return [Problem(str(index), index, self) for index in range(self.problem_count)]

    def environment(self, problem):
        return Counter(self, problem.id)

    async def grade(self, episode):
        total = sum(turn.reward for turn in episode.turns)
        return Grade(total, total)


@dataclass
class JudgedCounting(Counting):
    judge: Judge = field(default_factory=Judge)
    passes_judge: bool = False

    def environment(self, problem):
        environment = super().environment(problem)
        if self.passes_judge:
            environment.judge = self.judge
        return environment
