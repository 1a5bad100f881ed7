"""Renders chat messages as text with a model's chat template."""

import hashlib
import pickle
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tenfold.sampling.bounded_cache import BoundedCache
from tenfold.types.messages import (
    THINK_END,
    THINK_START,
    Message,
    format_reply,
    get_prefill,
    get_tools,
    inline_reasoning,
    inline_tool_calls,
    inline_tools,
    remove_prefix,
    split_content,
)
from tenfold.utils.config_keys import find_nearest_key
from tenfold.utils.errors import TenfoldError, require

TOKEN_BOUNDARY = "\U0010fffd"  # a private-use character; the text on its two sides is tokenized separately
OPEN_THINKING = re.compile(rf"{THINK_START}\s*\Z")
RENDER_CACHE_BYTES = 2**26  # a turn renders its own messages, and those of the previous turn again
NONDETERMINISTIC_CALL = re.compile(r"strftime_now|lipsum|\|\s*random")  # in a template, whose output is then not cached
PROBE = "probe_3f9a"  # occurs in the output only if the template renders the field that holds it
PROBE_QUESTION = {"role": "user", "content": "?"}
PROBE_CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": PROBE, "arguments": {"x": 1}}}
PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE, "description": "A tool.", "parameters": {"type": "object", "properties": {}}},
}


class ChatTemplate:
    """Tools, tool calls and reasoning that the template would omit are written into the messages' text."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any], control_tokens: list[str], has_vision: bool) -> None:
        self.tokenizer, self.variables, self.has_vision = tokenizer, variables, has_vision
        self._control_token = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self._render_cache: BoundedCache[bytes, str] = BoundedCache(RENDER_CACHE_BYTES)
        self._is_deterministic = not NONDETERMINISTIC_CALL.search(str(tokenizer.chat_template))
        identifiers = set(re.findall(r"\w+", str(tokenizer.chat_template or "")))
        for name, value in variables.items():
            is_satisfied = (name, value) == ("enable_thinking", False)  # by a template that has no thinking mode
            require(
                name in identifiers or is_satisfied,
                f"The chat template of {tokenizer.name_or_path} does not read the key 'template.{name}'. "
                f"The nearest name in it is {find_nearest_key(name, sorted(identifiers))!r}.",
            )

    def escape(self, value: Any) -> Any:
        """Split control tokens in `value` with `TOKEN_BOUNDARY`, so that message text cannot forge a turn."""
        if isinstance(value, str):
            return self._control_token.sub(_split_control_token, value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(child) for key, child in value.items()}
        if isinstance(value, list):
            return list(map(self.escape, value))
        return value

    def _apply_template(
        self, messages: Sequence[Message], tools: list[dict[str, Any]], add_generation_prompt: bool
    ) -> str:
        from jinja2 import TemplateError

        messages = [self.escape(_convert_message(message, self.has_vision)) for message in messages]
        options = self.variables | ({"tools": self.escape(tools)} if tools else {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except (TemplateError, TypeError) as error:
            raise TenfoldError(f"The model's chat template rejects these messages: {error}") from error

    def _renders_probe(self, messages: list[Message], tools: list[dict[str, Any]]) -> bool:
        try:
            return bool(self.tokenizer.chat_template) and PROBE in self._apply_template(messages, tools, False)
        except TenfoldError:
            return False

    @cached_property
    def _supports_tools(self) -> bool:
        return self._renders_probe([PROBE_QUESTION], [PROBE_TOOL])

    @cached_property
    def _supports_tool_calls(self) -> bool:
        return self._renders_probe(
            [PROBE_QUESTION, {"role": "assistant", "content": "", "tool_calls": [PROBE_CALL]}], []
        )

    @cached_property
    def _supports_reasoning(self) -> bool:
        return self._renders_probe(
            [PROBE_QUESTION, {"role": "assistant", "content": ".", "reasoning_content": PROBE}], []
        )

    @cached_property
    def _can_open_thinking(self) -> bool:
        return THINK_START in str(self.tokenizer.chat_template)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = True) -> str:
        """The cache key is a digest of the content, because an environment may mutate its messages."""
        if self._is_deterministic and (key := _compute_cache_key(messages, add_generation_prompt)):
            return self._render_cache.get_or_compute(
                key, lambda _: self._render_uncached(messages, add_generation_prompt)
            )
        return self._render_uncached(messages, add_generation_prompt)

    def _render_uncached(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        if (tools := get_tools(messages)) and not self._supports_tools:
            messages, tools = inline_tools(messages), []
        if any("tool_calls" in message for message in messages) and not self._supports_tool_calls:
            messages = list(map(inline_tool_calls, messages))
        if any("reasoning_content" in message for message in messages) and not self._supports_reasoning:
            messages = list(map(inline_reasoning, messages))
        if not self.tokenizer.chat_template:
            lines = [self.escape(message["content"]) + "\n" for message in messages]
            return (self.tokenizer.bos_token or "") + "".join(lines)
        return self._apply_template(messages, tools, add_generation_prompt)

    def render_prompt(self, messages: Sequence[Message]) -> str:
        """Return the prompt text. A final assistant message is a prefill, minus any tag that the template opens."""
        prefill = self.escape(get_prefill(list(messages)))
        text = self._render(messages[:-1] if prefill else messages)
        if prefill.startswith("<") and text.rstrip().endswith(prefill.rstrip()):
            return text
        return text + remove_prefix(prefill, _find_open_thinking(text))

    def get_prefill(self, messages: Sequence[Message]) -> str:
        """Return the `<think>` that the template opens, unless the prefill of `messages` starts with it too."""
        prefill = get_prefill(list(messages))
        if not self._can_open_thinking or prefill.lstrip().startswith(THINK_START):
            return ""
        return _find_open_thinking(self._render(messages[:-1] if prefill else messages))

    def render_reply(self, messages: Sequence[Message], reply: Message, end_tokens: Sequence[str]) -> str:
        """Return the escaped text of the assistant message `reply` after the prompt, perhaps with its end token."""
        text = self._render_structured_reply(messages, reply, end_tokens) or self.escape(format_reply(reply))
        prefill, template_prefill = self.escape(get_prefill(list(messages))), self.get_prefill(messages)
        if template_prefill and not prefill and THINK_END not in text and not text.lstrip().startswith(THINK_START):
            return f"{THINK_END}\n\n{text}"  # without this, the model would learn to answer inside its reasoning
        return remove_prefix(remove_prefix(text, template_prefill), prefill)

    def _render_structured_reply(self, messages: Sequence[Message], reply: Message, end_tokens: Sequence[str]) -> str:
        """Return the template's own format for tool calls and reasoning, or "" if that loses part of `reply`."""
        if not self.tokenizer.chat_template or not reply.keys() & {"tool_calls", "reasoning_content"}:
            return ""
        history = messages[:-1] if get_prefill(list(messages)) else messages
        prompt = OPEN_THINKING.sub("", self._render(history))
        thinking, _, answer = inline_reasoning(reply)["content"].rpartition(THINK_END)
        parts = [self.escape(part.replace(THINK_START, "").strip()) for part in (thinking, answer)]
        conversation = self._render([*history, reply], add_generation_prompt=False)
        text = conversation.removeprefix(prompt)
        if not conversation.startswith(prompt) or not all(part in text for part in parts):
            return ""
        end = max((text.rindex(token) + len(token) for token in end_tokens if token in text), default=None)
        return text[:end].rstrip()


def _split_control_token(match: re.Match[str]) -> str:
    return match[0][0] + TOKEN_BOUNDARY + match[0][1:]


def _compute_cache_key(messages: Sequence[Message], add_generation_prompt: bool) -> bytes | None:
    """Return a digest of the arguments, or None if they cannot be pickled. Templates never see an image's data."""
    messages = [
        message | {"images": len(message["images"])} if message.get("images") else message for message in messages
    ]
    try:
        return hashlib.sha256(pickle.dumps((messages, add_generation_prompt))).digest()
    except Exception:
        return None


def _find_open_thinking(prompt: str) -> str:
    match = OPEN_THINKING.search(prompt[-64:])
    return match[0] if match else ""


def _convert_message(message: Message, has_vision: bool) -> Message:
    """Keep the fields that templates read. A vision template takes the content as text and image parts."""
    converted = {key: value for key, value in message.items() if key not in ("images", "image_offsets", "tools")}
    if has_vision:
        converted["content"] = [
            {"type": "text", "text": value} if kind == "text" else {"type": "image"}
            for kind, value in split_content(message)
        ]
    return converted
