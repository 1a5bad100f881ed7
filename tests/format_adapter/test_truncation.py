import asyncio
from types import SimpleNamespace

import pytest

from tenfold.agents.verdicts import VerdictCache
from tenfold.episode import Episode, Grade, Turn
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.arithmetic import Arithmetic
from tenfold.tasks.base import Split
from tenfold.tasks.graders.text import AnswerKind
from tenfold_format_adapter.candidates import Candidate, Solver
from tenfold_format_adapter.formats import Format, _parse_quoted_instruction


def test_rewritten_instruction_requires_closing_quote():
    assert _parse_quoted_instruction('Solve it. Use a table." This asks for') == "Solve it. Use a table."
    with pytest.raises(ValueError, match="quotation mark"):
        _parse_quoted_instruction("Solve it. Use a ta")


@pytest.mark.parametrize(("answer", "expected"), [("7", 1), (None, 0)])
def test_abstention_scores_zero_despite_correct_grade(answer, expected):
    assert Candidate("plain", Episode(None, [], grade=Grade(score=1, reward=1)), answer, 0).gold_score == expected


def test_boxed_value_in_prefilled_reasoning_is_not_an_answer():
    async def generate_reply(messages, *_):
        return Turn(messages, r"Maybe \boxed{4}? No", "length", 8, template_prefill="<think>")

    solver = Solver(
        SimpleNamespace(generate_turn=generate_reply, is_deterministic=True),
        None,
        VerdictCache(),
        "",
        "",
        AnswerKind.number,
        0,
    )
    problem = Arithmetic().problems(Split.test)[0]
    assert asyncio.run(solver.generate_candidate(problem, Format("", "plain", ""), SamplingConfig())).answer is None
