"""`tenfold -m`: converts the jobs of Hydra's sweeper to a sweep."""

import json
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from tenfold.sweep.definition import JobRequest, SweepSpec
from tenfold.sweep.overrides import deduplicate_overrides, get_override_key, list_sweep_values, parse_overrides
from tenfold.utils.redaction import redact


def prepend_first_sweep_values(arguments: list[str]) -> list[str]:
    """Insert `key=a` before each `key=a,b`.

    Hydra first composes a config without the swept overrides, so `experiment=a,b train.steps=2` would find no
    `train`. Its sweeper takes the last override of a key, so the jobs stay the same.
    """
    expanded = []
    for argument in arguments:
        if "=" in argument and not argument.startswith("-"):
            (override,) = parse_overrides([argument])
            if values := list_sweep_values(override):
                expanded.append(f"{override.get_key_element()}={values[0]}")
        expanded.append(argument)
    return expanded


def build_sweep(job_overrides: Sequence[Sequence[str]], hydra_config: Any) -> SweepSpec:
    """Build a sweep whose arms are named by the overrides that vary between jobs, other than the seed."""
    common_overrides = set.intersection(*map(set, job_overrides))
    search_path = _build_search_path_overrides(hydra_config)
    requests = []
    for overrides in job_overrides:
        varying = [override for override in overrides if override not in common_overrides]
        arm = " ".join(override for override in varying if get_override_key(override) != "seed")
        requests.append(JobRequest(redact(arm) or None, [*overrides, *search_path]))
    arguments = OmegaConf.to_container(hydra_config.overrides.task, resolve=False) or ()
    command = ["tenfold", "-m", *deduplicate_overrides(map(str, arguments)).values(), *search_path]
    return SweepSpec(requests, command)


def _build_search_path_overrides(hydra_config: Any) -> list[str]:
    """A job's process composes its config again, and must find the directories of `--config-dir` too."""
    sources = [source for source in hydra_config.runtime.config_sources if source.provider.endswith("command-line")]
    directories = [f"{source.schema}://{source.path}" for source in sources]
    return [f"hydra.searchpath={json.dumps(directories, ensure_ascii=False)}"] if directories else []
