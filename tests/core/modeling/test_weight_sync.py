"""The weight stream without vLLM, against the files that transformers and peft write."""

import json
import pickle
import sys

import pytest
import torch
from safetensors.torch import load_file

import tiny
from tenfold.modeling.weight_buckets import BucketUnpacker, pack_buckets
from tenfold.modeling.weight_sync import WeightReceiver, WeightSender
from tenfold.modeling.weight_transport import create_shared_buffer, open_shared_buffer
from tenfold.trainer.worker import TrainWorker
from tenfold.types.model import ModelConfig, Precision
from tenfold.types.training import TrainConfig
from tenfold.utils.errors import TenfoldError

CPU = torch.device("cpu")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs memfd_create")


def receive_weights(worker):
    sender, receiver = WeightSender(worker.model, 10_001), WeightReceiver(worker.model.device)
    receiver.open_buffer([sender.share_buffer()])
    weights = {}
    while True:
        bucket = sender.fill_bucket()
        weights |= {name: tensor.cpu() for name, tensor in receiver.receive_bucket(bucket)}
        if bucket.is_last:
            return weights, sender.get_adapter_config()


@pytest.mark.parametrize("buffer_bytes", [1, 7, 48, 1000])
def test_tensors_of_any_size_and_dtype_pass_through_the_buffer(buffer_bytes):
    expected = {
        "transposed": torch.randn(3, 4).T,
        "empty": torch.zeros(0, 2),
        "bf16": torch.randn(5).bfloat16(),
        "scalar": torch.tensor(3),
        "last": torch.zeros(0),
    }
    buffer, unpacker, actual = torch.empty(buffer_bytes, dtype=torch.uint8), BucketUnpacker(CPU), {}
    flags = []
    for bucket in pack_buckets(expected.items(), buffer):
        actual |= unpacker.unpack_bucket(bucket, buffer)
        flags.append(bucket.is_last)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert flags == [False] * (65 // buffer_bytes) + [True]  # the tensors have 66 bytes


@requires_linux
def test_host_buffer_is_mapped_through_its_handle():
    buffer, handle = create_shared_buffer(4, CPU)
    mapped = open_shared_buffer([pickle.loads(pickle.dumps(handle._replace(process_id="other")))], CPU)
    buffer.fill_(7)
    assert mapped.data_ptr() != buffer.data_ptr() and mapped.tolist() == [7] * 4
    with pytest.raises(TenfoldError, match=r"sampler\.colocate=false"):
        open_shared_buffer([handle._replace(device_id="other")], CPU)


@requires_linux
def test_full_weights_arrive_in_the_compute_dtype(tiny_model, device):
    weights, config = receive_weights(TrainWorker(ModelConfig(tiny_model(), Precision.bf16), TrainConfig(lora_rank=0)))
    expected = {name: tensor.bfloat16() for name, tensor in load_file(f"{tiny_model()}/model.safetensors").items()}
    torch.testing.assert_close(weights, expected, atol=0, rtol=0)
    assert config is None


@requires_linux
def test_adapter_arrives_as_peft_saves_it(tiny_model, tmp_path):
    tiny.save_adapter(tiny_model(), tmp_path, {}, 0)
    weights, config = receive_weights(TrainWorker(ModelConfig(str(tmp_path), Precision.fp32), TrainConfig(lora_rank=2)))
    torch.testing.assert_close(weights, load_file(tmp_path / "adapter_model.safetensors"), atol=0, rtol=0)
    actual, expected = json.loads(config), json.loads((tmp_path / "adapter_config.json").read_text())
    assert (actual["r"], actual["lora_alpha"]) == (expected["r"], expected["lora_alpha"])
    assert actual["target_modules"] == sorted(expected["target_modules"])
