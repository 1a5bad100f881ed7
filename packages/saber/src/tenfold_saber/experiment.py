"""`experiment=saber`: evaluates a decoder and compares it with others by pass@1 against forward passes."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from omegaconf import MISSING

from tenfold.distributed.base import ObjectHandle, Placement, gather_results
from tenfold.distributed.worker_group import TrainWorkerGroup
from tenfold.episode import Problem
from tenfold.evaluation.evaluator import EvalConfig, Evaluator
from tenfold.exhibits import Drafts, Plot, Table
from tenfold.experiments.base import Experiment
from tenfold.experiments.eval import start_frozen_model
from tenfold.experiments.shared_stages import SharedStages
from tenfold.run.run import Run
from tenfold.sampling.config import SamplingConfig
from tenfold.sampling.torch import TorchSampler
from tenfold.tasks.base import Split
from tenfold.tasks.datasets.code_layouts import CodeProblem
from tenfold.types.model import ModelConfig
from tenfold.types.sampling import Completion, Request, SamplingParams
from tenfold.types.training import ModelSpecs
from tenfold.utils.config_keys import find_nearest_key
from tenfold.utils.errors import require
from tenfold.utils.statistics import compute_paired_difference, format_with_interval
from tenfold_saber.decoder import Decoder
from tenfold_saber.demo.list_programs import ListProgramsTask
from tenfold_saber.demo.pretraining import PretrainingConfig
from tenfold_saber.model_config import MaskedModelConfig

if TYPE_CHECKING:
    from tenfold.modeling.language_model import LanguageModel
    from tenfold_saber.engine import DiffusionEngine

TRACED_PROBLEMS, SHOWN_STEPS = 4, 60


def _create_engine(model: Any, max_rows: int | None) -> DiffusionEngine:
    from tenfold_saber.engine import DiffusionEngine

    return DiffusionEngine(model, max_rows)


class DiffusionSampler(TorchSampler):
    """A `torch` sampler that runs `DiffusionEngine` on its workers, and measures the decoding time."""

    engines: Sequence[ObjectHandle[DiffusionEngine]]
    seconds = 0.0  # spent decoding

    def start(self, model: ModelConfig, placement: Placement, policy: TrainWorkerGroup | None) -> None:
        super().start(model, placement, policy)
        self.is_deterministic = True  # on a GPU too: the decoders are timed on the same batches

    async def submit_batch(self, requests: list[Request]) -> list[asyncio.Future[Completion]]:
        started = time.perf_counter()
        futures = await super().submit_batch(requests)
        await asyncio.gather(*futures)
        self.seconds += time.perf_counter() - started
        return futures

    def create_engine(self, model: ObjectHandle[LanguageModel]) -> ObjectHandle[DiffusionEngine]:
        return model.derive(_create_engine, self.max_rows)

    def set_decoder(self, decoder: Decoder) -> None:
        """Set the decoder of every worker's engine."""
        gather_results(handle.call(lambda engine: engine.set_decoder, decoder) for handle in self.engines)


@dataclass
class DiffusionSamplingConfig:
    """The generation settings of a diffusion model."""

    max_tokens: int = 256  # the generation length L; every position is decoded, even after an end token
    open_fence: bool = False  # prefills a code fence, and the function's stub if there is one


@dataclass
class DecodingExperiment(SharedStages, Experiment):
    """Evaluates `decoder` and each of `compare` on the same problems."""

    model: MaskedModelConfig = MISSING  # the masked model
    task: Any = MISSING  # the task to evaluate on
    reward: Any = MISSING  # grades the completions
    decoder: Any = MISSING  # the decoder whose pass@1 is the run's score
    compare: dict[str, Any] = field(default_factory=dict)  # other decoders by name; the first is the baseline
    # Trains the laptop model if model.name=pretrain.
    pretrain: PretrainingConfig = field(default_factory=PretrainingConfig)
    # The generation length and prefill.
    sampling: DiffusionSamplingConfig = field(default_factory=DiffusionSamplingConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)  # the problem count, samples and temperature
    split: Split = Split.test  # of task=list_programs; tune settings on validation
    max_rows: int | None = field(default=None, compare=False)  # the decoding batch size; by default what memory allows

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sampler = DiffusionSampler(self.max_rows)
        self.sampling_config = SamplingConfig(max_tokens=self.sampling.max_tokens)
        self.needs_pretraining = bool(self.pretrain.steps) and self.model.name == "pretrain"
        require(self.eval.top_p == 1 and not self.eval.top_k, "The decoders support neither eval.top_p nor eval.top_k.")
        require(Split.test not in self.compare, "compare: a decoder cannot be named test.")
        decoder_keys = [f"compare.{name}" for name, decoder in self.compare.items() if isinstance(decoder, Decoder)]
        for name, decoder in self.compare.items():
            require(
                decoder is None or isinstance(decoder, Decoder),
                f"There is no decoder at 'compare.{name}'. The nearest is "
                f"'{find_nearest_key(f'compare.{name}', decoder_keys) or 'decoder'}', and "
                f"+decoder@compare.{name}=NAME adds one.",
            )

    @property
    def needs_workers(self) -> bool:
        return True

    def get_model_specs(self) -> ModelSpecs:
        return {} if self.needs_pretraining else {"policy": (self.model, None)}

    def prepare(self) -> None:
        is_generated = isinstance(self.task, ListProgramsTask) and not self.task.path
        require(
            is_generated or not self.needs_pretraining,
            "The laptop model supports only task=list_programs. Set model.name.",
        )
        self.problems = self.eval.select_problems(self.task.problems(self.split if is_generated else Split.all))
        self.problems = list(map(_prefill_code_fence, self.problems)) if self.sampling.open_fence else self.problems
        self.reward.prepare(self.problems, 0)

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        if self.needs_pretraining:
            keys = ("pretrain", "model", "sampling.max_tokens", "task.test_share", "task.validation_share")
            with self.lock_shared_stage(run, "diffusion-model", *keys, placement=placement) as directory:
                problems, length = self.task.problems(Split.train), self.sampling_config.max_tokens
                self.model = self.pretrain.ensure_model(self.model, problems, length, directory, run, placement)
        hardware = start_frozen_model(self, self.problems, run, placement)
        evaluator = Evaluator(self.eval, self.sampling_config, self.agents, self.reward.grade, run, self.seed)
        results: dict[str, dict[str, Any]] = {}
        await self._show_decoding_trace(run)
        for name, decoder in {Split.test: self.decoder, **self.compare}.items():
            if decoder:
                self.sampler.set_decoder(decoder)
                seconds_before = self.sampler.seconds
                try:
                    result = await evaluator(self.problems, name)
                finally:
                    run.add_costs({f"seconds/{name}": self.sampler.seconds - seconds_before})
                results[str(name)] = result.build_summary() | {"seconds": run.sum_metric(f"cost/seconds/{name}")}
        summary = results.pop(Split.test)
        compared = self._compare_decoders(
            run, {type(self.decoder).__name__: summary} | results, next(iter(results), None)
        )
        cost = {
            "seconds": summary["seconds"],
            "tokens": self.sampling_config.max_tokens * summary["n"],
            "judge_calls": 0,
        }
        return summary | {
            "passes": summary["metrics"]["passes"],
            "decoders": compared,
            "cost": cost,
            "hardware": hardware,
        }

    def _compare_decoders(self, run: Run, results: dict[str, dict[str, Any]], baseline: str | None) -> dict[str, Any]:
        compared, rows = {}, []
        series: dict[str, list[list[float]]] = {}
        for name, result in results.items():
            score, interval, passes = result["score"], result["score_interval"], result["metrics"]["passes"]
            compared[name] = {"score": score, "interval": interval, "passes": passes, "seconds": result["seconds"]}
            difference_text = ""
            if baseline and name != baseline:
                scores, baseline_scores = result["scores"], results[baseline]["scores"]
                common_ids = [problem_id for problem_id in scores if problem_id in baseline_scores]
                difference = compute_paired_difference(
                    [scores[problem_id] for problem_id in common_ids],
                    [baseline_scores[problem_id] for problem_id in common_ids],
                )
                compared[name]["against_baseline"] = difference
                difference_text = format_with_interval(difference["difference"], difference["interval"])
            score_text = format_with_interval(score, interval)
            rows.append([name, score_text, f"{passes:.1f}", f"{result['seconds']:.2f}", difference_text])
            series_name = name.rstrip("_0123456789") or name
            series.setdefault(series_name, []).append([passes, score, *(interval or [score, score])])
        columns = ["Decoder", "pass@1", "Passes", "Seconds", f"Against {baseline}" if baseline else ""]
        run.show(Table("Decoders", "Passes are for each problem, and seconds for all, without grading.", columns, rows))
        run.show(Plot("pass@1 against forward passes", "", "forward passes for each problem", "pass@1", series))
        return compared

    async def _show_decoding_trace(self, run: Run) -> None:
        """Show the traced decoding with the most remasking. This also warms up the model for the timings."""
        renderer, problems = self.sampler.renderer, self.problems[:TRACED_PROBLEMS]
        prompts = [renderer.encode_prompt(problem.task.environment(problem).messages) for problem in problems]
        temperature = self.eval.create_sampling_config(self.sampling_config).temperature
        requests = []
        for prompt in prompts:
            max_tokens = min(self.sampling_config.max_tokens, renderer.get_remaining_context(prompt))
            requests.append(Request(prompt, SamplingParams(temperature, max_tokens=max_tokens), 0))
        self.sampler.set_decoder(self.decoder)
        async with self.sampler.generation_session():
            traces = self.sampler.engines[0].call(lambda engine: engine.decode_requests, requests, True).result()
        problem, trace = max(zip(problems, traces, strict=True), key=lambda pair: pair[1].remasked)
        mask_id = self.model.resolve_mask_id()

        def format_token(trace_step: Any, position: int, token: int) -> tuple[str, str]:
            if token == mask_id:
                return "\N{MIDDLE DOT}", "blank"
            text = "\N{END OF PROOF}" if token in renderer.end_ids else renderer.tokenizer.decode([token])
            if position in trace_step.remasked:
                return text, "removed"
            return text, "new" if position in trace_step.committed else "kept"

        steps = [
            [format_token(trace_step, position, token) for position, token in enumerate(trace_step.tokens)]
            for trace_step in trace.trace_steps[:SHOWN_STEPS]
        ]
        note = (
            f"Problem {problem.id}, in {trace.passes} passes. Green is committed in the step, and red is masked again."
        )
        run.show(Drafts("A decoding, step by step", note, steps))


def _prefill_code_fence(problem: Problem) -> Problem:
    data = problem.data
    if not (isinstance(data, CodeProblem) and isinstance(data.question, str)):
        return problem
    messages = [
        {"role": "user", "content": data.question},
        {"role": "assistant", "content": f"```python\n{data.starter_code}"},
    ]
    return replace(problem, data=replace(data, question=messages))
