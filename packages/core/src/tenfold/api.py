"""The Python API. The `tenfold` command calls the same functions."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tenfold.evaluation.summary import format_summary
from tenfold.launch.compose import compose_config
from tenfold.launch.config_errors import translate_config_errors
from tenfold.launch.in_memory import INPUTS, RewardFunctions, register_inputs
from tenfold.launch.job import Job
from tenfold.launch.overrides import Overrides, format_overrides, format_value
from tenfold.launch.rows import Rows
from tenfold.run.result import RunResult, StudyResult
from tenfold.tasks.base import Task
from tenfold.utils.errors import TenfoldError, require
from tenfold.utils.object_store import export_objects_to

__all__ = ["RunResult", "StudyResult", "TenfoldError", "load_run", "run_experiment", "run_job", "run_study"]

# Hydra, Ray and W&B each have one global state in a process, so concurrent calls run one after another.
_lock = threading.RLock()


def run_experiment(
    name: str,
    overrides: Overrides | None = None,
    dataset: Rows | Task | None = None,
    eval_dataset: Rows | None = None,
    reward: RewardFunctions | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    *,
    task: Task | None = None,
) -> RunResult:
    """Run one experiment. A repeated call resumes its run, or returns the finished result.

    Args:
        name: An experiment, such as "grpo", "sft", "eval" or a paper's.
        overrides: Config values by key, as in `{"train.steps": 2}`, or a list of strings in Hydra's syntax.
        dataset: The task's problems: dicts, a `datasets.Dataset`, a DataFrame, a path, or a `Task`.
        eval_dataset: The test problems. By default `task.test_share` of `dataset` is held out.
        reward: A function or a list of functions with TRL's or verl's signature, in place of the task's grader.
        tools: Reserved for tool calling, which is not available yet.
        task: A `Task` object, in place of the experiment's task.

    Raises:
        TenfoldError: For a bad config or input, and for a run that cannot continue.
    """
    require(not tools, "tools: tool calling is not available yet. Write an Environment, and pass its Task as task=.")
    with _enter_api(), register_inputs(dataset, eval_dataset, reward, task) as input_overrides:
        config = compose_config([f"experiment={name}", *format_overrides(overrides), *input_overrides])
        return run_job(Job(config))


def run_study(
    name: str | os.PathLike,
    overrides: Overrides | None = None,
    dataset: Rows | Task | None = None,
    eval_dataset: Rows | None = None,
    reward: RewardFunctions | None = None,
    *,
    task: Task | None = None,
    study: str | None = None,
) -> StudyResult:
    """Run a method against its baselines, over seeds. A repeated call resumes the unfinished jobs.

    Args:
        name: An installed paper, or the path of a study file.
        overrides: As in `run_experiment`, for every job. `{"seed": [0, 1]}` replaces the study's seeds.
        study: One of the paper's further studies, such as "ablations".

    The other arguments are those of `run_experiment`. The jobs are separate processes, so they get pickled copies.
    """
    from tenfold.sweep import study as studies

    if isinstance(overrides, Mapping) and isinstance(seeds := overrides.get("seed"), list | tuple | range):
        others = {key: value for key, value in overrides.items() if key != "seed"}
        overrides = [*format_overrides(others), f"seed={','.join(format_value(seed, 'seed') for seed in seeds)}"]
    names = [os.fspath(name), study] if study else [os.fspath(name)]
    with (
        _enter_api(),
        register_inputs(dataset, eval_dataset, reward, task) as input_overrides,
        _export_objects(input_overrides),
    ):
        return StudyResult.from_directory(studies.run_study(names, [*format_overrides(overrides), *input_overrides]))


def load_run(path: str | os.PathLike) -> RunResult:
    """Read a run directory, finished or not, that this or an earlier release wrote."""
    return RunResult.from_directory(Path(path))


def run_job(job: Job) -> RunResult:
    """Run a composed config unless it has finished already, and write its report."""
    choice = job.choose_directory()
    if choice.finished:
        print("This run has finished already. A larger train.steps continues it, and resume=never repeats it.")
    else:
        job.execute(choice)
    from tenfold.report import write_report  # matplotlib takes a second to import

    report = write_report([choice.path])
    result = load_run(choice.path)
    print(f"\n{format_summary(result.summary)}\nRun directory: {choice.path}\nReport: {report.path}")
    return result


@contextmanager
def _enter_api() -> Iterator[None]:
    with _lock, translate_config_errors():
        yield


@contextmanager
def _export_objects(input_overrides: list[str]) -> Iterator[None]:
    """Pickles may hold credentials, so their directory is private to the user and is deleted afterwards."""
    if not input_overrides:
        yield
        return
    INPUTS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=INPUTS.resolve(), prefix=".") as directory, export_objects_to(Path(directory)):
        yield
