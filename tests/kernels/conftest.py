"""These tests need only torch, Triton and pytest, so that they run on a bare GPU machine."""

import pytest
import torch

from kvferry_kernels.devices import open_device


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        gpu = metafunc.config.getoption("--gpu")
        metafunc.parametrize("device", ["gpu"] if gpu else ["interpreter", "cpu"], indirect=True)


@pytest.fixture
def device(request, monkeypatch):
    """Where copies run: compiled on a GPU, or in Triton's interpreter, or in torch on the CPU."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if request.param == "gpu":
        assert torch.cuda.is_available(), "--gpu needs a GPU, and torch finds none"
        return open_device(torch.device("cuda", torch.cuda.current_device()))
    if request.param == "interpreter":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return open_device(torch.device("cpu"))
