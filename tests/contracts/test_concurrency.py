"""Streams, threads, graphs and memory."""

import gc
import random
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import pytest
import torch
from calls import CALLS, assert_same, changed, decode, fused_moe, gemm, outcome
from conftest import GPU, KERNELS, exact, needs_gpu
from drawing import allocations_through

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


@needs_gpu
def test_10000_shared_calls_keep_their_bits_on_a_crowded_gpu(kernels):
    """Four threads, each with a stream and a graph, beside large products that fill the SMs."""
    weight, large = kernels.normal(200, 1024), kernels.normal(8192, 8192)
    inputs = [[kernels.normal(40, 1024) for _ in range(5)] for _ in range(4)]

    def five_calls(xs):
        options = {"out_dtype": torch.float32, "pipeline": kernels.name, **SHARED}
        return torch.stack([tw.linear(x, weight, **options) for x in xs])

    expected, replayed = [five_calls(xs) for xs in inputs], []
    torch.testing.assert_close(
        expected[0].double(), exact(torch.stack(inputs[0]), weight), rtol=0, atol=0.01
    )
    graphs = [torch.cuda.CUDAGraph() for _ in inputs]
    for graph, xs in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            replayed.append(five_calls(xs))
    torch.cuda.synchronize()
    done = threading.Event()

    def crowd():
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while not done.is_set():
                for _ in range(8):
                    large @ large
                stream.synchronize()

    def differences(i):
        with torch.cuda.stream(torch.cuda.Stream()):
            wrong = torch.zeros((), dtype=torch.int64, device="cuda")
            for turn in range(500):
                wrong += (five_calls(inputs[i]) != expected[i]).sum()
                if turn % 10 == 0:
                    replayed[i].zero_()
                    graphs[i].replay()
                    wrong += (replayed[i] != expected[i]).sum()
            return wrong.item()

    with ThreadPoolExecutor(5) as pool:
        crowding = pool.submit(crowd)
        try:
            assert list(pool.map(differences, range(4))) == [0] * 4
        finally:
            done.set()
        crowding.result()
    assert set(kernels.ran) == {kernels.name} and len(kernels.ran) >= 10_000


def exhausted(allowed):
    """After so many allocations, the next asks for more than any GPU has."""
    made = count()

    def allocate(t):
        if next(made) < allowed:
            return t
        if GPU:
            return torch.empty(2**44, dtype=torch.uint8, device="cuda")
        raise torch.OutOfMemoryError

    return allocations_through(allocate)


@pytest.mark.parametrize("portable", [KERNELS[0]], indirect=True)
@pytest.mark.parametrize("make", [gemm, fused_moe, decode], ids=lambda make: make.__name__)
def test_a_call_after_running_out_of_memory_is_right(portable, make):
    """Each allocation of the call fails in its turn."""
    op, given = make(portable)
    expected, got = outcome(portable, op, changed(given, torch.clone)), None
    for allowed in range(20):
        with suppress(torch.OutOfMemoryError), exhausted(allowed):
            got = outcome(portable, op, given)
            break
    assert allowed > 0
    assert_same(got, expected)


@needs_gpu
def test_memory_stays_flat_over_10000_calls_of_changing_shapes(kernels):
    x, weight, draw = kernels.integers(512, 1024), kernels.integers(512, 1024), random.Random(0)
    expected = exact(x, weight).bfloat16()

    def held_after(calls):
        for _ in range(calls):
            m, n = draw.randint(1, 512), 8 * draw.randint(1, 64)
            assert torch.equal(kernels.linear(x[:m], weight[:n], **SHARED), expected[:m, :n])
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), sys.getallocatedblocks()

    # The first calls fill the caches of prepared calls and of their descriptors.
    before, after = held_after(10000), held_after(10000)
    assert after[0] == before[0] and after[1] <= before[1] + 2**25 and after[2] <= 1.02 * before[2]


@needs_gpu
@pytest.mark.parametrize("portable", [KERNELS[0]], indirect=True)
@pytest.mark.parametrize("make", CALLS, ids=lambda make: make.__name__)
def test_a_graph_keeps_its_scratch_memory_to_itself(portable, make):
    op, given = make(portable)
    expected = outcome(portable, op, changed(given, torch.clone))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = outcome(portable, op, changed(given, torch.clone))
    tw.linear(portable.integers(400, 1024), portable.integers(200, 1024), **SHARED)
    others = [torch.ones(2**bits, device="cuda") for bits in range(4, 24) for _ in range(3)]
    for _ in range(3):
        graph.replay()
        assert_same(got, expected)
    assert all((t == 1).all() for t in others)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("portable", [KERNELS[0]], indirect=True)
@pytest.mark.parametrize("make", CALLS, ids=lambda make: make.__name__)
def test_a_call_runs_where_its_tensors_are(portable, make):
    op, given = make(portable)
    got = outcome(portable, op, changed(given, lambda t: t.to("cuda:1")))
    assert {t.device.index for t in got} == {1} and torch.cuda.current_device() == 0
    assert_same([t.to("cuda:0") for t in got], outcome(portable, op, given))
