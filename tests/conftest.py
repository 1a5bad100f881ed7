import functools
import os

import pytest
import torch
from hypothesis import settings

import tenfold  # noqa: F401  (switches the libraries' usage reports off)

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request, monkeypatch):
    """Runs a test on each device. On a GPU it skips compilation, which `tests/gpu_path` covers."""
    from tenfold.inference import factory
    from tenfold.modeling import loading
    from tenfold.trainer import path_selection

    monkeypatch.setattr(loading, "get_default_device", lambda: torch.device(request.param))
    monkeypatch.setitem(path_selection.CANDIDATE_PATHS, "cuda", [])
    monkeypatch.setitem(factory.CANDIDATE_FEATURES, "cuda", ["paged_attention", "cuda_graphs"])
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a tiny random model of the given architecture."""
    import tiny

    return functools.cache(lambda name="llama": tiny.save_model(tmp_path_factory.mktemp(name), name))
