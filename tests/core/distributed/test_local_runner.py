import os

import torch

from tenfold.distributed.local_runner import LocalRunner


def test_local_runner_restores_environment_and_thread_count(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    thread_count = torch.get_num_threads()
    with LocalRunner(cpus=thread_count + 1, gpus=0).reserve_resources({}):
        assert (os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads()) == ("", thread_count + 1)
    assert (os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads()) == ("3", thread_count)
