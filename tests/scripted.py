"""A sampler with scripted completions, and helpers that use it."""

import asyncio

from tenfold.episode import Turn
from tenfold.sampling.base import Sampler
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.episode_runner import run_episode


class ScriptedSampler(Sampler):
    """`answer` is a function of the messages, or a list of completions in order."""

    def __init__(self, answer):
        completions = None if callable(answer) else iter(answer)
        self.answer = answer if completions is None else lambda _: next(completions)
        self.prompts = []

    def start(self, *_):
        pass

    async def generate_turn(self, messages, sampling, seed, choices=(), previous=None):
        await asyncio.sleep(0)
        if "Are you ready?" in join_contents(messages):  # a judge's health check
            return Turn(messages, '{"ready": true}', "end", 1)
        self.prompts.append(messages)
        text = self.answer(messages)
        return Turn(messages, text, "end", len(text.split()))

    async def get_choice_probs(self, messages, answers):
        self.prompts.append(messages)
        return self.answer(messages)


def attach_scripted_sampler(agent, answer):
    agent.sampler = ScriptedSampler(answer)
    return agent


def join_contents(messages):
    return "\n".join(message["content"] for message in messages)


def run_scripted_episode(problem, answer, grade=True):
    async def run_and_grade():
        episode = await run_episode(problem, ScriptedSampler(answer), SamplingConfig(), 0)
        episode.grade = await problem.task.grade(episode) if grade else None
        return episode

    return asyncio.run(run_and_grade())
