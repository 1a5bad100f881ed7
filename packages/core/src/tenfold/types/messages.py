"""Images, tools, tool calls and reasoning in chat messages."""

import hashlib
import json
import marshal
from collections.abc import Sequence
from typing import Any

Message = dict[str, Any]  # a chat message: `role`, `content`, and perhaps `images`, `tools` and `tool_calls`

THINK_START, THINK_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"


def get_prefill(messages: list[Message]) -> str:
    """Return the content of a final assistant message, which the completion continues, or else an empty string."""
    return messages[-1]["content"] if messages and messages[-1]["role"] == "assistant" else ""


def get_images(messages: list[Message]) -> tuple[str, ...]:
    """Return the base64 images of all messages, in order."""
    return tuple(image for message in messages for image in message.get("images", ()))


def hash_messages(messages: list[Message]) -> int:
    """Return a 63-bit hash of the content. It is the same in every process, but may differ between Python versions."""
    try:
        data = marshal.dumps(messages, 2)  # faster than `repr`; later versions also encode the identity of objects
    except ValueError:  # a value is not of a built-in type
        data = repr(messages).encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 1


def serialize_json(value: Any) -> str:
    """Return `value` as JSON, with non-ASCII characters kept and unsupported values as strings."""
    return json.dumps(value, ensure_ascii=False, default=str)


def get_tools(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return the JSON schemas of the conversation's tools, which one of its messages holds under `tools`."""
    return [tool for message in messages for tool in message.get("tools", ())]


def split_content(message: Message) -> list[tuple[str, str]]:
    """Return `("text", text)` and `("image", base64)` parts in order. Images without `image_offsets` come first."""
    images, start, parts = message.get("images", ()), 0, []
    for image, offset in zip(images, message.get("image_offsets") or [0] * len(images), strict=True):
        if text := message["content"][start:offset]:
            parts.append(("text", text))
        parts.append(("image", image))
        start = offset
    return [*parts, ("text", message["content"][start:])]


def inline_tool_calls(message: Message) -> Message:
    """Move `tool_calls` into the content, in the Hermes format that Qwen also uses."""
    calls = [f"{CALL_START}\n{serialize_json(call['function'])}\n{CALL_END}" for call in message.get("tool_calls", ())]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def inline_reasoning(message: Message) -> Message:
    """Move `reasoning_content` into the content."""
    message = dict(message)
    if (reasoning := message.pop("reasoning_content", None)) and THINK_END not in message["content"]:
        message["content"] = f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n{message['content']}"
    return message


def format_reply(message: Message) -> str:
    """Return an assistant message as text, with its reasoning and its tool calls."""
    return inline_reasoning(inline_tool_calls(message))["content"]


def inline_tools(messages: Sequence[Message]) -> list[Message]:
    """List the tools in the system message, for a chat template that has no `tools` variable."""
    schemas = "\n".join(map(serialize_json, get_tools(messages)))
    instruction = (
        f"You can call these functions:\n<tools>\n{schemas}\n</tools>\n"
        f'To call one, write {CALL_START}\n{{"name": NAME, "arguments": OBJECT}}\n{CALL_END}'
    )
    return append_to_system_message(messages, instruction)


def append_to_system_message(messages: Sequence[Message], text: str) -> list[Message]:
    """Return a copy of `messages` whose system message, created if there is none, ends with `text`."""
    system, *others = messages if messages[0]["role"] == "system" else [{"role": "system", "content": ""}, *messages]
    return [system | {"content": f"{system['content']}\n\n{text}".lstrip()}, *others]


def remove_prefix(text: str, prefix: str) -> str:
    """Remove the start of a reply that the prompt already ends with. Whitespace around `prefix` may differ."""
    core = prefix.strip()
    if not core or not text.lstrip().startswith(core):
        return text
    return text.lstrip().removeprefix(core).removeprefix(prefix[len(prefix.rstrip()) :])
