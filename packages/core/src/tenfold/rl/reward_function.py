"""A user's reward functions, called as TRL's GRPO trainer or verl's reward managers call them."""

import importlib.util
import inspect
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from numbers import Real
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any, Self

from tenfold.episode import Episode
from tenfold.tasks.failures import describe_error
from tenfold.types.messages import Message, get_prefill
from tenfold.utils.errors import ResultCountError, TenfoldError, require
from tenfold.utils.event_loop import call_outside_loop
from tenfold.utils.object_store import is_object_key, load_object

# verl's parameters for one completion, and the names that its batch reward manager gives to lists of them.
VERL_PARAMETERS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}


class CompletionFormat(StrEnum):
    """How prompts and completions are passed to a TRL reward function."""

    auto = "auto"  # as in TRL: chat where the question is chat messages, and text where it is text
    text = "text"
    chat = "chat"


@dataclass
class RewardInput:
    """What a reward function can read of an episode, and the dicts that it logs to. It does not refer to the task."""

    messages: list[Message]  # the prompt of the last turn
    text: str
    token_ids: Sequence[int]
    columns: Mapping[str, Any]  # the problem's row
    benchmark: str
    is_question_text: bool  # as opposed to chat messages
    metrics: dict[str, float]  # the episode's
    notes: dict[str, float | str]  # the last turn's

    @classmethod
    def from_episode(cls, episode: Episode) -> Self:
        """Return the last completion of `episode`."""
        turn, data = episode.turns[-1], episode.problem.data
        return cls(
            turn.messages,
            turn.reply,
            turn.sample.response if turn.sample else [],
            getattr(data, "columns", {}),
            episode.problem.benchmark,
            isinstance(getattr(data, "question", None), str),
            episode.metrics,
            turn.notes,
        )


@dataclass
class RewardCall:
    """The inputs of one call of a reward function."""

    completions: list[RewardInput]
    form: CompletionFormat
    steps_done: int
    step_count: int  # of the whole run


def load_reward_functions(file: str, names: list[str]) -> list[RewardFunction]:
    """Return the functions that `reward.path` and `reward.name` select."""
    if is_object_key(file):
        require(not names, "reward.name selects functions in a file, so it cannot be combined with reward=.")
        return _name_functions(load_object(file).value)
    path = Path(file).expanduser().resolve()
    require(path.is_file(), f"reward.path: there is no file {file}.")
    spec = importlib.util.spec_from_file_location(f"reward_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise TenfoldError(f"reward.path: {file} is not a Python file.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise TenfoldError(f"reward.path: importing {file} raised {describe_error(error)}") from error
    defined = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == spec.name and not name.startswith("_")
    ]
    names = names or [name for name in defined if name == "compute_score"]  # verl's default name
    require(names or len(defined) == 1, f"Set reward.name to one of the functions in {file}: {defined}.")
    for name in names:
        require(callable(getattr(module, name, None)), f"reward.name: {file} has no '{name}'. It has {defined}.")
    return [RewardFunction(name, getattr(module, name)) for name in names or defined]


def _name_functions(functions: list[Callable[..., Any]]) -> list[RewardFunction]:
    """Give each function a distinct name for its metrics."""
    counts: Counter[str] = Counter()
    named = []
    for function in functions:
        target = function.func if isinstance(function, partial) else function
        name = getattr(target, "__name__", type(target).__name__).strip("<>")
        counts[name] += 1
        named.append(RewardFunction(name if counts[name] == 1 else f"{name}_{counts[name]}", function))
    return named


class RewardFunction:
    """The names of the function's parameters select the calling convention."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.name, self.function = name, function
        self.parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):  # a callable from an extension module may have no signature
            self.parameters = inspect.signature(function).parameters
        self.is_verl = bool({"solution_str", "solution_strs"} & self.parameters.keys())
        self.is_batched = "solution_str" not in self.parameters
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    async def __call__(self, call: RewardCall) -> list[float | None]:
        """Return one value per completion. Unless `is_batched`, `call` must hold exactly one."""
        completions = call.completions
        arguments = self._build_verl_arguments(completions) if self.is_verl else _build_trl_arguments(call)
        try:
            result = await call_outside_loop(partial(self.function, **self._select_accepted(arguments)))
            result = await result if inspect.isawaitable(result) else result
            values = list(result) if self.is_batched else [result]
            if len(values) != len(completions):
                raise ResultCountError(f"{len(values)} values for {len(completions)} completions.")
            return list(map(self._read_value, values, completions, strict=True))
        except (TypeError, AttributeError, KeyError) as error:  # what a mismatch of conventions raises
            error.add_note(f"The available arguments are {', '.join(arguments)}.")
            if not self.is_verl:
                current, other = ("text", "chat") if isinstance(arguments["completions"][0], str) else ("chat", "text")
                error.add_note(
                    "It must return a number or None for each completion. "
                    f"The completions were {current}; reward.form={other} gives the other form."
                )
            raise

    def _read_value(self, value: Any, completion: RewardInput) -> float | None:
        """verl allows a dict with `score`, whose other numbers are metrics."""
        if self.is_verl and isinstance(value, Mapping):
            extras = {key: extra for key, extra in value.items() if key != "score" and isinstance(extra, Real)}
            completion.metrics |= {f"rewards/{self.name}/{key}": float(extra) for key, extra in extras.items()}
            value = value["score"]
        reward = math.nan if value is None else float(value)
        require(not math.isinf(reward), f"a value that is not finite: {reward}.")
        return None if math.isnan(reward) else reward

    def _build_verl_arguments(self, completions: list[RewardInput]) -> dict[str, Any]:
        rows = list(map(_build_verl_row, completions))
        if self.is_batched:
            return {plural: [row[name] for row in rows] for name, plural in VERL_PARAMETERS.items()}
        return rows[0]

    def _select_accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A function without `**kwargs` gets only the arguments that it names."""
        has_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self.parameters.values())
        if has_kwargs or not self.parameters:
            return arguments
        return {name: value for name, value in arguments.items() if name in self.parameters}


def _build_verl_row(completion: RewardInput) -> dict[str, Any]:
    """A file that is not in verl's layout gives its `ground_truth` or `answer` column as the ground truth."""
    columns = completion.columns
    reward_model = columns.get("reward_model")
    source = reward_model if isinstance(reward_model, dict) and "ground_truth" in reward_model else columns
    return {
        "data_source": columns.get("data_source", completion.benchmark),
        "solution_str": completion.text,
        "ground_truth": source.get("ground_truth", source.get("answer")),
        "extra_info": copy(columns.get("extra_info") or {}),
    }


def _build_trl_arguments(call: RewardCall) -> dict[str, Any]:
    prompts: list[Any] = []
    replies: list[Any] = []
    form = call.form
    for completion in call.completions:
        messages, text = completion.messages, completion.text
        messages = messages[:-1] if get_prefill(messages) else messages
        chat = form == CompletionFormat.chat or (form == CompletionFormat.auto and not completion.is_question_text)
        prompts.append([dict(message) for message in messages] if chat else messages[-1]["content"])
        replies.append([{"role": "assistant", "content": text}] if chat else text)

    logged: dict[str, list[float]] = defaultdict(list)

    def log_metric(name: str, value: float) -> None:
        logged[name].append(float(value))
        mean = fmean(logged[name])
        for completion in call.completions:
            completion.metrics[name] = mean

    def log_extra(column: str, values: list[Any]) -> None:
        for completion, value in zip(call.completions, values, strict=False):
            completion.notes[column] = str(value)

    rows = [completion.columns for completion in call.completions]
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    return {name: [row.get(name) for row in rows] for name in names} | {
        "prompts": prompts,
        "completions": replies,
        "completion_ids": [list(completion.token_ids) for completion in call.completions],
        # Where nothing is trained, the progress is 0 of 1, so that global_step / max_steps is defined.
        "trainer_state": SimpleNamespace(global_step=call.steps_done, max_steps=max(call.step_count, 1)),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }
