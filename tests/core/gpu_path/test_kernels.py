"""The Triton kernels and the FlexAttention block mask, each against plain torch."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tenfold.modeling.attention import flex
from tenfold.modeling.attention.interface import LayerSpec
from tenfold.modeling.attention.kv_cache import KVCache, PrefillSpan
from tenfold.modeling.attention.paged import PagedDecodeAttention, PagedPrefillAttention, upload_block_tables
from tenfold.modeling.fused_logprobs import FusedLogprobs
from tenfold.types.prefix_tree import PrefixTree

pytest.importorskip("triton")
from tenfold.modeling.triton_kernels import paged_attention, softmax

LAYER = SimpleNamespace(layer_idx=0)


@pytest.fixture
def device(gpu):
    return torch.device("cuda" if gpu == "cuda" else "cpu")


def attend_densely(query, key, value, window):
    distances = torch.arange(key.shape[1])[:, None] - torch.arange(key.shape[1])
    mask = ((distances >= 0) & (distances < (window or key.shape[1]))).to(key.device)
    inputs = (tensor.double() for tensor in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*inputs, mask, scale=0.2, enable_gqa=True).transpose(0, 1)


@pytest.mark.parametrize(
    ("heads", "head_dim", "window", "min_programs"), [(6, 24, 0, 1), (2, 16, 70, 16), (4, 80, 0, 16)]
)
def test_paged_attention_matches_dense_attention(device, monkeypatch, heads, head_dim, window, min_programs):
    monkeypatch.setattr(paged_attention, "_count_multiprocessors", lambda _: 1)
    monkeypatch.setattr(paged_attention, "PROGRAMS_PER_MULTIPROCESSOR", min_programs)
    torch.manual_seed(0)
    query, key, value = (torch.randn(count, 151, head_dim, device=device) for count in (heads, 2, 2))
    expected = attend_densely(query, key, value, window).float()
    cache = KVCache([LayerSpec(LAYER, 2, head_dim, head_dim, torch.float32, window)], device)
    cache.allocate(200)
    for pool in cache.layers[0]:
        pool.fill_(torch.nan)  # no block may be read before it is written
    table = np.random.default_rng(0).permutation(200)[:151]

    prefill = PagedPrefillAttention(cache, [PrefillSpan(table[:90], 0), PrefillSpan(table[:150], 90)])
    actual = prefill.attend(LAYER, query[:, :150], key[:, :150], value[:, :150], 0.2, window)
    torch.testing.assert_close(actual, expected[:150], atol=1e-4, rtol=1e-4)

    _storage, addresses = upload_block_tables([table], device)
    tensors = (torch.tensor(values, device=device) for values in ([addresses[0], 0], [151, 0]))  # row 1 is padding
    actual = PagedDecodeAttention(cache, *tensors).attend(
        LAYER, *(t[:, [150, 0]] for t in (query, key, value)), 0.2, window
    )
    torch.testing.assert_close(actual, torch.stack([expected[150], 0 * expected[0]]), atol=1e-4, rtol=1e-4)
    assert torch.equal(cache.layers[0][0][table], key.transpose(0, 1))
    assert cache.layers[0][0].isnan().all(2).all(1).sum() == 200 - 151


def test_triton_head_matches_log_softmax(device, monkeypatch):
    monkeypatch.setattr(softmax, "BLOCK_SIZE", 256)
    torch.manual_seed(0)
    logits = (5 * torch.randn(3, 700, device=device)).requires_grad_()
    temperatures, banned, rows, columns = (
        torch.tensor(values, device=device)
        for values in ([1.0, 0.3, 2.0], [[-1, -1], [4, -1], [699, 0]], [0, 0, 1, 2], [3, 699, 0, 300])
    )
    is_banned = (torch.arange(700, device=device)[None, :, None] == banned[:, None]).any(2)
    reference = torch.distributions.Categorical(logits=(logits / temperatures[:, None]).masked_fill(is_banned, -1e9))
    expected = reference.logits[rows, columns], reference.entropy()
    actual = FusedLogprobs.apply(logits.clone(), temperatures, banned, rows, columns, softmax.TritonSoftmaxKernels())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weights = [torch.randn_like(output) for output in expected]
    gradients = (torch.autograd.grad(outputs, logits, weights) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.integers(1, 300)), min_size=1, max_size=3), min_size=1, max_size=5
    ),
    st.sampled_from([0, 5, 200, 400]),
)
def test_block_mask_covers_the_tree_and_marks_only_fully_visible_blocks_as_full(token_runs, window):
    """Uncompiled FlexAttention ignores the block lists, so the equivalence tests on a CPU do not cover them."""
    tree = PrefixTree([[token for token, count in runs for _ in range(count)] for runs in token_runs])
    backend = flex.FlexTreeAttention(tree, [window], torch.device("cpu"), compiles_layers=False)
    is_visible = np.eye(backend.token_count, dtype=bool)
    for path in tree.paths:
        distances = np.arange(len(path))[:, None] - np.arange(len(path))
        is_visible[np.ix_(path, path)] = (distances >= 0) & (distances < (window or len(path)))
    block_count = backend.token_count // flex.BLOCK_SIZE
    blocks = is_visible.reshape(block_count, flex.BLOCK_SIZE, block_count, flex.BLOCK_SIZE)

    def to_dense(counts, indices):
        dense = np.zeros((block_count, block_count), dtype=bool)
        for row in range(block_count):
            dense[row, indices[0, 0, row, : counts[0, 0, row]].numpy()] = True
        return dense

    lists = backend.block_lists_by_window[window]
    partial, full, partial_transposed, full_transposed = map(to_dense, lists[::2], lists[1::2], strict=True)
    assert (blocks.any((1, 3)) <= (partial | full)).all() and not (partial & full).any()
    assert (full == blocks.all((1, 3))).all()
    assert window or ((partial | full) == blocks.any((1, 3))).all()
    assert (partial_transposed == partial.T).all() and (full_transposed == full.T).all()


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    """In a new process, because this one may have defined the kernels for the interpreter."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output.split() == ["sm_80"] * 6 + ["sm_90"] * 6
