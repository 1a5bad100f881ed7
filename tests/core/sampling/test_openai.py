import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from email.utils import formatdate

import pytest

import command
import tiny
from endpoint import HANG, ErrorResponse, MockEndpoint, make_completion_response
from tenfold.agents.judge import Criterion, Judge
from tenfold.distributed.base import Placement
from tenfold.launch import compose
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.openai import OpenAISampler
from tenfold.types.model import ModelConfig
from tenfold.utils.errors import OutageError, RequestRejectedError, TenfoldError
from tenfold.utils.files import read_jsonl

MESSAGES = [{"role": "user", "content": "Hello"}]


def sample_turns(url, count=1, sampling=None, messages=MESSAGES, **settings):
    sampler = OpenAISampler(url, **{"backoff_seconds": 0.001} | settings)
    sampler.start(ModelConfig("their/model"), Placement([]), None)

    async def generate_turns():
        async with sampler.generation_session():
            return await asyncio.gather(
                *(sampler.generate_turn(messages, sampling or SamplingConfig(), seed) for seed in range(count))
            )

    return asyncio.run(generate_turns()), sampler.get_usage()


def test_transient_failures_are_retried_and_counted():
    failures = [
        429,
        500,
        503,
        HANG,
        make_completion_response(""),
        make_completion_response(None, tokens=0),
        {"choices": []},
        {},
        b"<html>",
        b"null",
    ]
    with MockEndpoint.from_responses(*failures, make_completion_response("Hi")) as endpoint:
        (turn,), usage = sample_turns(endpoint.url, retries=len(failures), timeout_seconds=1)
    assert (turn.text, turn.stop, turn.tokens, turn.sample) == ("Hi", "end", 3, None)
    assert usage == {"requests": 11, "retries": 10, "prompt_tokens": 30, "completion_tokens": 6}


@pytest.fixture
def delays(monkeypatch):
    delays, sleep = [], asyncio.sleep

    async def record_delay(seconds):
        if seconds:
            delays.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_delay)
    return delays


def test_retry_after_accepts_milliseconds_fractions_and_dates(delays):
    date = formatdate(time.time() + 40, usegmt=True)
    headers = [{"retry-after-ms": "1500", "Retry-After": "2"}, {"Retry-After": "2.5"}, {"Retry-After": date}]
    with MockEndpoint.from_responses(
        *((429, header) for header in headers), make_completion_response("Hi")
    ) as endpoint:
        sample_turns(endpoint.url)
    assert delays == [1.5, 2.5, pytest.approx(35, abs=5)]


def test_backoff_doubles_and_respects_retry_after(delays):
    responses = [
        500,
        500,
        500,
        (429, {"Retry-After": "30"}),
        (429, {"Retry-After": "9999"}),
        make_completion_response("Hi"),
    ]
    with MockEndpoint.from_responses(*responses) as endpoint:
        sample_turns(endpoint.url, backoff_seconds=1)
    assert delays[:3] == pytest.approx([1, 2, 4], rel=0.25)
    assert delays[3:] == [30, 60]


@pytest.mark.parametrize(
    ("answer", "reason"), [(500, "status 500"), (make_completion_response("", tokens=0), "an empty reply")]
)
def test_exhausted_retries_raise(answer, reason):
    with (
        MockEndpoint.from_responses(answer) as endpoint,
        pytest.raises(TenfoldError, match=f"failed 3 times.*{reason}"),
    ):
        sample_turns(endpoint.url, retries=2)
    assert len(endpoint.requests) == 3


def test_connection_failure_names_base_url():
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))  # bound, but not listening
        with pytest.raises(TenfoldError, match=r"Check sampler\.base_url"):
            sample_turns(f"http://127.0.0.1:{closed_socket.getsockname()[1]}/v1", retries=1)


@pytest.mark.parametrize(("reason", "stop", "requests"), [("length", "length", 1), ("stop", "end", 3)])
def test_empty_completion_with_generated_tokens_is_accepted(reason, stop, requests):
    with MockEndpoint.from_responses(make_completion_response("", reason, tokens=1)) as endpoint:
        (turn,), usage = sample_turns(endpoint.url, retries=2)
    assert (turn.text, turn.stop, usage["requests"]) == ("", stop, requests)


@pytest.mark.parametrize(("status", "advice"), [(401, "OTHER_KEY"), (404, "model.name")])
def test_client_error_is_not_retried_and_redacts_key(status, advice, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "made-up-for-this-test")
    with MockEndpoint.from_responses(status) as endpoint, pytest.raises(TenfoldError, match=advice) as raised:
        sample_turns(endpoint.url, key_variable="OTHER_KEY")
    assert len(endpoint.requests) == 1
    assert endpoint.keys == {"Bearer made-up-for-this-test"}
    assert "made-up" not in str(raised.value)


PREFILLED = [*MESSAGES, {"role": "assistant", "content": "<think>"}]


def create_response(text, message_fields=(), **choice_fields):
    body = make_completion_response(text)
    body["choices"][0] |= choice_fields
    body["choices"][0]["message"].update(message_fields)
    return body


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (create_response("a</think>42", stop_reason=None), "<think>a</think>42"),
        (create_response("maybe 42", stop_reason=None), "<think>maybe 42"),
        (create_response("42", {"reasoning": "a"}, stop_reason=None), "<think>a</think>42"),
        (create_response("42"), "<think></think>42"),
        (create_response("<think>a</think>42"), "<think>a</think>42"),
        (create_response("maybe 42", finish_reason="length"), "<think>maybe 42"),
    ],
    ids=["vllm", "vllm_unclosed", "vllm_reasoning_parser", "ignored", "echoed", "truncated"],
)
def test_prefill_is_continued(response, expected):
    with MockEndpoint.from_responses(response) as endpoint:
        (turn,), _ = sample_turns(endpoint.url, messages=PREFILLED)
    (request,) = endpoint.requests
    assert (request["continue_final_message"], request["add_generation_prompt"], turn.reply) == (True, False, expected)


def test_parameters_that_the_endpoint_rejects_are_dropped_once():
    def respond(request):
        if "add_generation_prompt" in request:
            return ErrorResponse(400, {"message": "Unknown parameter: 'add_generation_prompt'."})
        for name in sorted(request.keys() & {"temperature", "top_p", "max_tokens"}):
            return ErrorResponse(400, {"message": f"Unsupported parameter: '{name}'.", "param": name})
        return make_completion_response("42")

    with MockEndpoint(respond) as endpoint:
        turns, usage = sample_turns(endpoint.url, count=2, messages=PREFILLED, concurrency=1, retries=0)
    assert ([turn.reply for turn in turns], usage["requests"]) == (["42", "42"], 4 + 2)
    expected = {"model": "their/model", "messages": MESSAGES, "seed": 1, "max_completion_tokens": 256}
    assert endpoint.requests[-1] == expected


def test_null_in_extra_body_omits_a_parameter():
    with MockEndpoint.from_responses(make_completion_response("Hi")) as endpoint:
        sample_turns(endpoint.url, extra_body={"temperature": None})
    assert "temperature" not in endpoint.requests[0]


@pytest.mark.parametrize(
    ("response", "error_type", "message"),
    [
        (make_completion_response("", "content_filter", tokens=0), RequestRejectedError, "content filter"),
        (make_completion_response("The answer is 4", "content_filter"), RequestRejectedError, "content filter"),
        (ErrorResponse(400, {"code": "content_filter"}), RequestRejectedError, "content filter"),
        (ErrorResponse(429, {"code": "insufficient_quota"}), OutageError, "no quota left"),
    ],
)
def test_permanent_rejection_is_not_retried(response, error_type, message):
    with MockEndpoint.from_responses(response) as endpoint, pytest.raises(error_type, match=message):
        sample_turns(endpoint.url)
    assert len(endpoint.requests) == 1


def test_aborted_completion_is_retried_and_a_refusal_is_the_reply():
    refusal = create_response(None, {"refusal": "I cannot.", "reasoning": "Unsafe."})
    with MockEndpoint.from_responses(make_completion_response("The answer is 4", "abort"), refusal) as endpoint:
        (turn,), usage = sample_turns(endpoint.url)
    assert (turn.text, turn.notes, usage["requests"]) == ("I cannot.", {"reasoning": "Unsafe."}, 2)


@pytest.mark.parametrize(
    "blocked", [make_completion_response("", "content_filter", tokens=0), create_response(None, {"refusal": "No."})]
)
def test_blocked_entry_gets_no_verdict_and_the_judge_continues(blocked):
    def respond(request):
        return blocked if "forbidden" in str(request) else make_completion_response('{"reasons": "", "score": 1}')

    async def rate_entries():
        async with judge.sampler.generation_session():
            return [await judge.rate("", entry, Criterion("Good?")) for entry in ("first", "forbidden", "third")]

    with MockEndpoint(respond) as endpoint:
        judge = Judge("remote", endpoint.url)
        judge.sampler = judge.create_sampler()
        judge.sampler.start(judge.create_model_config(), Placement([]), None)
        assert asyncio.run(rate_entries()) == [1, None, 1]
    assert sum("forbidden" in str(request) for request in endpoint.requests) == 1


def test_concurrency_is_bounded():
    with MockEndpoint(lambda request: make_completion_response(str(request["seed"])), delay=0.1) as endpoint:
        turns, _ = sample_turns(endpoint.url, count=12, concurrency=4)
    assert [turn.text for turn in turns] == list(map(str, range(12)))
    assert 1 < endpoint.max_active_count <= 4


def test_request_contains_sampling_parameters():
    with MockEndpoint.from_responses(make_completion_response("Hi")) as endpoint:
        sample_turns(endpoint.url)
        settings = {"model": "a/b/c", "length_parameter": "max_completion_tokens", "extra_body": {"min_p": 0}}
        sample_turns(
            endpoint.url, sampling=SamplingConfig(0.5, top_p=0.9, top_k=7, min_tokens=2, max_tokens=9), **settings
        )
    plain, full = endpoint.requests
    common_fields = {"messages": MESSAGES, "seed": 0}
    assert plain == common_fields | {"model": "their/model", "temperature": 1, "top_p": 1, "max_tokens": 256}
    extended = {"top_k": 7, "min_tokens": 2, "max_completion_tokens": 9, "min_p": 0}
    assert full == common_fields | {"model": "a/b/c", "temperature": 0.5, "top_p": 0.9} | extended


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("experiment=eval", "need a value: sampler.base_url"),
        ("experiment=eval sampler.base_url=127.0.0.1", "sampler.base_url must start"),
        ("experiment=eval sampler.base_url=http://127.0.0.1 sampler.key_variable=sk-123", "not the key itself"),
        ("experiment=grpo sampler.base_url=http://127.0.0.1", "takes no new weights"),
    ],
)
def test_invalid_config_is_rejected(overrides, message):
    with pytest.raises(TenfoldError, match=message):
        compose.build_experiment(compose.compose_config(["sampler=openai", *overrides.split()]))


@pytest.mark.slow
def test_evaluation_runs_against_vllm_server(tmp_path):
    pytest.importorskip("vllm")
    model = tiny.save_model(tmp_path / "model", head_dim=32)
    path = tmp_path / "server.log"
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    serve = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", "--served-model-name=tiny"]
    serve += ["--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--dtype=float32", "--generation-config=vllm"]
    environment = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with path.open("w") as log:
        server = subprocess.Popen(serve, env=os.environ | environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 400
        while "startup complete" not in path.read_text():
            assert server.poll() is None and time.monotonic() < deadline, path.read_text()
            time.sleep(0.5)
        arguments = ["experiment=eval", "scale=smoke", "runner=local", "logger=none", f"run_dir={tmp_path / 'run'}"]
        arguments += ["sampler=openai", f"sampler.base_url=http://127.0.0.1:{port}/v1", "model.name=tiny"]
        command.run([*arguments, "eval.samples=2", "sampling.min_tokens=16"])
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(60)
        server.kill()
    summary = command.read_summary(tmp_path / "run")
    assert summary["usage"]["completion_tokens"] == summary["cost"]["tokens"] == 4 * 2 * 16
    turns = [row["turns"][0] for row in read_jsonl(tmp_path / "run/samples.jsonl")]
    assert {turn["stop"] for turn in turns} == {"length"}
    assert len({turn["response"] for turn in turns}) == 8


def test_tools_and_calls_use_the_api_format():
    tool, function = {"name": "add"}, {"name": "add", "arguments": '{"x": 1}'}
    messages = [
        {"role": "user", "content": "Add", "tools": [tool]},
        {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"x": 1}}}]},
        {"role": "tool", "content": "2"},
    ]
    response, requests = make_completion_response(None), []
    response["choices"][0]["message"]["tool_calls"] = [{"id": "a", "type": "function", "function": function}]
    with MockEndpoint(lambda request: requests.append(request) or response) as endpoint:
        (turn,), _ = sample_turns(endpoint.url, messages=messages)
    question, call, result = requests[0]["messages"]
    assert requests[0]["tools"] == [{"type": "function", "function": tool}] and "tools" not in question
    assert call["tool_calls"] == [{"id": result["tool_call_id"], "type": "function", "function": function}]
    assert turn.text == '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
