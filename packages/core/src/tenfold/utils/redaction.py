"""Removes API keys and passwords from configs, logs and W&B records."""

import json
import os
import re
from typing import Any

SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?)(_|$)", re.IGNORECASE)
URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+@")
URL_SECRET_PARAMETER = re.compile(r"([?&][\w-]*(?:key|token|secret|password)=)[\w%.~+/=-]+", re.IGNORECASE)
MIN_SECRET_LENGTH = 8
PLACEHOLDER = "HIDDEN"


def redact(text: str) -> str:
    """Replace the values of secret environment variables, and the credentials in URLs, by a placeholder."""
    secrets = [value for name, value in os.environ.items() if SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):  # one secret may contain another
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, PLACEHOLDER).replace(json.dumps(secret)[1:-1], PLACEHOLDER)
    return URL_SECRET_PARAMETER.sub(rf"\1{PLACEHOLDER}", URL_CREDENTIALS.sub(f"{PLACEHOLDER}@", text))


def redact_values(data: Any) -> Any:
    """Redact the string values in JSON data. Keys and numbers are unchanged, even if they equal a secret."""
    if isinstance(data, dict):
        return {key: redact_values(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(redact_values, data))
    return redact(data) if isinstance(data, str) else data
