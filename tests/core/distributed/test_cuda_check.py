import pytest
import torch

from tenfold.distributed.local_runner import LocalRunner
from tenfold.utils.errors import TenfoldError


def test_worker_with_unusable_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with LocalRunner(cpus=1).reserve_resources({}) as start_workers, start_workers() as placement:
        placement.require_cuda()
        placement.workers[0].has_gpus = True
        with pytest.raises(TenfoldError, match=r"127\.0\.0\.1.*driver.*runner\.gpus=0"):
            placement.require_cuda()
