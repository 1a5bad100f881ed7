"""A role-play conversation, and its prompts for the policy, the partner (a simulated user) and the judge."""

from dataclasses import dataclass, field, replace
from itertools import cycle

from tenfold.agents.agent import Agent
from tenfold.agents.judge import quote_untrusted
from tenfold.tasks.base import Environment, Feedback
from tenfold.tasks.datasets.table import Record
from tenfold.types.messages import Message
from tenfold.utils.seeds import derive_seed

EMPTY_UTTERANCE = "..."  # replaces an empty message, which some endpoints reject


@dataclass
class RoleContext:
    """A character, a scene, and the dialogue so far."""

    name: str
    profile: str
    scene: str
    dialogue: list[str]  # alternating utterances; the partner's are first and last
    solution: str | None = None
    benchmark: str = ""
    columns: Record = field(default_factory=dict)
    labeled_replies: list[tuple[str, float]] = field(default_factory=list)  # (reply, reference score) pairs

    @property
    def question(self) -> list[Message]:
        """The policy's prompt."""
        scene = f"\nScene: {self.scene}" if self.scene else ""
        system = f"You are {self.name}. {self.profile}{scene}\nStay in character, and answer in a sentence or two."
        return [{"role": "system", "content": system}, *self._build_dialogue_messages("user", "assistant")]

    @property
    def partner_messages(self) -> list[Message]:
        """The partner's prompt, which has the chat roles swapped and omits the character's profile."""
        system = f"You are a visitor who is talking with {self.name}. {self.scene} Say one short line each time."
        opening = {"role": "user", "content": "Begin the conversation."}
        return [{"role": "system", "content": system}, opening, *self._build_dialogue_messages("assistant", "user")]

    def _build_dialogue_messages(self, partner_role: str, character_role: str) -> list[Message]:
        return [
            {"role": role, "content": line} for role, line in zip(cycle([partner_role, character_role]), self.dialogue)
        ]

    def append_utterance(self, line: str) -> RoleContext:
        """Return a copy whose dialogue ends with `line`."""
        return replace(self, dialogue=[*self.dialogue, line.strip() or EMPTY_UTTERANCE])

    def format_transcript(self, start: int = 0) -> str:
        """Return `dialogue[start:]`, with each utterance on one line so that a speaker cannot forge the other's."""
        lines = zip(cycle(["Visitor", self.name]), self.dialogue)
        return "\n".join([f"{speaker}: {' '.join(line.split())}" for speaker, line in lines][start:])

    @property
    def context(self) -> str:
        """The judge's context: the setting and the quoted dialogue."""
        return f"{self.setting}\n{quote_untrusted('dialogue', self.format_transcript())}"

    @property
    def setting(self) -> str:
        """The character and the scene."""
        scene = f"\nScene: {self.scene}" if self.scene else ""
        return f"Character: {self.name}. {self.profile}{scene}"


class ConversationEnvironment(Environment):
    """A conversation of `turns` in-character replies, with the partner's utterances between them."""

    def __init__(self, role: RoleContext, partner: Agent, turns: int) -> None:
        self.role, self.partner, self.turns_left = role, partner, turns
        self.has_partner_spoken = False
        super().__init__(role.question)

    async def step(self, reply: str) -> Feedback:
        self.role, self.turns_left = self.role.append_utterance(reply), self.turns_left - 1
        if not self.turns_left:
            return Feedback()
        is_first_turn = not self.has_partner_spoken
        self.has_partner_spoken = True
        answer = await self.partner.continue_conversation(
            self.role.partner_messages, derive_seed(self.seed, self.turns_left), is_first_turn
        )
        if answer is None:
            return Feedback().mark_out_of_context()
        self.role = self.role.append_utterance(answer.text)
        self.messages = self.role.question
        return Feedback(done=False)
