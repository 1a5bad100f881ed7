"""Parses the responses of OpenAI-compatible endpoints. The client validates nothing, so any field may be missing."""

import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from tenfold.episode import Turn
from tenfold.sampling.openai_messages import append_tool_calls
from tenfold.types.messages import THINK_END, THINK_START, Message, get_prefill
from tenfold.utils.errors import ContentFilteredError

# vLLM and SGLang need these to continue a last assistant message instead of starting a new one.
PREFILL_PARAMETERS = {"continue_final_message": True, "add_generation_prompt": False}
# Reasoning models reject these. A request works without them, or with max_completion_tokens for max_tokens.
NEGOTIABLE_PARAMETERS = ("temperature", "top_p", "max_tokens")
UNSUPPORTED_PHRASES = ("unsupported", "not supported", "does not support")
INCOMPLETE_FINISH_REASONS = ("abort", "error")  # vLLM ended the request early


class RetryableError(Exception):
    """A transient failure of one request."""

    def __init__(self, reason: str, wait_seconds: float = 0) -> None:
        super().__init__(reason)
        self.wait_seconds = wait_seconds  # from the Retry-After header


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds from `retry-after-ms`, or from `retry-after` (seconds or a date), or else 0."""
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            return float(headers.get(name, "")) * seconds_per_unit
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return 0


def find_unsupported_parameters(error_text: str, request: Mapping[str, Any]) -> set[str]:
    """Return the optional parameters of `request` that `error_text` names."""
    names = [*PREFILL_PARAMETERS]
    if any(phrase in error_text.casefold() for phrase in UNSUPPORTED_PHRASES):
        names += NEGOTIABLE_PARAMETERS
    return {name for name in names if name in request and name in error_text}


def require_complete(choice: Any) -> None:
    """Raise if the endpoint filtered or aborted the completion."""
    finish_reason = getattr(choice, "finish_reason", None)
    if finish_reason == "content_filter":
        raise ContentFilteredError("The endpoint's content filter blocked the completion.")
    if finish_reason in INCOMPLETE_FINISH_REASONS:
        raise RetryableError(f"finish_reason={finish_reason}")


def read_turn(choice: Any, messages: list[Message], token_counts: dict[str, int], is_last_attempt: bool) -> Turn:
    """Convert a response's `choice` to a turn. `messages` are those sent. A refusal is graded as a completion."""
    message = getattr(choice, "message", None)
    text = append_tool_calls(getattr(message, "content", None) or getattr(message, "refusal", None) or "", message)
    reasoning = getattr(message, "reasoning", None) or getattr(message, "reasoning_content", None)
    is_truncated = getattr(choice, "finish_reason", None) == "length"  # perhaps all in hidden reasoning
    # An immediate end token on the last attempt is an empty answer. No generated token at all is a failure.
    is_empty_answer = is_last_attempt and choice and token_counts["completion_tokens"]
    if not (text.strip() or is_truncated or is_empty_answer):
        raise RetryableError("an empty reply")
    # vLLM, which adds `stop_reason`, returns the raw continuation unless it separates the reasoning.
    is_raw_continuation = hasattr(choice, "stop_reason") and not reasoning
    if (prefix := get_prefill(messages).strip()) and text.strip() and not is_raw_continuation:
        if text.lstrip().startswith(prefix):  # the server echoed the prefill, or started a new turn
            text = text.lstrip().removeprefix(prefix)
        elif THINK_START in prefix and THINK_END not in prefix + text and (reasoning or not is_truncated):
            # `content` is the final answer, so the reasoning that the prefill opened has ended.
            text, reasoning = f"{reasoning or ''}{THINK_END}{text}", None
    return Turn(
        messages,
        text,
        "length" if is_truncated else "end",
        token_counts["completion_tokens"],
        prompt_tokens=token_counts["prompt_tokens"],
        notes={"reasoning": str(reasoning)} if reasoning else {},
    )
