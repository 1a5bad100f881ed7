import asyncio
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pytest import approx

import command
import tiny
from episode_builders import get_local_worker
from tenfold.distributed.local_runner import LocalRunner
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.torch import TorchSampler
from tenfold.types import images
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.samples import WeightedSample
from tenfold.types.training import TrainConfig, sum_weighted_logprobs
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import TenfoldError

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(scope="module", params=sorted(images.PROCESSOR_CLASSES))
def model_directory(request, tmp_path_factory):
    return tiny.save_vision_model(tmp_path_factory.mktemp("model"), request.param)


def create_messages(*seeds):
    """Return a prompt with noise images of different shapes, after a text that all prompts share."""
    pixels = [
        np.random.default_rng(seed).integers(0, 255, (56 + 28 * (seed // 2), 84, 3), dtype=np.uint8) for seed in seeds
    ]
    encoded_images = [images.encode_image(Image.fromarray(array)) for array in pixels]
    return [{"role": "system", "content": "Look."}, {"role": "user", "content": "<image>?", "images": encoded_images}]


@contextmanager
def sample_turns(model_directory, train_config=None):
    async def generate_turns():
        async with sampler.generation_session():
            prompts = [
                create_messages(0),
                create_messages(0),
                create_messages(1),
                create_messages(2, 0),
                create_messages(),
            ]
            return await deterministic_batching.gather(
                sampler.generate_turn(messages, SamplingConfig(min_tokens=6, max_tokens=6), seed)
                for seed, messages in enumerate(prompts)
            )

    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        model, sampler = ModelConfig(model_directory, Precision.fp32), TorchSampler()
        sampler.start(model, placement, trainer := TrainWorkerGroup(placement, model, train_config))
        yield trainer, sampler, asyncio.run(generate_turns())


def compute_stock_logprobs(model, processor, sample):
    """Run the unmodified model, which locates the image tokens and computes their positions itself."""
    ids = torch.tensor([sample.prompt + sample.response])
    pixels = [processor.preprocess(images.decode_image(image)) for image in sample.images]
    inputs = {
        name: torch.cat([tensors[name] for tensors in pixels], dim=int("image_grid_thw" not in pixels[0]))
        for name in next(iter(pixels), ())
    }
    inputs |= {"mm_token_type_ids": (ids < 0).int()} if "image_grid_thw" in inputs else {}
    model.base_model.rope_deltas = None
    logits = model(input_ids=ids.where(ids >= 0, processor.image_token_id), **inputs).logits[
        0, len(sample.prompt) - 1 : -1
    ]
    return logits.index_fill(1, torch.tensor([0]), -torch.inf).log_softmax(-1)[range(6), sample.response]


def test_sampler_trainer_and_stock_model_agree_on_images(model_directory):
    stock = transformers.AutoModelForImageTextToText.from_pretrained(model_directory)
    with sample_turns(model_directory) as (trainer, sampler, turns):
        assert get_local_worker(trainer).model.padded_fallback_reason is None
        scores = trainer.compute_logprobs([turn.sample for turn in turns])
        same_completion = [
            sampler.encode_turn(create_messages(seed), "Up.", SamplingConfig(), (), None).sample for seed in (0, 1)
        ]
        first, second = (result.logprobs for result in trainer.compute_logprobs(same_completion))
    assert len(same_completion[0].prompt) == len(same_completion[1].prompt) and np.abs(first - second).max() > 1e-3
    processor = sampler.renderer.image_processor
    for turn, result in zip(turns, scores, strict=True):
        assert result.logprobs == approx(turn.rollout_logprobs, abs=1e-4)
        if processor.image_token_id not in turn.sample.response:  # the stock model would treat it as an image token
            assert result.logprobs == approx(
                compute_stock_logprobs(stock, processor, turn.sample).detach().numpy(), abs=1e-4
            )
    collapsed = processor.collapse_placeholders(turns[3].sample.prompt, turns[3].sample.images)
    assert (
        min(collapsed) >= 0
        and processor.expand_placeholders(collapsed, turns[3].sample.images) == turns[3].sample.prompt
    )


@pytest.mark.parametrize("rank", [0, 4])
def test_exported_model_reloads_on_padded_path_with_frozen_encoder(model_directory, tmp_path, rank):
    with sample_turns(model_directory, TrainConfig(lr=1e-2, lora_rank=rank)) as (trainer, sampler, turns):
        samples = [WeightedSample(**vars(turn.sample), weight=-1.0) for turn in turns]
        before = trainer.train_step(samples, sum_weighted_logprobs).scores
        after = trainer.compute_logprobs(samples)
        assert not any("vis" in name or "connector" in name for name in get_local_worker(trainer).optimizer.masters)
        trainer.export_model(tmp_path)
        sampler.renderer.save_pretrained(tmp_path)
    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        reloaded = TrainWorkerGroup(
            placement, ModelConfig(str(tmp_path), Precision.fp32, share_prefixes=False), None
        ).compute_logprobs(samples)
    assert np.hstack(reloaded) == approx(np.hstack(after), abs=1e-4)
    assert np.hstack(after)[0].sum() > np.hstack(before)[0].sum()


VISUAL = ["experiment=oprl", "task=visual_sokoban", "scale=smoke", "train.prompts=4"]


def test_visual_sokoban_trains_with_text_only_reward_model(model_directory, tiny_model, tmp_path):
    text_only = tiny.save_model(tmp_path / "text", vocab_size=tiny.VOCAB_SIZE + len(tiny.VISION_TOKENS))
    command.run_in_process(
        tmp_path / "run",
        *VISUAL,
        f"model.name={model_directory}",
        f"advantage.model={text_only}",
        "model.precision=fp32",
    )
    step = command.read_metrics(tmp_path / "run")[1]
    assert step["train/sampler_gap"] < 1e-4 < step["prm/step_reward"]
    assert 'class="replay"' in command.render_report(tmp_path / "run")


def test_text_model_rejects_images(tiny_model, tmp_path):
    with pytest.raises(TenfoldError, match="shows images"):
        command.run_in_process(tmp_path, *VISUAL, f"model.name={tiny_model()}")
