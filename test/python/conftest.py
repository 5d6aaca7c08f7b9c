import pytest
import torch

from lowtide import _plan


@pytest.fixture(scope="session")
def cache_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def fresh_process(cache_folder, monkeypatch):
    """Every test runs in checking mode, and starts with nothing compiled."""
    monkeypatch.setenv("LOWTIDE_CHECK", "1")
    monkeypatch.setenv("LOWTIDE_CACHE_DIR", str(cache_folder))
    monkeypatch.setattr(_plan, "_plans", [])
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["auto", "lean", "min"])
def budget(request):
    return request.param
