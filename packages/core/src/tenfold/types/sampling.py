"""Sampling requests, their parameters and their completions, as token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

TokenIds = tuple[int, ...]
FinishReason = Literal["end", "length"]


@lru_cache(maxsize=256)  # the requests of a group have separate SamplingParams objects with equal choices
def _build_choice_trie(choices: tuple[TokenIds, ...]) -> dict[TokenIds, TokenIds]:
    next_tokens: dict[TokenIds, set[int]] = {}
    for choice in choices:
        for length, token in enumerate(choice):
            next_tokens.setdefault(choice[:length], set()).add(token)
    return {prefix: tuple(sorted(tokens)) for prefix, tokens in next_tokens.items()}


@dataclass(frozen=True)
class SamplingParams:
    """The distribution of a completion. Sampler and trainer both apply it, so their log-probs agree."""

    temperature: float = 1.0  # 0 is greedy, with log-probs at temperature 1
    top_p: float = 1.0
    top_k: int = 0
    min_tokens: int = 0  # `end_ids` are excluded at earlier positions
    max_tokens: int = 256
    end_ids: TokenIds = ()
    choices: tuple[TokenIds, ...] = ()  # the only legal completions; none may be a prefix of another

    @cached_property
    def _choice_trie(self) -> dict[TokenIds, TokenIds]:
        return _build_choice_trie(self.choices)

    @property
    def max_length(self) -> int:
        """The upper bound of the completion's length. Choices override `max_tokens`."""
        return max(map(len, self.choices), default=self.max_tokens)

    def get_allowed_tokens(self, prefix: Sequence[int]) -> TokenIds:
        """Return the sorted tokens that may follow the completion's `prefix`. Empty means the whole vocabulary."""
        return self._choice_trie[tuple(prefix)] if self.choices else ()

    def get_forced_tokens(self, prefix: Sequence[int]) -> list[int]:
        """Return the tokens after `prefix` that are each the only legal continuation."""
        if not self.choices:
            return []
        extended = list(prefix)
        while len(allowed := self._choice_trie.get(tuple(extended), ())) == 1:
            extended += allowed
        return extended[len(prefix) :]

    def get_finish_reason(self, ids: Sequence[int]) -> FinishReason | None:
        """Return why the completion `ids` has ended, or None if it has not."""
        if self.choices:
            return None if tuple(ids) in self._choice_trie else "end"
        if ids[-1] in self.end_ids:
            return "end"
        return "length" if len(ids) >= self.max_tokens else None


@dataclass
class Request:
    """One completion to sample."""

    prompt: list[int]
    params: SamplingParams
    seed: int
    routing_key: int = 0  # equal for a group's requests and their later turns, which share prefixes
    images: tuple[str, ...] = ()  # those of the prompt; see `tenfold.types.images`
    return_choice_probs: bool = False  # requires choices of one token each


@dataclass
class Completion:
    """The result of a `Request`."""

    ids: list[int]  # with the end token, if one was sampled
    logprobs: list[float]
    finish_reason: FinishReason
    choice_probs: dict[int, float] = field(default_factory=dict)  # by token, if `Request.return_choice_probs`
    metrics: dict[str, float] = field(default_factory=dict)
    policy_versions: list[int] = field(default_factory=list)  # of each token; the engine's client sets them


class SequenceState:
    """A request with the tokens that it has generated so far."""

    def __init__(self, request: Request) -> None:
        self.request, self.prompt, self.params = request, request.prompt, request.params
        self.ids: list[int] = []
        self.logprobs: list[float] = []
        self.choice_probs: dict[int, float] = {}
        self.finish_reason: FinishReason | None = None
        self.append_tokens([], [])

    def append_tokens(self, ids: Sequence[int], logprobs: Sequence[float]) -> None:
        """Append sampled tokens, and then any forced tokens, which need no forward pass."""
        self.ids += ids
        forced = self.params.get_forced_tokens(self.ids)
        self.ids += forced
        self.logprobs += [*logprobs, *[0.0] * len(forced)]
        self.finish_reason = self.params.get_finish_reason(self.ids) if self.ids else None

    @property
    def token_ids(self) -> list[int]:
        """The prompt followed by the generated tokens."""
        return self.prompt + self.ids

    def to_completion(self) -> Completion:
        """Return the result of a finished sequence."""
        assert self.finish_reason
        return Completion(self.ids, self.logprobs, self.finish_reason, self.choice_probs)
