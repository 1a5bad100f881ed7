"""Ten built-in scenarios, for `task=sotopia` without `task.path`."""

from pathlib import Path

import yaml

from tenfold_oprl.sotopia.scenarios import Character, Relationship, Scenario


def load_demo_scenarios() -> list[Scenario]:
    """Return every scenario with every pair of consecutive characters."""
    data = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    characters = [Character(*values) for values in data["characters"]]
    return [
        Scenario(description, [characters[index - 1], characters[index]], goals, Relationship[relationship])
        for description, relationship, *goals in data["scenarios"]
        for index in range(len(characters))
    ]
