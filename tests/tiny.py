"""Tiny random models of real architectures, and plain transformers as the oracle for them."""

import random

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tenfold.types.samples import TrainingSample
from tenfold.types.sampling import SamplingParams

SPECIAL = ["<|end|>", "<|start|>"]
VOCAB_SIZE = 256 + len(SPECIAL)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
WINDOWED = dict(SIZES, head_dim=8, sliding_window=5, layer_types=["sliding_attention", "full_attention"])
TREE_ARCHITECTURES = {
    "llama": dict(SIZES, tie_word_embeddings=True),
    "qwen2": SIZES,
    "qwen3": dict(SIZES, head_dim=16),
    "gemma3_text": dict(WINDOWED, final_logit_softcapping=3.0),
    "mistral": dict(SIZES, sliding_window=7),
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
}
PLAIN_ARCHITECTURES = {
    "gemma2": dict(WINDOWED, attn_logit_softcapping=0.5),
    "lfm2": dict(SIZES, layer_types=["conv", "full_attention"]),  # a convolution carries state along the sequence
}
ARCHITECTURES = TREE_ARCHITECTURES | PLAIN_ARCHITECTURES


def create_byte_tokenizer():
    alphabet = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=SPECIAL[0], pad_token=SPECIAL[0], chat_template=TEMPLATE
    )


def save_model(directory, architecture="llama", **changes):
    ids = {"vocab_size": VOCAB_SIZE, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 1, "initializer_range": 0.15}
    config = transformers.AutoConfig.for_model(architecture, **ids | ARCHITECTURES[architecture] | changes)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    create_byte_tokenizer().save_pretrained(directory)
    return str(directory)


VISION_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<|vision_start|>", "<|vision_end|>"]


def save_vision_model(directory, model_type, **text_changes):
    tokenizer, is_qwen = create_byte_tokenizer(), model_type == "qwen2_5_vl"
    tokenizer.add_special_tokens({"additional_special_tokens": VISION_TOKENS})
    image_markup = "<|vision_start|><image><|vision_end|>" if is_qwen else "<image>"
    parts = (
        "{% for p in m.content %}{% if p.type == 'image' %}"
        + image_markup
        + "{% else %}{{ p.text }}{% endif %}{% endfor %}"
    )
    tokenizer.chat_template = TEMPLATE.replace("{{ m.content }}", parts)
    text = (
        dict(SIZES, vocab_size=len(tokenizer), eos_token_id=0, pad_token_id=0, bos_token_id=1, initializer_range=0.15)
        | text_changes
    )
    ids = {"image_token_id": VOCAB_SIZE, "pad_token_id": 0, "initializer_range": 0.15}
    if is_qwen:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision = {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
            "fullatt_block_indexes": [0],
        }
        ids |= {
            "vision_start_token_id": VOCAB_SIZE + 3,
            "vision_end_token_id": VOCAB_SIZE + 4,
            "video_token_id": VOCAB_SIZE + 2,
        }
        processor = transformers.Qwen2VLImageProcessorPil()
    else:
        vision = {
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
        }
        processor = transformers.Idefics3ImageProcessorPil(
            max_image_size={"longest_edge": 32}, size={"longest_edge": 64}
        )
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **ids)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    for part in (tokenizer, processor):
        part.save_pretrained(directory)
    return str(directory)


EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}  # uneven shards on 2 workers
LINEAR_ATTENTION = dict(
    SIZES,
    head_dim=16,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
HYBRID_EXPERTS = dict(LINEAR_ATTENTION, **EXPERTS, shared_expert_intermediate_size=16)
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
GEMMA_TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
GEMMA4_TEXT = dict(
    WINDOWED,
    num_hidden_layers=4,
    layer_types=2 * WINDOWED["layer_types"],
    num_kv_shared_layers=2,
    global_head_dim=8,
    vocab_size_per_layer_input=VOCAB_SIZE,
    hidden_size_per_layer_input=8,
)
# Model types with experts or a vision tower: the text config, and the vision config or None.
FAMILIES = {
    "qwen3_moe": (dict(SIZES, **EXPERTS, head_dim=16), None),
    "qwen3_next": (HYBRID_EXPERTS, None),
    "qwen3_5": (LINEAR_ATTENTION, dict(QWEN_TOWER, patch_size=4, num_position_embeddings=16)),
    "qwen3_5_moe": (HYBRID_EXPERTS, dict(QWEN_TOWER, patch_size=4, num_position_embeddings=16)),
    "gemma3": (WINDOWED, dict(GEMMA_TOWER, image_size=32, patch_size=8)),
    "gemma4": (
        GEMMA4_TEXT,
        dict(GEMMA_TOWER, num_key_value_heads=2, head_dim=8, position_embedding_size=16, use_clipped_linears=True),
    ),
}


def save_family_model(directory, model_type, **save_options):
    """Save a model of `FAMILIES` as the class of its published checkpoints."""
    text, vision = FAMILIES[model_type]
    text = dict(text, vocab_size=VOCAB_SIZE, eos_token_id=0, pad_token_id=0, bos_token_id=1, initializer_range=0.15)
    settings = {"text_config": text, "vision_config": vision} if vision else text
    torch.manual_seed(0)
    model = get_family_loader(model_type).from_config(transformers.AutoConfig.for_model(model_type, **settings))
    model.save_pretrained(directory, **save_options)
    create_byte_tokenizer().save_pretrained(directory)
    return str(directory)


def get_family_loader(model_type):
    return transformers.AutoModelForImageTextToText if FAMILIES[model_type][1] else transformers.AutoModelForCausalLM


def load_stock_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, attn_implementation="eager").eval()


def load_resized_model(directory, added_count):
    model = load_stock_model(directory)
    model.resize_token_embeddings(VOCAB_SIZE + added_count, mean_resizing=False)
    return model


def save_adapter(base_directory, directory, options, added_count):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | options)
    model = get_peft_model(load_resized_model(base_directory, added_count), config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(directory, save_embedding_layers=bool(added_count) or "auto")
    return model


def compute_stock_logprobs(model, sample):
    """Return one sample's log-probs and entropies, from a separate forward pass."""
    ids = torch.tensor([sample.prompt + sample.response], device=model.device)
    logits = model(ids).logits[0, len(sample.prompt) - 1 : -1].float() / (sample.params.temperature or 1)
    allowed = torch.ones_like(logits, dtype=torch.bool)
    if sample.params.choices:
        allowed[:] = False
        for position in range(len(sample.response)):
            allowed[
                position,
                [
                    choice[position]
                    for choice in sample.params.choices
                    if list(choice[:position]) == sample.response[:position]
                ],
            ] = True
    else:
        allowed[: sample.params.min_tokens, list(sample.params.end_ids)] = False
    distribution = torch.distributions.Categorical(logits=logits.masked_fill(~allowed, -torch.inf))
    return distribution.log_prob(ids[0, len(sample.prompt) :]), distribution.entropy()


@torch.no_grad()
def sample_with_stock_model(model, request):
    """Return the request's tokens and log-probs, from uncached forward passes and transformers' logit warpers."""
    params, rng, ids, logprobs = request.params, random.Random(request.seed), [], []
    while not ids or not params.get_finish_reason(ids):
        logits = model(torch.tensor([request.prompt + ids])).logits[:, -1].double() / (params.temperature or 1)
        allowed = {choice[len(ids)] for choice in params.choices if list(choice[: len(ids)]) == ids}
        if allowed:
            logits[0, [token for token in range(logits.shape[1]) if token not in allowed]] = -torch.inf
        elif len(ids) < params.min_tokens:
            logits[0, list(params.end_ids)] = -torch.inf
        if params.top_k:
            logits = transformers.TopKLogitsWarper(params.top_k)(None, logits)
        probs = transformers.TopPLogitsWarper(params.top_p)(None, logits).softmax(-1)[0]
        is_random = params.temperature and len(allowed) != 1
        ids.append(int(torch.searchsorted(probs.cumsum(0), 1 - rng.random()) if is_random else probs.argmax()))
        logprobs.append(float(probs[ids[-1]].log()))
    return ids, logprobs


def create_random_samples(seed, count=12, max_length=30):
    """Return samples that share random prefixes, with duplicates and varied sampling parameters."""
    rng = random.Random(seed)
    choices = ((7,), (8, 9), (8, 10, 11))

    def sample_token_ids(max_count):
        return [rng.randrange(2, 6) * 17 for _ in range(rng.randint(1, max_count))]

    samples = []
    for _ in range(count):
        parent = rng.choice(samples) if samples else TrainingSample([], [], SamplingParams())
        parent_ids = parent.prompt + parent.response
        prompt = rng.choice(
            [parent.prompt, parent_ids, parent_ids[: rng.randint(0, len(parent_ids))] + sample_token_ids(max_length)]
        )
        params = rng.choice(
            [
                SamplingParams(),
                SamplingParams(temperature=0.7),
                SamplingParams(min_tokens=2, end_ids=(0, 1)),
                SamplingParams(1.3, choices=choices),
            ]
        )
        response = (
            list(rng.choice(choices)) if params.choices else rng.choice([parent.response, []]) + sample_token_ids(8)
        )
        samples.append(TrainingSample(prompt or sample_token_ids(max_length), response, params))
    return samples
