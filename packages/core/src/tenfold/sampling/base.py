"""The sampler interface, and the base class of samplers that work on token ids."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, replace
from itertools import takewhile
from typing import ClassVar

import numpy as np

from tenfold.distributed.base import Placement, ReplicaSpec
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Turn, TurnSource
from tenfold.sampling.chat import ChatRenderer
from tenfold.sampling.config import SamplingConfig
from tenfold.types.messages import Message, get_images, get_prefill, remove_prefix
from tenfold.types.model import ModelConfig
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import Completion, FinishReason, Request, SamplingParams
from tenfold.utils.errors import RequestRejectedError, TenfoldError
from tenfold.utils.seeds import derive_seed

POLICY = "policy"
TEMPLATE_TOKENS_PER_MESSAGE = 256  # an upper bound on the tokens that a chat template adds

_token_counts: ContextVar[Counter[str] | None] = ContextVar("token_counts", default=None)


@contextmanager
def count_generated_tokens() -> Iterator[Counter[str]]:
    """Yield the tokens that this block and its child tasks generate, by sampler role."""
    token_counts: Counter[str] = Counter()
    with _token_counts.set(token_counts):
        yield token_counts


class Sampler(ABC):
    """Generates completions. Subclasses are config dataclasses.

    Call `start` once, and then `generate_turn` inside `generation_session`.
    """

    is_deterministic = False  # whether the seed fixes the batches, and so the results; set by `start`
    is_asynchronous = False  # whether requests may outlive a session, and continue in the next; set before `start`
    needs_weights: ClassVar[bool] = True
    concurrency: int  # the number of concurrent episodes that saturates it; set by `start`
    role = POLICY  # or the config key of the agent that uses it
    generated_token_count = 0  # includes tokens that no episode keeps

    def plan_replicas(self, worker_count: int) -> ReplicaSpec | None:
        """Return the processes that the sampler needs in addition to the runner's workers."""
        return None

    @abstractmethod
    def start(self, model: ModelConfig, placement: Placement, policy: TrainWorkerGroup | None) -> None:
        """Start the engines. With a `policy`, they sample from its current weights."""

    def log_description(self, log: Callable[[str], None]) -> str:
        """Log the model and where it runs. Return the hardware description."""
        return type(self).__name__

    def get_usage(self) -> dict[str, int]:
        """Return an endpoint's request and token counts since `start`."""
        return {}

    @asynccontextmanager
    async def generation_session(self) -> AsyncIterator[None]:
        """Enter a generation phase. Do not use or update the policy's trainer inside it."""
        yield

    @abstractmethod
    async def generate_turn(
        self,
        messages: list[Message],
        sampling: SamplingConfig,
        seed: int,
        choices: Sequence[str] = (),
        previous: Turn | None = None,
    ) -> Turn:
        """Sample one completion. `choices`, if given, are the only allowed ones. `previous` is the last turn."""

    @abstractmethod
    async def get_choice_probs(self, messages: list[Message], answers: Sequence[str]) -> list[float]:
        """Return the probability that the completion starts with each answer, normalized over `answers`.

        All are 0 if an endpoint reports none of the answers.
        """

    def count_prompt_tokens(self, messages: list[Message]) -> int:
        """Return the prompt's length. Without a tokenizer, this is a high estimate."""
        return sum(len(message["content"]) for message in messages) // 3

    def check_prompt(self, messages: list[Message], name: str) -> None:  # noqa: B027
        """Raise `RequestRejectedError`, citing `name`, if `messages` cannot be rendered or fill the context."""


class TokenSampler(Sampler):
    """A sampler whose engine takes and returns token ids, so that the trainer sees exactly the sampled tokens."""

    renderer: ChatRenderer
    policy_version = 0  # the training steps that the weights of the next session have completed

    @property
    def busy_seconds(self) -> float:
        """The time that an engine has spent generating since `start`, averaged over the engines."""
        return 0.0

    def pop_metrics(self) -> dict[str, float]:
        """Return the sampler's own metrics since the previous call."""
        return {}

    async def wait_until_backlog(self, request_count: int) -> None:
        """If the engines stop when the session ends, wait until at most `request_count` requests are unfinished."""

    @abstractmethod
    async def complete(self, request: Request) -> Completion:
        """Run one request on an engine."""

    async def generate_turn(
        self,
        messages: list[Message],
        sampling: SamplingConfig,
        seed: int,
        choices: Sequence[str] = (),
        previous: Turn | None = None,
    ) -> Turn:
        renderer, images = self.renderer, get_images(messages)
        prompt, params = self._prepare_request(messages, sampling, choices, previous)
        completion = await self.complete(Request(prompt, params, seed, _get_routing_key(messages), images))
        self.generated_token_count += len(completion.ids)
        if (token_counts := _token_counts.get()) is not None:
            token_counts[self.role] += len(completion.ids)
        return Turn(
            messages,
            renderer.decode_completion(completion.ids),
            completion.finish_reason,
            len(completion.ids),
            TrainingSample(prompt, completion.ids, params, images=images),
            np.array(completion.logprobs, dtype=np.float32),
            prompt_tokens=len(prompt),
            metrics=completion.metrics,
            policy_versions=np.array(completion.policy_versions, dtype=np.int32),
            template_prefill="" if choices else renderer.template.get_prefill(messages),
        )

    async def get_choice_probs(self, messages: list[Message], answers: Sequence[str]) -> list[float]:
        common_prefix, distinguishing_tokens = self.renderer.encode_choice_prefixes(tuple(answers))
        prompt = self.renderer.encode_prompt(messages) + common_prefix
        self.renderer.get_remaining_context(prompt)
        params = SamplingParams(choices=tuple((token,) for token in distinguishing_tokens))
        request = Request(prompt, params, 0, _get_routing_key(messages), get_images(messages), return_choice_probs=True)
        choice_probs = (await self.complete(request)).choice_probs
        return [choice_probs.get(token, 0.0) for token in distinguishing_tokens]

    def count_prompt_tokens(self, messages: list[Message]) -> int:
        return len(self.renderer.encode_prompt(messages))

    def encode_turn(
        self,
        messages: list[Message],
        reply: str | Message,
        sampling: SamplingConfig,
        choices: Sequence[str],
        previous: Turn | None,
    ) -> Turn:
        """Return the turn in which the model generates `reply`, a text or an assistant message, without sampling."""
        reply = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        prompt, params = self._prepare_request(messages, sampling, choices, previous)
        if choices:
            text = remove_prefix(reply["content"], get_prefill(messages))
            ids = self.renderer.encode_completion(text, params.choices)
        else:
            text, ids = self.renderer.encode_reply(messages, reply)
        finish_reason: FinishReason = "end" if len(ids) <= params.max_length else "length"
        sample = TrainingSample(prompt, ids, params, images=get_images(messages))
        template_prefill = "" if choices else self.renderer.template.get_prefill(messages)
        return Turn(
            messages, text, finish_reason, len(ids), sample, template_prefill=template_prefill, source=TurnSource.expert
        )

    def _prepare_request(
        self, messages: list[Message], sampling: SamplingConfig, choices: Sequence[str], previous: Turn | None
    ) -> tuple[list[int], SamplingParams]:
        prompt = self.renderer.encode_prompt(messages, previous)
        params = SamplingParams(
            **asdict(sampling), end_ids=self.renderer.end_ids, choices=self.renderer.encode_choices(tuple(choices))
        )
        remaining_context = self.renderer.get_remaining_context(prompt, params.max_length if choices else 1)
        return prompt, replace(params, max_tokens=min(params.max_tokens, remaining_context))

    def check_prompt(self, messages: list[Message], name: str) -> None:
        check_prompt(self.renderer, messages, name)


def check_prompt(renderer: ChatRenderer, messages: list[Message], name: str) -> None:
    """Run `Sampler.check_prompt` for a model whose sampler has not started."""
    if get_images(messages):
        renderer.image_processor  # noqa: B018  (raises for a model without vision)
    # A token is at least one byte, so most single-turn prompts pass without tokenization.
    is_plain_text = all(message.keys() <= {"role", "content"} for message in messages)
    is_single_turn = sum(message["role"] == "user" for message in messages) == 1
    max_token_count = sum(len(message["content"].encode()) + TEMPLATE_TOKENS_PER_MESSAGE for message in messages)
    if is_plain_text and is_single_turn and max_token_count < renderer.context_length:
        return
    try:
        prompt = renderer.encode_prompt(messages)
    except TenfoldError as error:
        raise RequestRejectedError(f"{name} cannot be rendered. {error}") from error
    renderer.get_remaining_context(prompt, name=name)


def _get_routing_key(messages: list[Message]) -> int:
    """Hash the messages before the first assistant message, which all turns of a group share."""
    return derive_seed(*takewhile(lambda message: message["role"] != "assistant", messages))
