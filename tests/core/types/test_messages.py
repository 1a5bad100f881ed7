import json
from pathlib import Path

import pytest

from tenfold.tasks.base import Environment


@pytest.mark.parametrize("extra_fields", [{}, {"path": Path("a")}], ids=["built_in_types", "other_type"])
def test_default_state_depends_only_on_message_content(extra_fields):
    repeated = [{"role": "user", "content": "é?"}] * 2  # one object twice, unlike its decoded copy
    first, second = (
        Environment([*messages, extra_fields]) for messages in (repeated, json.loads(json.dumps(repeated)))
    )
    assert first.state == second.state
    second.messages[0]["content"] = "é!"
    assert first.state != second.state
