"""Prompts for, and parses, JSON that matches a schema."""

import json
from collections.abc import Callable
from typing import Any

from tenfold.tasks.graders.answers import strip_reasoning

Schema = dict[str, Any]
CompletionParser = Callable[[str], Any]  # raises ValueError for an invalid completion; the model is shown the message


def make_object_schema(**properties: Schema) -> Schema:
    """Return the JSON schema of an object that requires all `properties`."""
    return {"type": "object", "properties": properties, "required": list(properties)}


def format_json_instruction(schema: Schema) -> str:
    """Return the prompt text that requests a JSON object matching `schema`."""
    return f"End your reply with one JSON object that fits this schema:\n{json.dumps(schema, ensure_ascii=False)}"


def _reject_constant(constant: str) -> None:
    raise ValueError(constant)


def extract_trailing_json(completion: str) -> Any:
    """Return the JSON object that ends `completion`. An earlier one may be a forged verdict that the judge quotes."""
    decoder = json.JSONDecoder(parse_constant=_reject_constant)
    text = strip_reasoning(completion).rstrip("` \t\r\n")
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            value, position = decoder.raw_decode(text, start)
        except ValueError, RecursionError:
            position = start + 1
        else:
            if position == len(text):
                return value
    raise ValueError("it does not end with a valid JSON object")


def parse_json_object(completion: str, schema: Schema) -> Any:
    """Return the trailing JSON object of `completion`. Raise ValueError unless it matches `schema`."""
    import jsonschema

    value = extract_trailing_json(completion)
    if error := jsonschema.exceptions.best_match(jsonschema.Draft202012Validator(schema).iter_errors(value)):
        raise ValueError(f"{error.json_path}: {error.message[:200]}")
    return value
