"""Format programs, observations and messages for the model."""

from tenfold.types.messages import Message


def add_line_numbers(source: str) -> str:
    """Prefix each line with its 1-based number."""
    return "\n".join(f"{line_number} | {line}" for line_number, line in enumerate(source.rstrip().split("\n"), 1))


def truncate_middle(text: str, max_lines: int = 20, max_width: int = 500) -> str:
    """Remove the middle lines beyond `max_lines`, and the middle of each line that is longer than `max_width`."""
    lines, half_count, half_width = text.splitlines(), max_lines // 2, max_width // 2
    if len(lines) > max_lines:
        lines = [*lines[:half_count], f"[{len(lines) - max_lines} lines left out]", *lines[len(lines) - half_count :]]
    return "\n".join(
        line if len(line) <= max_width else f"{line[:half_width]}...{line[-half_width:]}" for line in lines
    )


def build_messages(system: str, user: str, prefill: str = "") -> list[Message]:
    """Build a conversation from the parts that are not empty."""
    parts = {"system": system, "user": user, "assistant": prefill}
    return [{"role": role, "content": content} for role, content in parts.items() if content]
