import asyncio
import json
import re
import time

import pytest

from benchmarks import DATA, needs_data
from tenfold.episode import Episode, Turn
from tenfold.tasks.arithmetic import Arithmetic
from tenfold.tasks.base import Split
from tenfold.tasks.qa import QuestionTask
from tenfold.utils.errors import TenfoldError

SPLITS = [Split.train, Split.validation, Split.test]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.fixture
def write_file(tmp_path):
    def write_rows(rows, name="rows.jsonl"):
        (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return str(tmp_path / name)

    return write_rows


def make_numbered_rows(count, template="Question {}"):
    return [{"question": template.format(index), "answer": index} for index in range(count)]


def list_questions(task, split):
    return [problem.data.question for problem in task.problems(split)]


def get_first_prompt(task):
    return task.environment(task.problems(Split.all)[0]).messages


def require_gradable(task):
    for split in SPLITS:
        for problem in task.problems(split):
            task.require_gradable(problem)


async def grade_reply(problem, reply):
    episode = Episode(problem, [Turn([], reply, "end", 1)])
    return (await problem.task.grade(episode)).score, episode.metrics["no_answer"]


def test_prompt_is_built_from_text_or_messages(write_file):
    as_cell = json.dumps(CHAT).replace('"', '""')
    assert get_first_prompt(QuestionTask(write_file([{"question": "Hi"}]))) == CHAT[1:]
    assert get_first_prompt(QuestionTask(write_file([{"question": "Hi"}]), system="Be brief.")) == CHAT
    assert get_first_prompt(QuestionTask(write_file([{"prompt": CHAT}]), system="Other")) == CHAT
    assert get_first_prompt(QuestionTask(write_file(f'Question,Answer\n"{as_cell}",1', "a.csv"))) == CHAT
    assert get_first_prompt(QuestionTask(write_file([{"question": "No", "text": "Hi"}]), question="text")) == CHAT[1:]


def test_system_message_is_not_duplicated(write_file):
    task = QuestionTask(write_file([{"question": CHAT[1:]}]), system="Be brief.")
    assert get_first_prompt(task) == get_first_prompt(task) == CHAT


@pytest.mark.parametrize(
    ("answer", "reply", "expected"),
    [
        ('"007"', "007", (1, 0)),
        ('"007"', "7", (0, 0)),
        ("3.10", "3.10", (1, 0)),
        ("3.10", "3.1", (0, 0)),
        ("0", "It is 0.", (1, 0)),
        ("false", "False", (1, 0)),
        ('["USA", "United States"]', "the United States", (1, 0)),
        ("5", "I cannot say.", (0, 1)),
    ],
)
def test_grade_reports_score_and_no_answer_metric(write_file, answer, reply, expected):
    task = QuestionTask(write_file(f'{{"question": "q", "answer": {answer}}}'))
    require_gradable(task)
    assert asyncio.run(grade_reply(task.problems(Split.all)[0], reply)) == expected


def test_splits_partition_rows_by_configured_fractions(write_file):
    task = QuestionTask(write_file(make_numbered_rows(3000)), test_share=0.1, validation_share=0.2)
    assert [len(task.problems(split)) / 3000 for split in SPLITS] == pytest.approx([0.7, 0.2, 0.1], abs=0.025)
    assert sorted(int(problem.id) for split in SPLITS for problem in task.problems(split)) == list(range(3000))
    assert len(task.problems(Split.all)) == 3000


def test_duplicate_questions_get_same_split(write_file):
    as_chat = [
        {"question": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in make_numbered_rows(99)
    ]
    task = QuestionTask(write_file(make_numbered_rows(99) + make_numbered_rows(99, " QUESTION  {}\n") + as_chat))
    train, test = ({problem.data.answers[0] for problem in task.problems(split)} for split in (Split.train, Split.test))
    assert test and train.isdisjoint(test)


def test_split_is_stable_under_reordering_and_new_rows(write_file):
    few, more = (
        QuestionTask(write_file(make_numbered_rows(200))),
        QuestionTask(write_file(make_numbered_rows(400)[::-1], "more.jsonl")),
    )
    assert all(set(list_questions(few, split)) <= set(list_questions(more, split)) for split in SPLITS)


@pytest.mark.parametrize(("count", "sizes"), [(1, [1, 0, 0]), (2, [1, 0, 1]), (3, [1, 1, 1])])
def test_small_file_keeps_one_training_row(write_file, count, sizes):
    task = QuestionTask(write_file(make_numbered_rows(count)), validation_share=0.1)
    assert [len(task.problems(split)) for split in SPLITS] == sizes


def test_eval_path_replaces_held_out_split(write_file):
    held_out = write_file("question,answer\nOther,1\n", "held_out.csv")
    task = QuestionTask(write_file(make_numbered_rows(50)), held_out)
    assert (len(task.problems(Split.train)), list_questions(task, Split.test)) == (50, ["Other"])
    assert list_questions(QuestionTask(eval_path=held_out), Split.all) == ["Other"]
    with pytest.raises(TenfoldError, match=r"without task\.eval_path"):
        task.problems(Split.all)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " "}, "has no question"),
        ({"question": float("nan")}, "has no question"),
        ({"answer": 1}, "has no question"),
        ({"question": [{"role": "user", "content": ""}]}, "has no question"),
        ({"question": [*CHAT, {"role": "asistant", "content": "1"}]}, "unknown role 'asistant'"),
        ({"question": []}, "must be text"),
        ({"question": [{"role": "user"}]}, "must be text"),
        ({"question": {"text": "q"}}, "must be text"),
        ({"question": str(CHAT)[:-1]}, "not valid JSON"),
        ({"question": "half \ud83d"}, "surrogate"),
        ({"question": "q"}, "task.answer=NAME"),
        ({"question": "q", "answer": ""}, "task.answer=NAME"),
        ({"question": "q", "answer": float("nan")}, "task.answer=NAME"),
        ({"question": "q", "answer": {"text": "a"}}, "task.answer=NAME"),
    ],
)
@pytest.mark.parametrize("key", ["path", "eval_path"])
def test_invalid_row_error_names_row_and_file(write_file, key, row, message):
    files = {"path": write_file(make_numbered_rows(2), "good.jsonl"), key: write_file([*make_numbered_rows(1), row])}
    with pytest.raises(TenfoldError, match=rf"task\.{key}: row 2 of .*rows\.jsonl.*{message}"):
        require_gradable(QuestionTask(**files))


def test_invalid_setting_error_names_config_key(write_file):
    with pytest.raises(TenfoldError, match=r"no column 'question'.*\['text'\].*task\.question=NAME"):
        QuestionTask(write_file([{"text": "q"}])).problems(Split.train)
    with pytest.raises(TenfoldError, match=r"set task\.path"):
        QuestionTask().problems(Split.train)
    with pytest.raises(TenfoldError, match=r"task\.test_share"):
        QuestionTask(test_share=0.5, validation_share=0.5)
    with pytest.raises(TenfoldError, match=r"task\.largest"):
        Arithmetic(largest=1).problems(Split.train)


def test_arithmetic_has_correct_answers_and_no_commuted_duplicates():
    task = Arithmetic(largest=12)
    terms = [sorted(map(int, re.findall(r"\d+", question))) for question in list_questions(task, Split.all)]
    assert [problem.data.answers for problem in task.problems(Split.all)] == [[str(sum(pair))] for pair in terms]
    assert len(set(map(tuple, terms))) == len(terms) == 66


@pytest.mark.slow
def test_large_file_loads_within_time_limit(write_file):
    path = write_file("question,answer\n" + "".join(f"What is {n} plus 1?,{n + 1}\n" for n in range(100_000)), "a.csv")
    start_time, task = time.process_time(), QuestionTask(path)
    assert sum(len(task.problems(split)) for split in SPLITS) == 100_000
    assert time.process_time() - start_time < 15


@needs_data
@pytest.mark.parametrize(
    ("file", "question", "answer", "count"),
    [
        ("gsm8k/test.jsonl", "question", "answer", 990),
        ("math500/test.jsonl", "problem", "answer", 375),
        ("amc23/test.jsonl", "question", "answer", 40),
        ("svamp/SVAMP.json", "question", "answer", 1000),
        ("olympiadbench/test.jsonl", "question", "final_answer", 675),
        ("boolq/dev.jsonl", "question", "answer", 3270),
        ("cosmosqa/valid.csv", "question", "label", 2985),
        ("sst2/train.tsv", "sentence", "label", 10_000),
        ("bigcodebench_r/BigCodeBench-R.csv", "instruct_prompt", "entry_point", 76),
        ("sciq/validation.parquet", "question", "correct_answer", 1000),
        ("knights_knaves/3ppl/test.parquet", "prompt", "solution_text", 75),
    ],
)
def test_benchmark_files_load_all_rows_and_accept_gold_answers(file, question, answer, count):
    task = QuestionTask(str(DATA / file), question=question, answer=answer)
    require_gradable(task)
    assert len(task.problems(Split.all)) == count

    async def find_rejected_answers():
        replies = [
            (problem, problem.data.answers[0].rpartition("####")[2].removesuffix(".0"))
            for problem in task.problems("all")
        ]
        return [
            reply
            for problem, reply in replies[:1000]
            if await grade_reply(problem, f"\\boxed{{{reply}}} in 2 steps") != (1, 0)
        ]

    assert asyncio.run(find_rejected_answers()) == []
