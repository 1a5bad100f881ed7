"""Measures the driver's turns per second: concurrent multi-turn episodes against a sampler that replies at once."""

import argparse
import asyncio
import hashlib
import random
import re
import time
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from measuring import MODEL, print_table

from tenfold.episode import Episode, Problem
from tenfold.sampling.base import TokenSampler
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.episode_runner import run_episode
from tenfold.types.model import ModelConfig
from tenfold.types.sampling import Completion, Request
from tenfold.utils.deterministic_batching import gather


class TextGenerator:
    """Generates random text from the single-token words of a vocabulary, with Zipf-distributed frequencies."""

    def __init__(self, tokenizer: Any) -> None:
        texts = (tokenizer.decode([token]) for token in range(len(tokenizer)))
        self.words = [text for text in texts if re.fullmatch(r" [a-z]+", text)]
        self.cumulative_weights = list(accumulate(1 / rank for rank in range(1, len(self.words) + 1)))
        self.rng = random.Random(0)

    def generate_text(self, token_count: int) -> str:
        return "".join(self.rng.choices(self.words, cum_weights=self.cumulative_weights, k=token_count)).strip()


@dataclass
class InstantSampler(TokenSampler):
    """Returns precomputed replies."""

    renderer: ChatRenderer
    replies: Iterator[list[int]]

    def start(self, model: ModelConfig, placement: Any, policy: Any) -> None:
        pass

    async def complete(self, request: Request) -> Completion:
        await asyncio.sleep(0)  # otherwise the episodes would run one after another
        ids = next(self.replies)
        return Completion(ids, [-1.0] * len(ids), "end")


class ScriptedEnvironment(Environment):
    """Appends each reply and the next precomputed observation to the history."""

    def __init__(self, observations: list[str]) -> None:
        self.observations = iter(observations)
        super().__init__([{"role": "user", "content": next(self.observations)}])

    async def step(self, reply: str) -> Feedback:
        if (observation := next(self.observations, None)) is None:
            return Feedback()
        self.messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
        return Feedback(done=False)


def load_renderer(model: str, template_path: Path | None, directory: str) -> ChatRenderer:
    """Return the renderer of `model`. With `template_path`, its files are copied to `directory` with that template."""
    renderer = ChatRenderer(ModelConfig(model))
    if template_path is None:
        return renderer
    renderer.tokenizer.chat_template = template_path.read_text()
    renderer.tokenizer.save_pretrained(directory)
    renderer.files.load_config().save_pretrained(directory)
    return ChatRenderer(ModelConfig(directory))


def hash_prompts(episodes: list[Episode]) -> str:
    """Return a digest of all prompt ids, for comparing two commits."""
    digest = hashlib.sha256()
    for episode in episodes:
        for turn in episode.turns:
            digest.update(array("q", turn.get_sample().prompt))
    return digest.hexdigest()[:12]


def measure_throughput(renderer: ChatRenderer, options: argparse.Namespace) -> dict[str, Any]:
    """Run the episodes, and return a table row. Generating their text is not timed."""
    generator = TextGenerator(renderer.tokenizer)

    def generate_reply() -> list[int]:
        reasoning = generator.generate_text(options.reasoning_tokens)
        answer = generator.generate_text(options.reply_tokens)
        return renderer.encode_completion(f"<think>\n{reasoning}\n</think>\n\n{answer}" if reasoning else answer)

    sampler = InstantSampler(renderer, iter([generate_reply() for _ in range(options.episodes * options.turns)]))
    environments = [
        ScriptedEnvironment([generator.generate_text(options.observation_tokens) for _ in range(options.turns)])
        for _ in range(options.episodes)
    ]
    coroutines = (
        run_episode(Problem(str(index), None, None), sampler, SamplingConfig(), index, environment)
        for index, environment in enumerate(environments)
    )
    start_cpu_time, start_time = time.process_time(), time.perf_counter()
    episodes = asyncio.run(gather(coroutines))
    cpu_seconds, seconds = time.process_time() - start_cpu_time, time.perf_counter() - start_time
    turn_count = sum(len(episode.turns) for episode in episodes)
    return {
        "turns": turn_count,
        "last prompt's tokens": episodes[0].turns[-1].prompt_tokens,
        "turns a CPU second": turn_count / cpu_seconds,
        "turns a second": turn_count / seconds,
        "prompt digest": hash_prompts(episodes),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="only its tokenizer and chat template are loaded")
    parser.add_argument("--template", type=Path, help="a Jinja file that replaces the model's chat template")
    parser.add_argument("--episodes", type=int, default=1024, help="all run concurrently, with distinct histories")
    parser.add_argument("--turns", type=int, default=20, help="of each episode")
    parser.add_argument("--observation-tokens", type=int, default=100)
    parser.add_argument("--reply-tokens", type=int, default=30)
    parser.add_argument("--reasoning-tokens", type=int, default=0, help="in a <think> block before each reply")
    options = parser.parse_args()
    with TemporaryDirectory() as directory:
        print_table([measure_throughput(load_renderer(options.model, options.template, directory), options)])


if __name__ == "__main__":
    main()
