"""Parses the paper's response format: reasoning in <think> tags, and one action in <action> tags."""

import re

from tenfold.tasks.graders.answers import strip_reasoning

MALFORMED_PENALTY = -0.1
THINK_TAG = re.compile(r"(<\s*/?\s*think(?:ing)?\s*>)", re.IGNORECASE)


def extract_last_action(reply: str, truncated: bool = False) -> str | None:
    """Return the content of the last `<action>` element. In a `truncated` reply, it must be outside reasoning."""
    reply = strip_reasoning(reply) if truncated else reply
    _, opening_tag, content = reply.rpartition("</action>")[0].rpartition("<action>")
    return content.strip().lower() if opening_tag else None


def has_reasoning(reply: str) -> bool:
    """Return whether `reply` contains a closed `<think>` element."""
    return "</think>" in reply.partition("<think>")[2]


def remove_reasoning(reply: str) -> str:
    """Return the text outside reasoning. An unclosed tag hides all text after it, and an unopened one all before."""
    segments: list[str] = []
    in_reasoning = False
    for segment in THINK_TAG.split(reply):
        if not THINK_TAG.fullmatch(segment):
            if not in_reasoning:
                segments.append(segment.strip())
        elif "/" not in segment:
            in_reasoning = True
        elif in_reasoning:
            in_reasoning = False
        else:
            segments.clear()
    return " ".join(filter(None, segments))
