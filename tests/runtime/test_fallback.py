"""Where the Hopper family cannot compile, the portable one runs."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from conftest import GPU, HOPPER, Backend, exact, needs_hopper, needs_triton, plan_anew

import tilewright as tw
from tilewright.planning.targets import TARGETS
from tilewright.runtime import devices

pytestmark = needs_triton


@pytest.fixture
def fresh(monkeypatch):
    caches = (devices._vetoed, devices._gpu_target)
    plan_anew(monkeypatch)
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
    monkeypatch.setitem(sys.modules, "tilewright.ops.gemm.launch.hopper", None)
    backend = Backend("portable", "cuda" if GPU else "cpu")
    x = backend.integers(8, 64)
    assert tw.plan(tw.linear, x, x).pipeline == "hopper"
    with pytest.warns(UserWarning, match="portable kernels.*did not compile.*hopper") as warnings:
        for call in calls:
            call(backend)
    assert sum("portable" in str(w.message) for w in warnings) == 1 and ran == ["portable"] * 3
    with pytest.raises(ValueError, match="pipeline='hopper' cannot run: it did not compile"):
        tw.linear(x, x, pipeline="hopper")


def pretend(monkeypatch, version="3.9.0", name="NVIDIA H100", sm=90, sms=132, memory=(2619, 5120)):
    gpu = SimpleNamespace(name=name, major=sm // 10, minor=sm % 10, multi_processor_count=sms)
    limits = {
        "max_shared_mem": 232448,
        "mem_clock_rate": memory[0] * 1000,
        "mem_bus_width": memory[1],
    }
    utils = SimpleNamespace(get_device_properties=lambda index: limits)
    monkeypatch.setattr("tilewright.runtime.triton.driver.utils", lambda: utils)
    monkeypatch.setattr("triton.__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize("version", ["3.6.0", "3.10.0"])
def test_another_triton_costs_one_warning_with_the_cure(fresh, monkeypatch, version):
    pretend(monkeypatch, version)
    words = f"written for Triton 3.8 and 3.9, and this is {version}; install PyTorch"
    with pytest.warns(UserWarning, match=words) as warnings:
        targets = [devices.target_of(torch.device("cuda", i)) for i in (0, 1, 0)]
    assert len(warnings) == 1 and all(target.hopper_veto for target in targets)


@pytest.mark.parametrize("version", ["3.6.0", "3.9.0"])
def test_the_environment_turns_the_family_off_in_silence(fresh, monkeypatch, recwarn, version):
    pretend(monkeypatch, version)
    monkeypatch.setenv("TILEWRIGHT_PIPELINE", "fast")
    with pytest.raises(ValueError, match="TILEWRIGHT_PIPELINE is 'fast': want 'portable'"):
        devices.target_of(torch.device("cuda", 0))
    monkeypatch.setenv("TILEWRIGHT_PIPELINE", "portable")
    target = devices.target_of(torch.device("cuda", 0))
    assert target.hopper_veto == "TILEWRIGHT_PIPELINE is portable"
    assert not [w for w in recwarn if w.category is UserWarning]


@pytest.mark.parametrize("version", ["3.8.0", "3.9.1"])
def test_an_h100_is_planned_as_its_name_is(fresh, monkeypatch, version):
    pretend(monkeypatch, version)
    assert replace(devices.target_of(torch.device("cuda", 0)), name="h100") == TARGETS["h100"]


@pytest.mark.parametrize(
    "card, bytes_per_us",
    [
        (("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90, 16, (2619, 640)), 3.8e5),
        (("NVIDIA H20", 90, 78, (2619, 6144)), 3.6e6),
        (("NVIDIA GB10", 121, 48, (4266, 256)), 2.5e5),
    ],
)
def test_a_card_has_its_own_memory_rate(fresh, monkeypatch, card, bytes_per_us):
    pretend(monkeypatch, "3.9.0", *card)
    target = devices.target_of(torch.device("cuda", 0))
    assert (target.sms, target.bytes_per_us) == (card[2], bytes_per_us)


@needs_hopper
def test_a_cluster_that_the_driver_refuses_costs_one_warning(fresh, monkeypatch, ran):
    monkeypatch.setattr("tilewright.runtime.triton.driver.max_clusters", lambda *_: 0)
    backend = Backend("portable", "cuda")
    x, weight = backend.integers(144, 2048), backend.integers(152, 2048)
    assert "cluster1x1x1" not in tw.plan(tw.linear, x, weight).name
    with pytest.warns(UserWarning, match="no room here for a cluster"):
        assert torch.equal(tw.linear(x, weight), exact(x, weight).bfloat16())
    assert ran == ["portable"]
