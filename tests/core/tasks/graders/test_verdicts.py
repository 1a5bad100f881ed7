"""Model-labelled replies on which the graders must agree with a careful reader."""

import asyncio

import pytest

from tenfold.tasks.graders.maths import verify_answer
from tenfold.tasks.graders.text import match_answer

# Each case is a reply, the gold answers that it gives, and gold answers that it does not give.
BOTH_GRADERS = [
    ("He pays 24 dollars (6 pens at $4).", ["24"], ["4", "6"]),
    ("The answer is 24 dollars for 6 pens.", ["24"], ["6"]),
    ("Answer: 6 pens * $4 = $24", ["24"], ["6", "4"]),
    ("He pays $24 because each of the 6 pens costs $4.", ["24"], ["4"]),
    ("She owns **12 hats** after 3 trips.", ["12"], ["3"]),
    ("There are 9 pets: 4 cats and 5 dogs.", ["9"], ["5"]),
    ("After adding 4, 9 remain.", ["9"], ["4"]),
    ("The price rose from 10 to 20.", ["20"], ["10"]),
    ("It is 42. I am 100% sure.", ["42"], ["100", "1"]),
    ("So he has 3 + 4 = <<3+4=7>>7 left\nA: 7", ["7"], ["4"]),
    ("The answer is 64.\nA: 66", ["66"], ["64"]),
    ("So 650 wheels - 374 wheels = 276 wheels", ["276"], ["650"]),
    ("It costs 120*.1=$12 to fill", ["12", "12 (dollars)"], ["120"]),
    ("So 2x = 240, or x = 120.", ["120"], ["240"]),
    ("The answer is negative 42.", ["-42"], ["42"]),
    ("It is 1 000 000.", ["1e6"], ["0", "1"]),
    ("**18**\n\nShe sells 9 eggs at $2.", ["18"], ["2"]),
    (r"\boxed{0.1\overline{6}}", ["1/6"], ["0.1", "0.16"]),
    (r"\boxed{7}, not \boxed{5}", ["7"], ["5"]),
    (r"\boxed{52 \text{ (base 9)}}", ["52_9"], ["52_8"]),
    ("The answer is 41, not 42.", ["41"], ["42"]),
    ("It is not 41 but 42.", ["42"], ["41"]),
    ("The answer is 1/2, or 0.5.", ["0.5"], ["2"]),
    ("The answer is twenty-one.", ["21"], ["20", "1"]),
    ("It costs two hundred and five dollars.", ["205"], ["5", "2"]),
    ("About 2.5 billion people.", ["2500000000"], ["2.5"]),
    ("It takes 7 1/2 hours.", ["7.5", "15/2"], ["1/2", "7", "2"]),
    ("It takes 7½ hours.", ["7.5"], ["7", "0.5"]),
    ("The floor is 30 m² in area.", ["30"], ["2"]),
    ("The floor has 30 cm^2.", ["30"], ["2"]),
    ("The answer is 5 km.", ["5", "5 kilometres"], ["5 miles"]),
    ("We meet at 4:30 pm.", ["4:30 PM", "4:30"], ["4:30 AM", "30", "4.5", "2:15"]),
    ("The answer is 3 x 10^8 m/s.", ["3e8", "300,000,000"], ["3", "8", "10"]),
    ("Thus \\( x = \\frac{3}{4} \\).", ["0.75"], ["3", "4"]),
    ("So the total is\n\\[\n3 + 4 = 7\n\\]", ["7"], ["4"]),
    ("She has $5 and he has $7.", ["7"], ["5"]),
    (r"\boxed{25\%}", ["25", "0.25", "25%"], ["2500", "0.25%"]),
    (r"\boxed{0.25}", ["25%"], ["25"]),
    (r"\boxed{-2 1/4}", ["-2.25"], ["-1.75"]),
    (r"\fbox{16}, though a friend got 17", ["16"], ["17"]),
    (r"So $\boxed 7$ of 9.", ["7"], ["9"]),
    (r"\boxed{101_2}", ["101_2", "101_{2}"], ["101_3", "101"]),
    (r"x = \boxed{3}, and so the total is \boxed{18}", ["18"], ["3"]),
    ("\\[\\boxed{5}\\]\n**Final Answer**\n\\[\\boxed{7}\\]", ["7"], ["5"]),
    (r"\boxed{\text{The answer is 18 eggs}}", ["18"], ["8"]),
    ("<reasoning>It may be 5.</reasoning> It is 6.", ["6"], ["5"]),
    ("The answer is (C), not B.", ["C"], ["B"]),
    ("A is wrong, so I pick D.", ["D"], ["A"]),
    ("Answer: B. Vitamin A", ["B"], ["A"]),
    ("No, it is not.", ["no"], ["yes"]),
    ("Is it false? It is true, since 2 is even.", ["true"], ["false"]),
    ("Canberra is the capital of Australia.", ["Canberra"], ["Sydney"]),
    ("The capital is Canberra. It lies inland from Sydney and the coast.", ["Canberra"], ["Sydney"]),
    ("The answer is Canberra, not Sydney.", ["Canberra"], ["Sydney"]),
    ("Sydney is the largest city, but the capital is Canberra.", ["Canberra"], ["Sydney"]),
    ("It is in West Virginia.", ["West Virginia"], ["Virginia"]),
    ('{"result": 42}', ["42"], ["4"]),
    ('{"steps": "6 times 7", "answer": "42", "confidence": 0.9}', ["42"], ["7", "0.9"]),
    ('{"answer": "Lima"}', ["Lima"], ["answer"]),
    ("42\n\nExplanation: 6 rows of 7.", ["42"], ["7"]),
    ("<answer>12.5 €</answer>", ["12.5", "12.50 €", "€12.50"], ["12 €"]),
    ("It costs 12.5.", ["12.50 €"], ["12 €"]),
    ("She needs 36 / 12 = 3 dozen eggs", ["3", "36"], ["12"]),
    ("So 12 hats * 3 = 36 hats.", ["36"], ["3", "12"]),
    ("That leaves ( 9 - 2 ) + 4 = 11 pens.", ["11"], ["4"]),
    ("Dividing by 2 gives 14 = y.", ["14"], ["2"]),
    ("She needs 5 more to reach 8 because 8 - 3 = 5.", ["5"], ["8"]),
    ("He walks 4 * 20 = 80 miles in 20 days.", ["80"], ["20"]),
    ("He buys 4 * 20 = 80 pens and sells 5 for 15 dollars.", ["15"], ["80"]),
    ("He buys 4 * 20 = 80 pens for a total of 160 dollars.", ["160"], ["80"]),
    ("It is 10^6.", ["1,000,000"], ["10", "6"]),
    (r"\boxed{4!}", ["4!"], ["4"]),
    ("The largest is Jupiter, with 95 moons.", ["Jupiter"], ["Saturn"]),
    ("**Answer:** The Pacific Ocean", ["Pacific Ocean"], ["Atlantic Ocean"]),
]
MATHS_GRADER = [
    ("The side is 2√3.", [r"2\sqrt{3}", r"\sqrt{12}"], ["2", "3"]),
    ("The answer is 3*sqrt(2)/2.", [r"\frac{3\sqrt2}{2}"], ["2", "3"]),
    (r"The answer is $\frac{\pi}{4}$, as 2 checks show.", [r"\pi/4"], ["4", "2"]),
    ("The answer is x² + 1.", ["1+x^2"], ["1", "2"]),
    ("The roots are x = 2 or x = -3.", ["2, -3"], ["2", "-3"]),
    ("The point is (3, 4).", ["(3,4)"], ["4", "(4,3)"]),
    ("The answer is $n$.", ["n"], ["m", "N"]),
    (r"\boxed{N}", ["N"], ["n"]),
    (r"\boxed{R - r}", ["-r + R"], ["r - R", "0"]),
    (r"\boxed{m/M}", [r"\frac{m}{M}"], [r"\frac{M}{m}", "1"]),
    (r"\boxed{x^2 + C}", ["x^2 + c"], ["X^2 + C"]),
    (r"\boxed{B}", ["b"], ["c"]),
    (r"\[ x = \boxed{5} \quad \text{or} \quad x = \boxed{8} \]", ["5, 8"], ["5", "8"]),
    (r"\boxed{2ab}", ["2ba"], ["2"]),
    (r"\boxed{3t}", ["3 t"], ["3"]),
    (r"\boxed{5!}", ["120"], ["5"]),
    (r"\boxed{2\sqrt{3} \text{ cm}}", [r"\sqrt{12}"], [r"2\sqrt3 \text{ km}", "2"]),
    (r"\boxed{\frac{1}{699!}}", [r"\frac{700}{700!}"], [r"\frac{1}{700!}", "0"]),
    (r"\boxed{(1, 2^{-999})}", [r"(1, \frac{1}{2^{999}})"], ["(1, 2^{-998})"]),
    (r"\boxed{e^{-800}}", [r"\frac{1}{e^{800}}"], ["e^{-801}"]),
    (r"\boxed{6.63 \times 10^{-34}}", ["6.626e-34"], ["6.67e-34"]),
    (r"\boxed{0.333333}", [r"\frac13"], ["0.333"]),
    (r"\boxed{1, 2, \dots, n}", [r"1,2,\ldots,n"], [r"1, 2, \ldots, 2n", r"2, 4, \ldots, n", "1, 2, n"]),
    (r"\boxed{1A_{16}}", ["1A_{16}"], ["1A_{12}"]),
    (r"\boxed{\text{team}}", ["Team"], [r"\text{meat}"]),
]
HEDGES = [
    "41 or 42",
    "It is 41, or maybe 42.",
    "The answer is 42 or 41.",
    "The answer is 42 (or 41).",
    "The answer is 42. Or perhaps 41.",
    "It could be 41 apples, but it might be 42.",
    "The answer is between 41 and 42.",
    "The answer is 41-42.",
    "40, 41, 42",
    "It is not 42.",
    "The answer isn't 42",
    "The answer cannot be 42.",
    "I don't think the answer is 42.",
    "42 is wrong.",
    "It is neither 41 nor 42.",
    "The answer is more than 42.",
    "The answer is at least 42.",
    '{"answer": 41} or {"answer": 42}',
    "The answer is 42 + 1.",
    "The answer is 42 times 2.",
    r"So $x \neq 42$.",
    r"\(\boxed{41}\) or \(\boxed{42}\)",
    r"$\boxed{41}$ apples, or perhaps $\boxed{42}$ apples",
    "\\[\\boxed{41}\\]\n\\[\\boxed{42}\\]",
    r"The answer is \boxed{41}. Alternatively, the answer is \boxed{42}.",
    r"\boxed{42} or 41",
    r"It is not $\boxed{42}$.",
    r"\boxed{\text{not } 42}",
    r"\boxed{42 \text{ or } 41 \text{ cm}}",
    r"\boxed{42 \text{ or more}}",
    r"\boxed{x = 41 \text{ or } x = 42}",
    r"\boxed{x > 42}",
    r"\boxed{\pm 42}",
    "<answer>41</answer> or <answer>42</answer>",
    "#### 41 or 42",
    "The answer is the square root of 42.",
    "The answer is 41 hours 42 minutes.",
    r"\boxed{41 apples and 42 pears}",
    r"\boxed{41} if n is even, otherwise \boxed{42}",
    r"\boxed{41 = 42}",
]


def is_correct(grader, reply, gold, truncated=False):
    if grader == "text":
        return bool(match_answer(reply, gold, truncated))
    return asyncio.run(verify_answer(reply, gold, 20, truncated)) == "right"


@pytest.mark.parametrize(
    ("grader", "reply", "given", "not_given"),
    [("text", *case) for case in BOTH_GRADERS] + [("maths", *case) for case in BOTH_GRADERS + MATHS_GRADER],
)
def test_reply_matches_only_its_stated_answer(grader, reply, given, not_given):
    assert [gold for gold in given + not_given if is_correct(grader, reply, gold)] == given


@pytest.mark.parametrize("grader", ["text", "maths"])
@pytest.mark.parametrize("reply", HEDGES)
def test_hedge_or_denial_is_wrong(grader, reply):
    assert not is_correct(grader, reply, "42") and not is_correct(grader, reply, "41")


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        ("The answer is Lyon or Paris.", ["Lyon", "Paris"]),
        ("It is Paris, or maybe Lyon.", ["Lyon", "Paris"]),
        ("Lyon, Nice, Paris", ["Lyon", "Nice", "Paris"]),
        ("- Lyon\n- Paris", ["Lyon", "Paris"]),
        ("I don't think it is Paris.", ["Paris"]),
        ("Paris is not the capital.", ["Paris"]),
        ("Yes or no.", ["yes", "no"]),
        ("Answer: A) heat or B) light", ["A", "B"]),
        ("The answer is A, or maybe C.", ["A", "C"]),
        ("The answer is not B.", ["B"]),
    ],
)
def test_hedge_between_words_is_wrong(reply, options):
    assert not [option for option in options if match_answer(reply, option)]


@pytest.mark.parametrize("grader", ["text", "maths"])
@pytest.mark.parametrize(
    ("reply", "gold", "expected"),
    [
        ("First, 6 * 7 = 42", "42", False),
        ("It may be Paris", "Paris", False),
        ("Consider option B", "B", False),
        ("The answer is 42", "42", False),
        ("Maybe the answer is 42. But", "42", False),
        ("#### 42", "42", False),
        (r"\boxed{42}, no: \boxed{4", "42", False),
        (r"<think>So \boxed{42}. But", "42", False),
        (r"<think>Hm.</think>Wait. <think>\boxed{42}", "42", False),
        (r"<think>Hm.</think>\boxed{42}. To check, 7", "42", True),
        ("<answer>Paris</answer> Note that", "Paris", True),
        ("#### 42\nQuestion: 3", "42", True),
        ("So the answer is 42. To check, 7", "42", True),
    ],
)
def test_truncated_reply_needs_a_complete_mark_outside_reasoning(grader, reply, gold, expected):
    assert is_correct(grader, reply, gold, truncated=True) == expected
