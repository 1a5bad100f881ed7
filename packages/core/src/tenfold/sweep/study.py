"""`tenfold study`: arms, seeds and a metric, from one YAML file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import yaml
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tenfold.launch.compose import find_config_directories, get_install_hint
from tenfold.sweep.definition import JobRequest, SweepSpec
from tenfold.sweep.overrides import deduplicate_overrides, get_override_key, list_sweep_values, parse_overrides
from tenfold.sweep.schedule import run_sweep
from tenfold.utils.errors import TenfoldError, require

STUDIES_DIRECTORY = Path("experiments")
MAIN_STUDY = "main"  # `tenfold study NAME main` selects NAME.yaml


@dataclass
class ArmConfig:
    """One method or baseline in a study file."""

    overrides: list[str] = field(default_factory=list)  # applied after the study's overrides
    grid: dict[str, list[Any]] = field(default_factory=dict)  # key -> values; the best validation score is reported


@dataclass
class StudyConfig:
    """The schema of a study file."""

    arms: dict[str, ArmConfig] = MISSING  # by name
    baseline: str = MISSING  # the name of the arm that the others are compared with
    overrides: list[str] = field(default_factory=list)  # applied to every arm
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])  # each arm and grid point runs once per seed
    metric: str = "score"  # a key of summary.json; higher is better


def run_study(names: Sequence[str], overrides: Sequence[str]) -> Path:
    """Run the study that `names` select, `[PAPER]` or `[PAPER, STUDY]`, and return its directory."""
    return run_sweep(build_sweep(names, overrides))


def build_sweep(names: Sequence[str], overrides: Sequence[str]) -> SweepSpec:
    """Expand the study that `names` select into one job per arm, grid point and seed."""
    path = find_study(names)
    study = read_study_config(path)
    requests = list(_iterate_requests(study, overrides))
    return SweepSpec(requests, ["tenfold", "study", *names, *overrides], path.stem, study.metric, study.baseline)


def find_study(names: Sequence[str]) -> Path:
    """Return a study file: a given path, or by name from `./experiments` or an installed paper's `studies`."""
    name = names[0] if list(names[1:]) == [MAIN_STUDY] else "_".join(names)
    if name.endswith((".yaml", ".yml")):
        require(Path(name).expanduser().is_file(), f"There is no study file {name}.")
        return Path(name).expanduser()
    directories = [*(directory.parent / "studies" for directory in find_config_directories()[1:]), STUDIES_DIRECTORY]
    path_by_name = {path.stem: path for directory in directories for path in directory.glob("*.yaml")}
    install_hint = "" if names[0] in path_by_name else get_install_hint(names[0])
    require(
        name in path_by_name,
        f"There is no study '{name}'. Give a YAML file, or one of: {', '.join(sorted(path_by_name))}.{install_hint}",
    )
    return path_by_name[name]


def read_study_config(path: Path) -> StudyConfig:
    """Read and validate a study file."""
    try:
        config = OmegaConf.merge(OmegaConf.structured(StudyConfig), OmegaConf.load(path))
        # Not `to_object`: an interpolation in an override belongs to the job's config.
        fields: Any = OmegaConf.to_container(config, resolve=False, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise TenfoldError(f"{path}: {error.full_key or 'the file'}: {str(error).splitlines()[0]}") from error
    except (yaml.YAMLError, OSError, ValueError, TypeError) as error:
        raise TenfoldError(f"{path} is not a study: {error}") from error
    study = StudyConfig(**fields | {"arms": {name: ArmConfig(**arm) for name, arm in fields["arms"].items()}})
    require(study.baseline in study.arms, f"{path}: the baseline '{study.baseline}' is not one of {list(study.arms)}.")
    require(study.seeds, f"{path}: seeds is empty.")
    for name, arm in study.arms.items():
        require(all(arm.grid.values()), f"{path}: the grid of {name} has a key without values.")
        overrides = [*study.overrides, *arm.overrides]
        require(all(isinstance(override, str) for override in overrides), f"{path}: write each override as key=value.")
        overridden_keys = map(get_override_key, [*overrides, *arm.grid])
        require("seed" not in overridden_keys, f"{path}: {name} sets `seed`. List the seeds in `seeds`.")
    return study


def _iterate_requests(study: StudyConfig, command_overrides: Sequence[str]) -> Iterator[JobRequest]:
    """`command_overrides` take precedence. One value removes its key from the grids, and several add it to all."""
    override_by_key = deduplicate_overrides(command_overrides)
    parsed_by_key = dict(zip(override_by_key, parse_overrides(override_by_key.values()), strict=True))
    seeds: Sequence[Any] = study.seeds
    if seed_override := parsed_by_key.pop("seed", None):
        seeds = list_sweep_values(seed_override) or [seed_override.get_value_element_as_str()]
    command_grid, fixed_overrides = {}, []
    for key, parsed in parsed_by_key.items():
        if parsed.is_sweep_override():
            command_grid[parsed.get_key_element()] = list_sweep_values(parsed)
        else:
            fixed_overrides.append(override_by_key[key])
    # The seed is the outer loop, so that an interrupted study has complete pairs of arms.
    for seed, (name, arm) in product(seeds, study.arms.items()):
        grid = {key: values for key, values in arm.grid.items() if get_override_key(key) not in override_by_key}
        grid |= command_grid
        for combination in product(*grid.values()):
            point = dict(zip(grid, combination, strict=True))
            overrides = [*study.overrides, *arm.overrides]
            if point:
                overrides.append("eval.validation=true")
            grid_overrides = [_format_override(key, value) for key, value in point.items()]
            overrides += [*fixed_overrides, *grid_overrides, f"seed={seed}"]
            yield JobRequest(name, list(deduplicate_overrides(overrides).values()), point)


def _format_override(key: str, value: Any) -> str:
    return f"{key}={value if isinstance(value, str) else json.dumps(value)}"
