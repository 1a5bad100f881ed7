import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tenfold.tasks.graders.text import match_answer

CORRECT = [
    ("42", "42"),
    ("6 * 7 = 42.", "42"),
    ("It is **42**!", "42"),
    ("So...42", "42"),
    ("答案是42。", "42"),
    ("It costs $1,234.", "1234"),
    ("1234", "1,234"),
    ("x = -5", "-5"),
    ("It is \N{MINUS SIGN}5", "-5"),
    ("a loss of -$5", "-5"),
    ("$18.00", "18"),
    ("27", "27.0"),
    ("about .5", "0.5"),
    ("It is 3/4", "3/4"),
    ("agent 007", "007"),
    ("Python 3.10", "3.10"),
    ("The answer is 42. I checked it 3 times.", "42"),
    ("The answer is 40 + 2 = 42.", "42"),
    ("**Answer:** 42\n\nThat took 3 steps.", "42"),
    ("The answer is simple. 6 * 7 = 42", "42"),
    ("#### 42\nThat took 3 steps.", "42"),
    ("#### Step 1\nAdd them: 42", "42"),
    ("42", "6 * 7 = <<6*7=42>>42\n#### 42"),
    (r"\boxed{41}, no: \boxed{42} in 3 steps", "42"),
    (r"\boxed{x = 42}", "42"),
    (r"\boxed{\$1{,}000}", "1000"),
    (r"\boxed{42 \text{ apples}}", "42"),
    (r"\boxed{30^\circ}", "30"),
    (r"\boxed{\frac{1}{2}}", r"So it is $\boxed{\frac{1}{2}}$."),
    (r"\boxed{\{1\}}", r"\{1\}"),
    (r"\boxed{\text{Paris}}", "paris"),
    ("<answer>\n42\n</answer> and not 43 <answer>", "42"),
    ("<answer>(B)</answer>", "B"),
    (r"<think>\boxed{41}</think>42", "42"),
    ("NA", "NA"),
    ("The capital is  NEW\nYork.", "New York"),
    ("The answer is Paris. It lies on the Seine.", "Paris"),
    ("The answer is St. Louis.", "St. Louis"),
    ("I pick (B)", "B"),
    ("cafe\N{COMBINING ACUTE ACCENT}", "café"),
    ("!", "!"),
]
WRONG = [
    ("142", "42"),
    ("-42", "42"),
    ("42", "-42"),
    ("4.2", "2"),
    ("1/2", "2"),
    ("1,042", "42"),
    ("7", "007"),
    ("3.1", "3.10"),
    ("100", "1"),
    ("42 or 43", "42"),
    ("The answer is 41. Some say 42.", "42"),
    (r"\boxed{41} 42", "42"),
    (r"\boxed{1 or 2}", "2"),
    (r"\boxed{\frac{1}{2}}", "2"),
    (r"\boxed{\sqrt{2}}", "2"),
    (r"\boxed{2\pi}", "2"),
    (r"\boxed{x^2}", "2"),
    ("<answer>London or Paris</answer>", "Paris"),
    ("That is not true.", "true"),
    ("2.5%", "5%"),
    ("C", "C#"),
]
NO_ANSWER = [
    ("untrue", "true"),
    ("", "42"),
    (" \n", "Paris"),
    ("Well, I think, no.", "42"),
    ("H2", "2"),
    (r"\boxed{} 42", "42"),
]


@pytest.mark.parametrize(
    ("reply", "answer", "verdict"),
    [(*case, verdict) for cases, verdict in [(CORRECT, True), (WRONG, False), (NO_ANSWER, None)] for case in cases],
)
def test_match_answer_returns_expected_verdict(reply, answer, verdict):
    assert match_answer(reply, answer) is verdict


@given(st.integers(-(10**9), 10**9), st.sampled_from(["{}", "It is {:,}.", "\\boxed{{{}}} 0", "#### {:,}", "({})"]))
def test_integer_matches_only_itself(value, template):
    assert match_answer(template.format(value), str(value)) is True
    assert match_answer(template.format(value), str(value + 1)) is False
    assert match_answer(template.format(value), str(-value)) is (value == 0)


@given(st.text(min_size=1).filter(str.strip))
def test_any_answer_matches_itself(answer):
    assert match_answer(answer, answer)


@pytest.mark.parametrize(
    "piece", [" ", "\n", "1", "1,", ",111", ".", " ####", "<answer>", "\\boxed{", "{", "\\text{", "answer is ", "*"]
)
def test_long_reply_is_matched_in_linear_time(piece):
    start_time = time.process_time()
    for start in ("#### a", "answer: 1", "\\boxed{\\text{"):
        reply = start + piece * 30_000 + "\nz\nz"
        assert not match_answer(reply, "5") and not match_answer(reply, "five")
    assert time.process_time() - start_time < 1.5


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("The correct answer is B) A plant's leaves.", "B"),
        ("The answer is:\n**B** because it is warm", "B"),
        ("B. Photosynthesis", "B"),
        ("b", "B"),
        (r"\boxed{B: heat}", "B"),
        (r"\boxed{\text{Option B}}", "B"),
        ("The answer is C) Vitamin A", "C"),
        ("D) It turns into vitamin C.", "D"),
        ("A plant needs light. I would pick (C).", "C"),
        ("It is either A or B", None),
        (r"\boxed{A, B}", None),
        ("The answer is A or B.", None),
        ("A) heat\nB) light\nC) water", None),
        ("It is not B.", None),
    ],
)
def test_reply_matches_at_most_one_option(reply, letter):
    assert [option for option in "ABCD" if match_answer(reply, option)] == ([letter] if letter else [])
