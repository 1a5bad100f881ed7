"""Subclasses of a model's stock decoder layers that add compilation and gradient checkpointing.

A wrapper module would rename the parameters, and with them the tensors of every checkpoint.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tenfold.modeling.compilation import compile_function, mark_dynamic


def find_decoder_layers(hf_model: Any) -> list[nn.Module]:
    """Return the text decoder's layers. transformers names their classes only in `_no_split_modules`."""
    names = set(hf_model._no_split_modules or ())
    decoder = hf_model.get_decoder() if hasattr(hf_model.config, "vision_config") else hf_model
    return [module for module in decoder.modules() if any(cls.__name__ in names for cls in type(module).__mro__)]


def extend_decoder_layers(hf_model: Any, gradient_checkpointing: bool) -> None:
    """Change each decoder layer's class to its extended subclass, in place."""
    for layer in find_decoder_layers(hf_model):
        layer.__class__ = _create_subclass(layer.__class__, gradient_checkpointing)  # type: ignore[arg-type]


@cache
def _create_subclass(stock_class: Any, gradient_checkpointing: bool) -> type:
    class ExtendedDecoderLayer(stock_class):
        stock_forward = stock_class.forward

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            if (backend := kwargs.get("attention_backend")) and backend.uses_kv_cache:
                return self.forward(*args, **kwargs)  # FSDP's hooks use other streams, which breaks graph capture
            return super().__call__(*args, **kwargs)

        def forward(self, *args: Any, **kwargs: Any) -> Any:
            backend = kwargs.get("attention_backend")
            run = _run_compiled_layer if backend and backend.compiles_layers else _run_layer
            # transformers' own checkpointing acts only in training mode, which would also enable dropout.
            if gradient_checkpointing and torch.is_grad_enabled():
                return checkpoint(partial(run, self, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
            return run(self, *args, **kwargs)

    return ExtendedDecoderLayer


def _run_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.stock_forward(*args, **kwargs)


def _run_compiled_layer(layer: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled() and not hidden_states.requires_grad:
        # With frozen embeddings, the first layer would otherwise need a graph of its own.
        hidden_states = hidden_states.detach().requires_grad_()
    for tensor in _iterate_tensors((hidden_states, args, kwargs)):
        if tensor.ndim:  # activations are [..., tokens, size] and ids [..., tokens]
            mark_dynamic(tensor, -2 if tensor.is_floating_point() else -1)
    return _get_compiled_layer()(layer, hidden_states, *args, **kwargs)


def _iterate_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _iterate_tensors(child)


@cache
def _get_compiled_layer() -> Callable[..., Any]:
    return compile_function(_run_layer)
