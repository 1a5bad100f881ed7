"""What a CUDA graph requires of the decode step, checked without a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tiny
from tenfold.inference.factory import create_engine
from tenfold.inference.model_runner import RunnerFeatures
from tenfold.modeling.attention.paged import PagedDecodeAttention
from tenfold.trainer import path_selection
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.sampling import Request, SamplingParams
from tenfold.types.training import TrainConfig

pytestmark = pytest.mark.usefixtures("emulated_gpu")
PARAMS = SamplingParams(0.7, top_p=0.9, top_k=20, min_tokens=5, max_tokens=5, end_ids=(0, 1))
# These read a value on the host, have an output shape that depends on values, or copy from the host.
SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "lift_fresh")


def sum_logprobs(samples, logprobs, entropy):
    return logprobs.sum()


def generate(engine, row_count, prompt_length):
    engine.wake_up()
    engine.generate([Request([seed + 2] * prompt_length, PARAMS, seed) for seed in range(row_count)])
    engine.sleep()


class StepRecorder(TorchDispatchMode):
    """Records the operators of a step, and the addresses of the tensors that it reads but did not create."""

    def __init__(self):
        super().__init__()
        self.operators, self.inputs, self.outputs = [], [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert not any(name in str(operator) for name in SYNCHRONIZING_OPERATORS), operator
        assert "aten.index." not in str(operator) or all(tensor.dtype != torch.bool for tensor in tensors[1:])
        created = {tensor.untyped_storage().data_ptr() for tensor in self.outputs}
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        self.inputs += [address for address in addresses if address not in created]
        self.operators.append((operator, [tensor.shape for tensor in tensors]))
        result = operator(*args, **kwargs or {})
        outputs = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.outputs += [tensor for tensor in outputs if tensor.untyped_storage().data_ptr() not in addresses]
        return result


@pytest.mark.parametrize(("lora_rank", "precision"), [(0, Precision.fp32), (4, Precision.bf16)])
def test_step_has_no_synchronization_and_no_moving_address(model_directory, monkeypatch, lora_rank, precision):
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cpu", [])
    monkeypatch.setattr(path_selection, "TRITON_DEVICES", set())
    worker = TrainWorker(
        ModelConfig(model_directory("gemma3_text"), precision), TrainConfig(lr=1e-2, lora_rank=lora_rank)
    )
    with monkeypatch.context() as patch:
        patch.setattr("tenfold.inference.factory.CANDIDATE_FEATURES", {"cpu": []})
        engine = create_engine(worker.model)
    engine.runner.features = RunnerFeatures(paged_attention=True)

    def launch_kernel(backend, module, query, *_):
        """The interpreter reads the kernel's arguments on the host, which a GPU does not."""
        arguments = backend.cache.addresses[module.layer_idx], backend.table_addresses, backend.lengths
        return query.transpose(0, 1) + 0 * torch.cat(arguments).sum()

    def forbid_host_read(*_):
        raise AssertionError("a decode step read a tensor on the host")

    run_step, recordings, static_states = engine.runner.run_paged_step, [], []

    def record_step(state):
        """Copies the state in and out of static tensors, as a graph does."""
        static_states[:] = static_states or [state]
        pairs = list(zip(static_states[0].get_tensors(), state.get_tensors(), strict=True))
        torch._foreach_copy_(*map(list, zip(*pairs, strict=True)))
        with monkeypatch.context() as patch, StepRecorder() as recorder:
            for method in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, method, forbid_host_read)
            run_step(static_states[0])
        torch._foreach_copy_(*reversed(list(map(list, zip(*pairs, strict=True)))))
        recordings.append((recorder.operators, recorder.inputs))

    monkeypatch.setattr(PagedDecodeAttention, "attend", launch_kernel)
    monkeypatch.setattr(
        "tenfold.modeling.attention.paged.PagedPrefillAttention.attend",
        lambda _, __, query, *___: query.transpose(0, 1),
    )
    monkeypatch.setattr(engine.runner, "run_paged_step", record_step)
    generate(engine, row_count=3, prompt_length=4)
    weights_before = [parameter.clone() for parameter in worker.model.parameters()]
    worker.train_step(tiny.create_random_samples(0), sum_logprobs)
    assert not all(map(torch.equal, weights_before, worker.model.parameters(), strict=True))
    generate(engine, row_count=4, prompt_length=9)  # the same bucket, with a newly allocated KV cache
    assert len(recordings) == 8 and all(recording == recordings[0] for recording in recordings)
    assert worker.model.head.projection.weight.data_ptr() in recordings[0][1]


def test_one_graph_serves_all_layers_and_sizes(model_directory):
    torch._dynamo.reset()
    counters.clear()
    worker = TrainWorker(ModelConfig(model_directory("qwen3"), Precision.fp32), TrainConfig(lora_rank=4))
    engine = create_engine(worker.model)
    assert worker.fallback_messages == engine.fallback_messages == []
    assert counters["stats"]["unique_graphs"] == 4  # the layer for training, scoring and inference; the sampler
    worker.train_step(tiny.create_random_samples(0, count=30, max_length=120), sum_logprobs)
    worker.compute_logprobs(tiny.create_random_samples(1))
    generate(engine, row_count=1, prompt_length=1)
    generate(engine, row_count=5, prompt_length=40)
    assert counters["stats"]["unique_graphs"] == 4 and not counters["graph_break"]
