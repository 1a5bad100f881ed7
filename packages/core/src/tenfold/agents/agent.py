"""A model that takes part in a run without being trained, on any sampler."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

from tenfold.episode import Turn
from tenfold.sampling.base import Sampler
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.openai import OpenAISampler
from tenfold.sampling.torch import TorchSampler
from tenfold.sampling.vllm import VllmSampler
from tenfold.types.messages import Message
from tenfold.types.model import ModelConfig, Precision
from tenfold.utils.errors import ContentFilteredError, OutageError, RequestRejectedError, require
from tenfold.utils.timeouts import suspend_timeout


class Engine(StrEnum):
    """The sampler of a local model."""

    torch = "torch"
    vllm = "vllm"


@dataclass(eq=False)
class Agent:
    """A frozen model's config. `AgentRegistry` finds it anywhere in an experiment's config, and sets `sampler`."""

    model: str | None = None  # a hub id, a model or run directory, or a name at base_url; null uses the policy
    base_url: str | None = None  # the URL of an OpenAI-compatible endpoint
    engine: Engine = Engine.torch  # the sampler to use without base_url
    options: dict[str, Any] = field(default_factory=dict, compare=False)  # additional keys of the sampler's config
    extra_body: dict[str, Any] = field(default_factory=dict)  # added to every request to an endpoint
    template: dict[str, Any] = field(default_factory=dict)  # chat template variables
    precision: Precision = Precision.auto  # compute dtype
    context: int | None = None  # maximum prompt plus completion tokens; by default the model's limit
    temperature: float = 0.7  # sampling temperature; 0 is greedy
    max_tokens: int = 256  # maximum completion length

    def __post_init__(self) -> None:
        self.sampling = SamplingConfig(self.temperature, max_tokens=self.max_tokens)
        self.sampler: Sampler
        self.key = "agent"  # the agent's dotted path in the config
        self.is_active = True  # if false, generation sessions do not wake its sampler

    @property
    def sampler_key(self) -> str:
        """Agents with equal keys share a sampler, and so one copy of the weights."""
        source = [self.model, self.base_url, self.engine, self.options]
        return repr([*source, self.extra_body, self.template, self.precision, self.context])

    def create_model_config(self) -> ModelConfig:
        """Resolve `model`. A run directory refers to its final model."""
        if self.base_url:
            return ModelConfig("endpoint")
        directory = Path(str(self.model)).expanduser()
        if (directory / "run.json").exists():
            require((directory / "final").is_dir(), f"{self.key}.model: the run in {directory} has no final model.")
            return ModelConfig(str(directory / "final"), self.precision, self.context, template=self.template)
        return ModelConfig(str(self.model), self.precision, self.context, template=self.template)

    def create_sampler(self) -> Sampler:
        """Return a sampler that has not been started."""
        sampler_class: Any = VllmSampler if self.engine == Engine.vllm else TorchSampler
        fixed_options: dict[str, Any] = {}
        if self.base_url:
            sampler_class = OpenAISampler
            fixed_options = {"base_url": self.base_url, "model": self.model, "extra_body": self.extra_body}
        valid_keys = [
            sampler_field.name for sampler_field in fields(sampler_class) if sampler_field.name not in fixed_options
        ]
        unknown_keys = ", ".join(sorted(self.options.keys() - valid_keys))
        require(
            not unknown_keys, f"{self.key}.options has no key {unknown_keys}. Its keys are: {', '.join(valid_keys)}."
        )
        sampler = sampler_class(**fixed_options, **self.options)
        sampler.role = self.key
        return sampler

    async def generate_turn(self, messages: list[Message], seed: int, choices: Sequence[str] = ()) -> Turn:
        """Sample one completion. The wait does not count toward the caller's timeout."""
        with suspend_timeout():
            return await self.sampler.generate_turn(messages, self.sampling, seed, choices)

    async def continue_conversation(self, messages: list[Message], seed: int, is_first_turn: bool) -> Turn | None:
        """Return the next turn, or None if the conversation exceeds the context. A rejected first turn is an outage."""
        try:
            return await self.generate_turn(messages, seed)
        except ContentFilteredError:
            raise  # fails this episode only
        except RequestRejectedError as error:
            if is_first_turn:
                raise OutageError(f"{self.key} cannot reply. {error}") from None
            return None
