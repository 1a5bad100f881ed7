"""Registers classes as options of Hydra's config groups."""

import dataclasses
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from tenfold.utils import registry


def select_by_task(demo_value: Any, other_value: Any, *, _root_: DictConfig) -> Any:
    """`${by_task:A,B}` is A for the generated sums of `task=arithmetic`, and B for any other questions."""
    is_arithmetic = registry.get_registered_name(_root_.task._target_) == "task/arithmetic"
    is_demo = is_arithmetic and not (_root_.task.path or _root_.task.eval_path or _root_.task.hub.name)
    return demo_value if is_demo else other_value


def select_if_off_policy(off_policy_value: Any, on_policy_value: Any, *, _root_: DictConfig) -> Any:
    """`${if_off_policy:A,B}` is B if the trainer's own model samples with its current weights, and otherwise A."""
    uses_trainer_model = registry.get_registered_name(_root_.sampler._target_) == "sampler/torch"
    return on_policy_value if uses_trainer_model and not _root_.train.max_staleness else off_policy_value


OmegaConf.register_new_resolver("by_task", select_by_task, replace=True)
OmegaConf.register_new_resolver("if_off_policy", select_if_off_policy, replace=True)


def register(group: str, name: str, cls: type) -> None:
    """Make the override `group=name` build the dataclass `cls`. Its fields are the only valid config keys."""
    target = f"{cls.__module__}.{cls.__qualname__}"
    registry.add_target(target, f"{group}/{name}")
    schema = dataclasses.make_dataclass(
        f"{cls.__name__}Config",
        [("_target_", str, target)],
        bases=(cls,),
        namespace={"__orig_bases__": ()},  # OmegaConf would read a generic base's parameters as those of a dict
    )
    ConfigStore.instance().store(name, schema, group, package="_global_" if group == "schema" else None)
