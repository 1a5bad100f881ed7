"""Finds the installed papers, composes a config from overrides, and instantiates it."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf, open_dict

from tenfold.utils import registry
from tenfold.utils.config_keys import reject_unknown_keys
from tenfold.utils.errors import TenfoldError, require

CONFIG_ROOT = (Path(__file__).parents[1] / "conf").resolve()
VERSION_BASE = "1.3"


@cache
def find_config_directories() -> list[Path]:
    """Return the `conf` directories of the core and each installed paper. Importing a paper registers its classes."""
    import_module("tenfold.launch.builtin")
    modules = sorted({point.value for point in entry_points(group="tenfold.papers")})
    paper_directories = [Path(str(import_module(module).__file__)).parent for module in modules]
    for package_directory in (CONFIG_ROOT.parent, *paper_directories):
        registry.load_former_targets(package_directory)
    return [CONFIG_ROOT, *(directory / "conf" for directory in paper_directories)]


def list_experiments() -> dict[str, str]:
    """Return each experiment's name, with the comment on the second line of its file."""
    files = [file for directory in find_config_directories() for file in sorted(directory.glob("experiment/*.yaml"))]
    return {file.stem: "".join(file.read_text().splitlines()[1:2]).lstrip("# ") for file in files}


def get_install_hint(name: str) -> str:
    """Return the sentence that follows an error about an unknown experiment or study."""
    return f" If it is a paper, install its package: `pip install ./packages/{name}` in Tenfold's checkout."


def expand_task_lists(overrides: Sequence[str]) -> list[str]:
    """Expand `task=[a,b]`, which Hydra itself would merge into one task."""
    expanded = []
    for override in overrides:
        if task_list := re.fullmatch(r"task=\[([\w, ]+)\]", override):
            expanded += [
                "task=suite",
                *(f"+task@task.tasks.{name}={name}" for name in re.findall(r"\w+", task_list[1])),
            ]
        else:
            expanded.append(override)
    return expanded


def compose_config(overrides: Sequence[str]) -> DictConfig:
    """Compose one job's config from overrides in Hydra's syntax."""
    find_config_directories()
    overrides = expand_task_lists(overrides)
    with _initialize_hydra():
        composed = compose("config", overrides, return_hydra_config=True)
    return remove_hydra_node(composed, composed.hydra)


@contextmanager
def _initialize_hydra() -> Iterator[None]:
    """Use the `tenfold` command's Hydra. That of a user's own Hydra program is replaced, and then restored."""
    state = GlobalHydra.instance()
    previous = state.hydra
    if previous and is_tenfold_search_path(previous.config_loader.get_search_path()):
        yield
        return
    state.clear()
    try:
        with initialize_config_dir(str(CONFIG_ROOT), version_base=VERSION_BASE):
            yield
    finally:
        if previous:
            GlobalHydra.instance().initialize(previous)


def is_tenfold_search_path(search_path: ConfigSearchPath) -> bool:
    """Return whether Hydra is composing Tenfold's configs, and not another program's."""
    return any(entry.path.endswith(str(CONFIG_ROOT)) for entry in search_path.get_path())


def remove_hydra_node(config: DictConfig, hydra: Any) -> DictConfig:
    """Return a copy of `config` without Hydra's own settings, and with the name of the chosen experiment."""
    name = hydra.runtime.choices.get("experiment")
    require(name, f"Choose an experiment with experiment=NAME: {', '.join(list_experiments())}.")
    config = config.copy()
    with open_dict(config):
        config.pop("hydra", None)
        config.experiment = name
    return config


def to_plain_dict(config: DictConfig) -> dict[str, Any]:
    """Return `config` as JSON data, with its interpolations resolved."""
    return json.loads(json.dumps(OmegaConf.to_container(config, resolve=True, enum_to_str=True)))


def build_experiment(config: DictConfig) -> Any:
    """Instantiate `config`. An unknown key, a missing value or an invalid one raises `TenfoldError`."""
    reject_unknown_keys(config)
    missing = sorted(OmegaConf.missing_keys(config))
    require(not missing, f"These keys need a value: {', '.join(missing)}.")
    try:
        return instantiate(config, _convert_="object")
    except InstantiationException as error:
        cause = error.__cause__
        raise cause if isinstance(cause, TenfoldError) else TenfoldError(str(error)) from None
