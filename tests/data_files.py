"""Writes data files for tests."""

import json


def write_jsonl(path, rows):
    """Write `rows` as JSON Lines, with string rows unchanged, and return `path` as a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return str(path)


def make_rows(indices):
    return [{"question": f"Question {index}", "answer": str(index)} for index in indices]


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}
