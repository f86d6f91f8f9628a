import pytest
import torch

from tests.devices import DEVICE, HALF, use_triton


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    use_triton(monkeypatch)
    torch.manual_seed(0)
    with DEVICE:
        yield


@pytest.fixture(params=[torch.float32, HALF], ids=["full", "half"])
def dtype(request):
    return request.param
