"""Launches go to the device of their tensors. The devices are mocked, so no GPU is needed."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from tilewright.runtime.streams import on_stream


@pytest.fixture
def gpus(monkeypatch):
    state = SimpleNamespace(current=0, switches=0, contexts=[])

    def exchange(device):
        before, state.current = state.current, device
        state.switches += 1
        return before

    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange)
    monkeypatch.setattr(torch.cuda, "set_device", state.contexts.append)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: state.current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 100 + i, raising=False)
    return state


@pytest.mark.parametrize("device", [0, 1])
def test_a_launch_finds_its_device_current_and_leaves_the_callers(gpus, device):
    seen = []
    with ThreadPoolExecutor(1) as thread:
        for _ in range(2):
            call = (device, lambda *given: seen.append((gpus.current, *given)), "x")
            thread.submit(on_stream, *call).result()
    assert seen == [(device, "x", 100 + device)] * 2
    assert (gpus.current, gpus.switches, gpus.contexts) == (0, 4 * device, [device])
