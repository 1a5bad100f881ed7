"""`sampler=openai`: any endpoint that implements OpenAI's chat completions API."""

import asyncio
import os
import random
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from math import exp, inf
from typing import Any, ClassVar

from omegaconf import MISSING

from tenfold.distributed.base import Placement
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Turn
from tenfold.sampling.base import POLICY, Sampler
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.openai_messages import convert_messages, convert_tool
from tenfold.sampling.openai_protocol import (
    PREFILL_PARAMETERS,
    RetryableError,
    find_unsupported_parameters,
    parse_retry_after,
    read_turn,
    require_complete,
)
from tenfold.types.messages import Message, get_prefill, get_tools
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import ContentFilteredError, OutageError, RequestRejectedError, TenfoldError, require
from tenfold.utils.redaction import SECRET_NAME, redact

CONTENT_FILTER_CODES = ("content_filter", "content_policy_violation", "invalid_prompt")
MAX_BACKOFF_SECONDS = 60
RETRYABLE_STATUSES = (408, 409, 429)  # and every 5xx
PLACEHOLDER_KEY = "none"  # the client requires a key, which a local server ignores
MAX_ERROR_CHARACTERS = 500
INVALID_REQUEST_STATUSES = (400, 413, 422)  # the request is invalid, but the endpoint works
TOP_LOGPROBS = 20  # the maximum of OpenAI and vLLM


class _UnsupportedParameterError(Exception):
    """The request must be built again, without the parameters that were just added to `unsupported_parameters`."""


@dataclass(eq=False)
class OpenAISampler(Sampler):
    """Samples text from an endpoint. It returns no token ids, so its turns cannot be trained on."""

    needs_weights: ClassVar[bool] = False

    base_url: str = MISSING  # such as http://127.0.0.1:8000/v1
    model: str | None = None  # the model's name at the endpoint; by default model.name
    length_parameter: str = "max_tokens"  # becomes max_completion_tokens if the endpoint requires it
    extra_body: dict[str, Any] = field(default_factory=dict)  # added to every request
    key_variable: str = field(default="OPENAI_API_KEY", compare=False)  # the environment variable with the key
    concurrency: int = field(default=16, compare=False)  # maximum concurrent requests
    timeout_seconds: float = field(default=600, compare=False)  # per attempt
    retries: int = field(default=6, compare=False)  # per request, after a transient failure
    backoff_seconds: float = field(default=1, compare=False)  # delay before the first retry; doubles

    def __post_init__(self) -> None:
        require(self.base_url.startswith(("http://", "https://")), "sampler.base_url must start with http(s)://.")
        require(
            self.key_variable.isidentifier() and SECRET_NAME.search(self.key_variable),
            "sampler.key_variable is the name of an environment variable, not the key itself. The name must end "
            "in KEY or TOKEN, so that its value is kept out of logs.",
        )
        for key in ("concurrency", "timeout_seconds"):
            require(0 < getattr(self, key) < inf, f"sampler.{key} must be above 0.")
        for key in ("retries", "backoff_seconds"):
            require(0 <= getattr(self, key) < inf, f"sampler.{key} must be 0 or more.")

    def start(self, model: ModelConfig, placement: Placement, policy: TrainWorkerGroup | None) -> None:
        self.name = self.model or model.name
        self.usage = Counter(dict.fromkeys(("requests", "retries", "prompt_tokens", "completion_tokens"), 0))
        self.unsupported_parameters: set[str] = set()
        self.write_log: Callable[[str], None] = lambda line: None

    def log_description(self, log: Callable[[str], None]) -> str:
        location = redact(f"the endpoint {self.base_url}")
        log(f"Model: {self.name} at {location}")
        self.write_log = log
        return location

    def get_usage(self) -> dict[str, int]:
        return dict(self.usage)

    @asynccontextmanager
    async def generation_session(self) -> AsyncIterator[None]:
        from openai import AsyncOpenAI

        key = os.environ.get(self.key_variable, "").strip() or PLACEHOLDER_KEY
        self.semaphore = asyncio.Semaphore(self.concurrency)
        # `_request_with_retries` replaces the client's retries.
        self.client = AsyncOpenAI(base_url=self.base_url, api_key=key, timeout=self.timeout_seconds, max_retries=0)
        async with self.client:
            yield

    async def generate_turn(
        self,
        messages: list[Message],
        sampling: SamplingConfig,
        seed: int,
        choices: Sequence[str] = (),
        previous: Turn | None = None,
    ) -> Turn:
        """The API cannot restrict a completion to `choices`, so the task grades whatever is returned."""
        # These two are not in OpenAI's API, so they are sent only if set.
        extensions = {name: value for name in ("top_k", "min_tokens") if (value := getattr(sampling, name))}
        parameters = {
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": seed % 2**31,  # some servers accept only 32-bit seeds
            self.length_parameter: sampling.max_tokens,
        }

        def parse_choice(
            choice: Any, sent_messages: list[Message], token_counts: dict[str, int], is_last_attempt: bool
        ) -> Turn:
            if self.role != POLICY and getattr(getattr(choice, "message", None), "refusal", None):
                raise ContentFilteredError(f"{self.role} refused the request.")
            return read_turn(choice, sent_messages, token_counts, is_last_attempt)

        return await self._request_with_retries(messages, parameters | extensions, parse_choice)

    async def get_choice_probs(self, messages: list[Message], answers: Sequence[str]) -> list[float]:
        parameters = {"temperature": 1, "logprobs": True, "top_logprobs": TOP_LOGPROBS, self.length_parameter: 1}

        def parse_choice(choice: Any, *_: object) -> list[float]:
            positions = getattr(getattr(choice, "logprobs", None), "content", None)
            if not positions:
                raise RetryableError("no probabilities in its reply; if it never gives any, set reading=json")
            probs_by_token: defaultdict[str, float] = defaultdict(float)
            for entry in positions[0].top_logprobs or ():
                probs_by_token[entry.token.strip().casefold()] += exp(entry.logprob)
            answer_probs = [probs_by_token[answer.strip().casefold()] for answer in answers]
            return [probability / (sum(answer_probs) or 1) for probability in answer_probs]

        return await self._request_with_retries(messages, parameters, parse_choice)

    def _build_request(self, messages: list[Message], parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the request body without unsupported parameters. A null in `extra_body` omits its parameter."""
        tools = {"tools": list(map(convert_tool, get_tools(messages))) or None}
        body = parameters | tools | (PREFILL_PARAMETERS if get_prefill(messages) else {}) | self.extra_body
        if get_prefill(messages) and self.unsupported_parameters & PREFILL_PARAMETERS.keys():
            messages = messages[:-1]  # drop the prefill
        if "max_tokens" in self.unsupported_parameters & body.keys():
            body.setdefault("max_completion_tokens", body["max_tokens"])
        omitted = self.unsupported_parameters | {name for name, value in body.items() if value is None}
        return {"messages": messages} | {name: value for name, value in body.items() if name not in omitted}

    async def _request_with_retries[Result](
        self,
        messages: list[Message],
        parameters: dict[str, Any],
        parse_choice: Callable[[Any, list[Message], dict[str, int], bool], Result],
    ) -> Result:
        """`parse_choice` gets the first choice, the messages sent, the token counts, and whether no retry remains.

        The client's retries have a fixed backoff, skip empty completions, and repeat requests when the quota is spent.
        """
        async with self.semaphore:  # also held during backoff, so that an overloaded endpoint gets fewer requests
            failure_count = 0
            while True:
                request = self._build_request(messages, parameters)
                try:
                    choice, token_counts = await self._request_choice(request)
                    require_complete(choice)
                    return parse_choice(choice, request["messages"], token_counts, failure_count >= self.retries)
                except _UnsupportedParameterError:
                    continue
                except RetryableError as error:
                    failure_count += 1
                    if failure_count > self.retries:
                        raise self._create_error(
                            f"failed {failure_count} times in a row, last with: {error}",
                            "Check sampler.base_url, or change sampler.retries, sampler.timeout_seconds or "
                            "sampler.concurrency. The same command resumes the run.",
                            OutageError,
                        ) from None
                    self.usage["retries"] += 1
                    backoff = self.backoff_seconds * 2 ** (failure_count - 1) * random.uniform(0.75, 1.25)
                    await asyncio.sleep(min(MAX_BACKOFF_SECONDS, max(backoff, error.wait_seconds)))

    async def _request_choice(self, request: dict[str, Any]) -> tuple[Any, dict[str, int]]:
        """Send one request, and return its first choice (or None) and its token counts."""
        response = await self._send_request(request)
        # The client does not validate a body, so any part of it may be missing.
        usage = getattr(response, "usage", None)
        token_counts = {name: getattr(usage, name, None) or 0 for name in ("prompt_tokens", "completion_tokens")}
        self.usage.update(token_counts)
        self.generated_token_count += token_counts["completion_tokens"]
        return next(iter(getattr(response, "choices", None) or ()), None), token_counts

    async def _send_request(self, request: dict[str, Any]) -> Any:
        from openai import APIConnectionError, APIStatusError

        self.usage["requests"] += 1
        body = {name: value for name, value in request.items() if name != "messages"}
        messages: Any = convert_messages(request["messages"])
        try:
            return await self.client.chat.completions.create(model=self.name, messages=messages, extra_body=body)
        except APIStatusError as error:
            raise self._translate_error(error, request) from None
        except (APIConnectionError, ValueError) as error:  # a timeout, no connection, or a body that is not JSON
            raise RetryableError(str(error)) from None

    def _translate_error(self, error: Any, request: dict[str, Any]) -> Exception:
        status, text = error.status_code, error.response.text
        reason = f"status {status}, {redact(text)[:MAX_ERROR_CHARACTERS]}"
        rejection = f"refused a request with {reason}"
        if "insufficient_quota" in (error.code, error.type):
            advice = "The account has no quota left. Check its billing; the same command resumes the run."
            return self._create_error(rejection, advice, OutageError)
        if status in RETRYABLE_STATUSES or status >= 500:
            return RetryableError(reason, parse_retry_after(error.response.headers))
        if status in (401, 403):
            advice = f"Put a valid key in the environment variable {self.key_variable} (sampler.key_variable)."
            return self._create_error(rejection, advice, OutageError)
        if error.code in CONTENT_FILTER_CODES:
            return self._create_error(rejection, "Its content filter blocked the prompt.", ContentFilteredError)
        if status in INVALID_REQUEST_STATUSES and (names := find_unsupported_parameters(text, request)):
            self._record_unsupported(names)
            return _UnsupportedParameterError()
        advice = "Check sampler.base_url, model.name (or sampler.model) and sampling.max_tokens."
        return self._create_error(
            rejection, advice, RequestRejectedError if status in INVALID_REQUEST_STATUSES else OutageError
        )

    def _record_unsupported(self, names: set[str]) -> None:
        if names & PREFILL_PARAMETERS.keys():
            names = names | PREFILL_PARAMETERS.keys()
        if new_names := sorted(names - self.unsupported_parameters):
            self.unsupported_parameters |= names
            self.write_log(f"{self.name} rejects {', '.join(new_names)}, so its requests are sent without that.")

    def _create_error(
        self, description: str, advice: str, error_type: type[TenfoldError] = TenfoldError
    ) -> TenfoldError:
        if self.role != POLICY:  # an agent has the same settings under other keys
            advice = advice.replace("model.name (or sampler.model)", f"{self.role}.model")
            advice = advice.replace("sampler.base_url", f"{self.role}.base_url")
            advice = advice.replace("sampler.", f"+{self.role}.options.").replace("sampling.", f"{self.role}.")
        return error_type(redact(f"The endpoint {self.base_url} {description}\n{advice}"))
