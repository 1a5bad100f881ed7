import json
import random
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import command
import tiny
from scripted import run_scripted_episode
from tenfold.tasks.base import Split
from tenfold.utils.errors import TenfoldError
from tenfold_saber.decoding import decode
from tenfold_saber.demo.list_programs import ListProgramsTask, sample_program
from tenfold_saber.denoiser import Denoiser
from tenfold_saber.saber import Saber

IDS, MASK = torch.tensor([[9, 8, 7, 5, 5, 6]]), 5


def compute_denoiser_logits(denoiser):
    """Return the logits of the last three positions, computed in a padded batch."""
    padded = torch.nn.functional.pad(IDS, (0, 2), value=3)
    return denoiser(padded, torch.arange(8)[None] < 6, torch.tensor([[3, 4, 5]]))[0]


def compute_bidirectional_logits(directory):
    return tiny.load_stock_model(directory)(IDS, attention_mask=torch.zeros(1, 1, 6, 6)).logits[0]


def test_llada_loads_as_bidirectional_llama(tmp_path):
    stock = tiny.save_model(tmp_path / "stock", tie_word_embeddings=False, rms_norm_eps=1e-5)
    directory = shutil.copytree(stock, tmp_path / "llada")
    renames = {
        r"model\.layers": "blocks", "self_attn.o_proj": "attn_out", r"self_attn\.": "", "mlp.gate_proj": "ff_proj",
        "mlp.down_proj": "ff_out", r"mlp\.": "", "input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm",
        "model.embed_tokens": "wte", "model.norm": "ln_f", "lm_head": "ff_out",
    }  # fmt: skip
    weights = load_file(directory / "model.safetensors")
    for old, new in renames.items():
        weights = {re.sub(old, new, name): tensor for name, tensor in weights.items()}
    save_file(
        {f"model.transformer.{name}": tensor.clone() for name, tensor in weights.items()},
        directory / "model.safetensors",
    )
    config = {
        "model_type": "llada", "auto_map": {"AutoConfig": "remote.Config"}, "block_type": "llama", "d_model": 32,
        "mlp_hidden_size": 48, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "embedding_size": tiny.VOCAB_SIZE,
        "max_sequence_length": 99, "weight_tying": False, "rms_norm_eps": 1e-5, "rope_theta": 1e4, "eos_token_id": 0,
        "mask_token_id": MASK,
    }  # fmt: skip
    (directory / "config.json").write_text(json.dumps(config))
    denoiser = Denoiser.load(str(directory), "fp32")
    assert denoiser.mask_id == MASK
    torch.testing.assert_close(
        compute_denoiser_logits(denoiser), compute_bidirectional_logits(stock)[3:], atol=1e-4, rtol=0
    )
    assert not torch.allclose(
        compute_bidirectional_logits(stock)[3], tiny.load_stock_model(stock)(IDS).logits[0, 3], atol=1e-2
    )


def test_dream_loads_as_qwen2_with_shifted_logits(tiny_model, tmp_path):
    directory = shutil.copytree(tiny_model("qwen2"), tmp_path / "dream")
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(
        json.dumps(config | {"model_type": "Dream", "mask_token_id": MASK, "auto_map": {}})
    )
    torch.testing.assert_close(
        compute_denoiser_logits(Denoiser.load(str(directory), "fp32")),
        compute_bidirectional_logits(tiny_model("qwen2"))[2:5],
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize("architecture", ["bert", "modernbert"])
def test_masked_lm_loads_and_decodes_batch_invariantly(tmp_path, architecture):
    sizes = {key: size for key, size in tiny.SIZES.items() if key != "num_key_value_heads"}
    ids = dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"), 0)
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=tiny.VOCAB_SIZE, initializer_range=0.3, **sizes, **ids
    )
    torch.manual_seed(0)
    (stock := transformers.AutoModelForMaskedLM.from_config(config).eval()).save_pretrained(tmp_path)
    (tokenizer := tiny.create_byte_tokenizer()).save_pretrained(tmp_path)
    with pytest.raises(TenfoldError, match="no mask token"):
        Denoiser.load(str(tmp_path))
    tokenizer.mask_token = "<|start|>"
    tokenizer.save_pretrained(tmp_path)
    denoiser, prompts = Denoiser.load(str(tmp_path), "fp32"), [[9, 8, 7, 30, 31], [40], [50, 51]]
    torch.testing.assert_close(compute_denoiser_logits(denoiser), stock(IDS).logits[0, 3:], atol=1e-4, rtol=0)
    assert decode(denoiser, prompts, 12, Saber()) == [decode(denoiser, [prompt], 12, Saber())[0] for prompt in prompts]


def test_generated_programs_pass_only_their_own_tests():
    problems, rng = ListProgramsTask().problems(Split.test), random.Random(0)
    for problem in problems[::15]:
        assert run_scripted_episode(problem, [sample_program(problem.data.columns, rng)]).grade.score == 1
    assert run_scripted_episode(problems[0], [sample_program(problems[-1].data.columns, rng)]).grade.score == 0


def test_pretraining_is_shared_and_report_shows_trace(tmp_path):
    summary = command.run_in_process(tmp_path / "first", "experiment=saber", "scale=smoke")
    (weights,) = tmp_path.glob("stages/*/model/model.safetensors")
    modified_ns = weights.stat().st_mtime_ns
    other = command.run_in_process(
        tmp_path / "second", "experiment=saber", "scale=smoke", "seed=1", "decoder=schedule", "compare=none"
    )
    assert [path.stat().st_mtime_ns for path in tmp_path.glob("stages/*/model/model.safetensors")] == [modified_ns]
    assert summary["decoders"]["confidence_1"]["passes"] == other["passes"] == 40 > summary["passes"]
    page = command.render_report(tmp_path / "first")
    assert 'class="removed"' in page and 'alt="pass@1 against forward passes"' in page
