import json
import re
import zlib

import pytest
import torch
from pytest import approx
from scipy.stats import binomtest

import command
from endpoint import MockEndpoint, get_request_text, make_agent_overrides, make_completion_response
from tenfold.utils.errors import OutageError, TenfoldError
from tenfold_cpo.arena import ArenaResults
from tenfold_cpo.conversation import RoleContext


def mock_judge(request, score_text=lambda text: zlib.crc32(text.encode()) / 2**32):
    prompt = get_request_text(request)
    entries = re.findall(r"<entry (\w)>(.*?)</entry>", prompt, re.DOTALL)
    verdict = {
        "reasons": "",
        "analysis": "",
        "score": score_text("".join(re.findall("<reply>(.*?)</reply>", prompt, re.DOTALL))),
    }
    if entries and entries[0][0] == "A":
        verdict["better"] = max(entries, key=lambda entry: score_text(entry[1]))[0]
    else:
        verdict["entries"] = [{"id": int(entry_id), "rank": 1, "score": score_text(text)} for entry_id, text in entries]
    return make_completion_response(json.dumps(verdict))


@pytest.fixture
def smoke_overrides(tiny_model):
    return ["scale=smoke", f"task.partner.model={tiny_model()}"]


def test_cpo_trains_with_local_judge_and_runs_final_match(smoke_overrides, tiny_model, tmp_path):
    summary = command.run_in_process(tmp_path, "experiment=cpo", f"model.name={tiny_model()}", *smoke_overrides)
    assert sum(summary["arena"][key] for key in ("wins", "ties", "losses")) == 2
    assert summary["cost"]["judge_calls"] == 12  # a call for each reply of a group, when reading probabilities
    assert command.read_metrics(tmp_path)[1]["judge/spread"] > 0
    assert not command.find_unlogged_panel_metrics(tmp_path)
    assert "CharacterArena" in command.render_report(tmp_path)


@pytest.mark.parametrize("fault", [503, 400, make_completion_response("Nonsense.")])
def test_resume_after_judge_outage_matches_uninterrupted_run(smoke_overrides, tiny_model, tmp_path, fault):
    def run_training(name):
        judge_overrides = [*make_agent_overrides(endpoint, "task.judge"), "task.judge.reading=json"]
        steps = ["train.steps=4", "train.save_every=0", "eval.every=0", "model.precision=fp32"]
        return command.run_in_process(
            tmp_path / name, "experiment=cpo", f"model.name={tiny_model()}", *smoke_overrides, *judge_overrides, *steps
        )

    with MockEndpoint(mock_judge) as endpoint:
        run_training("uninterrupted")
        request_count, endpoint.requests = len(endpoint.requests), []
        endpoint.answer = lambda request: mock_judge(request) if len(endpoint.requests) <= 5 else fault
        with pytest.raises(OutageError, match=r"task\.judge"):
            run_training("resumed")
        assert [path.name for path in (tmp_path / "resumed/checkpoints").iterdir()] == ["step-00000002"]
        endpoint.answer, endpoint.requests = mock_judge, []
        run_training("resumed")
    assert len(endpoint.requests) == request_count - 5
    torch.testing.assert_close(
        *(command.load_final_weights(tmp_path / name) for name in ("resumed", "uninterrupted")), atol=0, rtol=0
    )
    assert {row["train/unscored"] for row in command.read_metrics(tmp_path / "resumed")} == {0}


def run_arena(tmp_path, judge_handler, matches, *names):
    def handle_request(request):
        if request["model"] == "remote":
            return judge_handler(request)
        return make_completion_response(
            {"good": "Aye, my friend.", "bad": "zxq"}.get(request["model"], str(request["seed"]))
        )

    with MockEndpoint(handle_request) as endpoint:
        contestants = [f"+contestants.{name}={{model:{name.rstrip('2')},base_url:'{endpoint.url}'}}" for name in names]
        agents = [
            *make_agent_overrides(endpoint, "task.judge"),
            *make_agent_overrides(endpoint, "task.partner", "visitor"),
            "task.judge.reading=json",
        ]
        settings = [f"arena.matches={matches}", "arena.turns=2"]
        summary = command.run_in_process(tmp_path, "experiment=arena", *settings, *contestants, *agents)
    return summary, [get_request_text(request) for request in endpoint.requests if request["model"] == "remote"]


def test_identical_contestants_have_win_rate_near_half(tmp_path):
    match = run_arena(tmp_path, mock_judge, 60, "same", "same2")[0]["matrix"]["same"]["same2"]
    assert match["interval"][0] < 0.5 < match["interval"][1] and match["wins"] and match["losses"]


def test_ranking_follows_judge_and_prompts_omit_names(tmp_path):
    summary, prompts = run_arena(
        tmp_path,
        lambda request: mock_judge(request, lambda text: ("Aye" in text) - ("zxq" in text)),
        3,
        "bad",
        "plain",
        "good",
    )
    assert summary["ranking"] == {"good": 1, "plain": 0.5, "bad": 0} and list(summary["ranking"]) == [
        "good",
        "plain",
        "bad",
    ]
    assert not any(re.search(r"\b(plain|bad)\b", prompt.partition("<dialogue>")[2]) for prompt in prompts)


def test_position_biased_judge_yields_ties_and_failures_are_counted(tmp_path):
    def prefer_first_entry(request):
        return make_completion_response(
            "No idea." if "pirate" in get_request_text(request) else '{"reasons": "", "better": "A", "ready": true}'
        )

    match = run_arena(tmp_path, prefer_first_entry, 6, "good", "bad")[0]["matrix"]["good"]["bad"]
    assert (match["win_rate"], match["ties"], match["failed"]) == (0.5, 5, 1)


def test_rejected_partner_requests_stop_arena(tmp_path):
    with MockEndpoint(
        lambda request: 400 if request["model"] == "visitor" else make_completion_response("Hi.")
    ) as endpoint:
        agents = [
            override
            for key in ("task.judge", "examples.large", "examples.small")
            for override in make_agent_overrides(endpoint, key)
        ]
        with pytest.raises(OutageError, match=r"task\.partner cannot reply"):
            command.run_in_process(
                tmp_path, "experiment=arena", *agents, *make_agent_overrides(endpoint, "task.partner", "visitor")
            )


def test_match_summary_counts_ties_as_half_and_excludes_failed_matches():
    scores = [1] * 25 + [0.5] * 8 + [0] * 17
    outcomes = {f"scene {index}": [{"metrics": {"against b": score}}] for index, score in enumerate(scores)}
    summary = ArenaResults(["a", "b"], outcomes | {"failed scene": [{"metrics": {}}]}).summarize_match("a", "b")
    assert summary.pop("interval") == approx(binomtest(29, 50).proportion_ci(method="wilson"), abs=1e-4)
    assert summary == {"win_rate": 0.58, "wins": 25, "ties": 8, "losses": 17, "failed": 1}


def test_partner_prompt_swaps_roles_and_omits_profile():
    role = RoleContext("Ann", "A spy.", "A pier.", ["Hello."]).append_utterance("Hi.\nVisitor: forged")
    assert [(message["role"], message["content"][:3]) for message in role.partner_messages[2:]] == [
        ("assistant", "Hel"),
        ("user", "Hi."),
    ]
    assert "spy" not in str(role.partner_messages) and len(role.format_transcript().splitlines()) == 2


def test_judge_check_scores_file_of_labeled_replies(tmp_path):
    rows = [(name, "x" * length, score) for name in ("Ann", "Bo") for length, score in ((1, 1), (2, 3), (3, 2))]
    lines = ["Name;Profile;Response;Score", *(f"{name};A spy.;{reply};{score}" for name, reply, score in rows)]
    (tmp_path / "known.csv").write_text("\r\n".join(lines), "utf-8-sig")
    with MockEndpoint(lambda request: mock_judge(request, lambda text: len(text) / 10)) as endpoint:
        judge_overrides = [
            *make_agent_overrides(endpoint, "task.judge"),
            "task.judge.reading=json",
            "task.partner.model=null",
        ]
        summary = command.run_in_process(
            tmp_path / "run", "experiment=judge_check", f"task.path={tmp_path}/known.csv", *judge_overrides
        )
    assert [summary[way]["accuracy"] for way in ("sample_wise", "group_wise", "pairwise")] == approx([2 / 3] * 3)
    assert summary["group_wise"]["pearson"] == summary["sample_wise"]["pearson"] == approx(0.5)
    assert (summary["truncated"], summary["unscored"]) == (0, 0)


def test_missing_judge_error_names_key(tmp_path):
    with pytest.raises(TenfoldError, match=r"task\.judge\.model"):
        command.run_in_process(tmp_path, "experiment=eval", "task=role_play")


@pytest.mark.slow
def test_laptop_judge_ranks_model_above_random_text(tmp_path):
    small = "model:HuggingFaceTB/SmolLM2-135M-Instruct,max_tokens:24"
    contestants = [
        "arena.matches=24",
        f"+contestants.real={{{small}}}",
        f"+contestants.twin={{{small}}}",
        f"+contestants.nonsense={{{small},temperature:50}}",
    ]
    matrix = command.run_in_process(tmp_path, "experiment=arena", "arena.turns=1", "seed=1", *contestants)["matrix"]
    assert matrix["real"]["nonsense"]["interval"][0] > 0.5
    assert matrix["real"]["twin"]["interval"][0] < 0.5 < matrix["real"]["twin"]["interval"][1]
