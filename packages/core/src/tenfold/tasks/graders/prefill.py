"""Grades an episode so that the text of `task.prefill` cannot earn its score."""

from dataclasses import replace

from tenfold.episode import Episode, Grade
from tenfold.types.messages import THINK_END, THINK_START, get_prefill


async def grade_generated_text(episode: Episode) -> Grade | None:
    """Grade the reply with its prefill, which may open a box or a code block.

    If the prefill passes with an empty completion, the completion is graded without it.
    """
    task = episode.problem.task
    grade = await task.grade(episode)
    has_prefill = getattr(task, "prefill", None) and episode.turns and get_prefill(episode.turns[-1].messages)
    if not (has_prefill and grade and grade.score >= task.pass_threshold):
        return grade
    *earlier_turns, turn = episode.turns
    empty_turn = replace(turn, text="", stop="end", notes={})
    prefill_grade = await task.grade(replace(episode, turns=[*earlier_turns, empty_turn], metrics={**episode.metrics}))
    if not prefill_grade or prefill_grade.score < task.pass_threshold:
        return grade
    opening = THINK_START if THINK_START in empty_turn.reply.rpartition(THINK_END)[2] else ""
    generated_turn = replace(turn, messages=turn.messages[:-1], template_prefill=opening)
    return await task.grade(replace(episode, turns=[*earlier_turns, generated_turn]))
