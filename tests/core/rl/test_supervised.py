import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoTokenizer

import command
import tiny
from tenfold.run.run import Run
from tenfold.utils.errors import StoppedError, TenfoldError

ROWS = [{"question": f"Say {n}", "answer": "ok", "solution": "It is ok"} for n in range(8)]


@pytest.fixture
def train(tmp_path, tiny_model):
    def train(*overrides, rows=ROWS, name="run"):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        same = [f"model.name={tiny_model()}", "model.precision=fp32", f"task.path={tmp_path}/rows.jsonl"]
        return command.run_in_process(tmp_path / name, "scale=smoke", "train.lr=0.01", *same, *overrides)

    return train


def test_sft_loss_matches_transformers_on_reply_and_end_token(train, tmp_path, tiny_model):
    row = {"question": "Hi", "answer": "ok", "solution": "It is ok"}
    train("experiment=sft", "train.steps=1", "eval.every=0", "sampling.temperature=0.5", rows=[row])
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    prompt = tokenizer("<|start|>user\nHi<|end|>\n<|start|>assistant\n")["input_ids"]
    reply = tokenizer("It is ok<|end|>")["input_ids"]
    ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
    expected = tiny.load_stock_model(tiny_model())(ids, labels=labels).loss.item()
    assert command.read_metrics(tmp_path / "run")[0]["train/loss"] == pytest.approx(expected, rel=1e-4)


def test_sft_learns_and_skips_long_solutions(train, tmp_path):
    rows = ROWS + [{"question": f"Long {n}", "answer": "ok", "solution": "no " * 20} for n in range(2)]
    summary = train(
        "experiment=sft", "train.steps=40", "train.prompts=6", "train.lora_rank=0", "eval.every=40",
        "sampling.max_tokens=16", rows=rows
    )  # fmt: skip
    assert (summary["score_before"], summary["score"]) == (0, 1)
    assert any(row["train/solutions_left_out"] for row in command.read_metrics(tmp_path / "run")[1:])
    trained = {
        row["turns"][0]["response"] for row in command.read_transcripts(tmp_path / "run") if row["split"] == "train"
    }
    assert trained == {"It is ok"}


@pytest.mark.parametrize("overrides", [["experiment=sft"], ["experiment=grpo", "warm_start.steps=1"]])
def test_missing_solutions_error_names_the_key(train, overrides):
    with pytest.raises(TenfoldError, match=r"task\.solution=NAME"):
        train(*overrides, rows=[{"question": row["question"], "answer": "ok"} for row in ROWS])


@pytest.mark.parametrize("rank", [0, 8])
def test_warm_start_is_the_starting_model_of_the_score_and_the_reference(train, tmp_path, tiny_model, rank):
    summary = train(
        "experiment=grpo", "warm_start.steps=60", f"train.lora_rank={rank}", "loss.kl=0.1", "train.save_every=0"
    )
    start, first, _ = command.read_metrics(tmp_path / "run")
    assert start["warm_start/loss"] < (4 if rank else 0.5) and first["train/kl_reference"] == pytest.approx(0, abs=1e-6)
    if rank:
        adapter = PeftModel.from_pretrained(tiny.load_stock_model(tiny_model()), tmp_path / "run/final")
        assert adapter.peft_config["default"].base_model_name_or_path == tiny_model()
    else:
        assert summary["score_before"] == 1


def test_stopped_warm_start_resumes_exactly(train, tmp_path, monkeypatch, capsys):
    overrides = ["experiment=grpo", "warm_start.steps=4", "loss.entropy=0.1"]
    train(*overrides, name="unbroken")
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(Run, "should_stop", True)
        train(*overrides)
    with pytest.raises(TenfoldError, match=r"warm_start\.lr"):
        train(*overrides, "warm_start.lr=0.5")
    train(*overrides)
    assert "Resuming the warm start after step 1" in capsys.readouterr().out
    assert command.read_metrics(tmp_path / "run") == command.read_metrics(tmp_path / "unbroken")
    torch.testing.assert_close(
        *(command.load_final_weights(tmp_path / name) for name in ("run", "unbroken")), atol=0, rtol=0
    )
