"""Converts chat messages with images and tool calls to and from OpenAI's format."""

from collections.abc import Sequence
from typing import Any

from tenfold.types.messages import Message, inline_tool_calls, serialize_json, split_content
from tenfold.utils.literals import parse_literal

JPEG_BASE64_PREFIX = "/9j/"


def convert_messages(messages: Sequence[Message]) -> list[Message]:
    """Return `messages` in the API's format, which links each tool result to its call by an id."""
    converted, unanswered_ids = [], []
    for message_index, message in enumerate(messages):
        fields: Message = {key: message[key] for key in ("role", "content", "name", "tool_call_id") if key in message}
        if "images" in message:
            fields["content"] = [_convert_part(kind, value) for kind, value in split_content(message)]
        if calls := message.get("tool_calls"):
            unanswered_ids = [call.get("id", f"call_{message_index}_{index}") for index, call in enumerate(calls)]
            fields["tool_calls"] = list(map(_convert_call, calls, unanswered_ids, strict=True))
        elif message["role"] == "tool" and unanswered_ids:
            fields.setdefault("tool_call_id", unanswered_ids.pop(0))
        converted.append(fields)
    return converted


def convert_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Wrap a bare function schema in the API's tool format."""
    return tool if "function" in tool else {"type": "function", "function": tool}


def append_tool_calls(text: str, response_message: Any) -> str:
    """Write a response's tool calls after its text, as a local model would."""
    functions = [getattr(call, "function", None) for call in getattr(response_message, "tool_calls", None) or ()]
    calls = [
        {"function": {"name": function.name, "arguments": parse_literal(function.arguments)}}
        for function in filter(None, functions)
    ]
    return inline_tool_calls({"content": text, "tool_calls": calls})["content"]


def _convert_part(kind: str, value: str) -> dict[str, Any]:
    if kind == "text":
        return {"type": "text", "text": value}
    subtype = "jpeg" if value.startswith(JPEG_BASE64_PREFIX) else "png"
    return {"type": "image_url", "image_url": {"url": f"data:image/{subtype};base64,{value}"}}


def _convert_call(call: dict[str, Any], call_id: str) -> dict[str, Any]:
    function = call["function"] | {"arguments": serialize_json(call["function"]["arguments"])}
    return {"id": call_id, "type": "function", "function": function}
