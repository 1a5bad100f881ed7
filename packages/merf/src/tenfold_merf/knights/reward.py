"""The rule-based reward: one term for the format and one for the answer."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tenfold.tasks.base import RewardPart

TAGS = ("<think>", "</think>", "<answer>", "</answer>")
ROLE_PATTERN = r"\s+is\s+a\s+(knight|knave)\b"

Roles = dict[str, str]  # by name


def parse_solution(text: str) -> Roles:
    """Return the role of each name that occurs in `text` as "NAME is a knight" or "NAME is a knave"."""
    return {name: role.lower() for name, role in re.findall(rf"\b(\w+){ROLE_PATTERN}", text, re.IGNORECASE)}


def extract_tagged_answer(reply: str) -> str | None:
    """Return the `<answer>` content, or None unless each tag occurs once, in order. Other text is allowed."""
    offsets = [reply.find(tag) for tag in TAGS]
    well_formed = all(reply.count(tag) == 1 for tag in TAGS) and offsets == sorted(offsets)
    return reply[offsets[2] + len(TAGS[2]) : offsets[3]] if well_formed else None


def parse_answer(answer: str, names: list[str]) -> Roles | None:
    """Return the role of each of `names`, or None if one is missing or `answer` mentions any additional role."""
    matches = [re.search(rf"\b{re.escape(name)}{ROLE_PATTERN}", answer, re.IGNORECASE) for name in names]
    roles = {name: match[1].lower() for name, match in zip(names, matches, strict=True) if match}
    mention_count = len(re.findall("knight|knave", answer, re.IGNORECASE))
    return roles if len(roles) == len(names) == mention_count else None


class GradingResult(NamedTuple):
    """The reward of one response, and which checks it passed."""

    reward: float
    well_formed: bool
    parsed: bool
    solved: bool


@dataclass
class Points:
    """The values of the two reward terms."""

    well_formed: float = 1  # format term: each tag occurs once, in order
    badly_formed: float = -1  # format term: otherwise
    right: float = 2  # answer term: every role is correct
    wrong: float = -1.5  # answer term: every person has a role, but at least one is incorrect
    unreadable: float = -2  # answer term: the answer cannot be parsed

    def grade_reply(self, reply: str, solution: Roles) -> GradingResult:
        """Grade `reply`, which is the prefill followed by the completion."""
        answer = extract_tagged_answer(reply)
        roles = None if answer is None else parse_answer(answer, list(solution))
        format_reward = self.badly_formed if answer is None else self.well_formed
        if roles is None:
            answer_reward = self.unreadable
        elif roles == solution:
            answer_reward = self.right
        else:
            answer_reward = self.wrong
        return GradingResult(format_reward + answer_reward, answer is not None, roles is not None, roles == solution)

    def get_reward_parts(self) -> list[RewardPart]:
        """Describe both terms, with the answer term first."""
        answer_cases = {
            "every role is right": self.right,
            "everyone has a role but one or more are wrong": self.wrong,
            "the answer is missing or incomplete, or the tags are wrong, since then it is not read": self.unreadable,
        }
        format_cases = {f"{', '.join(TAGS)} each occur once, in this order": self.well_formed, "not": self.badly_formed}
        return [RewardPart("answer", answer_cases), RewardPart("format", format_cases)]
