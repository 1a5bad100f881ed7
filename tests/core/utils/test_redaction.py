import json
import time

import pytest

from tenfold.utils.redaction import redact, redact_values


@pytest.mark.parametrize("name", ["OPENAI_API_KEY", "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "db_password"])
@pytest.mark.parametrize("secret", ["sk-abcdefgh", 'pä"ss\\word'])
def test_environment_secret_is_redacted_in_text_and_json(monkeypatch, name, secret):
    monkeypatch.setenv(name, secret)
    assert redact(f"Bearer {secret}.") == "Bearer HIDDEN."
    assert json.loads(redact(json.dumps([secret]))) == ["HIDDEN"]
    assert redact_values({"a": [secret, 1, None]}) == {"a": ["HIDDEN", 1, None]}


def test_secret_containing_another_is_fully_redacted(monkeypatch):
    monkeypatch.setenv("A_KEY", "abcdefgh")
    monkeypatch.setenv("B_KEY", "abcdefgh-12345")
    assert redact("abcdefgh-12345") == "HIDDEN"


def test_non_secret_variables_and_short_values_are_kept(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "sometimes")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    assert redact("sometimes none") == "sometimes none"


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("http://me:p@ss@host.invalid/v1", "http://HIDDEN@host.invalid/v1"),
        ("http://host.invalid/v1?api-key=abc&x=1", "http://host.invalid/v1?api-key=HIDDEN&x=1"),
        ("http://host.invalid/a@b me@host.invalid", "http://host.invalid/a@b me@host.invalid"),
    ],
)
def test_url_credentials_are_redacted(text, redacted):
    assert redact(text) == redacted


@pytest.mark.parametrize("fragment", ["://", "a", "?", "?key", "key"])
def test_long_text_is_redacted_in_linear_time(fragment):
    start_time, text = time.process_time(), "://?" + fragment * 100_000
    assert redact(text) == text
    assert time.process_time() - start_time < 0.5
