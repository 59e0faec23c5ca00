"""Where the Hopper family cannot compile, the portable one runs."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import GPU, HOPPER, Backend, exact, needs_triton

import tilewright as tw
from tilewright.ops import prepared
from tilewright.ops.moe import prepared as experts
from tilewright.runtime import devices

pytestmark = needs_triton


@pytest.fixture
def fresh(monkeypatch):
    caches = (prepared.prepare, experts.prepare, devices._vetoed, devices._gpu_target)
    monkeypatch.setattr(devices, "_vetoes", [])
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


def product(backend):
    x, weight = backend.integers(9, 128), backend.integers(64, 128)
    out = torch.ones(9, 64, device=backend.device)
    assert torch.equal(tw.linear(x, weight, out=out, accumulate=True), exact(x, weight) + 1)


def mixture(backend):
    x, up, down = backend.integers(5, 64), backend.integers(2, 64, 64), backend.integers(2, 64, 64)
    ids, weights = x.new_ones(5, 1, dtype=torch.int32), x.new_ones(5, 1)
    y = tw.fused_moe(x, up, down, weights, ids, activation="relu", gated=False)
    assert torch.equal(y, exact(exact(x, up[1]).relu().bfloat16(), down[1]).bfloat16())


@pytest.mark.skipif(GPU and not HOPPER, reason="the family does not run here anyway")
@pytest.mark.parametrize("calls", [(product, mixture), (mixture, product)])
def test_a_failure_to_compile_costs_one_warning(fresh, monkeypatch, ran, calls):
    monkeypatch.setattr(devices, "CPU", replace(devices.CPU, arch=90, sms=16))
    monkeypatch.setitem(sys.modules, "tilewright.runtime.hopper", None)
    backend = Backend("portable", "cuda" if GPU else "cpu")
    x = backend.integers(8, 64)
    assert tw.plan(tw.linear, x, x).pipeline == "hopper"
    with pytest.warns(UserWarning, match="portable kernels.*did not compile.*hopper") as warnings:
        for call in calls:
            call(backend)
    assert sum("portable" in str(w.message) for w in warnings) == 1 and ran == ["portable"] * 3
    with pytest.raises(ValueError, match="pipeline='hopper' cannot run: it did not compile"):
        tw.linear(x, x, pipeline="hopper")


def test_a_later_triton_costs_one_warning(fresh, monkeypatch):
    gpu = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132)
    utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 232448})
    runtime = SimpleNamespace(driver=SimpleNamespace(active=SimpleNamespace(utils=utils)))
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="4.0", runtime=runtime))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.warns(UserWarning, match=r"written for Triton 3\.9, and this is 4\.0") as warnings:
        targets = [devices.target_of(torch.device("cuda", i)) for i in (0, 1, 0)]
    assert len(warnings) == 1 and all(target.hopper_veto for target in targets)
