import json
from pathlib import Path

import numpy as np
import pytest
import requests
from pytest import approx

import command
from benchmarks import DATA, needs_data
from endpoint import MockEndpoint, get_request_text, make_agent_overrides, make_completion_response
from episode_builders import create_pipeline, get_advantages
from scripted import attach_scripted_sampler, join_contents, run_scripted_episode
from tenfold.agents.judge import Judge
from tenfold.episode import Batch
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_reposearch_r1.agent import EpisodeLimits
from tenfold_reposearch_r1.demo.lookups import LookupsTask
from tenfold_reposearch_r1.task import AnswerMethod, RepoQATask

REQUESTS = Path(requests.__file__).parent
VALID_ACTION = "### Thought: Look.\n### Action:\n```bash\nlist_files_in_folder /repo\n```"
FAILING_ACTION = VALID_ACTION.replace("/repo", "/missing")


@pytest.fixture
def make_problem(tmp_path):
    (tmp_path / "q.jsonl").write_text(json.dumps({"question": "How are proxies bypassed?", "ground_truth": "GOLD"}))

    def make_problem(**settings):
        judge = attach_scripted_sampler(
            Judge(),
            lambda messages: (
                '{"reasons": "", "score": ' + join_contents(messages).split("<reply>")[1].split("<")[0] + "}"
            ),
        )
        task = RepoQATask(path=str(tmp_path / "q.jsonl"), root=str(REQUESTS), judge=judge, **settings)
        return task.problems(Split.all)[0]

    return make_problem


def test_rewards_and_advantages_match_worked_example(make_problem):
    paths = [
        (85, [VALID_ACTION] * 3),
        (70, [VALID_ACTION, "Hm.", VALID_ACTION, VALID_ACTION]),
        (70, []),
        (35, [FAILING_ACTION, VALID_ACTION]),
    ]
    group = [run_scripted_episode(make_problem(), [*steps, f"### Answer: {score}"]) for score, steps in paths]
    assert [episode.reward for episode in group] == approx([1.075, 0.84, 0.8, 0.4])
    create_pipeline().advantage(Batch(1, [group]))
    assert [get_advantages([episode])[0] for episode in group] == approx(
        [1.057540, 0.218648, 0.075857, -1.352045], abs=1e-6
    )


def test_judge_rating_maps_to_reward_bands(make_problem):
    grades = [
        run_scripted_episode(make_problem(), [f"### Answer: {score}"]).grade
        for score in (1, 20, 21, 80, 81, 100, 0, 101)
    ]
    assert [grade and grade.score for grade in grades] == [0.2, 0.2, 0.4, 0.8, 1, 1, None, None]


def test_turn_limit_shows_reminders_and_ends_without_answer(make_problem):
    problem = make_problem()
    episode = run_scripted_episode(problem, lambda _: VALID_ACTION)
    endings = [turn.messages[-1]["content"].splitlines()[-1] for turn in episode.turns[5:]]
    assert endings[1:] == ["Searches left: 3.", "Searches left: 2.", "Searches left: 1.", "Give your answer now."]
    assert endings[0].startswith("/repo/") and not problem.task.judge.sampler.prompts
    assert (episode.grade.score, episode.reward) == approx((0, 0.1))
    assert not any(text in join_contents(episode.turns[-1].messages) for text in ("GOLD", str(REQUESTS)))


@pytest.mark.parametrize(
    "reply",
    [
        VALID_ACTION + VALID_ACTION,
        VALID_ACTION.partition("\n")[2],
        VALID_ACTION.replace("/repo", "/repo\nls"),
        VALID_ACTION[:-3],
    ],
)
def test_malformed_turn_gets_negative_step_reward(make_problem, reply):
    episode = run_scripted_episode(make_problem(), [reply, "### Answer: 50"])
    assert (episode.turns[0].reward, episode.metrics["malformed"]) == (-1, 1)


def test_retrieval_baselines_add_passages_to_prompt(make_problem):
    def collect_prompts(method, replies):
        episode = run_scripted_episode(make_problem(method=method, limits=EpisodeLimits(passages=4)), replies)
        assert episode.grade.score == 0.6
        return [turn.messages[-1]["content"] for turn in episode.turns]

    assert collect_prompts(AnswerMethod.no_retrieval, ["50"]) == ["Question: How are proxies bypassed?"]
    assert "proxies" in collect_prompts(AnswerMethod.bm25, ["50"])[0].partition("Question")[0]
    assert collect_prompts(AnswerMethod.iterative, ["HTTPDigestAuth nonce", "### Answer: 50"])[1].startswith("auth.py:")


def test_data_file_cannot_select_directory_outside_root(tmp_path):
    for name in ("one", "two"):
        (tmp_path / "root" / name).mkdir(parents=True)
    rows = [
        {"question": str(n), "answer": "a", "project_root_path": f"/elsewhere/{('one', 'two')[n % 2]}/"}
        for n in range(9)
    ]
    (tmp_path / "q.json").write_text(json.dumps(rows))
    task = RepoQATask(path=str(tmp_path / "q.json"), root=str(tmp_path / "root"))
    directories = [
        {problem.data.repository.directory for problem in task.problems(split)} for split in (Split.train, Split.test)
    ]
    assert sorted(map(list, directories)) == [[tmp_path / "root/one"], [tmp_path / "root/two"]]
    with pytest.raises(TenfoldError, match="no directory"):
        RepoQATask(path=str(tmp_path / "q.json"), root=str(REQUESTS)).problems(Split.all)


def test_generated_questions_are_solvable_from_menu():
    tools = {"file": "search_keyword", "line": "search_symbol", "name": "review_file"}
    task = LookupsTask(menu=True, limits=EpisodeLimits(2, 100))
    for problem in task.problems(Split.all)[::7]:
        (search,) = [choice for choice in task.environment(problem).choices if tools[problem.benchmark] in choice]
        episode = run_scripted_episode(problem, [search, f"### Answer: {problem.data.reference}"])
        assert episode.reward == 1.05 and problem.data.reference in episode.turns[1].messages[-1]["content"]
        assert (
            run_scripted_episode(
                problem, [f"### Answer: {problem.data.reference} or 7 or zz.py or merge_setting"]
            ).grade.score
            == 0
        )


def handle_request(request):
    if "<reference>" in get_request_text(request):
        return make_completion_response('{"reasons": "", "score": 61}')
    search = VALID_ACTION.replace("list_files_in_folder /repo", "search_symbol_in_file -i 'def get(' -f /repo/api.py")
    observation = request["messages"][-1]["content"]
    return make_completion_response(
        f"### Answer: In api.py:{observation.split(':')[0]}\x1b[2J." if len(request["messages"]) > 2 else search
    )


@needs_data
def test_agent_evaluates_on_swe_qa(tmp_path):
    with MockEndpoint(handle_request) as endpoint:
        task = ["task=repo_qa", f"task.path={DATA}/swe_qa/requests.jsonl", f"task.root={REQUESTS}"]
        models = ["sampler=openai", f"sampler.base_url={endpoint.url}", *make_agent_overrides(endpoint, "task.judge")]
        summary = command.run_in_process(tmp_path, "experiment=eval", *task, *models)
    assert (summary["score"], summary["n"], summary["cost"]["judge_calls"]) == (approx(0.8), 36, 36)


def test_ask_resolves_citations_and_strips_control_characters(tmp_path):
    with MockEndpoint(handle_request) as endpoint:
        model = ["sampler=openai", f"sampler.base_url={endpoint.url}", "task.method=agent"]
        text = command.run_in_process(
            tmp_path, "experiment=ask", "question='Where is get?'", f"task.root={REQUESTS}", *model
        )["text"]
    line = 1 + np.argmax(
        [source_line.startswith("def get(") for source_line in (REQUESTS / "api.py").read_text().split("\n")]
    )
    assert f"Cited: api.py:{line}  def get(" in text and "\x1b" not in text


def test_ask_shows_a_truncated_answer(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/api.py").write_text("def get(): ...")
    with MockEndpoint(lambda _: make_completion_response("It is in api.py, where", "length")) as endpoint:
        model = ["sampler=openai", f"sampler.base_url={endpoint.url}"]
        summary = command.run_in_process(
            tmp_path / "run", "experiment=ask", "question=get", f"task.root={tmp_path}/source", *model
        )
    assert summary["text"].startswith("It is in api.py, where\n\nThe reply was truncated at sampling.max_tokens=128.")
