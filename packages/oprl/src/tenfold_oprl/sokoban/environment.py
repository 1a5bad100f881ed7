"""The Sokoban environment: observations, action parsing and rewards."""

from dataclasses import dataclass
from enum import StrEnum

from tenfold.tasks.base import Environment, Feedback
from tenfold.types.images import FRAME_NOTE
from tenfold.types.messages import Message
from tenfold_oprl.action_parsing import MALFORMED_PENALTY, extract_last_action, has_reasoning
from tenfold_oprl.sokoban import rendering
from tenfold_oprl.sokoban.rules import MOVES, Level

GOAL, MULTI_BOX_GOAL = "Push the box onto the target.", "Push every box onto a target."
LEGEND = "In the map, # is a wall, _ is floor, P is you, X is the box, O is the target and S is you on the target."
MULTI_BOX_LEGEND = "* is a box on a target."
PUSH_RULE = "Walking into the box pushes it if the cell behind it is free. You cannot pull it."
WORD_FORMAT = "Answer up, down, left or right."
TAG_FORMAT = "Reason inside <think></think>, then give one of up, down, left or right inside <action></action>."


class View(StrEnum):
    """The observation format."""

    offsets = "offsets"  # the box-to-target and player-to-box offsets, in words
    grid = "grid"  # a character grid
    image = "image"  # one frame, with no history


@dataclass(eq=False, kw_only=True)
class SokobanEnvironmentConfig:
    """The task's config keys that the environment reads."""

    turns: int = 5  # the maximum number of turns per episode
    view: View = View.offsets  # the observation format
    history: int = 0  # the number of previous turns in the prompt
    think: bool = False  # free-form responses with <think> and <action> tags, instead of a choice among four words


def parse_move(reply: str) -> str | None:
    """Return the move that `reply` consists of, or None."""
    word = reply.strip().lower()
    return word if word in MOVES else None


def parse_tagged_move(reply: str, truncated: bool = False) -> str | None:
    """Return the move in the last `<action>` element of `reply`, or None."""
    return parse_move(extract_last_action(reply, truncated) or "")


class SokobanEnvironment(Environment):
    """One episode on one level."""

    def __init__(self, config: SokobanEnvironmentConfig, level: Level) -> None:
        self.config, self.level = config, level
        self.past_turns: list[tuple[Level, str | None]] = []
        prefix = "" if config.view == View.grid else " "  # the word follows an arrow or a colon
        super().__init__(self._build_messages(), () if config.think else [prefix + move for move in MOVES])

    @property
    def state(self) -> Level:
        return self.level

    def _build_messages(self) -> list[Message]:
        config = self.config
        is_multi_box = len(self.level.boxes) > 1
        goal = MULTI_BOX_GOAL if is_multi_box else GOAL
        response_format = TAG_FORMAT if config.think else WORD_FORMAT
        if config.view == View.image:
            # The instructions precede the image, so they are a prefix that all prompts share.
            system = {"role": "system", "content": f"{goal} {rendering.LEGEND} {PUSH_RULE} {response_format}"}
            return [system, {"role": "user", "content": "Your move?", "images": [rendering.render_frame(self.level)]}]
        if config.view == View.grid:
            legend = f"{LEGEND} {MULTI_BOX_LEGEND}" if is_multi_box else LEGEND
            instructions = f"{goal} {legend} {PUSH_RULE} {response_format}"
            format_level = Level.format_grid
        else:
            instructions = f"{goal} {response_format}"
            format_level = Level.format_offsets
        recent_turns = self.past_turns[max(0, len(self.past_turns) - config.history) :]
        history = [f"{format_level(level)}\nYour move was: {move or 'none'}" for level, move in recent_turns]
        observation = "\n\n".join([*history, format_level(self.level)])
        if config.think or config.view == View.grid:
            return [{"role": "system", "content": instructions}, {"role": "user", "content": observation}]
        # As a prefill, the observation ends the prompt, so all tokens before it are a shared prefix.
        return [{"role": "user", "content": instructions}, {"role": "assistant", "content": f"{observation} ->"}]

    async def step(self, reply: str) -> Feedback:
        """Apply the move if it can be parsed, even if the rest of `reply` is malformed."""
        move = parse_tagged_move(reply, self.truncated) if self.config.think else parse_move(reply)
        well_formed = move and (has_reasoning(reply) or not self.config.think)
        previous_level = self.level
        self.past_turns.append((previous_level, move))
        self.level = self.level.apply_move(move) if move else self.level
        self.messages = self._build_messages()
        done = self.level.is_solved or len(self.past_turns) >= self.config.turns
        feedback = Feedback(done, self.level.compute_reward(previous_level), 0.0 if well_formed else MALFORMED_PENALTY)
        if done and self.config.view == View.image:
            feedback.notes[FRAME_NOTE] = rendering.render_frame(self.level)
        return feedback
