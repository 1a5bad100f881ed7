import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from tenfold.tasks.graders.text import AnswerKind, extract_final_answer, infer_kind
from tenfold_format_adapter.candidates import Candidate, mark_equal_answers
from tenfold_format_adapter.selection import RatedAnswer, compute_objective, find_vote_winner, select_formats

GRID = [
    list(map(RatedAnswer, answers, [0.9, 0.8, 0.7, last], strict=True))
    for answers, last in (("ABBA", 0.2), ("XXZX", 0.1), ("PPQP", 0.3))
]


def test_objective_and_selection_match_worked_example():
    assert [compute_objective(GRID, range(count)) for count in (1, 2, 3, 4)] == approx(
        [0.1, -0.016667, -0.133333, 0.016667], abs=1e-6
    )
    assert select_formats(GRID) == [0, 1, 2] and select_formats(GRID, disagreement=False) == [0]
    assert [row[find_vote_winner(row, [0, 1, 2])].answer for row in GRID] == ["B", "X", "P"]


def test_single_question_selection_matches_worked_example():
    row = list(map(RatedAnswer, [18, 18, 20, 20, 20], [0.9, 0.8, 0.6, 0.5, 0.3], strict=True))
    assert [compute_objective([row], indices) for indices in ([0, 1], [0, 2], [0, 2, 3], [0, 2, 4])] == approx(
        [0.15, -0.25, 0, 0.066667], abs=1e-6
    )
    assert (
        select_formats([row]),
        row[find_vote_winner(row, [0, 2])].answer,
        row[find_vote_winner(row, range(5))].answer,
    ) == ([0, 2], 18, 20)


cells = st.builds(RatedAnswer, st.sampled_from("ABC"), st.integers(1, 10).map(lambda rating: rating / 10))


@given(st.lists(cells, min_size=1, max_size=7))
def test_single_question_selection_equals_best_of_m(row):
    assert row[find_vote_winner(row, select_formats([row]))].score == max(cell.score for cell in row)


def test_abstention_neither_votes_nor_disagrees():
    row = [RatedAnswer("A", 0.1), RatedAnswer(None, 0), RatedAnswer(None, 0)]
    assert (find_vote_winner(row, [0, 1, 2]), find_vote_winner(row, [1, 2]), select_formats([row])) == (0, None, [0])
    assert compute_objective([row], [0, 1]) == approx(0.95)


def test_mathematically_equal_answers_share_class():
    replies = [
        r"\boxed{0.5}",
        "So 1/2",
        r"\boxed{\frac{1}{2}}",
        "The answer is 1,000.",
        "१००० है",
        "No idea",
        r"\boxed{2}",
        r"\boxed{Paris}",
        "Answer: paris.",
    ]
    candidates = [Candidate("", None, extract_final_answer(reply), 0) for reply in replies]
    asyncio.run(mark_equal_answers(candidates))
    assert [candidate.answer_class for candidate in candidates] == [0, 0, 0, 1, 1, None, 2, 3, 3]


def test_text_answers_are_normalized_and_kind_is_inferred():
    replies = ["Apollo 11", "The answer is Apollo 11.", r"\boxed{\text{Apollo 11.}}"]
    assert {extract_final_answer(reply, infer_kind(["Paris", "Gemini 4", "7"])) for reply in replies} == {"apollo 11"}
    assert [infer_kind(answers) for answers in (["B", "c"], ["#### -5", r"\frac12"], [])] == [
        "letter",
        "number",
        "number",
    ]


@pytest.mark.parametrize(
    ("reply", "letter"), [(r"Of the 4, \boxed{b}", "B"), ("The answer is (C).", "C"), ("A or B", None)]
)
def test_letter_answers_are_extracted(reply, letter):
    assert extract_final_answer(reply, AnswerKind.letter) == letter
