"""Streams, threads and graphs."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import exact, needs_gpu

import tilewright as tw
from tilewright.runtime import counters

SHARED = {"schedule": tw.StreamK(61), "tile": (64, 64, 64)}


def test_threads_get_their_own_results(kernels):
    on_gpu = kernels.device == "cuda"
    weight = kernels.integers(200, 1024)
    batches = [[kernels.integers(40, 1024) for _ in range(20 if on_gpu else 1)] for _ in range(4)]
    if on_gpu:
        torch.cuda.synchronize()

    def work(xs):
        with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
            xs = xs * (25 if on_gpu else 1)
            ys = [tw.linear(x, weight, pipeline=kernels.name, **SHARED) for x in xs]
            return torch.equal(torch.stack(ys), exact(torch.stack(xs), weight).bfloat16())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, batches))
    assert set(kernels.ran) == {kernels.name}


def test_caches_keep_no_tensor_alive(backend):
    x, weight = backend.integers(9, 40), backend.integers(24, 40)
    alive = [weakref.ref(t) for t in (x, weight, backend.linear(x, weight))]
    del x, weight
    gc.collect()
    assert not any(ref() is not None for ref in alive)


@needs_gpu
def test_more_workers_than_fit_do_not_hang(kernels):
    x, weight = kernels.integers(512, 8192), kernels.integers(512, 8192)
    y = kernels.linear(x, weight, schedule=tw.StreamK(5000), tile=(64, 64, 64))
    assert torch.equal(y, exact(x, weight).bfloat16())


@needs_gpu
@pytest.mark.parametrize("arena", ["ready", "missing"])
def test_graphs_replay_side_by_side(kernels, arena, monkeypatch):
    weight, xs = kernels.integers(200, 1024), [kernels.integers(40, 1024) for _ in range(2)]
    kernels.linear(xs[0], weight, **SHARED)
    if arena == "missing":
        monkeypatch.setattr(counters, "_arenas", {})
        monkeypatch.setattr(counters, "_slices", {})
    graphs, results = [torch.cuda.CUDAGraph() for _ in xs], []
    for graph, x in zip(graphs, xs, strict=True):
        with torch.cuda.graph(graph):
            results.append([kernels.linear(x, weight, **SHARED) for _ in range(20)])
    kernels.linear(kernels.integers(400, 1024), weight, **SHARED)
    streams = [torch.cuda.Stream() for _ in xs]
    for _ in range(10):
        for x in xs:
            x.copy_(kernels.integers(40, 1024))
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for x, ys in zip(xs, results, strict=True):
            assert (torch.stack(ys) == exact(x, weight).bfloat16()).all()


@needs_gpu
@pytest.mark.parametrize("m", [8, 256])
def test_a_kernel_that_starts_early_waits_for_all_its_inputs(kernels, m):
    """Each call reads, as operands and as a residual, what the calls just before it wrote."""
    shuffle = torch.eye(256, dtype=torch.bfloat16, device="cuda").roll(1, 0)
    x, zeros = kernels.integers(m, 256), torch.zeros(m, 256, dtype=torch.bfloat16, device="cuda")

    def chain():
        y, weight = x, shuffle
        for _ in range(50):
            y = kernels.linear(y, weight)
            y = kernels.linear(zeros, weight, epilogue=torch.add, aux=(y,))
            weight = kernels.linear(kernels.linear(weight, shuffle), shuffle.T)
        return y

    chain()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = chain()
    for _ in range(5):
        x.copy_(kernels.integers(m, 256))
        graph.replay()
        assert torch.equal(y, x.roll(50, 1))
