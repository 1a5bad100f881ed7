import json
from collections import Counter

import pytest
from pytest import approx

from benchmarks import DATA, needs_data
from scripted import attach_scripted_sampler, join_contents, run_scripted_episode
from tenfold.agents.judge import Judge
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_cpo.character_bench import CharacterBench
from tenfold_cpo.character_eval import CRITERIA, CharacterEval
from tenfold_cpo.role_play import RolePlay


def test_splits_share_no_character():
    task = RolePlay(test_share=0.25)
    train, test = ({problem.data.name for problem in task.problems(split)} for split in (Split.train, Split.test))
    assert train and test and not train & test


@needs_data
def test_character_eval_scores_first_line_on_listed_metrics():
    judge = attach_scripted_sampler(Judge(), lambda _: json.dumps({"reasons": ""} | dict.fromkeys(CRITERIA, 4)))
    problems = CharacterEval(path=str(DATA / "charactereval"), judge=judge).problems(Split.all)
    counts = [len(problem.data.columns["metrics"]) for problem in problems]
    assert (len(problems), sum(counts), counts.count(0)) == (4564, 8032, 33)
    episode = run_scripted_episode(problems[0], ["first line\nsecond line"])
    assert list(episode.metrics) == problems[0].data.columns["metrics"] and episode.grade.score == 4
    assert "<reply>first line</reply>" in join_contents(judge.sampler.prompts[0])
    assert run_scripted_episode(problems[counts.index(0)], ["?"]).grade is None


def test_character_eval_overall_score_is_mean_of_groups():
    means = dict(zip(CRITERIA, [3.753333] * 3 + [3.026] * 5 + [3.2975] * 4, strict=True))
    assert CharacterEval().compute_benchmark_metrics(means)["overall"] == approx(3.358944)
    assert "overall" not in CharacterEval().compute_benchmark_metrics({"Fluency": 3})


@needs_data
@pytest.mark.parametrize("english", [False, True])
def test_character_bench_scales_verdicts_per_dimension(english):
    judge = attach_scripted_sampler(Judge(), lambda _: '{"reasons": "", "score": 2}')
    problems = CharacterBench(path=str(DATA / "characterbench"), judge=judge, english=english).problems(Split.all)
    assert set(Counter(problem.benchmark for problem in problems).values()) == {50}
    scores = {problem.benchmark: run_scripted_episode(problem, [""]).grade.score for problem in problems[::50]}
    assert scores == {
        "attribute_consistency_human": 2.5,
        "engagement": 2,
        "human_likeness": 2.5,
        "memory_consistency": 2.5,
    }
    assert all(problem.data.columns["reference"] for problem in problems if "consistency" in problem.benchmark)


def test_character_bench_templates_are_parsed_without_execution(tmp_path):
    lines = [{"utterance": text} for text in ("Hi {dialogue}", "Yo", "Well?")]
    row = {
        "character_name": "Ann",
        "character_profile": "A spy.",
        "dialogue": lines,
        "annotation_score": 4,
        "response_messages": {},
    }
    (tmp_path / "engagement_test.json").write_text(json.dumps([row]))
    judge = attach_scripted_sampler(Judge("x"), ["3", "9", "1 or 2", "?", "3"])
    task = CharacterBench(path=str(tmp_path), templates_path=str(tmp_path), judge=judge)
    (problem,) = task.problems(Split.all)
    with pytest.raises(TenfoldError, match=r"engagement\.py"):
        task.require_gradable(problem)
    (tmp_path / "engagement.py").write_text(
        "raise SystemExit\nSP_A_Judge_Prompt = ''\nA_Judge_Prompt = '{dialogue}|{character_response}'"
    )
    assert run_scripted_episode(problem, ["Fine"]).grade.score == 3.75
    assert (
        join_contents(judge.sampler.prompts[0]).replace("\N{FULLWIDTH COLON}", ":")
        == "用户:Hi {dialogue}\nAnn:Yo\n|Ann:Fine"
    )
    assert run_scripted_episode(problem, ["Other"]).grade is None
