"""`experiment=probe`: a linear probe from each layer's hidden state to a variable's final value."""

import ast
from dataclasses import dataclass
from itertools import cycle
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from omegaconf import MISSING

from tenfold.distributed.base import Placement, gather_results
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.evaluation.evaluator import EvalConfig
from tenfold.experiments.base import Experiment
from tenfold.run.run import Run
from tenfold.sampling.chat import ChatRenderer
from tenfold.sandbox.client import thread_pool
from tenfold.sandbox.programs.tests import Stdio
from tenfold.tasks.base import Split
from tenfold.tasks.code import CodeTask
from tenfold.tasks.datasets.responses import read_responses
from tenfold.tasks.graders.code_extraction import extract_program
from tenfold.types.model import ModelConfig
from tenfold.types.training import ModelSpecs
from tenfold.utils.errors import require
from tenfold.utils.seeds import derive_fraction, derive_seed
from tenfold_coderl_plus.records import ExecutionRecord, record_execution

if TYPE_CHECKING:
    from tenfold.trainer.worker import TrainWorker

TEST_FRACTION = 0.2
MAX_ABS_VALUE = 1e12
MIN_VALUES_PER_SPLIT = 10


class ProbeExample(NamedTuple):
    """One program, and the regression targets at positions in it."""

    text: str  # the input, and then the program
    values: dict[int, float]  # keyed by the offset in `text` of the last character of the variable's name


def build_example(record: ExecutionRecord) -> ProbeExample:
    """Locate each numeric variable of `record` at its last assignment."""
    header = f"Input:\n{record.stdin.strip()}\n\nProgram:\n"
    lines = record.program.encode().splitlines(keepends=True)
    offsets: dict[str, int] = {}
    for node in ast.walk(ast.parse(record.program)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            source_prefix = b"".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.end_col_offset]
            offsets[node.id] = max(offsets.get(node.id, 0), len(header) + len(source_prefix.decode()) - 1)
    numeric_values = {
        name: value
        for name, value in record.variables.items()
        if type(value) in (int, float) and abs(value) < MAX_ABS_VALUE
    }
    return ProbeExample(
        header + record.program, {offsets[name]: numeric_values[name] for name in numeric_values if name in offsets}
    )


def compute_layer_states(worker: TrainWorker, token_ids: list[int], positions: list[int]) -> np.ndarray:
    """Return [positions, layers + 1, hidden]: the embeddings, and then the output of each layer. Runs in a worker."""
    import torch

    model = worker.model
    with torch.no_grad(), model.use_reference_path():
        output = model(lambda: model.run_decoder(np.array([token_ids]), output_hidden_states=True))
    return torch.stack([layer[0, positions] for layer in output.hidden_states], dim=1).float().cpu().numpy()


def compute_layer_errors(
    states: np.ndarray, values: np.ndarray, is_test: np.ndarray, seed: int
) -> list[dict[str, float]]:
    """Fit a ridge regression per layer, and return each layer's test errors.

    `states` is [values, layers, hidden], and `values` and `is_test` are [values]. The penalty is selected by leave-one-
    out cross-validation on the training part.
    """
    from sklearn.linear_model import RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import MinMaxScaler, StandardScaler

    scaled = MinMaxScaler((-1, 1)).fit(values[~is_test, None]).transform(values[:, None])[:, 0]
    train_targets = np.stack([scaled[~is_test], np.random.default_rng(seed).permutation(scaled[~is_test])], axis=1)
    mse_of_mean, rows = float(np.mean((scaled[is_test] - train_targets[:, 0].mean()) ** 2)), []
    for layer in states.transpose(1, 0, 2).astype(float):
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-1, 6, 8), alpha_per_target=True))
        errors = np.mean(
            (ridge.fit(layer[~is_test], train_targets).predict(layer[is_test]) - scaled[is_test, None]) ** 2, axis=0
        )
        rows.append({"probe/mse": errors[0], "probe/mse_shuffled": errors[1], "probe/mse_of_mean": mse_of_mean})
    return rows


@dataclass
class Probe(Experiment):
    """Scores a model by the variance that the probe explains, averaged over the layers."""

    model: ModelConfig = MISSING  # the model to probe
    task: Any = MISSING  # a code task whose programs read standard input
    # a file of programs, in the format of `experiment=score`; default: the task's solutions
    responses: str | None = None
    programs: int = 300  # the maximum number of programs

    def prepare(self) -> None:
        require(isinstance(self.task, CodeTask), "The probe needs a code task, such as task=scripts.")
        problems = self.task.problems(Split.all)
        responses = read_responses(self.responses, problems) if self.responses else {}
        replies = {problems[index].id: texts[0] for index, texts in responses.items()}
        replies = replies or {problem.id: problem.data.solution for problem in problems if problem.data.solution}
        selected = EvalConfig(self.programs).select_problems([problem for problem in problems if problem.id in replies])
        scripts = [
            tests.build_script(extract_program(replies[problem.id]), 0)
            for problem in selected
            if isinstance(tests := self.task.get_tests(problem), Stdio)
        ]
        records = thread_pool.map(lambda script: record_execution(script, self.task.sandbox, 100), scripts)
        self.examples = [example for record in records if record and (example := build_example(record)).values]
        require(self.examples, "No program ran on standard input and assigned a numeric variable. Set responses=FILE.")

    def get_model_specs(self) -> ModelSpecs:
        return {"policy": (self.model, None)}

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        workers = TrainWorkerGroup(placement, self.model, None, sharded=False)
        renderer = ChatRenderer(self.model)
        hardware = workers.log_description(run.log_message)
        sequences = []
        is_test: list[bool] = []
        values: list[float] = []
        for example in self.examples:
            encoded = renderer.tokenizer(example.text, split_special_tokens=True, verbose=False)
            if len(encoded["input_ids"]) <= renderer.context_length:
                sequences.append((encoded["input_ids"], [encoded.char_to_token(offset) for offset in example.values]))
                values += example.values.values()
                is_test_program = derive_fraction(self.seed, example.text) < TEST_FRACTION
                is_test += [is_test_program] * len(example.values)
        has_enough_values = min(sum(is_test), len(is_test) - sum(is_test)) >= MIN_VALUES_PER_SPLIT
        require(has_enough_values, f"{len(values)} numeric variables are too few for a probe. Raise `programs`.")
        states = np.concatenate(
            gather_results(
                rank.apply(compute_layer_states, *pair) for rank, pair in zip(cycle(workers.ranks), sequences)
            )
        )
        rows = compute_layer_errors(
            states, np.array(values, dtype=float), np.array(is_test), derive_seed(self.seed, "probe")
        )
        require(rows[0]["probe/mse_of_mean"], "All the variables have the same value, so there is nothing to predict.")
        for layer, row in enumerate(rows):
            run.log_metrics(layer, row)
        explained_variance = float(np.mean([1 - row["probe/mse"] / row["probe/mse_of_mean"] for row in rows[1:]]))
        return {"score": explained_variance, "score_interval": None, "n": sum(is_test), "hardware": hardware}
