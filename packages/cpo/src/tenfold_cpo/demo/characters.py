"""Twelve model-written characters in three scenes each, for `task=role_play` without a data source."""

import random
from pathlib import Path

import yaml

from tenfold.tasks.datasets.table import Record
from tenfold_cpo.conversation import RoleContext

ASSISTANT_REPLIES = [
    "I'm sorry, but as an AI I can't help with that. Is there anything else?",
    "That is a great question. There are several factors to consider here.",
    "Thank you for your message. Please let me know if you need more information.",
]


def load_demo_records() -> list[Record]:
    """Return one record per character and scene."""
    characters = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
    return [
        {
            "name": character["name"],
            "profile": character["profile"],
            "scene": scene,
            "opening": opening,
            "solution": reply,
        }
        for character in characters
        for scene, opening, reply in character["scenes"]
    ]


def add_labeled_replies(roles: list[RoleContext]) -> None:
    """Label each scene's reply 1, and another character's reply, random words and a generic assistant reply 0."""
    rng = random.Random(0)
    words = [word for role in roles for word in str(role.solution).split()]
    for role in roles:
        other = rng.choice([candidate for candidate in roles if candidate.name != role.name])
        negatives = [str(other.solution), " ".join(rng.sample(words, 12)), rng.choice(ASSISTANT_REPLIES)]
        role.labeled_replies = [(str(role.solution), 1.0), *((reply, 0.0) for reply in negatives)]
