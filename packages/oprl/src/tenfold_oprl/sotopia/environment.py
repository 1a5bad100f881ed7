"""The SOTOPIA environment. Each side's prompt contains only its own profile and goal, and the public utterances."""

from dataclasses import dataclass

from tenfold.agents.agent import Agent
from tenfold.episode import Episode
from tenfold.tasks.base import Environment, Feedback
from tenfold.types.messages import Message
from tenfold.utils.seeds import derive_seed
from tenfold_oprl.action_parsing import MALFORMED_PENALTY, has_reasoning, remove_reasoning
from tenfold_oprl.sotopia.scenarios import Scenario

LEAVE, SILENCE, OPENING_PROMPT = "[leave]", "(silence)", "(You speak first.)"
MAX_SILENT_TURNS = 2  # more consecutive silent turns end the dialogue
THINK_INSTRUCTION = "First reason inside <think></think>, which nobody else hears. "


@dataclass(eq=False, kw_only=True)
class DialogueConfig:
    """The task's config keys that the environment reads."""

    turns: int = 20  # the maximum number of turns, counting both sides
    think: bool = True  # ask for private reasoning in <think> tags before each utterance


def build_system_prompt(scenario: Scenario, side: int, think: bool) -> str:
    """Return the scenario, profiles and goal that are visible to `side`."""
    character = scenario.characters[side].full_description
    other_character = scenario.characters[1 - side].describe(scenario.relationship)
    return (
        f"{scenario.describe_for(side)}\nYou are {character}\nThe other person: {other_character}\n"
        f"Your goal, which only you know: {scenario.goals[side]}\n"
        f"{THINK_INSTRUCTION if think else ''}Give only what you say next. To end the conversation, add {LEAVE}."
    )


class SotopiaEnvironment(Environment):
    """One dialogue between the policy and `partner`."""

    def __init__(self, scenario: Scenario, partner: Agent, config: DialogueConfig) -> None:
        self.scenario, self.partner, self.config = scenario, partner, config
        self.replies: list[str] = []  # alternating between the sides, including reasoning
        super().__init__(self.build_messages(scenario.side))

    def build_messages(self, side: int) -> list[Message]:
        """Return the prompt of `side`, which includes its own reasoning but not the other side's."""
        messages = [{"role": "system", "content": build_system_prompt(self.scenario, side, self.config.think)}]
        if side == 0:
            messages.append({"role": "user", "content": OPENING_PROMPT})
        for index, reply in enumerate(self.replies):
            if index % 2 == side:
                messages.append({"role": "assistant", "content": reply or SILENCE})
            else:
                messages.append({"role": "user", "content": extract_utterance(reply)})
        return messages

    @property
    def is_finished(self) -> bool:
        """Whether the dialogue has ended. `LEAVE` takes effect only after both sides have had a turn."""
        utterances = list(map(extract_utterance, self.replies))
        has_left = len(utterances) > 1 and any(LEAVE in line.lower() for line in utterances[-2:])
        is_idle = utterances[-MAX_SILENT_TURNS - 1 :] == [SILENCE] * (MAX_SILENT_TURNS + 1)
        return has_left or is_idle or len(utterances) >= self.config.turns

    def _append_reply(self, reply: str, truncated: bool) -> None:
        # The chat template may have opened the reasoning, so a truncated reply without tags may be all reasoning.
        if self.config.think and truncated and "think>" not in reply:
            reply = "<think>" + reply
        self.replies.append(reply)

    async def _run_partner_turn(self) -> bool:
        """Generate the partner's reply. Return False if its context is full."""
        seed, is_first_turn = derive_seed(self.seed, len(self.replies)), len(self.replies) < 2
        if turn := await self.partner.continue_conversation(
            self.build_messages(1 - self.scenario.side), seed, is_first_turn
        ):
            self._append_reply(turn.text, turn.stop == "length")
            self.messages = self.build_messages(self.scenario.side)
        return turn is not None

    async def start(self) -> Feedback:
        if self.scenario.side:
            await self._run_partner_turn()
        return Feedback(done=False)

    async def step(self, reply: str) -> Feedback:
        self._append_reply(reply, self.truncated)
        feedback = Feedback(shaping=MALFORMED_PENALTY * (self.config.think and not has_reasoning(reply)))
        feedback.notes["said"] = extract_utterance(self.replies[-1])
        if not self.is_finished:
            if not await self._run_partner_turn():
                return feedback.mark_out_of_context()
            feedback.done, feedback.notes["heard"] = self.is_finished, extract_utterance(self.replies[-1])
        return feedback


def extract_utterance(reply: str) -> str:
    """Return the public part of `reply`, or `SILENCE` if it is empty."""
    return remove_reasoning(reply) or SILENCE


def format_transcript(episode: Episode) -> str:
    """Return the utterances, each collapsed to one line so that a speaker cannot forge the other's line."""
    scenario = episode.problem.data
    policy_name = scenario.characters[scenario.side].name
    partner_name = scenario.characters[1 - scenario.side].name
    lines = []
    if scenario.side:
        user_messages = [message for message in episode.turns[0].messages if message["role"] == "user"]
        lines.append((partner_name, user_messages[-1]["content"]))
    for turn in episode.turns:
        lines.append((policy_name, turn.notes["said"]))
        if "heard" in turn.notes:
            lines.append((partner_name, turn.notes["heard"]))
    return "\n".join(f"{speaker}: {' '.join(str(line).split())}" for speaker, line in lines)
