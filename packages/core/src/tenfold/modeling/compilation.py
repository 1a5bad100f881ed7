"""torch.compile with one graph for any number of tokens."""

from collections.abc import Callable

import torch
from torch import Tensor

# The variants of a decoder layer (model, gradient mode, window, adapter on or off) share one code object.
RECOMPILE_LIMIT = 64
# This fusion guards on the number of tokens, which would compile a second graph.
INDUCTOR_OPTIONS: dict[str, str | int | bool | Callable] = {"triton.mix_order_reduction": False}


def compile_function[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Compile without graph breaks. Only the dimensions passed to `mark_dynamic` may vary between calls."""
    compiled = torch.compile(function, fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS)

    def call_compiled(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if torch.compiler.config.recompile_limit < RECOMPILE_LIMIT:  # the setting is local to a thread or task
            torch.compiler.config.recompile_limit = RECOMPILE_LIMIT
        return compiled(*args, **kwargs)

    return call_compiled


def mark_dynamic(tensor: Tensor, dimension: int) -> None:
    """Let `dimension` vary without recompilation. `torch._dynamo` is torch's documented way to do this."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension % tensor.ndim)
