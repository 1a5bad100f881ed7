"""AdamW on fp32 master weights, so that no small update is lost to bf16 rounding."""

import math
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from tenfold.modeling import fsdp
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import require

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    """Takes fp32 parameters and casts them to `dtype`, keeping the originals. FSDP casts sharded ones itself.

    Every update is in place, so CUDA graphs that read the parameters stay valid.
    """

    def __init__(self, parameters: dict[str, nn.Parameter], config: TrainConfig, dtype: torch.dtype) -> None:
        self.config = config
        self.step_count = 0
        self.masters: dict[str, Tensor] = dict(parameters)
        self._cast_parameters: list[Tensor] = []
        if dtype != torch.float32 and not fsdp.is_sharded():
            for name, parameter in parameters.items():
                self.masters[name] = master = parameter.detach()
                parameter.data = master.to(dtype)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, master))
                self._cast_parameters.append(parameter)
        self.adam = torch.optim.AdamW(
            self.masters.values(),
            lr=config.lr,
            betas=(config.adam_beta1, config.adam_beta2),
            eps=config.adam_epsilon,
            weight_decay=config.weight_decay,
            fused=True,
        )
        self._offloads_moments = config.offload_optimizer and not config.offload_parameters  # FSDP then offloads all
        # Allocated now, so that a lack of memory shows at once and they do not fragment the activations' memory.
        for master in self.masters.values():
            device = "cpu" if self._offloads_moments else None
            moments = {moment: torch.zeros_like(master, device=device, requires_grad=False) for moment in MOMENTS}
            self.adam.state[master] = {"step": torch.zeros((), device=master.device), **moments}

    @torch.no_grad()
    def step(self, loss: float) -> float:
        """Apply and clear the gradients, and return their norm before clipping."""
        norm = float(fsdp.get_full_tensor(nn.utils.clip_grad_norm_(self.masters.values(), self.config.max_grad_norm)))
        try:
            require(
                math.isfinite(loss) and math.isfinite(norm),
                f"The loss ({loss}) or its gradient's norm ({norm}) is not finite, so no update was made. "
                "Lower train.lr, or check the size of the rewards.",
            )
            self.step_count += 1
            self.adam.param_groups[0]["lr"] = self._compute_learning_rate()
            if self._offloads_moments:
                self._step_with_offloaded_moments()
            else:
                self.adam.step()
            self._copy_masters()
        finally:
            self.zero_grad()
        return norm

    def _step_with_offloaded_moments(self) -> None:
        """Run the fused kernel of `adam.step` on one parameter at a time, with a device copy of its moments."""
        group = self.adam.param_groups[0]
        settings = {key: group[key] for key in ("lr", "eps", "weight_decay", "amsgrad", "maximize", "fused")}
        settings["beta1"], settings["beta2"] = group["betas"]
        for master in self.masters.values():
            if master.grad is None:
                continue
            weight, gradient = fsdp.get_local_tensor(master), fsdp.get_local_tensor(master.grad)
            state = self.adam.state[master]
            host_moments = [fsdp.get_local_tensor(state[moment]) for moment in MOMENTS]
            first, second = (moment.to(weight.device, copy=True) for moment in host_moments)
            adamw([weight], [gradient], [first], [second], [], [state["step"]], **settings)
            for host_moment, updated in zip(host_moments, (first, second), strict=True):
                host_moment.copy_(updated)

    def zero_grad(self) -> None:
        self.adam.zero_grad()

    def _compute_learning_rate(self) -> float:
        """Warm-up multiplies a cosine decay that starts at step 1; transformers' schedules decay after warm-up."""
        warmup_factor = min(1.0, self.step_count / max(1, self.config.warmup_steps))
        progress = min(1.0, (self.step_count - 1) / self.config.decay_steps) if self.config.decay_steps else 0.0
        return self.config.lr * warmup_factor * (1 + math.cos(math.pi * progress)) / 2

    @torch.no_grad()
    def _copy_masters(self) -> None:
        for parameter, master in zip(self._cast_parameters, self.masters.values(), strict=False):
            parameter.copy_(master)

    def get_state(self) -> dict[str, Tensor]:
        """Return every tensor of a checkpoint. After filling them in place, pass them to `load_state`."""
        # A parameter's count is less than `steps` if some steps gave it no gradient.
        counts = torch.stack([self.adam.state[master]["step"] for master in self.masters.values()]).cpu()
        tensors = {"steps": torch.tensor([self.step_count]), "counts": counts}
        for name, master in self.masters.items():
            tensors[f"weight.{name}"] = master.detach()
            tensors |= {f"{moment}.{name}": self.adam.state[master][moment] for moment in MOMENTS}
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        """Finish restoring a checkpoint whose values were read into the tensors of `get_state`."""
        self.step_count = int(tensors["steps"])
        for master, count in zip(self.masters.values(), tensors["counts"].tolist(), strict=True):
            self.adam.state[master]["step"].fill_(count)
        self._copy_masters()


def _move_gradient(master: Tensor, parameter: Tensor) -> None:
    """Accumulate the micro-batches' gradients in fp32."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
