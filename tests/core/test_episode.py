import json

from tenfold.episode import Episode, Grade, Problem, Turn


def make_assistant_message(role, content):
    return {"role": role, "content": content}


SYSTEM, FIRST, SECOND = (
    make_assistant_message("system", "Rules"),
    make_assistant_message("user", "1"),
    make_assistant_message("user", "2"),
)


def get_shown_messages(*prompts):
    episode = Episode(Problem("0", None, None), [Turn(messages, "go", "end", 1) for messages in prompts])
    return [turn["shown"] for turn in episode.to_transcript()["turns"]]


def test_growing_conversation_shows_each_message_once():
    assert get_shown_messages([SYSTEM, FIRST], [SYSTEM, FIRST, make_assistant_message("assistant", "go"), SECOND]) == [
        [SYSTEM, FIRST],
        [SECOND],
    ]


def test_rewritten_history_is_shown_from_where_it_differs():
    rewritten = [make_assistant_message("assistant", "a summary"), SECOND]
    assert get_shown_messages([SYSTEM, FIRST], [SYSTEM, FIRST, *rewritten])[1] == rewritten
    assert get_shown_messages([SYSTEM, FIRST], [SYSTEM, SECOND])[1] == [SECOND]


def test_observation_that_repeats_is_still_shown():
    assert get_shown_messages([SYSTEM, FIRST], [SYSTEM, FIRST])[1] == [FIRST]


def test_transcript_is_json_and_distinguishes_unscored_from_zero():
    turn = Turn([FIRST], "go", "length", 3, reward=1.0, shaping=-0.25, advantage=2.0, notes={"step reward": 0.5})
    episode = Episode(Problem("7", None, None), [turn], metrics={"no_answer": 1})
    expected_turn = {
        "response": "go",
        "stop": "length",
        "tokens": 3,
        "reward": 0.75,
        "advantage": 2,
        "notes": turn.notes,
    }
    expected = {"problem": "7", "metrics": {"no_answer": 1}, "turns": [{"shown": [FIRST]} | expected_turn]}
    assert json.loads(json.dumps(episode.to_transcript())) == expected | {"score": None, "reward": None}
    episode.grade = Grade(0, -0.5)
    assert episode.to_transcript() == expected | {"score": 0, "reward": -0.5}


def test_prompt_is_unaffected_by_a_later_edit_of_the_history():
    messages = [{"role": "user", "content": "Before"}]
    prompt = Problem("0", None, None).build_prompt(messages)
    messages[0]["content"] = "After"
    assert prompt == [{"role": "user", "content": "Before"}]
