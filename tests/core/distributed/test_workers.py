"""Compares a model sharded over real Ray actors with one `TrainWorker` in this process."""

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import tiny
from tenfold.distributed.base import gather_results
from tenfold.distributed.ray_runner import RayRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.inference.factory import create_engine
from tenfold.sampling.chat import ChatRenderer
from tenfold.trainer.worker import TrainWorker
from tenfold.types import images
from tenfold.types.model import LinearHeadConfig, ModelConfig, Precision
from tenfold.types.samples import WeightedSample
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils.machine import count_usable_cpus

pytestmark = pytest.mark.skipif(count_usable_cpus() < 2, reason="needs two cores")


@pytest.mark.slow
def test_single_worker_uses_all_assigned_cores():
    """This test must run first, because the `placement` fixture holds Ray until the module ends."""
    with RayRunner(cpus=2, gpus=0).reserve_resources({}) as start_workers, start_workers() as placement:
        assert placement.workers[0].run(lambda: torch.get_num_threads()).result() == 2


@pytest.fixture(scope="module")
def placement():
    with RayRunner(workers=2, cpus=1, gpus=0).reserve_resources({}) as start_workers, start_workers() as placement:
        yield placement


def create_samples(seed, count=12):
    return [
        WeightedSample(**vars(sample), weight=np.sin(index + 1))
        for index, sample in enumerate(tiny.create_random_samples(seed, count))
    ]


def export_weights(trainer, directory):
    trainer.export_model(directory)
    return load_file(next(directory.glob("*.safetensors")))


def assert_same_weights(actual, expected, learning_rate):
    # Adam moves a weight by about the learning rate even where its gradient is only rounding noise.
    assert actual.keys() == expected.keys()
    errors = torch.cat([(actual[name] - expected[name]).abs().flatten() for name in actual])
    assert errors.quantile(0.99) < learning_rate / 100


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"lora_rank": 0}),
        ("qwen2", {"lora_rank": 4, "gradient_checkpointing": True}),
        ("gpt2", {"lora_rank": 0, "gradient_checkpointing": True}),
        ("gemma2", {"lora_rank": 4}),
    ],
)
def test_two_workers_match_one(placement, tiny_model, tmp_path, architecture, settings):
    model, train_config = (
        ModelConfig(tiny_model(architecture), Precision.fp32),
        TrainConfig(lr=1e-3, micro_tokens=60, **settings),
    )
    worker, group = TrainWorker(model, train_config), TrainWorkerGroup(placement, model, train_config)
    requests = [
        Request(sample.prompt, SamplingParams(max_tokens=5), seed) for seed, sample in enumerate(create_samples(5, 3))
    ]
    local, engines = (
        create_engine(worker.model),
        [rank.derive(getattr, "model").derive(create_engine) for rank in group.ranks],
    )
    for batch in (
        create_samples(0),
        create_samples(1, count=1),
        create_samples(2),
    ):  # with one sample, a rank gets no data
        expected, actual = (
            worker.train_step(batch, sum_weighted_logprobs),
            group.train_step(batch, sum_weighted_logprobs),
        )
        assert (actual.loss, actual.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=1e-3)
        np.testing.assert_allclose(
            np.hstack(group.compute_logprobs(batch)), np.hstack(worker.compute_logprobs(batch)), atol=2e-3
        )

        # Only one rank samples, so this would hang if sampling needed the other.
        local.wake_up()
        gather_results(engine.call(lambda engine: engine.wake_up) for engine in engines)
        sampled = engines[1].call(lambda engine: engine.generate, requests).result(60)
        assert [completion.ids for completion in sampled] == [completion.ids for completion in local.generate(requests)]
        local.sleep()
        gather_results(engine.call(lambda engine: engine.sleep) for engine in engines)
    assert_same_weights(
        export_weights(group, tmp_path / "two"), export_weights(worker, tmp_path / "one"), train_config.lr
    )


@pytest.mark.parametrize("lora_rank", [0, 3])
def test_checkpoint_resumes_with_different_worker_count(placement, tiny_model, tmp_path, lora_rank):
    model, train_config = ModelConfig(tiny_model(), Precision.fp32), TrainConfig(lr=1e-3, lora_rank=lora_rank)
    group, worker, restored_group = (
        TrainWorkerGroup(placement, model, train_config),
        TrainWorker(model, train_config),
        TrainWorkerGroup(placement, model, train_config),
    )
    group.train_step(create_samples(0), sum_weighted_logprobs)
    group.save_checkpoint(tmp_path / "of_two")
    worker.load_checkpoint(tmp_path / "of_two")
    worker.save_checkpoint(tmp_path / "of_one")
    restored_group.load_checkpoint(tmp_path / "of_one")
    torch.testing.assert_close(
        export_weights(worker, tmp_path / "a"), export_weights(group, tmp_path / "b"), atol=0, rtol=0
    )
    for step in (worker.train_step, group.train_step, restored_group.train_step):
        step(create_samples(1), sum_weighted_logprobs)
    expected = export_weights(group, tmp_path / "c")
    assert_same_weights(export_weights(worker, tmp_path / "d"), expected, train_config.lr)
    torch.testing.assert_close(export_weights(restored_group, tmp_path / "e"), expected, atol=0, rtol=0)

    files = [load_file(file) for file in (tmp_path / "of_two").iterdir()]
    parameter_counts = [
        sum(tensor.numel() for name, tensor in file.items() if name.startswith("weight.")) for file in files
    ]
    assert len(parameter_counts) == 2 and max(parameter_counts) < 0.6 * sum(parameter_counts)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_sharded_bf16_stays_close_to_one_worker(placement, tiny_model, lora_rank):
    model, train_config = ModelConfig(tiny_model(), Precision.bf16), TrainConfig(lr=1e-3, lora_rank=lora_rank)
    worker, group = TrainWorker(model, train_config), TrainWorkerGroup(placement, model, train_config)
    for seed in range(2):
        expected, actual = (
            worker.train_step(create_samples(seed), sum_weighted_logprobs),
            group.train_step(create_samples(seed), sum_weighted_logprobs),
        )
        assert actual.grad_norm == pytest.approx(expected.grad_norm, rel=0.05)
        np.testing.assert_allclose(np.hstack(actual.scores), np.hstack(expected.scores), atol=0.2)


def test_cores_are_divided_among_workers(placement):
    assert gather_results(handle.run(lambda: torch.get_num_threads()) for handle in placement.workers) == [1, 1]


def assert_same_steps(placement, model, batch, objective, tmp_path, rank):
    train_config = TrainConfig(lr=1e-3, lora_rank=rank)
    worker, group = TrainWorker(model, train_config), TrainWorkerGroup(placement, model, train_config)
    for minibatch in (batch, batch[:1], batch):
        expected, actual = worker.train_step(minibatch, objective), group.train_step(minibatch, objective)
        assert (actual.loss, actual.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), rel=2e-3)
    worker.export_model(tmp_path / "one"), group.export_model(tmp_path / "two")
    assert_same_weights(
        *(
            {k: v for file in (tmp_path / name).glob("*.safetensors") for k, v in load_file(file).items()}
            for name in ("two", "one")
        ),
        train_config.lr,
    )


@pytest.mark.parametrize(("model_type", "rank"), [("idefics3", 4), ("qwen2_5_vl", 0)])
def test_two_workers_match_one_on_images(placement, tmp_path, model_type, rank):
    model = ModelConfig(tiny.save_vision_model(tmp_path / "model", model_type), Precision.fp32)
    encoded_images, renderer = (
        [images.encode_image(Image.new("RGB", (56, 56), colour)) for colour in ("red", "blue", "green")],
        ChatRenderer(model),
    )
    prompts = [
        renderer.encode_prompt([{"role": "user", "content": "?", "images": [image]}]) for image in encoded_images
    ]
    batch = [
        WeightedSample(ids, [9, 8], SamplingParams(), 1.0, images=(image,))
        for ids, image in zip(prompts, encoded_images, strict=True)
    ]
    assert_same_steps(placement, model, batch, sum_weighted_logprobs, tmp_path, rank)


@pytest.mark.parametrize("rank", [0, 4])
def test_two_workers_match_one_with_linear_head(placement, tiny_model, tmp_path, rank):
    def compute_loss(samples, outputs, states):
        return (outputs - 1).square().sum()

    model = LinearHeadConfig(tiny_model("qwen2"), Precision.fp32, rows=(7, None))
    assert_same_steps(placement, model, create_samples(0), compute_loss, tmp_path, rank)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize(
    ("options", "added_count"),
    [({}, 2), ({"modules_to_save": ["embed_tokens"]}, 0), ({"trainable_token_indices": [34]}, 0)],
)
def test_two_workers_load_an_adapter_that_replaces_base_weights(placement, tiny_model, tmp_path, options, added_count):
    tiny.save_adapter(tiny_model(), tmp_path / "adapter", options, added_count)
    model = ModelConfig(str(tmp_path / "adapter"), Precision.fp32)
    assert_same_steps(placement, model, create_samples(0), sum_weighted_logprobs, tmp_path, rank=2)
