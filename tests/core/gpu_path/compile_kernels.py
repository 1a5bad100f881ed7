"""Compiles each Triton kernel without a GPU, and prints the target of each result."""

import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tenfold.modeling.triton_kernels import paged_attention, softmax

SHARED_MEMORY_BYTES = 99 * 1024  # the smallest limit among GPUs with bf16


def compile_kernel(kernel, capability, types, constants, options):
    def get_type(name):
        return "constexpr" if name in constants else types.get(name, "*fp32" if name.endswith("_ptr") else "i32")

    signature = {name: get_type(name) for name in kernel.arg_names}
    aligned = [index for index, name in enumerate(kernel.arg_names) if name.endswith(("_ptr", "_stride"))]
    source = ASTSource(kernel, signature, constants, {(index,): [["tt.divisibility", 16]] for index in aligned})
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_MEMORY_BYTES, compiled.metadata.shared
    print(re.search(r"\.target (sm_\d+)", compiled.asm["ptx"])[1])
    return compiled


def compile_attention(capability, is_decode, is_split):
    types = dict.fromkeys(["query_ptr", "key_ptr", "value_ptr", *["output_ptr"] * (not is_split)], "*bf16")
    types |= dict.fromkeys(["pool_addresses_ptr", "table_addresses_ptr", "lengths_ptr", "query_offsets_ptr"], "*i64")
    constants = {"KV_HEADS": 4, "GROUP_SIZE": 7, "HEAD_DIM": 128, "IS_DECODE": is_decode, "IS_SPLIT": is_split}
    constants |= paged_attention.get_block_sizes(7 if is_decode else 63, 128, torch.bfloat16)
    kernel, options = paged_attention.paged_attention_kernel, paged_attention.LAUNCH_OPTIONS
    return compile_kernel(kernel, capability, types | {"scale_log2": "fp32"}, constants, options)


if __name__ == "__main__":
    for capability in (80, 90):
        for is_decode, is_split in [(True, True), (True, False), (False, False)]:
            compile_attention(capability, is_decode, is_split)
        sizes = {"HEAD_DIM": 128, "BLOCK_S": paged_attention.MAX_SPLITS, "BLOCK_D": 128}
        compile_kernel(paged_attention.merge_splits_kernel, capability, {"output_ptr": "*bf16"}, sizes, {})
        for kernel in (softmax.softmax_statistics_kernel, softmax.softmax_gradient_kernel):
            sizes = {"COLUMNS": 151936, "BLOCK": softmax.BLOCK_SIZE}
            compile_kernel(kernel, capability, {"logits_ptr": "*bf16"}, sizes, {"num_warps": 8})
