"""CUDA graphs of the decode step, one for each batch-size bucket."""

import gc
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from tenfold.inference.decode_state import DecodeState
from tenfold.modeling.device import round_up

BUCKET_STEP = 32


def get_bucket_size(row_count: int) -> int:
    """Powers of two up to `BUCKET_STEP`, and then its multiples. torch.compile would specialise on a size of 1."""
    return round_up(row_count, BUCKET_STEP) if row_count > BUCKET_STEP else max(2, 2 ** (row_count - 1).bit_length())


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """One stream for the process, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


class DecodeGraphs:
    """Captures `run_step` on first use of each shape. Discard this object if a parameter's address changes."""

    def __init__(self, run_step: Callable[[DecodeState], None]) -> None:
        self.run_step = run_step
        self.graphs: dict[Any, tuple[DecodeState, Callable[[], None]]] = {}
        self.memory_pool: Any = torch.cuda.graph_pool_handle()

    def load_state(self, state: DecodeState) -> tuple[DecodeState, Callable[[], None]]:
        """Copy `state` into a graph's static inputs. Return those, and the function that replays one step."""
        key = (state.sampling.end_ids.shape, state.sampling.candidate_count)
        if key not in self.graphs:
            static_state = state.clone()
            self.graphs[key] = static_state, self._capture(static_state).replay
        static_state, replay = self.graphs[key]
        for target, source in zip(static_state.get_tensors(), state.get_tensors(), strict=True):
            target.copy_(source)
        return static_state, replay

    def _capture(self, state: DecodeState) -> torch.cuda.CUDAGraph:
        state.lengths.zero_()  # inactive rows write nothing to the KV cache
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.run_step(state)  # compiles and autotunes, which synchronises
            if not self.graphs:
                self._require_no_synchronization(state)
        was_collecting = gc.isenabled()
        gc.disable()  # destroying another engine's graph would invalidate the capture
        try:
            with torch.cuda.graph(graph, self.memory_pool, stream, capture_error_mode="thread_local"):
                self.run_step(state)
        finally:
            if was_collecting:
                gc.enable()
        torch.cuda.current_stream().wait_stream(stream)
        return graph

    def _require_no_synchronization(self, state: DecodeState) -> None:
        """Raise a Python error where a capture would fail and could leave the CUDA context unusable."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            self.run_step(state)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
