import json

import numpy as np
import pytest
import torch
from pytest import approx

import command
import tiny
from benchmarks import DATA, needs_data
from tenfold.distributed.local_runner import LocalRunner
from tenfold.launch import compose
from tenfold.run.run import Run
from tenfold.tasks.base import Split
from tenfold.types.model import ModelConfig, Precision
from tenfold.utils.errors import StoppedError, TenfoldError
from tenfold_selective_w2sg.classifier import Classifier, ExampleEncoder, get_gold_labels
from tenfold_selective_w2sg.demo.facts import FactsTask
from tenfold_selective_w2sg.task import BinaryTask, Layout


@pytest.fixture(scope="module")
def run_student(tmp_path_factory, tiny_model):
    directory = tmp_path_factory.mktemp("study")
    models = [f"model.name={tiny_model()}", f"weak.model.name={tiny_model('gpt2')}", "model.precision=fp32"]
    base_overrides = [
        "experiment=selective_w2sg",
        "scale=smoke",
        *models,
        "student.gamma=0.5",
        "train.lr=1e-2",
        "train.lora_rank=0",
    ]

    def run_student(name, *overrides, flipped=()):
        rows = [f"thing {index}?\t{(index % 2) ^ (f'thing {index}?' in flipped)}" for index in range(40)]
        (file := directory / f"{len(flipped)}.tsv").write_text("\n".join(["Sentence\tLabel", *rows]))
        run_student.overrides = [*base_overrides, "task=labelled", f"task.path={file}", *overrides]
        summary = command.run_in_process(directory / name, *run_student.overrides)
        return summary, command.load_final_weights(directory / name)

    run_student.directory, run_student.baseline = directory, run_student("first")
    return run_student


def test_half_b_gold_labels_affect_only_oracle_student(run_student):
    oracle = run_student("oracle", "student.selector=oracle")[1]
    experiment = compose.build_experiment(compose.compose_config(run_student.overrides))
    experiment.prepare()
    flipped = {problem.data.source for problem in experiment.student_train_problems}
    summary, weights = run_student("corrupt", flipped=flipped)
    torch.testing.assert_close(weights, run_student.baseline[1], atol=0, rtol=0)
    assert summary["floor"] == run_student.baseline[0]["floor"]
    corrupt_oracle = run_student("corrupt_oracle", "student.selector=oracle", flipped=flipped)[1]
    assert any(not torch.equal(tensor, oracle[name]) for name, tensor in corrupt_oracle.items())


def test_loss_is_invariant_to_micro_batching_and_stages_are_reused(run_student):
    run_student("small", "train.micro_tokens=1", "student.ik_weight=1.000000001")
    losses = [
        [row.get("train/loss") for row in command.read_metrics(run_student.directory / name)]
        for name in ("first", "small")
    ]
    assert losses[0] == approx(losses[1], abs=1e-3)
    assert (run_student.directory / "small/log.txt").read_text().count("reused from an earlier run") == 4
    assert max(row.get("labels/known", 0) for row in command.read_metrics(run_student.directory / "first")) > 0
    assert not command.find_unlogged_panel_metrics(run_student.directory / "first")


def test_resumed_student_reaches_same_weights(run_student, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr(Run, "should_stop", property(lambda run: 2 in run.metrics_by_step))
        run_student("stopped")
    torch.testing.assert_close(run_student("stopped")[1], run_student.baseline[1], atol=0, rtol=0)


@pytest.mark.parametrize("selector", ["probe", "confidence"])
def test_probe_and_confidence_selectors_mark_examples_known(run_student, selector):
    assert run_student(selector, f"student.selector={selector}")[0]["ceiling"] == run_student.baseline[0]["ceiling"]
    assert max(row.get("labels/known", 0) for row in command.read_metrics(run_student.directory / selector)) > 0


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])
def test_head_is_initialized_from_no_and_yes_logits(tiny_model, architecture):
    encoder, problems = (
        ExampleEncoder(ModelConfig(tiny_model(architecture), Precision.fp32)),
        FactsTask().problems(Split.test)[:5],
    )
    with (
        LocalRunner(cpus=1).reserve_resources({}) as create_placement,
        create_placement() as placement,
        Classifier(encoder, placement, None, 0, 0) as model,
    ):
        predictions = model.predict_examples(problems)
    stock, answers = tiny.load_stock_model(tiny_model(architecture)), tiny.create_byte_tokenizer().encode("ny")
    expected = [
        stock(torch.tensor([ids])).logits[0, -1, answers].softmax(0)[1].item()
        for ids in encoder.encode_problems(problems)
    ]
    assert (predictions.yes_probs, predictions.ik_probs.tolist()) == (approx(expected, abs=1e-5), [0.5] * 5)


@pytest.mark.slow
def test_transfer_matrix_has_auroc_for_each_subset_pair(tiny_model, tmp_path):
    matrix = command.run_in_process(
        tmp_path / "run", "experiment=pik_transfer", "scale=smoke", f"model.name={tiny_model()}"
    )["matrix"]
    assert list(matrix) == list(matrix["places"]) == ["kinds (easy)", "kinds (hard)", "places"]
    assert all(0 <= auroc <= 1 for row in matrix.values() for auroc in row.values())


@needs_data
@pytest.mark.parametrize(
    ("layout", "file", "count", "positive_fraction"),
    [
        ("sciq", "sciq/validation.parquet", 1000, 0.5),
        ("boolq", "boolq/dev.jsonl", 3270, 0.62),
        ("cosmosqa", "cosmosqa/valid.csv", 2985, 0.45),
        ("text", "sst2/dev.tsv", 872, 0.51),
    ],
)
def test_benchmarks_load_with_expected_size_and_class_balance(layout, file, count, positive_fraction):
    problems = BinaryTask(path=str(DATA / file), layout=Layout(layout), ask="Good?").problems(Split.all)
    assert (len(problems), np.mean(get_gold_labels(problems))) == (count, approx(positive_fraction, abs=0.04))
    for problem in problems if layout == "sciq" else ():
        assert (
            not problem.data.label
            or f"Proposed: {problem.data.columns['correct_answer'].strip()}\n" in problem.data.question
        )
    assert not any(
        problem.data.label and "Proposed: None of the above" in problem.data.question for problem in problems
    )


def test_custom_labels_require_valid_positive_label(tmp_path):
    (tmp_path / "mail.json").write_text(json.dumps([{"text": "Win!", "label": "Spam"}, {"text": "Hi", "label": "ham"}]))
    assert get_gold_labels(
        BinaryTask(path=str(tmp_path / "mail.json"), positive="spam").problems(Split.all)
    ).tolist() == [1, 0]
    for positive in (None, "junk"):
        with pytest.raises(TenfoldError, match=r"task\.positive"):
            BinaryTask(path=str(tmp_path / "mail.json"), positive=positive).problems(Split.all)
