"""Converts OpenAI and ShareGPT conversations, with their tools and images, to chat messages.

A message has `role` and `content` as text. It may have `images` with `image_offsets` (their positions in `content`),
`tool_calls` with arguments as objects, `reasoning_content`, and `weight` (0 excludes it from supervised training).
"""

import re
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

from tenfold.tasks.datasets.cells import LONE_SURROGATE, get_cell_text
from tenfold.tasks.datasets.image_cells import read_image
from tenfold.types.messages import Message, serialize_json
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.literals import parse_literal

MAX_QUESTION_CHARACTERS = 2**23  # about two million tokens
# Messages serialized in a CSV cell.
MESSAGES_AS_TEXT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from["']:\s*["'](human|system|user|gpt)|value.*["']from)["']"""
)
OPENING_TAG = re.compile(r"\s*<\w+>\s*")
IMAGE_PLACEHOLDER = "<image>"
ROLE_BY_ALIAS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
}


@dataclass
class Conversation:
    """A recorded conversation for supervised training."""

    messages: list[Message]
    first_target_index: int  # the assistant messages from this index on are training targets
    prompt_length: int  # the number of messages that RL and evaluation show


def is_conversation(cell: Any) -> bool:
    """Return whether `cell` holds chat messages, as objects or as serialized text."""
    if isinstance(cell, str):
        return bool(MESSAGES_AS_TEXT.match(cell))
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _get_speaker(entry: dict[str, Any]) -> str:
    return str(entry.get("role") or entry.get("from")).strip().lower().replace("-", "_")


def list_roles(cell: Any) -> list[str | None]:
    """Return the role of each message in `cell`, with None for any other element."""
    entries = parse_literal(cell) if is_conversation(cell) else []
    return [
        ROLE_BY_ALIAS.get(_get_speaker(entry)) if isinstance(entry, dict) else None
        for entry in (entries if isinstance(entries, list) else [entries])
    ]


def has_reply(cell: Any) -> bool:
    """Return whether `cell` holds messages with one by the assistant, as opposed to other JSON."""
    return "assistant" in list_roles(cell)


def validate_question(question: str | list[Message], location: str) -> None:
    """Raise if `question` is too long or is not valid Unicode."""
    texts = [question] if isinstance(question, str) else [message["content"] for message in question]
    character_count = sum(map(len, texts))
    require(
        character_count <= MAX_QUESTION_CHARACTERS,
        f"{location} has a question of {character_count:,} characters, and the limit is {MAX_QUESTION_CHARACTERS:,}.",
    )
    require(not any(map(LONE_SURROGATE.search, texts)), f"{location} has half of a \\u surrogate pair in its text.")


def split_reference(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """Return the prompt and the final assistant message. A bare tag such as `<think>` is a prefill, and stays."""
    last = messages[-1]
    if last["role"] != "assistant" or (OPENING_TAG.fullmatch(last["content"]) and "tool_calls" not in last):
        return messages, None
    return messages[:-1], last


def find_last_reply_index(messages: list[Message]) -> int | None:
    """Return the index of the last assistant message, or None if there is none."""
    return max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=None)


def drop_null_fields(value: Any) -> Any:
    """Remove the fields that Arrow adds to give all objects of a column one schema."""
    if isinstance(value, dict):
        return {name: drop_null_fields(child) for name, child in value.items() if child is not None}
    return list(map(drop_null_fields, value)) if isinstance(value, list) else value


@dataclass
class ConversationParser:
    """Parses the cells of one row."""

    location: str
    directory: Path  # relative image paths start here
    is_arrow: bool = False

    def _parse_structure(self, cell: Any) -> Any:
        return parse_literal(drop_null_fields(cell) if self.is_arrow else cell)

    def parse_messages(self, cell: Any) -> list[Message]:
        """Return the messages in `cell`. Consecutive assistant messages, such as text and a call, are merged."""
        entries = self._parse_structure(cell)
        require(not isinstance(entries, str), f"{self.location} has chat messages that are not valid JSON.")
        messages: list[Message] = []
        for message in map(self._parse_message, entries if isinstance(entries, list) and entries else [entries]):
            if messages and messages[-1]["role"] == message["role"] == "assistant":
                earlier = messages.pop()
                for key in ("content", "reasoning_content"):
                    if earlier.get(key):
                        message[key] = "\n".join(filter(None, (earlier[key], message.get(key))))
                if "tool_calls" in earlier:
                    message["tool_calls"] = earlier["tool_calls"] + message.get("tool_calls", [])
            messages.append(message)
        require(  # a misspelt assistant role would show the reference to the model
            messages[-1]["role"] in ROLE_BY_ALIAS,
            f"{self.location} ends with a message of the unknown role {messages[-1]['role'][:40]!r}.",
        )
        return messages

    def _parse_message(self, entry: Any) -> Message:
        entry = entry if isinstance(entry, dict) else {}
        speaker, content = entry.get("role") or entry.get("from"), entry.get("content", entry.get("value"))
        calls = self._parse_structure(entry.get("tool_calls") or entry.get("function_call") or [])
        alias = _get_speaker(entry)
        if alias == "function_call":
            calls, content = parse_literal(content), ""
        reasoning = next(
            filter(None, map(get_cell_text, map(entry.get, ("reasoning_content", "reasoning", "thinking")))), ""
        )
        require(
            isinstance(speaker, str) and (content is not None or calls or reasoning),
            f"{self.location}: a question must be text, or a list of messages with `role` and `content`, "
            "or with `from` and `value`.",
        )
        require(
            alias in ROLE_BY_ALIAS or "role" in entry,
            f"{self.location} has a message from {alias[:40]!r}. The known speakers are {', '.join(ROLE_BY_ALIAS)}.",
        )
        message: Message = {"role": ROLE_BY_ALIAS.get(alias, speaker)} | self._parse_content(content)
        if reasoning:
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = list(map(self._parse_tool_call, calls if isinstance(calls, list) else [calls]))
        if images := self.parse_images(entry.get("images")):
            message["images"], message["image_offsets"] = images, [0] * len(images)
        return message | {key: entry[key] for key in ("name", "tool_call_id", "weight") if entry.get(key) is not None}

    def _parse_content(self, content: Any) -> Message:
        """An image part without data is None in `images` until `attach_images` fills it."""
        if not isinstance(content, dict | list):
            return {"content": "" if content is None else str(content)}
        if not all(isinstance(part, dict) and "type" in part for part in content) or content == {}:
            return {"content": serialize_json(content)}  # a tool's structured result
        fields: Message = {"content": ""}
        for part in content:
            if part["type"] in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
                fields["content"] += part["text"]
            elif part["type"] == "thinking" and isinstance(part.get("thinking"), str):
                fields["reasoning_content"] = fields.get("reasoning_content", "") + part["thinking"]
            elif part["type"] in ("image", "image_url", "input_image"):
                source = next(filter(None, map(part.get, ("image", "image_url", "url", "path", "base64"))), None)
                fields.setdefault("images", []).append(source and read_image(source, self.directory, self.location))
                fields.setdefault("image_offsets", []).append(len(fields["content"]))
            else:
                raise TenfoldError(f"{self.location} has a content part of type {part['type']!r}. Use text or images.")
        return fields

    def _parse_tool_call(self, call: Any) -> dict[str, Any]:
        function = parse_literal(call.get("function", call)) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise TenfoldError(f"{self.location} has a tool call without a function name: {str(call)[:80]!r}.")
        arguments = parse_literal(function.get("arguments") or function.get("parameters") or {})
        require(isinstance(arguments, dict), f"{self.location} has tool-call arguments that are not a JSON object.")
        identifier = {"id": call["id"]} if call.get("id") else {}
        return identifier | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def parse_tools(self, cell: Any) -> list[dict[str, Any]]:
        """Return the JSON schemas of the tools in `cell`."""
        tools = self._parse_structure(cell)
        if not isinstance(tools, list):
            tools = [tools] if isinstance(tools, dict) or get_cell_text(tools) else []
        tools = list(map(parse_literal, tools))
        require(
            all(isinstance(tool, dict) for tool in tools),
            f"{self.location} has tools that are not JSON schemas. task.tools=null ignores the column.",
        )
        return tools

    def parse_images(self, cell: Any) -> list[str]:
        """Return the images in `cell`, in base64."""
        sources = parse_literal(cell)
        sources = sources if isinstance(sources, list) else [sources]
        present = [source for source in sources if isinstance(source, bytes | dict) or get_cell_text(source)]
        return [read_image(source, self.directory, self.location) for source in present]

    def attach_images(self, messages: list[Message], images: list[str]) -> None:
        """Put `images` at the empty image parts or `<image>` placeholders, or else before the first user text."""
        inputs = [message for message in messages if message["role"] != "assistant"]
        if images and not any(None in message.get("images", ()) for message in messages):
            for message in inputs:
                if IMAGE_PLACEHOLDER in message["content"] and "images" not in message:
                    pieces = message["content"].split(IMAGE_PLACEHOLDER)
                    offsets = list(accumulate(map(len, pieces[:-1])))
                    message |= {"content": "".join(pieces), "images": [None] * len(offsets), "image_offsets": offsets}
        slot_count = sum(message.get("images", []).count(None) for message in messages)
        if slot_count:
            require(
                slot_count == len(images),
                f"{self.location} has {slot_count} image placeholders and {len(images)} images.",
            )
            remaining = iter(images)
            for message in messages:
                if "images" in message:
                    message["images"] = [image or next(remaining) for image in message["images"]]
        elif images and not any("images" in message for message in messages):
            first_user = next((message for message in inputs if message["role"] == "user"), messages[0])
            first_user |= {"images": images, "image_offsets": [0] * len(images)}
