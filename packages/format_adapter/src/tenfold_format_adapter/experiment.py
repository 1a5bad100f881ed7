"""`experiment=format_adapter`: generate formats, answer, rate, select and vote, and compare with the baselines."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any

from tenfold.agents.verdicts import VerdictCache
from tenfold.distributed.base import Placement
from tenfold.episode import Problem
from tenfold.experiments.eval import EvalExperiment, start_frozen_model
from tenfold.experiments.shared_stages import SharedStages
from tenfold.run.run import Run
from tenfold.sampling.config import SamplingConfig
from tenfold.tasks.base import Split
from tenfold.tasks.graders.text import AnswerKind, infer_kind
from tenfold.tasks.qa import QuestionTask
from tenfold.utils import deterministic_batching
from tenfold.utils.errors import require
from tenfold.utils.files import write_json
from tenfold_format_adapter import aggregation, reporting
from tenfold_format_adapter.aggregation import CandidateGrid, MethodResult
from tenfold_format_adapter.candidates import Candidate, Solver, get_question_text, mark_equal_answers
from tenfold_format_adapter.formats import FIXED_FORMATS, PLAIN_FORMAT, Format, FormatsConfig
from tenfold_format_adapter.scorer import Scorer
from tenfold_format_adapter.selection import select_formats

ADAPTER = "format_adapter"


class Baseline(StrEnum):
    """The methods that Format-Adapter is compared with."""

    single = "single"
    self_consistency = "self_consistency"
    best_of_m = "best_of_m"
    fixed_formats = "fixed_formats"


@dataclass
class BaselineSamplingConfig:
    """The sampling parameters of the baselines that sample."""

    temperature: float = 0.7  # must be above 0
    top_p: float = 0.95  # the nucleus sampling threshold


@dataclass
class FormatAdapterExperiment(SharedStages, EvalExperiment):
    """Evaluates Format-Adapter, its ablations and the baselines on the same questions."""

    formats: FormatsConfig = field(default_factory=FormatsConfig)  # how the formats are obtained
    scorer: Scorer = field(default_factory=lambda: Scorer(retries=1))  # rates the answers; by default the solver
    ending: str = "End with the final answer inside \\boxed{}."  # appended to every instruction
    answers: AnswerKind | None = None  # how answers are extracted; by default inferred from the gold answers
    select: bool = True  # false votes over all the formats, as for a previously selected set
    baselines: list[Baseline] = field(default_factory=lambda: list(Baseline))  # run only if there are gold answers
    equal_tokens: bool = True  # also gives each baseline as many tokens as the method used
    draws: BaselineSamplingConfig = field(default_factory=BaselineSamplingConfig)  # the baselines' sampling parameters
    method: str = ADAPTER  # the row of the results whose accuracy is the run's score

    def __post_init__(self) -> None:
        super().__post_init__()
        self.formats.instruction = (
            self.formats.instruction or getattr(self.task, "system", None) or "Solve the problem."
        )
        if not self.formats.needs_generator:
            self.formats.generator.model = self.formats.generator.base_url = None

    def _resolve_answer_kind(self) -> AnswerKind:
        """Return the configured kind, or infer it from the gold answers. Only their type is used."""
        gold_answers = [answer for problem in self.problems for answer in problem.data.answers]
        return self.answers or (AnswerKind.letter if self.task.options else infer_kind(gold_answers))

    def prepare(self) -> None:
        require(isinstance(self.task, QuestionTask), "Format-Adapter needs a task of questions, such as task=qa.")
        require(self.eval.samples == 1, "Each format answers once, so eval.samples must be 1.")
        self.baseline_sampling = replace(self.lengths, **asdict(self.draws))
        require(self.baseline_sampling.temperature, "draws.temperature must be above 0.")
        self.problems = self.eval.select_problems(self.task.problems(Split.all))
        self.has_labels = bool(self.reward.path) or any(problem.data.answers for problem in self.problems)
        self.baselines = self.baselines if self.has_labels else []
        method_names = [ADAPTER, *aggregation.ABLATIONS]
        for baseline in self.baselines:
            method_names.append(baseline)
            if self.equal_tokens and baseline != Baseline.single:
                method_names.append(baseline + reporting.EQUAL_TOKENS)
        require(self.method in method_names, f"method must be one of: {', '.join(method_names)}.")
        self.reward.prepare(self.problems if self.has_labels else [], 0)

    def list_episode_problems(self) -> None:
        """Candidates are sampled without an episode, so `task.environment_workers` is refused."""

    async def run(self, run: Run, placement: Placement) -> dict[str, Any]:
        hardware = start_frozen_model(self, self.problems, run, placement)
        self.current_run = run
        with ExitStack() as stack:

            def open_cache(name: str, *keys: str) -> VerdictCache:
                stage = self.lock_shared_stage(run, name, "model", "sampler", "task", "seed", *keys)
                return VerdictCache(stack.enter_context(stage))

            answer_cache, self.scorer.verdict_cache = open_cache("answers"), open_cache("ratings", "scorer")
            caveat = (
                {"caveat": reporting.REUSE_CAVEAT} if answer_cache.entries and not run.get_costs()["tokens"] else {}
            )
            self.formats.generator.verdict_cache = open_cache("formats", "formats.generator")
            stack.enter_context(
                run.track_costs(lambda: {"tokens": self.sampler.generated_token_count} | self.agents.pop_usage())
            )
            instruction = str(self.formats.instruction)
            self.solver = Solver(
                self.sampler,
                self.scorer,
                answer_cache,
                self.ending,
                instruction,
                self._resolve_answer_kind(),
                self.seed,
            )
            async with self.agents.generation_session():
                formats = await self.formats.create_formats(get_question_text(self.problems[0]), self.seed)
            self.formats.generator.is_active = False
            write_json(run.directory / "formats.json", list(map(asdict, formats)))
            rows = await self._generate_candidates(
                "formats",
                len(formats),
                lambda index: (formats[index], self.eval.create_sampling_config(self.lengths)),
                needs_rating=True,
            )
            selected_indices = (
                select_formats(aggregation.build_answer_grid(rows)) if self.select else list(range(len(formats)))
            )
            write_json(run.directory / "chosen_formats.json", [asdict(formats[index]) for index in selected_indices])
            results = {ADAPTER: aggregation.aggregate_by_vote(rows, selected_indices)}
            for baseline in self.baselines:
                results |= await self._run_baseline(baseline, results[ADAPTER])
        reporting.save_answers(run, self.problems, rows, results[ADAPTER])
        summary = reporting.report_formats(run, formats, rows, selected_indices, self.has_labels)
        if self.has_labels:
            summary |= reporting.report_methods(
                run, self.problems, results | aggregation.compute_ablations(rows), self.method
            )
        else:
            summary |= {"score": None, "n": len(rows), "text": f"The answers are in {run.directory / 'answers.jsonl'}."}
        return summary | caveat | {"cost": run.get_costs(), "hardware": hardware}

    async def _run_baseline(self, kind: Baseline, adapter: MethodResult) -> dict[str, MethodResult]:
        """Run one baseline with the sample count of `adapter`, and with its token count if `equal_tokens`."""
        fixed = list(map(self.formats.append_description, FIXED_FORMATS))
        plain = self.formats.append_description(PLAIN_FORMAT)
        greedy = self.eval.create_sampling_config(self.lengths)
        needs_rating = kind == Baseline.best_of_m

        def get_sample_spec(index: int) -> tuple[Format, SamplingConfig]:
            if kind == Baseline.fixed_formats:  # once greedily, and then again with sampling
                return fixed[index % len(fixed)], greedy if index < len(fixed) else self.baseline_sampling
            return plain, greedy if kind == Baseline.single else self.baseline_sampling

        async def evaluate_samples(count: int) -> MethodResult:
            rows = await self._generate_candidates(kind, count, get_sample_spec, needs_rating)
            if needs_rating:
                return aggregation.aggregate_by_rating(rows)
            return aggregation.aggregate_by_vote(rows, convert=aggregation.to_unrated_answer)

        if kind == Baseline.single:
            return {kind: await evaluate_samples(1)}
        equal_samples = await evaluate_samples(adapter.samples)
        results = {str(kind): equal_samples}
        if self.equal_tokens:
            sample_count = max(1, round(equal_samples.samples * adapter.tokens / equal_samples.tokens))
            results[kind + reporting.EQUAL_TOKENS] = await evaluate_samples(sample_count)
        return results

    async def _generate_candidates(
        self, name: str, count: int, get_sample_spec: Callable[[int], tuple[Format, SamplingConfig]], needs_rating: bool
    ) -> CandidateGrid:
        """Generate `count` candidates per question. `get_sample_spec` maps an index to its format and sampling."""

        async def generate_row(problem: Problem) -> list[Candidate]:
            candidates = await deterministic_batching.gather(
                self.solver.generate_candidate(problem, *get_sample_spec(index), index) for index in range(count)
            )
            await deterministic_batching.gather(map(self.solver.rate_candidate, candidates if needs_rating else []))
            await mark_equal_answers(candidates)
            return candidates

        rows: list[list[Candidate]] = []
        for problems in self.current_run.iterate_chunks(name, self.problems, max(1, self.sampler.concurrency // count)):
            with self.solver.answer_cache.save_on_exit():
                async with self.agents.generation_session():
                    chunk_rows = await deterministic_batching.gather(map(generate_row, problems))
            rows += chunk_rows
            if self.has_labels:
                await self.reward.grade([candidate.episode for row in chunk_rows for candidate in row], 0)
        return rows
