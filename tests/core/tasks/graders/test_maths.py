import asyncio
import time

import pytest

from tenfold.episode import Batch, Episode, Turn
from tenfold.tasks.graders.maths import verify_answer
from tenfold.tasks.qa import Grader, QuestionTask

POWER_TOWER = r"\boxed{9^{9^{9^9}}}"


@pytest.mark.parametrize(
    ("reply", "answer", "verdict"),
    [
        (r"So $\boxed{0.5}$, as 3 checks show.", r"\frac{1}{2}", "right"),
        (r"\boxed{-\dfrac12}", r"\frac{1}{2}", "wrong"),
        (r"\boxed{(x+1)^2}", "$x^2+2 x+1$", "right"),
        (r"\boxed{2\sqrt2}", r"\sqrt{8}", "right"),
        (r"\boxed{25}", "025", "right"),
        (r"\boxed{70}", "70.0", "right"),
        (r"\boxed{2125}", "Add them.\n#### 2,125", "right"),
        ("She has 1,200 left.\n#### 1,200", "1200", "right"),
        ("That leaves him with -3.", "-3", "right"),
        ("That leaves him with -3.", "3", "wrong"),
        (r"\boxed{4.5 \times 10^{33}}", "4.5e33", "right"),
        (r"\boxed{840} and \boxed{69}", "$69$,$840$", "right"),
        (r"\boxed{69840}", "$69$,$840$", "wrong"),
        (r"\boxed{1} or \boxed{2}", "2", "wrong"),
        (r"First \boxed{1}. No, that was a slip: \boxed{2}", "2", "right"),
        (r"\boxed{(2, 1)}", "(1, 2)", "wrong"),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", "right"),
        (r"<answer>\frac{6}{4}</answer>", "1.5", "right"),
        (r"<think>\boxed{2}</think>\boxed{3}", "2", "wrong"),
        (r"<think>It is \boxed{2}", "2", "no_answer"),
        (r"\boxed{60\%}", "#### 60", "right"),
        (r"\boxed{8.0\%}", r"$8 \%$", "right"),
        ("<answer>The answer is 18 dollars.</answer>", "18", "right"),
        ("#### 18 eggs", "18", "right"),
        (r"\boxed {**18**}", "18", "right"),
        (r"\boxed{1\,000}", "1000", "right"),
        (r"\boxed{\textbf{(073)}}", "73", "right"),
        (r"\boxed{9.9 \times 10^{-19}}", "4.5e-19", "wrong"),
        (r"\boxed{45 \times 10^{-20}}", "4.5e-19", "right"),
        (r"\boxed{}", "2", "no_answer"),
        ("I cannot say.", "2", "no_answer"),
    ],
)
def test_verify_answer_returns_expected_verdict(reply, answer, verdict):
    assert asyncio.run(verify_answer(reply, answer, 20)) == verdict


def test_reply_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for reply in (code, f"The answer is {code}", rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}}}"):
        assert asyncio.run(verify_answer(reply, "2", 20)) != "right"
    assert not list(tmp_path.iterdir())


def test_timeout_does_not_affect_concurrent_comparisons():
    async def verify_concurrently():
        return await asyncio.gather(
            *(verify_answer(reply, "1", 0.5) for reply in [POWER_TOWER, *[r"\boxed{3-2}"] * 20])
        )

    asyncio.run(verify_concurrently())  # starts the processes
    start_time = time.monotonic()
    assert asyncio.run(verify_concurrently()) == ["timeout", *["right"] * 20]
    assert time.monotonic() - start_time < 20


def test_timeout_caused_by_the_reply_is_a_wrong_answer(tmp_path):
    (tmp_path / "one.csv").write_text("question,answer\nq,1\n")
    task = QuestionTask(str(tmp_path / "one.csv"), grader=Grader.maths, grader_seconds=0.5)
    episodes = [
        Episode(task.problems("all")[0], [Turn([], text, "end", 1)]) for text in (POWER_TOWER, "It is 2.", "It is 1.")
    ]
    for episode in episodes:
        episode.grade = asyncio.run(task.grade(episode))
    assert [
        (episode.grade.score, episode.metrics["grader_timeout"], episode.metrics["no_answer"]) for episode in episodes
    ] == [
        (0, 1, 0),
        (0, 0, 0),
        (1, 0, 0),
    ]
    assert Batch(1, [episodes]).graded_groups == [episodes] and episodes[0].reward == 0


def test_timeout_caused_by_gold_answer_returns_bad_gold():
    assert asyncio.run(verify_answer(r"\boxed{2}", POWER_TOWER, 0.2)) == "bad_gold"


@pytest.mark.parametrize("grader", Grader)
def test_task_passes_truncation_to_its_grader(tmp_path, grader):
    (tmp_path / "one.csv").write_text("question,answer\nq,1\n")
    task = QuestionTask(str(tmp_path / "one.csv"), grader=grader)
    episodes = [Episode(task.problems("all")[0], [Turn([], "Then 1", stop, 1)]) for stop in ("end", "length")]
    assert [asyncio.run(task.grade(episode)).reward for episode in episodes] == [1, 0]
