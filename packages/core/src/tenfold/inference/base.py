"""The interface between a worker's engine and its sampler in the driver."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

from tenfold.modeling import fsdp
from tenfold.modeling.language_model import LanguageModel
from tenfold.types.sampling import Completion, Request


class BaseEngine(ABC):
    """Add requests and step between `wake_up` and `sleep`. It reads the parameters of `model` without a copy."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.fallback_messages: list[str] = []
        self._session = ExitStack()

    def get_description(self) -> dict[str, Any]:
        return self.model.get_description() | {"features": [], "fallback_messages": self.fallback_messages}

    def wake_up(self) -> None:
        """Unshard the parameters. They must not change before `sleep`."""
        self._session.enter_context(fsdp.unshard_parameters(self.model))

    def sleep(self, kept_ids: Collection[int] = ()) -> dict[int, int]:
        """Release the memory that sampling used, and discard the unfinished requests that are not in `kept_ids`.

        The others continue after `wake_up`, with the weights of that time. Return how many tokens they have so far.
        """
        self._session.close()
        return {}

    @abstractmethod
    def add_request(self, request_id: int, request: Request) -> None:
        """Queue a request. A later `step` returns its completion."""

    @abstractmethod
    def has_unfinished_requests(self) -> bool: ...

    @abstractmethod
    def step(self) -> dict[int, Completion]:
        """Do a bounded amount of work, and return the completions that finished in it, by request id."""

    def advance(self, requests: dict[int, Request]) -> dict[int, Completion]:
        """Add `requests`, with equal prompts adjacent, and take one step."""
        for request_id in sorted(requests, key=lambda request_id: requests[request_id].prompt):
            self.add_request(request_id, requests[request_id])
        return self.step()

    def generate(self, requests: list[Request]) -> list[Completion]:
        """Run `requests` to their end. No other request may be in progress."""
        finished = self.advance(dict(enumerate(requests)))
        while self.has_unfinished_requests():
            finished |= self.step()
        return [finished[index] for index in range(len(requests))]
