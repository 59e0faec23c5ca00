"""Weights that are read before the kernel ahead has ended, as the decoder promises they may be."""

import pytest
import torch
from conftest import exact, needs_gpu
from forcing import draws, force, name_of  # noqa: F401

import tilewright as tw
from tilewright.core.modes import within
from tilewright.ops.gemm.plan.hopper import candidates

FEW_ROWS = [(1, 8, 8), (5, 200, 520), (16, 3000, 2312), (3, 20000, 1096)]


def launch_of(x, weight, **options):
    with within(static_weights=True):
        return tw.plan(tw.linear, x, weight, target="h100", **options).work._launch


def meta(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_only_few_rows_of_plain_weights_that_are_not_copied_first_rest():
    x, weight = meta(16, 4096), meta(4096, 4096)
    assert launch_of(x, weight).problem.static_weights
    assert not tw.plan(tw.linear, x, weight, target="h100").work._launch.problem.static_weights
    assert not launch_of(meta(17, 4096), weight).problem.static_weights
    assert not launch_of(x, tw.quantize(weight, "int4", block=(1, 128))).problem.static_weights
    assert not launch_of(meta(16, 4095), meta(4096, 4095), pipeline="hopper").problem.static_weights


@pytest.mark.parametrize("n, k", [(2560, 2560), (5120, 13824), (27648, 5120)])
def test_they_wait_in_all_of_an_sm(n, k):
    tiling = launch_of(meta(1, k), meta(n, k)).tiling
    assert (tiling.config.k, tiling.resident) == (256, 1)


@pytest.mark.parametrize("n, k", [(4096, 4096), (6144, 4096), (4096, 14336), (2560, 2560)])
def test_they_are_read_once_for_all_rows(n, k):
    for m in range(1, 17):
        assert launch_of(meta(m, k), meta(n, k)).grid.tiles_m == 1


@pytest.mark.parametrize(
    "kernel, schedule",
    [
        *(pytest.param(k, None, id=name_of(k)) for k in candidates.WHOLE_TILE_KERNELS),
        pytest.param((candidates.FLAT, False), None, id="flat"),
        pytest.param(candidates.SHARING_KERNELS[0], tw.StreamK(), id="shared"),
    ],
)
def test_rings_of_any_length_are_filled_early(hopper, force, kernel, schedule):  # noqa: F811
    picks = force(kernel)
    for m, n, k in draws(FEW_ROWS):
        x, weight = hopper.integers(m, k), hopper.integers(n, k)
        torch.cuda.synchronize()
        with within(static_weights=True):
            y = hopper.linear(x, weight, schedule=schedule)
        assert torch.equal(y, exact(x, weight).bfloat16()), (m, n, k, picks[-1])


@needs_gpu
def test_inputs_and_residuals_are_still_waited_for(kernels):
    shuffle = torch.eye(2048, dtype=torch.bfloat16, device="cuda").roll(1, 0)
    x, zeros = kernels.integers(2, 2048), shuffle.new_zeros(2, 2048)
    torch.cuda.synchronize()

    def chain():
        y = x
        with within(static_weights=True):
            for _ in range(50):
                y = kernels.linear(y, shuffle)
                y = kernels.linear(zeros, shuffle, epilogue=torch.add, aux=(y,))
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(5):
        x.copy_(kernels.integers(2, 2048))
        graph.replay()
        assert torch.equal(y, x.roll(50, 1))
