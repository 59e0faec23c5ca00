"""Under `batch_invariant`, a row's bits are its own."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from conftest import assert_rounded, exact
from kvcache import Case, Scene
from mixtures import Mixture

import tilewright as tw
from tilewright.core.op import op_of
from tilewright.planning.targets import TARGETS

SIZES = (1, 2, 7, 16, 33, 64, 100, 128, 500, 1024, 4096, 8191)
WEIGHTS = {
    "plain": (None, None, None),
    "int4": ("int4", (1, 128), None),
    "fp8 rows": ("fp8", (1, -1), "fp8"),
    "fp8 groups": ("fp8", (1, 128), "fp8"),
    "fp8 blocks": ("fp8", (128, 128), "fp8"),
    "int8": ("int8", (1, -1), "int8"),
}


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    # The interpreter multiplies with BLAS, where the order of a sum depends on its row's place.
    monkeypatch.setattr(np, "matmul", partial(np.einsum, "...ik,...kj"))
    with tw.batch_invariant():
        yield


def coded(weight, kind):
    format, block, _ = WEIGHTS[kind]
    return tw.quantize(weight, format, block=block) if format else weight


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def kernel_of(plan):
    """All that orders a sum."""
    launch = plan.work._launch
    assert not plan.workspace_bytes
    if plan.pipeline == "portable":
        return launch.tiling
    assert launch.tiling.cluster.k == 1
    config = launch.tiling.config
    return config.warpgroups, config.blocks, config.k, config.chunk, launch.tiling.swap_ab


@pytest.mark.parametrize("kind", ["plain", "int4", "fp8 blocks"])
@pytest.mark.one_in(2)
def test_a_row_of_linear(backend, kind):
    rows = 70 if backend.device == "cpu" else 2100
    x, weight = backend.normal(rows, 640), coded(backend.normal(48, 640, std=0.04), kind)
    options = {"out_dtype": torch.float32, "epilogue": "silu", "input_dtype": WEIGHTS[kind][2]}
    pipeline = None if backend.name == "reference" else backend.name
    whole = tw.linear(x, weight, pipeline=pipeline, **options)
    assert set(backend.ran) == {backend.name}
    for part in (3, slice(5, 6), slice(1, 18), slice(rows // 2, None)):
        assert torch.equal(tw.linear(x[part], weight, pipeline=pipeline, **options), whole[part])
    if kind == "plain":
        assert_rounded(whole, torch.nn.functional.silu(exact(x, weight)))


def test_the_reference_keeps_every_option(reference_only, portable):
    a, b = portable.integers(2, 1, 5, 32), portable.integers(3, 32, 8)
    bias, r, out = portable.integers(8), portable.integers(5, 1), portable.integers(2, 3, 5, 8)
    expected = (a.double() @ b.double() + bias) * r + out
    tw.gemm(a, b, bias=bias, epilogue=torch.mul, aux=(r,), out=out, accumulate=True)
    assert_rounded(out, expected)
    assert torch.equal(tw.gemm(a.char(), b.char()).double(), a.double() @ b.double())


def test_a_token_of_experts(backend, monkeypatch):
    mixture, tokens = Mixture.on(backend, monkeypatch), 20 if backend.device == "cpu" else 1500
    given = mixture.arguments(tokens, 4, 2, 256, 64) | {"activation": "silu"}
    for name in ("x", "gate_up", "down"):
        given[name] = backend.normal(*given[name].shape, std=0.3)
    whole = mixture.run(given)
    for part in (slice(3, 4), slice(5, 14)):
        few = {name: given[name][part] for name in ("x", "topk_weights", "topk_ids")}
        assert torch.equal(mixture.run(given | few), whole[part])


def test_a_sequence_of_attention(portable):
    q, cache = portable.normal(3, 1, 4, 32), portable.normal(2, 3, 300, 2, 32)
    lengths = torch.tensor([290, 3, 131], device=portable.device)
    options = {"causal": True, "return_softmax_lse": True}
    whole = tw.attention_with_kvcache(q, *cache, cache_seqlens=lengths, **options)
    for i in range(3):
        one = slice(i, i + 1)
        alone = tw.attention_with_kvcache(
            q[one], *cache[:, one], cache_seqlens=lengths[one], **options
        )
        assert all(torch.equal(x, y[one]) for x, y in zip(alone, whole, strict=True))
    # Beside a prompt, as a server packs them.
    packed = torch.cat([portable.normal(40, 4, 32), q[1:, 0]])
    starts = torch.tensor([0, 40, 41, 42], device=portable.device)
    mixed = tw.attention_with_kvcache(
        packed, *cache, cache_seqlens=lengths, cu_seqlens_q=starts, causal=True
    )
    assert torch.equal(mixed[40:], whole[0][1:, 0])


def test_a_long_sequence_is_split_the_same_in_any_batch(portable):
    """Alone, workers share it. Among many, fewer do. Beside a prompt, its append is apart."""
    past, layer = [700, 130, 0, 300, -1, *[1] * 12, 260], {"heads": (2, 1), "page": 16}
    scene = Scene(portable, Case(past, [1] * 17 + [20], rotary_dim=16, **layer), causal=True)
    mixed = scene.attend("append decode prefill")
    scene.check_attention(*mixed)
    for count, columns in ((1, 44), (17, None)):
        options = scene.options | {"return_softmax_lse": True}
        options["block_table"] = options["block_table"][:count, :columns]
        options["cache_seqlens"] = options["cache_seqlens"][:count]
        q, k, v = (t[:count, None] for t in (scene.q, scene.k, scene.v))
        out, lse = tw.attention_with_kvcache(q, *scene.caches, k, v, **options)
        assert torch.equal(out[:, 0].cpu(), mixed[0][:count])
        assert torch.equal(lse[..., 0].cpu(), mixed[1][:count])


def test_one_long_sequence_has_many_workers():
    cache = meta(1, 8192, 8, 128)
    plan = tw.plan(tw.attention_with_kvcache, meta(1, 1, 32, 128), cache, cache, target="h100")
    assert plan.name.startswith("portable_decode") and plan.grid >= 128


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("target", ["h100", "a100", "mi300x"])
@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1000, 1026)])
def test_every_batch_plans_one_kernel_and_whole_sums(kind, target, n, k):
    weight, kernels = coded(meta(n, k), kind), set()
    for m in SIZES:
        options = {"input_dtype": WEIGHTS[kind][2], "target": target}
        fused = {"epilogue": torch.add, "aux": (meta(m, n),)}
        kernels.add(kernel_of(tw.plan(tw.linear, meta(m, k), weight, **options)))
        kernels.add(kernel_of(tw.plan(tw.linear, meta(k, m).T, weight, **options, **fused)))
    assert len(kernels) == 1


@pytest.mark.parametrize("kind", WEIGHTS)
def test_every_batch_of_experts_plans_the_same_kernels(kind):
    weights, kernels = [coded(meta(64, *x), kind) for x in ((1536, 2048), (2048, 768))], set()
    for m in SIZES:
        routed = (meta(m, 8), meta(m, 8, dtype=torch.int32))
        options = {"input_dtype": WEIGHTS[kind][2], "target": TARGETS["h100"]}
        op = op_of(tw.fused_moe, meta(m, 2048), *weights, *routed, **options)
        kernels.add(tuple(kernel_of(plan) for _, plan in op.layer.chosen))
    assert len(kernels) == 1


def test_what_would_split_a_sum_is_refused():
    x = torch.ones(1, 4, 2, 16)
    with pytest.raises(ValueError, match=r"schedule is SplitK.*batch_invariant.*want None"):
        tw.linear(x, x[0, 0], schedule=tw.SplitK(2))
    with pytest.raises(ValueError, match=r"num_splits is 2.*want 0 or 1"):
        tw.attention_with_kvcache(x, x, x, num_splits=2)


def test_it_holds_for_one_thread_and_nests():
    def splits():
        return tw.plan(tw.linear, meta(1, 2**20), meta(8, 2**20), target="a100").grid > 1

    with pytest.raises(KeyError), tw.batch_invariant():
        raise KeyError
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(splits()))
    thread.start()
    thread.join()
    assert elsewhere == [True] and not splits()
