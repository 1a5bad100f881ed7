import numpy as np
import torch

from tenfold.inference.decode_state import DecodeState
from tenfold.inference.sequence import EngineSequence
from tenfold.types.sampling import Request, SamplingParams


def test_clone_copies_every_tensor():
    sequence = EngineSequence(0, Request([5, 6], SamplingParams(top_k=4, end_ids=(0,)), seed=0))
    sequence.append_tokens([7], [0.0])
    state = DecodeState.build([sequence], np.array([0]), 2, 3, 16, torch.device("cpu"))
    clone = state.clone()
    assert clone.sampling.candidate_count == state.sampling.candidate_count
    for actual, expected in zip(clone.get_tensors(), state.get_tensors(), strict=True):
        assert torch.equal(actual, expected) and actual.data_ptr() != expected.data_ptr()
