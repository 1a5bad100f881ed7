"""The models of an experiment, with their sizes and what samples from them."""

import math
from dataclasses import dataclass

from tenfold.experiments.base import Experiment
from tenfold.launch.capacity.model_size import ModelSize, read_model_size
from tenfold.sampling.base import POLICY, Sampler
from tenfold.types.model import LinearHeadConfig, ModelConfig
from tenfold.types.training import TrainConfig

MASTER_BYTES = 4  # per trained parameter, in fp32
GRADIENT_BYTES = 4
OPTIMIZER_BYTES = 8  # Adam's two moments


@dataclass
class PlannedModel:
    """One copy of a model's weights, under its name in the experiment."""

    role: str
    config: ModelConfig
    train_config: TrainConfig | None  # None if it is frozen
    size: ModelSize
    sampler: Sampler | None
    is_agent: bool

    @property
    def is_fully_trained(self) -> bool:
        return self.train_config is not None and not self.train_config.lora_rank

    @property
    def offloads_parameters(self) -> bool:
        return self.train_config is not None and self.train_config.offload_parameters

    @property
    def offloads_optimizer(self) -> bool:
        return self.offloads_parameters or (self.train_config is not None and self.train_config.offload_optimizer)

    @property
    def quantized_parameter_count(self) -> int:
        """The frozen parameters that `model.quantization` packs into 4 bits."""
        is_quantized = self.config.quantization and not self.is_fully_trained
        return sum(map(math.prod, self.size.linear_shapes.values())) if is_quantized else 0

    @property
    def trained_parameter_count(self) -> int:
        if self.train_config is None:
            return 0
        if self.train_config.lora_rank:
            return self.size.count_lora_parameters(self.train_config.lora_rank, self.train_config.lora_target_modules)
        has_frozen_head = isinstance(self.config, LinearHeadConfig)
        return self.size.decoder_parameter_count - has_frozen_head * self.size.head_parameter_count

    @property
    def frozen_parameter_count(self) -> int:
        """The frozen parameters of the text decoder."""
        return self.size.decoder_parameter_count - self.is_fully_trained * self.trained_parameter_count

    @property
    def name_key(self) -> str:
        """The config key that selects this model, or for a stage's model the one that does by default."""
        return f"{self.role}.model" if self.is_agent else "model.name"


def list_models(experiment: Experiment, allow_torch: bool = False) -> list[PlannedModel]:
    """Return every model that `experiment` loads. `allow_torch` is passed to `read_model_size`."""
    agent_samplers = {sampler.role: sampler for sampler in experiment.agents.auxiliary_samplers}
    samplers = {POLICY: experiment.agents.policy, **agent_samplers}
    return [
        PlannedModel(
            role, config, train_config, read_model_size(config, allow_torch), samplers.get(role), role in agent_samplers
        )
        for role, (config, train_config) in experiment.get_all_model_specs().items()
    ]
