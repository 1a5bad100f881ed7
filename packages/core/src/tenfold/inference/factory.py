"""Creates an engine, and enables each optimisation that agrees with the padded path on this device."""

from dataclasses import replace

import torch

from tenfold.inference.base import BaseEngine
from tenfold.inference.engine import SCHEDULER_DEFAULTS, Engine
from tenfold.inference.padded_engine import PaddedEngine
from tenfold.modeling.language_model import LanguageModel
from tenfold.modeling.self_check import create_check_tokens, find_failure, require_close
from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import Request, SamplingParams

# Fields of `RunnerFeatures`, in the order in which they are tried.
CANDIDATE_FEATURES = {"cpu": [], "cuda": ["paged_attention", "compiled_layers", "cuda_graphs"]}
CHECK_PROMPT_LENGTH = 150
CHECK_NEW_TOKENS = 8
CHECK_BATCH_SIZES = (4, 128)  # the attention kernel splits the keys of a small batch
CHECKED_SAMPLES = 4


def create_engine(model: LanguageModel, max_sequences: int | None = None, cache_gb: float | None = None) -> BaseEngine:
    """With a sharded `model`, every rank must call this."""
    config = SCHEDULER_DEFAULTS[model.device.type]
    config = replace(config, max_sequences=max_sequences or config.max_sequences)
    if not model.layer_specs:
        return PaddedEngine(model, config.max_sequences)
    engine = Engine(model, config, cache_gb)
    for feature in CANDIDATE_FEATURES[model.device.type]:
        verified = engine.runner.features
        engine.runner.features = replace(verified, **{feature: True})
        if reason := find_failure(lambda: _compare_with_padded_path(engine)):
            engine.runner.features = verified
            engine.fallback_messages.append(f"Sampling does not use {feature.replace('_', ' ')}: {reason}")
            if not verified.paged_attention:
                break
    return engine


def _compare_with_padded_path(engine: Engine) -> None:
    model = engine.model
    new_tokens = min(CHECK_NEW_TOKENS, model.context_length // 2)
    length = min(CHECK_PROMPT_LENGTH, model.context_length - new_tokens)
    first = create_check_tokens(model, length, seed=0)
    branch = first[: length // 2] + create_check_tokens(model, (length + 2) // 3, seed=1)
    prompts = [first, first, branch, create_check_tokens(model, min(length, 5), seed=2)]
    params = SamplingParams(temperature=0.8, min_tokens=new_tokens, max_tokens=new_tokens, end_ids=(0,))
    try:
        engine.wake_up(block_count=len(prompts) * length + sum(CHECK_BATCH_SIZES) * (new_tokens + 1))
        for batch_size in CHECK_BATCH_SIZES:
            requests = [Request(prompts[seed % len(prompts)], params, seed) for seed in range(batch_size)]
            if batch_size > CHECKED_SAMPLES:  # the reference has no truncation, so this row only has to run
                requests[0] = replace(requests[0], params=replace(params, top_p=0.9))
            pairs = list(zip(requests, engine.generate(requests), strict=True))[-CHECKED_SAMPLES:]
            samples = [TrainingSample(request.prompt, completion.ids, params) for request, completion in pairs]
            with torch.no_grad(), model.use_reference_path():
                expected = model.compute_scores(samples)[0].cpu()
            actual = torch.tensor([logprob for _, completion in pairs for logprob in completion.logprobs])
            require_close("log-probs", actual, expected, model.dtype)
    finally:
        engine.sleep()
