"""The quick tests need no vLLM. The slow ones run the real engine, and skip where it is not installed."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import command
import tiny
from cluster import start_cluster
from tenfold.distributed.base import Placement, ReplicaSpec, WorkerHandle, WorkerProcess
from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.ray_runner import RayRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.launch import compose
from tenfold.modeling.weight_sync import WeightReceiver
from tenfold.sampling import vllm, vllm_weight_sync
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.vllm import VllmSampler
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import WeightedSample
from tenfold.types.sampling import Completion, SamplingParams
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import TenfoldError, WorkerLostError
from tenfold.utils.files import read_jsonl

TOLERANCE = 2e-3  # nats, in fp32
SMALL_BUCKET_BYTES = 10_001  # splits tensors, and elements too
CHOICES = ["up", "upper", "under", "down"]
END_IDS = list(range(0, 250, 10))
LONG_PROMPT = "A prompt that fills more than a block of the prefix cache. " * 5


def make_prompt(text):
    return [{"role": "user", "content": text}]


def generate_turns(sampler, sampling, count=8, choices=(), seed=0):
    async def run_session():
        async with sampler.generation_session():
            return await deterministic_batching.gather(
                sampler.generate_turn(make_prompt(LONG_PROMPT), sampling, seed + index, choices)
                for index in range(count)
            )

    return asyncio.run(run_session())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ReplicaSpec(8, 1, True)),
        ({"tensor_parallel": 4}, ReplicaSpec(2, 4, True)),
        ({"colocate": False}, ReplicaSpec(1, 1, False)),
        ({"colocate": False, "replicas": 3, "tensor_parallel": 4}, ReplicaSpec(3, 4, False)),
    ],
)
def test_plan_replicas_follows_settings(settings, expected):
    assert VllmSampler(**settings).plan_replicas(8) == expected


@pytest.mark.parametrize("key", ["tensor_parallel=0", "tensor_parallel=16", "replicas=9", "memory_share=2"])
def test_invalid_setting_is_named(key):
    with pytest.raises(TenfoldError, match=f"sampler.{key.partition('=')[0]}"):
        compose.build_experiment(
            compose.compose_config(["experiment=grpo", "scale=paper", f"sampler.{key}"])
        ).plan_replicas()


@pytest.mark.skipif(find_spec("vllm"), reason="vLLM is installed")
def test_missing_vllm_error_explains_installation(tiny_model):
    with pytest.raises(TenfoldError, match=r"pip install.*\[vllm\]"), start_sampler(tiny_model()):
        pass


class ScriptedReplica:
    """Records its calls. A request finishes after `max_tokens` calls of `advance`."""

    def __init__(self, events):
        self.events, self.requests, self.remaining, self.error = events, [], {}, None
        self.handle, self.discards_weights = WorkerHandle(self.submit), False

    def submit(self, method, *details):
        future = Future()
        if method is WorkerProcess.call:
            _, name, arguments = details
            if name == "advance":
                if self.error:
                    future.set_exception(self.error)
                else:
                    future.set_result(self.advance(*arguments))
                return future
            if name == "sleep":
                self.events.append((name,))
                future.set_result({})
                return future
            self.events.append((name, *arguments))
            if name == "wake_weights":
                future.set_result(self.discards_weights)
                return future
        elif method is WorkerProcess.run:
            self.events.append(details[0].__name__)
        else:
            self.events.append(method.__name__)
        future.set_result(None)
        return future

    def advance(self, requests):
        self.requests += requests.values()
        self.remaining |= {request_id: request.params.max_tokens for request_id, request in requests.items()}
        self.remaining = {request_id: count - 1 for request_id, count in self.remaining.items() if count}
        return {request_id: Completion([0], [0.0], "end") for request_id, count in self.remaining.items() if not count}


class ScriptedPolicy:
    train_config, version = TrainConfig(), 0


class ReceivingEngine:
    """Stands in for `VllmEngine`, and keeps the weights that it receives."""

    def __init__(self, settings):
        self.receiver, self.weights = WeightReceiver(torch.device("cpu")), {}
        self.open_weight_buffer = self.receiver.open_buffer

    def load_bucket(self, bucket):
        self.weights |= self.receiver.receive_bucket(bucket)

    def __getattr__(self, name):
        return lambda *arguments: {}


def start_scripted_sampler(model_directory, count, policy=None):
    events = []
    replicas, sampler = [ScriptedReplica(events) for _ in range(count)], VllmSampler()
    placement = Placement(
        [ScriptedReplica(events).handle],
        {"policy": [replica.handle for replica in replicas]},
    )
    sampler.start(ModelConfig(model_directory), placement, policy)
    return sampler, replicas, events


@pytest.mark.parametrize("discards_weights", [False, True])
def test_colocated_engine_sleeps_and_receives_weights_only_if_needed(tiny_model, monkeypatch, discards_weights):
    class ScriptedSync:
        def __init__(self, *arguments):
            pass

        async def send_weights(self):
            events.append("send_weights")

    monkeypatch.setattr(vllm, "WeightSync", ScriptedSync)
    policy, empty_cache = ScriptedPolicy(), "_empty_cuda_cache"
    sampler, (replica,), events = start_scripted_sampler(tiny_model(), 1, policy)
    assert events[1:] == [empty_cache, "create", ("sleep",)]
    replica.discards_weights = discards_weights
    for policy.version, is_new in [(0, False), (2, True), (2, False)]:
        events.clear()
        generate_turns(sampler, SamplingConfig(max_tokens=1))
        sync_events = ["send_weights", empty_cache] if is_new or discards_weights else []
        assert events == [empty_cache, ("wake_weights",), *sync_events, ("wake_up",), ("sleep",)]
        assert (sampler.pop_metrics()["time/weight_sync"] > 0) == bool(sync_events)


@pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")
def test_resumed_trainer_sends_its_checkpoint_weights_before_sampling(tiny_model, tmp_path, monkeypatch):
    async def run_session():
        async with sampler.generation_session():
            return sampler.engines[0].apply(lambda engine: engine.weights).result()

    monkeypatch.setattr(vllm, "require_vllm", lambda: None)
    monkeypatch.setattr(vllm, "_create_engine", ReceivingEngine)
    monkeypatch.setattr(vllm_weight_sync, "BUCKET_BYTES", SMALL_BUCKET_BYTES)
    model, config = ModelConfig(tiny_model(), Precision.fp32), TrainConfig(lr=1e-2, lora_rank=0)
    sampler = VllmSampler(colocate=False)
    with (
        LocalRunner(cpus=1, gpus=0).reserve_resources({"policy": sampler.plan_replicas(1)}) as start_workers,
        start_workers() as placement,
    ):
        trained, resumed = (TrainWorkerGroup(placement, model, config) for _ in range(2))
        trained.train_step([WeightedSample([5], [6], SamplingParams(), 1.0)], sum_weighted_logprobs)
        trained.save_checkpoint(tmp_path / "checkpoint")
        trained.export_model(tmp_path / "expected")
        sampler.start(model, placement, resumed)
        resumed.load_checkpoint(tmp_path / "checkpoint")
        received = asyncio.run(run_session())
    torch.testing.assert_close(received, load_file(tmp_path / "expected/model.safetensors"), atol=0, rtol=0)


def test_group_is_routed_to_one_replica_without_blocking_episodes(tiny_model):
    sampler, replicas, _ = start_scripted_sampler(tiny_model(), 2)
    finished = []

    async def run_episode(problem, tokens):
        messages = make_prompt(f"Problem {problem}")
        for _ in range(3):
            await sampler.generate_turn(messages, SamplingConfig(max_tokens=tokens), 0)
            messages = [*messages, {"role": "assistant", "content": str(tokens)}, *make_prompt("Again")]
        finished.append((tokens, min(len(replica.requests) for replica in replicas)))

    async def run_session():
        async with sampler.generation_session():
            await deterministic_batching.gather(
                run_episode(problem, tokens) for problem in range(4) for tokens in (50, 1)
            )

    asyncio.run(run_session())
    first, second = ({request.routing_key for request in replica.requests} for replica in replicas)
    assert len(first) == len(second) == 2 and not first & second
    # The short episodes finished all three turns while the long ones were in their first.
    assert finished[:4] == [(1, 2 * 3 + 2)] * 4


def test_lost_replica_fails_its_requests(tiny_model):
    sampler, (replica,), _ = start_scripted_sampler(tiny_model(), 1)
    replica.error = WorkerLostError("gone")
    with pytest.raises(WorkerLostError):
        generate_turns(sampler, SamplingConfig())


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    """A model with a head size that vLLM supports, many end tokens, and sampling defaults that would show."""
    if not find_spec("vllm"):
        pytest.skip("vLLM is not installed")
    model_directory = tiny.save_model(tmp_path_factory.mktemp("model"), head_dim=32)
    defaults = {"do_sample": True, "top_k": 2, "temperature": 0.1, "repetition_penalty": 3.0, "max_new_tokens": 2}
    Path(model_directory, "generation_config.json").write_text(json.dumps(defaults | {"eos_token_id": END_IDS}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        yield model_directory


@contextmanager
def start_sampler(name, train_config=None):
    model, sampler = ModelConfig(str(name), Precision.fp32, context=512), VllmSampler(memory_share=0.2)
    with (
        LocalRunner().reserve_resources({"policy": sampler.plan_replicas(1)}) as start_workers,
        start_workers() as placement,
    ):
        policy = train_config and TrainWorkerGroup(placement, model, train_config)
        sampler.start(model, placement, policy)
        yield sampler, policy


def compute_max_error(turns, logprobs):
    errors = [np.abs(turn.rollout_logprobs - expected).max() for turn, expected in zip(turns, logprobs, strict=True)]
    return max(errors)


def compute_trainer_error(turns, policy):
    return compute_max_error(
        turns, [scores.logprobs for scores in policy.compute_logprobs([turn.sample for turn in turns])]
    )


@torch.no_grad()
def compute_stock_error(turns, model):
    return compute_max_error(turns, [tiny.compute_stock_logprobs(model, turn.sample)[0].numpy() for turn in turns])


@pytest.mark.slow
class TestSampling:
    @pytest.fixture(scope="class")
    def sampler(self, model_directory):
        with start_sampler(model_directory) as (sampler, _):
            yield sampler

    @pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.5])
    @pytest.mark.parametrize("choices", [(), CHOICES])
    def test_logprobs_ignore_checkpoint_sampling_defaults(self, sampler, model_directory, temperature, choices):
        turns = generate_turns(sampler, SamplingConfig(temperature, min_tokens=3, max_tokens=12), 24, choices)
        assert compute_stock_error(turns, tiny.load_stock_model(model_directory)) < TOLERANCE
        if choices:
            assert {turn.text for turn in turns} <= set(CHOICES)
        assert (len({turn.text for turn in turns}) > 1) == bool(temperature)

    def test_choice_probs_match_stock_model(self, sampler, model_directory):
        async def run_session():
            async with sampler.generation_session():
                return await sampler.get_choice_probs(make_prompt(LONG_PROMPT), [" Yes", " No", " Maybe"])

        ids = torch.tensor(
            [sampler.renderer.encode_prompt(make_prompt(LONG_PROMPT)) + sampler.renderer.tokenizer.encode(" ")]
        )
        logits = tiny.load_stock_model(model_directory)(ids).logits[0, -1, sampler.renderer.tokenizer.encode("YNM")]
        assert asyncio.run(run_session()) == pytest.approx(logits.softmax(0).tolist(), abs=TOLERANCE)

    def test_each_end_token_ends_completion_after_min_tokens(self, sampler):
        turns = generate_turns(sampler, SamplingConfig(min_tokens=4, max_tokens=10), 32)
        for turn in turns:
            *body, last = turn.sample.response
            assert len(body) >= 4 and not set(body) & set(END_IDS)
            assert turn.stop == ("end" if last in END_IDS else "length")
        assert len({turn.sample.response[-1] for turn in turns if turn.stop == "end"}) > 2
        assert {turn.tokens for turn in turns if turn.stop == "length"} == {10}

    def test_seed_fixes_completion_in_any_batch(self, sampler):
        together = [
            turn.sample.response for turn in generate_turns(sampler, SamplingConfig(min_tokens=8, max_tokens=8))
        ]
        assert len(set(map(tuple, together))) == 8
        assert (
            generate_turns(sampler, SamplingConfig(min_tokens=8, max_tokens=8), 1, seed=5)[0].sample.response
            == together[5]
        )

    @pytest.mark.parametrize("truncation", [{"top_k": 1}, {"top_p": 1e-4}])
    def test_top_k_and_top_p_reach_engine(self, sampler, truncation):
        (greedy,) = generate_turns(sampler, SamplingConfig(0, max_tokens=6), 1)
        assert {turn.text for turn in generate_turns(sampler, SamplingConfig(max_tokens=6, **truncation))} == {
            greedy.text
        }

    def test_completion_stops_at_context_length(self, sampler):
        (turn,) = generate_turns(sampler, SamplingConfig(min_tokens=600, max_tokens=600), 1)
        assert (len(turn.sample.prompt) + turn.tokens, turn.stop) == (512, "length")


def assert_logprobs_follow_updates(sampler, policy, model_directory, sampling):
    """Return the turns of the last session."""

    async def run_session():  # each prompt has its own routing key, so every replica samples
        async with sampler.generation_session():
            return await deterministic_batching.gather(
                sampler.generate_turn(make_prompt(f"{LONG_PROMPT}{index}"), sampling, index) for index in range(4)
            )

    base, turns = tiny.load_stock_model(model_directory), generate_turns(sampler, sampling)
    assert compute_stock_error(turns, base) < TOLERANCE
    for _ in range(2):
        samples = [WeightedSample(turn.sample.prompt, turn.sample.response, turn.sample.params, -1.0) for turn in turns]
        policy.train_step(samples, sum_weighted_logprobs)
        assert compute_trainer_error(asyncio.run(run_session()), policy) < TOLERANCE
        turns = generate_turns(sampler, sampling)  # this session has no new weights
        assert compute_trainer_error(turns, policy) < TOLERANCE
        assert compute_stock_error(turns, base) > 100 * TOLERANCE
    return turns


def check_cluster_updates(address, model_directory, rank, settings):
    vllm_weight_sync.BUCKET_BYTES = SMALL_BUCKET_BYTES
    model = ModelConfig(model_directory, Precision.fp32, context=512)
    sampler, runner = VllmSampler(memory_share=0.1, **settings), RayRunner(workers=2, cpus=1, gpus=0, address=address)
    with runner.reserve_resources({"policy": sampler.plan_replicas(2)}) as start_workers, start_workers() as placement:
        policy = TrainWorkerGroup(placement, model, TrainConfig(lr=0.01, lora_rank=rank))
        sampler.start(model, placement, policy)
        assert_logprobs_follow_updates(sampler, policy, model_directory, SamplingConfig(0.8, max_tokens=8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "settings"),
    [
        pytest.param(0, {"colocate": False, "replicas": 2}, id="full-broadcast"),
        pytest.param(4, {"colocate": False, "tensor_parallel": 2}, id="lora-broadcast"),
        pytest.param(0, {"tensor_parallel": 2}, id="full-shared"),
    ],
)
def test_sharded_trainer_updates_engines_on_two_nodes(model_directory, rank, settings):
    """The check runs in a new process, because one that has joined a cluster cannot start a private Ray."""
    with start_cluster() as cluster:
        for _ in range(2):
            cluster.add_node(cpus=2)
        arguments = (cluster.address, model_directory, rank, settings)
        script = (
            f"import runpy, sys; sys.path.append({str(Path(tiny.__file__).parent)!r}); "
            f"runpy.run_path({__file__!r})['check_cluster_updates']{arguments!r}"
        )
        subprocess.run([sys.executable, "-c", script], env=os.environ | cluster.environment, check=True, timeout=1200)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 4])
def test_engine_matches_trainer_after_each_update(model_directory, tmp_path, monkeypatch, rank):
    monkeypatch.setattr(vllm_weight_sync, "BUCKET_BYTES", SMALL_BUCKET_BYTES)
    sampling = SamplingConfig(0.8, max_tokens=8)
    with start_sampler(model_directory, TrainConfig(lr=0.01, lora_rank=rank)) as (sampler, policy):
        turns = assert_logprobs_follow_updates(sampler, policy, model_directory, sampling)
        policy.export_model(tmp_path / "final")
    if not rank:
        sampler.renderer.tokenizer.save_pretrained(tmp_path / "final")
    with start_sampler(tmp_path / "final") as (sampler, _):
        assert (
            compute_max_error(generate_turns(sampler, sampling), [turn.rollout_logprobs for turn in turns]) < TOLERANCE
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "train.lora_rank=4 sampler.colocate=false",
        "train.lora_rank=0 runner.workers=2",
        "train.lora_rank=0 runner.workers=2 sampler.tensor_parallel=2",
    ],
)
def test_command_trains_on_loopback_only(model_directory, tmp_path, overrides):
    run_dir = tmp_path / "run"
    arguments = command.make_tiny_oprl_overrides(
        model_directory, run_dir, "sampler=vllm", "train.steps=3", "train.lr=0.01", *overrides.split()
    )
    with command.Command(arguments) as running:
        running.wait_for(lambda: (run_dir / "checkpoints").exists(), seconds=600)
        process_ids = {process.pid for process in running.list_processes()}
        listening = [
            item.laddr.ip for item in psutil.net_connections() if item.status == "LISTEN" and item.pid in process_ids
        ]
        running.finish()
        running.assert_no_processes_remain()
    assert listening and set(listening) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    steps = command.read_metrics(run_dir)[1:]
    assert len(steps) == 3 and steps[0]["train/grad_norm"] > 0
    assert max(row["train/sampler_gap_p99"] for row in steps) < TOLERANCE


@pytest.mark.slow
def test_command_trains_asynchronously_on_separate_devices(model_directory, tmp_path):
    run_dir, weight_directories = tmp_path / "run", set()

    def record_weight_directories():
        for directory, _, file_names in os.walk(run_dir):
            if any(name.endswith(".safetensors") for name in file_names):
                weight_directories.add(Path(directory).relative_to(run_dir).parts[0])
        return (run_dir / "summary.json").exists()

    overrides = "sampler=vllm sampler.colocate=false train.max_staleness=1 train.lora_rank=0 train.steps=4 eval.every=0"
    with command.Command(command.make_tiny_oprl_overrides(model_directory, run_dir, *overrides.split())) as running:
        running.wait_for(record_weight_directories, seconds=900)
        running.finish()
        running.assert_no_processes_remain()
    steps = [row for row in read_jsonl(run_dir / "metrics.jsonl") if row["step"]]
    assert len(steps) == 4 and steps[0]["train/grad_norm"] > 0
    assert [row["time/weight_sync"] > 0 for row in steps] == [False, True, True, True]
    assert max(row["train/staleness_max"] for row in steps) == 1
    assert "checkpoints" in weight_directories and weight_directories <= {"checkpoints", "final", ".final.partial"}


@pytest.mark.slow
def test_vision_model_matches_trainer_after_update(model_directory):
    from PIL import Image

    from tenfold.types import images

    async def run_session():
        async with sampler.generation_session():
            return await deterministic_batching.gather(
                sampler.generate_turn(messages, SamplingConfig(max_tokens=4), 0) for messages in prompts
            )

    encoded_images = [images.encode_image(Image.new("RGB", (96, 96), colour)) for colour in ("red", "blue")]
    prompts = [[{"role": "user", "content": "Which colour is it?", "images": [image]}] for image in encoded_images]
    train_config = TrainConfig(lr=1e-3, lora_rank=4)
    with start_sampler("HuggingFaceTB/SmolVLM-256M-Instruct", train_config) as (sampler, policy):
        before = asyncio.run(run_session())
        assert abs(before[0].rollout_logprobs.sum() - before[1].rollout_logprobs.sum()) > 10 * TOLERANCE
        samples = [WeightedSample(**vars(turn.sample), weight=1.0) for turn in before]
        assert (
            compute_max_error(
                before, [scores.logprobs for scores in policy.train_step(samples, sum_weighted_logprobs).scores]
            )
            < 10 * TOLERANCE
        )
        assert compute_max_error(before, [scores.logprobs for scores in policy.compute_logprobs(samples)]) > 0.2
        after = asyncio.run(run_session())
        assert compute_trainer_error(after, policy) < 10 * TOLERANCE
