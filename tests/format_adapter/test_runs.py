import json
import re

import pytest

import command
from endpoint import MockEndpoint, get_request_text, make_completion_response
from tenfold.utils.errors import TenfoldError
from tenfold.utils.files import read_jsonl

FORMAT_NAMES = ["sure", "Sure ", "odd", "mute"]


def handle_request(request):
    """Mock a model: plain reasoning is correct on even values, "sure" always, "odd" on odd values, "mute" never."""
    prompt = get_request_text(request)
    if "Are you ready?" in prompt:
        return make_completion_response('{"ready": true}')
    if "Invent" in prompt:
        return make_completion_response(
            json.dumps(
                {"formats": [{"category": "c", "name": name, "description": f"Be {name}."} for name in FORMAT_NAMES]}
            )
        )
    if "Rewrite" in prompt:
        return make_completion_response("Rewritten: " + re.search(r"<format>(\w+)", prompt)[1])
    value = int(re.search(r"Echo (\d+)", prompt)[1])
    if "<reply>" in prompt:
        return make_completion_response(
            "?" if value == 5 else json.dumps({"reasons": "", "score": 9 if f"{{{value}}}" in prompt else 6})
        )
    is_correct = "sure" in prompt or value % 2 == ("odd" in prompt)
    return make_completion_response("Hm." if "mute" in prompt else f"\\boxed{{{value if is_correct else 99}}}")


@pytest.fixture
def run_experiment(tmp_path):
    (tmp_path / "q.csv").write_text("question,answer\n" + "".join(f"Echo {n},{n}\n" for n in range(6)))

    def run_experiment(name, *overrides):
        endpoint.requests = []
        base_overrides = [
            "sampler=openai",
            f"sampler.base_url={endpoint.url}",
            "task=qa",
            f"task.path={tmp_path}/q.csv",
        ]
        judges = [
            "formats.generator.model=null",
            "formats.source=invented",
            "formats.generator.retries=2",
            "scorer.reading=json",
        ]
        summary = command.run_in_process(
            tmp_path / name, "experiment=format_adapter", *base_overrides, *judges, *overrides
        )
        return summary, endpoint.requests

    with MockEndpoint(handle_request) as endpoint:
        run_experiment.endpoint = endpoint
        yield run_experiment


def test_run_scores_methods_and_later_runs_reuse_its_outputs(run_experiment, tmp_path):
    summary, requests = run_experiment("first")
    formats = json.loads((tmp_path / "first/formats.json").read_text())
    assert [answer_format["instruction"] for answer_format in formats[1:]] == [
        "Rewritten: sure",
        "Rewritten: odd",
        "Rewritten: mute",
    ]
    assert all(
        "The answer is" in get_request_text(request) for request in requests if "Rewritten" in get_request_text(request)
    )
    methods = summary["methods"]
    assert [methods[name]["score"] for name in ("format_adapter", "single", "self_consistency", "oracle")] == [
        1,
        0.5,
        0.5,
        1,
    ]
    assert methods["format_adapter"]["against_self_consistency"]["difference"] == 0.5
    tokens = [methods[name]["tokens"] for name in ("format_adapter", "self_consistency_equal_tokens", "single")]
    assert abs(tokens[0] - tokens[1]) <= tokens[2] / 2 and methods["self_consistency"]["samples"] == 4
    assert (summary["selection"]["abstentions"], summary["selection"]["unreadable_ratings"]) == (0.25, 3)

    ablation, requests = run_experiment("second", "method=no_selection")
    assert ablation["score"] == methods["no_selection"]["score"]
    assert "caveat" not in summary and "share their answers" in command.render_report(tmp_path / "second")
    assert command.read_metrics(tmp_path / "second")[0]["eval/tokens"] == methods["no_selection"]["tokens"]
    assert not any(
        "The answer is" in get_request_text(request) or "Rewrit" in get_request_text(request) for request in requests
    )

    (tmp_path / "new.jsonl").write_text('{"question": "Echo 41"}')
    chosen = [f"formats.path={tmp_path}/first/chosen_formats.json", "select=false", f"task.path={tmp_path}/new.jsonl"]
    unlabelled, requests = run_experiment("third", *chosen)
    assert [row["answer"] for row in read_jsonl(tmp_path / "third/answers.jsonl")] == ["41"] and unlabelled[
        "score"
    ] is None
    assert (
        sum("The answer is" in get_request_text(request) for request in requests) == summary["selection"]["chosen"] < 4
    )


def test_invalid_format_list_fails_after_two_retries(run_experiment):
    run_experiment.endpoint.answer = lambda request: make_completion_response("Sure!")
    with pytest.raises(TenfoldError, match=r"formats\.generator\.model"):
        run_experiment("run")
    assert len(run_experiment.endpoint.requests) == 3


def test_smoke_run_on_local_model_reports_all_formats(tiny_model, tmp_path):
    summary = command.run_in_process(
        tmp_path / "run", "experiment=format_adapter", "scale=smoke", f"model.name={tiny_model()}"
    )
    assert len(command.read_transcripts(tmp_path / "run")) == 2 * summary["selection"]["formats"] == 12
    assert "Against self-consistency" in command.render_report(tmp_path / "run")


def test_truncated_completion_votes_only_with_stated_answer(run_experiment, tmp_path):
    def handle_request_truncated(request):
        reply = handle_request(request)["choices"][0]["message"]["content"]
        states_answer = "Echo 0" in get_request_text(request)
        return (
            make_completion_response("The answer is 0. So 4" if states_answer else "First, 4", "length")
            if "boxed{" in reply
            else handle_request(request)
        )

    run_experiment.endpoint.answer = handle_request_truncated
    run_experiment("cut")
    rows = [json.loads(line) for line in (tmp_path / "cut/answers.jsonl").read_text().splitlines()]
    assert [row["answer"] for row in rows] == ["0", *[None] * 5]
