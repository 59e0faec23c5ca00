"""Tiles that several workers share."""

import pytest
import torch
from conftest import exact

import tilewright as tw

SCHEDULES = [
    tw.DataParallel(),
    tw.DataParallel(persistent=True),
    tw.SplitK(2),
    tw.SplitK(5),
    tw.SplitK(1000),
    tw.StreamK(),
    *(tw.StreamK(workers, persistent) for workers in (1, 4, 7, 23) for persistent in (True, False)),
]
TILE = (64, 64, 64)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("k", [8, 200, 1032])  # under one step, ragged, several turns of the ring
def test_shared_tiles_get_their_epilogue_once(kernels, schedule, k):
    x, weight, bias = kernels.integers(130, k), kernels.integers(136, k), kernels.integers(136)
    out = kernels.integers(130, 136, dtype=torch.float32)
    expected = (exact(x, weight) + bias).relu() + out
    options = {"out": out, "accumulate": True, "schedule": schedule, "tile": TILE}
    assert torch.equal(kernels.linear(x, weight, bias, epilogue="relu", **options), expected)


@pytest.mark.parametrize("schedule", [tw.SplitK(3), tw.StreamK(5)], ids=str)
def test_gates_and_batches_are_shared_too(kernels, schedule):
    x, weight = kernels.integers(20, 328), kernels.integers(144, 328)
    gate, up = exact(x, weight).chunk(2, -1)
    y = kernels.linear(x, weight, gate="relu", out_dtype=torch.float32, schedule=schedule)
    assert torch.equal(y, gate.relu() * up)
    a, b = kernels.integers(3, 20, 328), kernels.integers(3, 72, 328)
    assert torch.equal(kernels.gemm(a, b.mT, schedule=schedule), exact(a, b).bfloat16())


def test_partials_are_not_rounded(kernels):
    x, weight = torch.zeros(2, 1, 256, dtype=torch.bfloat16, device=kernels.device)
    x[0, :3], x[0, 128:130] = x.new_tensor([2048, 952, 1]), x.new_tensor([-2048, -952])
    y = kernels.linear(x, weight + 1, schedule=tw.SplitK(2), tile=TILE)
    assert y.item() == 1


def test_each_call_sums_its_own_partials(kernels):
    weight, options = kernels.integers(72, 640), {"schedule": tw.StreamK(7), "tile": TILE}
    for _ in range(4):
        x = kernels.integers(40, 640)
        assert torch.equal(kernels.linear(x, weight, **options), exact(x, weight).bfloat16())


def test_the_same_call_gives_the_same_bits(kernels):
    x, weight = kernels.normal(40, 1024), kernels.normal(72, 1024)
    options = {"schedule": tw.StreamK(13), "tile": TILE, "out_dtype": torch.float32}
    first = kernels.linear(x, weight, **options)
    for _ in range(200 if kernels.device == "cuda" else 2):
        assert torch.equal(kernels.linear(x, weight, **options), first)


def test_a_workspace_may_hold_anything(kernels):
    x, weight = kernels.integers(100, 640), kernels.integers(72, 640)
    options = {"schedule": tw.StreamK(7), "tile": TILE}
    size = tw.plan(tw.linear, x, weight, pipeline=kernels.name, **options).workspace_bytes
    room = torch.full((size + 64,), 255, dtype=torch.uint8, device=kernels.device)
    y = kernels.linear(x, weight, workspace=room[:size], **options)
    assert torch.equal(y, exact(x, weight).bfloat16())
    assert (room[:size] != 255).any() and (room[size:] == 255).all()
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes: want {size}"):
        kernels.linear(x, weight, workspace=room[: size - 1], **options)
