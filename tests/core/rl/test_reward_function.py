import asyncio
import json
import math
import re
import sys
from textwrap import dedent
from types import SimpleNamespace

import pytest

from tenfold.episode import Batch, Episode, Grade, Problem, Turn
from tenfold.rl.reward import Reward
from tenfold.rl.reward_function import CompletionFormat
from tenfold.tasks.base import Split
from tenfold.tasks.qa import QuestionTask
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams
from tenfold.utils.errors import TenfoldError
from tenfold.utils.event_loop import run_coroutine

ROWS = [{"question": "One?", "answer": "007", "level": 1}, {"question": "Two?", "answer": "3.10"}]
REPLIES = ["007", "3.1"]
KEEPS_ARGUMENTS = """
    def reward(**arguments):
        reward.arguments = arguments
        return [0] * len(arguments["prompts"])
"""


@pytest.fixture
def grade(tmp_path, monkeypatch):
    """Grades a reply to each row at step 3 of 10, and returns the episodes and the stage."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def grade(source, rows=ROWS, system=None, step=3, step_count=10, **settings):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        (tmp_path / "mine.py").write_text(dedent(source or "").lstrip())
        task = QuestionTask(str(tmp_path / "rows.json"), system=system)
        stage = Reward(**{"path": source and str(tmp_path / "mine.py")} | settings)
        stage.prepare(task.problems(Split.all), step_count)
        episodes = [
            Episode(
                problem,
                [
                    Turn(
                        task.environment(problem).messages,
                        reply,
                        "end",
                        2,
                        TrainingSample([5], [6, 0], SamplingParams()),
                    )
                ],
            )
            for problem, reply in zip(task.problems(Split.all), REPLIES, strict=False)
        ]
        run_coroutine(stage(Batch(step, [episodes])))
        rewards = [episode.grade and episode.grade.reward for episode in episodes]
        arguments = getattr(stage.functions[0].function, "arguments", None) if stage.functions else None
        return SimpleNamespace(episodes=episodes, rewards=rewards, arguments=arguments)

    return grade


def test_task_grades_without_reward_path(grade):
    assert grade(None).rewards == [1, 0]


def test_function_receives_trl_arguments(grade):
    given = grade(KEEPS_ARGUMENTS).arguments
    state = given.pop("trainer_state")
    assert (state.global_step, state.max_steps) == (2, 10)
    assert callable(given.pop("log_metric")) and callable(given.pop("log_extra"))
    assert given == {
        "prompts": ["One?", "Two?"],
        "completions": REPLIES,
        "completion_ids": [[6, 0], [6, 0]],
        "question": ["One?", "Two?"],
        "answer": ["007", "3.10"],
        "level": [1, None],
    }


@pytest.mark.parametrize(
    ("chat_question", "settings", "chat_form"),
    [
        (True, {}, True),
        (True, {"form": CompletionFormat.text}, False),
        (False, {"form": CompletionFormat.chat}, True),
        (False, {"system": "Be brief."}, False),
    ],
)
def test_form_follows_the_question_unless_it_is_set(grade, chat_question, settings, chat_form):
    messages = [{"role": "user", "content": "Hi"}]
    given = grade(KEEPS_ARGUMENTS, [{"prompt": messages if chat_question else "Hi"}], **settings).arguments
    expected = ([messages], [[{"role": "assistant", "content": "007"}]]) if chat_form else (["Hi"], ["007"])
    assert (given["prompts"], given["completions"]) == expected
    assert "prompt" not in given


def test_function_cannot_change_the_episodes(grade):
    source = """
        def reward(prompts, completion_ids, **kwargs):
            prompts[0][0]["content"] = "changed"
            completion_ids[0].clear()
            return [0, 0]
    """
    turn = grade(source, form=CompletionFormat.chat).episodes[0].turns[0]
    assert (turn.messages[0]["content"], turn.sample.response) == ("One?", [6, 0])


SEVERAL = """
    import asyncio

    def exact(completions, answer, **kwargs):
        return [completion == expected for completion, expected in zip(completions, answer)]

    async def by_level(level, **kwargs):
        await asyncio.sleep(0)
        return level

    def not_a_number(**kwargs):
        return [0.5, float("nan")]
"""


def test_several_functions_are_weighted_summed_and_logged(grade):
    result = grade(SEVERAL, name=["exact", "by_level"], weights=[2, 0.25])
    assert result.rewards == [2.25, 0]
    metrics = [{"rewards/exact": 1, "rewards/by_level": 1}, {"rewards/exact": 0}]
    assert [episode.metrics for episode in result.episodes] == metrics


def test_none_from_every_function_is_no_score(grade):
    assert grade(SEVERAL, name=["by_level", "not_a_number"]).rewards == [1.5, None]


@pytest.mark.parametrize(
    "source",
    [
        "import numpy\ndef reward(**kwargs): return numpy.array([1, 2])",
        "import functools\nreward = functools.partial(lambda n, **kwargs: [1, n], 2)",
        "class Mine:\n async def __call__(self, **kwargs): return [1, 2]\nreward = Mine()",
        "import asyncio\ndef reward(**kwargs): return asyncio.run(asyncio.sleep(0, [1, 2]))",
        "from beside_the_reward import reward",
        "import dataclasses\n@dataclasses.dataclass\nclass Two:\n n: 'int' = 2\ndef reward(**_): return 1, Two().n",
    ],
    ids=["array", "partial", "object", "own event loop", "imported", "dataclass"],
)
def test_accepts_every_trl_callable(grade, tmp_path, source):
    (tmp_path / "beside_the_reward.py").write_text("def reward(**kwargs): return [1, 2]")
    assert grade(source, name="reward").rewards == [1, 2]


def test_function_can_time_itself_out_with_an_alarm(grade):
    source = """
        import signal, time

        def reward(**kwargs):
            old = signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                time.sleep(5)
            except ZeroDivisionError:
                return [None, 1]
            finally:
                signal.signal(signal.SIGALRM, old)
    """
    assert grade(source).rewards == [None, 1]


def test_logged_metrics_are_averaged_and_extras_go_beside_the_turn(grade):
    source = """
        def reward(log_metric, log_extra, **kwargs):
            log_metric("parsed", 1)
            log_metric("parsed", 0)
            log_extra("found", [7, None])
            return [0, 0]
    """
    logged = [(episode.metrics["parsed"], episode.turns[0].notes["found"]) for episode in grade(source).episodes]
    assert logged == [(0.5, "7"), (0.5, "None")]


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def f(**_): return [1, 1]", {"weights": [math.nan]}, "not finite"),
        ("def f(:", {}, "importing .* raised SyntaxError"),
        ("import sys\nsys.exit(0)", {}, "SystemExit.*line 2"),
        (SEVERAL, {}, r"Set reward\.name .*'exact', 'by_level'"),
        (SEVERAL, {"name": "exakt"}, "has no 'exakt'. It has .*'exact'"),
        (SEVERAL, {"name": 5}, "has no '5'"),
        (SEVERAL, {"name": "exact", "weights": [1, 2]}, "reward.weights"),
        (SEVERAL, {"path": "missing.py"}, "there is no file missing.py"),
        (None, {"name": "exact"}, "needs reward.path"),
    ],
)
def test_invalid_reward_config_names_its_cause(grade, source, settings, message):
    with pytest.raises(TenfoldError, match=message):
        grade(source, **settings)


@pytest.mark.parametrize("bad", [Grade(0, math.nan), Grade(math.inf, 0)])
def test_task_grade_must_be_finite(bad):
    task = SimpleNamespace(grade=lambda episode: asyncio.sleep(0, bad))
    stage = Reward()
    stage.prepare([], 1)
    episode = Episode(Problem("7", None, task))
    asyncio.run(stage.grade([episode], 0))
    assert (episode.grade, episode.metrics) == (None, {"reward_error": 1})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(**_):\n  return 1 / 0", r"f failed with ZeroDivisionError.*line 2 of .*mine\.py"),
        ("def f(**_): raise SystemExit(0)", "f failed with SystemExit"),
        ("def f(completions, **_): completions[0][0]['content']", "reward.form=chat"),
        ("def f(solution, **_): ...", "'solution'.*arguments are question, answer, level"),
        ("def f(**_): return 1.0", "a number or None for each completion"),
        ("def f(**_): return [1]", "1 values for 2 completions"),
        ("def f(prompts, **_): return [float('inf')] * len(prompts)", "not finite"),
        ("import asyncio\nasync def f(**_): raise asyncio.CancelledError", "CancelledError"),
    ],
)
def test_failed_call_leaves_episodes_unscored_with_the_cause(grade, source, message):
    result = grade(source)
    assert result.rewards == [None, None]
    assert re.search(message, result.episodes[0].turns[0].notes["error"])


def test_failed_function_gives_no_partial_sum(grade):
    source = """
        def constant(prompts, **kwargs): return [1] * len(prompts)
        def inverse(level, **kwargs): return [1 / value for value in level]
    """
    assert grade(source, name=["constant", "inverse"]).rewards == [2, None]


def test_progress_is_defined_without_training(grade):
    source = "def f(trainer_state, **_): return [1 - trainer_state.global_step / trainer_state.max_steps] * 2"
    assert grade(source, step=1, step_count=0).rewards == [1, 1]


VERL_ROWS = [
    {"data_source": "codes", "prompt": "Q?", "reward_model": {"ground_truth": answer}, "extra_info": {"weight": 3}}
    for answer in ("007", "3.10")
]


@pytest.mark.parametrize(
    "source",
    [
        "def f(data_source, solution_str, ground_truth, extra_info=None):\n"
        "  return (data_source == 'codes' and solution_str == ground_truth) * extra_info['weight']",
        "def helper(): ...\nasync def compute_score(solution_str, ground_truth, method='strict'):\n"
        "  return {'score': 3 * (solution_str == ground_truth), 'pred': solution_str}",
        "def f(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "  return [3 * (text == expected) for text, expected in zip(solution_strs, ground_truths)]",
    ],
    ids=["plain", "async_dict_default_name", "batch"],
)
def test_verl_signatures(grade, source):
    assert grade(source, VERL_ROWS).rewards == [3, 0]


def test_verl_function_reads_an_answer_column_and_logs_extra_numbers(grade):
    source = "def f(solution_str, ground_truth, **_): return {'score': 2, 'acc': solution_str == ground_truth}"
    assert [episode.metrics["rewards/f/acc"] for episode in grade(source).episodes] == [1, 0]
