"""nvfp4's global scale goes wherever its tensor goes: through views, files, graphs and kernels."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from calls import launching
from codes import MICROSCALED, coded, values_of
from conftest import assert_rounded, exact

import tilewright as tw

E4M3 = torch.float8_e4m3fn


def weight_of(*shape, seed=0, device="cpu"):
    """Each matrix has a global scale of its own, which is no power of two."""
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, (*shape[:-1], shape[-1] // 2), generator=generator).byte()
    scale = (torch.rand(*shape[:-1], shape[-1] // 16, generator=generator) * 400 + 8).to(E4M3)
    factor = (torch.rand(shape[:-2], generator=generator) + 0.1) / 2688
    options = {"block": (1, 16), "format": "nvfp4", "dtype": torch.float32}
    return tw.Quantized(data, scale, global_scale=factor, **options).to(device)


def joined_of(*shape):
    return torch.cat([weight_of(*shape), weight_of(*shape, seed=1)])


def through_a_file(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.mT,
        lambda t: t.reshape(1, -1, 8, 64).expand(3, -1, -1, -1),
        lambda t: t[:, 3:, 16:48],
        lambda t: t[1].T[32:, 2:7],
        lambda t: torch.cat([t[0], t[1, :3]]),
        lambda t: torch.cat([t[0].T, t[1].T], 1),
        lambda t: torch.cat([t, torch.cat([t[:1, :4], t[1:, 4:]], 1)]),
        lambda t: torch.cat(t.split([48, 16], -1), -1),
        lambda t: t.clone().copy_(torch.cat([t[1:], t[:1]])),
        lambda t: torch.empty_like(t.to("meta"), device="cpu").copy_(t),
        lambda t: through_a_file(tw.prepack(t).mT),
        copy.deepcopy,
    ],
)
def test_views_commute_with_dequantizing(change, joined):
    pieces = [weight_of(2, 5, 64), weight_of(2, 3, 64, seed=1)]
    weight = torch.cat(pieces, 1) if joined else weight_of(2, 8, 64)
    values = torch.cat([*map(values_of, pieces)], 1) if joined else values_of(weight)
    changed = change(weight)
    assert changed.format == "nvfp4" and torch.equal(values_of(changed), change(values))
    assert torch.equal(changed.dequantize(), change(values).float())


def test_a_joined_matrix_takes_and_gives_the_state_of_a_lone_one():
    whole, other = joined_of(4, 32), weight_of(4, 32, seed=2)
    expected = torch.cat([values_of(whole[:4]), values_of(other)])
    whole[4:].copy_(other)
    assert torch.equal(values_of(whole), expected)
    assert torch.equal(values_of(other.copy_(whole[:4])), expected[:4])


DATA, SCALE = torch.zeros(4, 8, dtype=torch.uint8), torch.ones(4, 1).to(E4M3)


def wrapped(scale=SCALE, **options):
    return tw.Quantized(DATA, scale, block=(1, 16), **{"format": "nvfp4"} | options)


@pytest.mark.parametrize(
    "call, message",
    [
        (wrapped, "global_scale is NoneType: want a tensor of torch.float32"),
        (lambda: wrapped(global_scale=torch.ones(4)), r"\[4\]: want one element, or \[1, 1\]"),
        (lambda: wrapped(global_scale=torch.ones(1, device="meta")), "global_scale is on meta"),
        (lambda: wrapped(SCALE.float(), global_scale=1.0), "want a tensor of torch.float8_e4m3fn"),
        (lambda: wrapped(global_scale=1.0, zero=SCALE.float()), "which has no zero points"),
        (lambda: wrapped(global_scale=1.0, format="int4"), "want it only with 'nvfp4'"),
        (lambda: torch.cat([wrapped(global_scale=x) for x in (1, 2)], 1), "differing global"),
        (lambda: weight_of(8, 32)[:4].copy_(weight_of(4, 32)), "shares scales"),
        (lambda: weight_of(8, 32).copy_(joined_of(4, 32)), "differing global"),
    ],
)
def test_what_would_change_a_value_is_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_product_rounds_no_weight(portable, dtype):
    weight = tw.prepack(joined_of(24, 96).to(portable.device))
    x = portable.normal(5, 96, dtype=dtype)
    y = portable.linear(x, weight, gate=torch.sub, out_dtype=torch.float32)
    assert_rounded(y, torch.sub(*exact(x, values_of(weight)).chunk(2, 1)))


def test_a_batch_that_becomes_rows_keeps_its_global_scales(portable):
    x, weight = weight_of(3, 5, 64, device=portable.device), portable.normal(24, 64)
    y = portable.linear(x, weight, out_dtype=torch.float32)
    assert_rounded(y, exact(values_of(x), weight))


@pytest.mark.parametrize("joined", [False, True])
def test_a_gradient_meets_global_scales_along_k(portable, joined):
    pieces = [coded(portable, (24, 64), ("nvfp4", (1, 16))) for _ in range(3)]
    weight = torch.cat(pieces) if joined else pieces[0]
    x, upstream = portable.integers(5, 64).requires_grad_(), portable.integers(5, len(weight))
    tw.linear(x, weight).backward(upstream)
    assert torch.equal(x.grad, (upstream.double() @ values_of(weight)).bfloat16())


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("format", MICROSCALED)
@pytest.mark.one_in(2)
def test_each_expert_has_its_own(portable, format, tokens):
    def stack(*shape):
        sizes = 2 ** portable.integers(3, 1, 1, dtype=torch.float32).div(4)
        t = portable.normal(3, *shape, dtype=torch.float32, std=0.1) * sizes
        return tw.quantize(t, format, block=MICROSCALED[format])

    gate_up, down = tw.prepack(torch.cat([stack(32, 64), stack(32, 64)], 1)), stack(64, 32)
    x, ids = (
        portable.normal(tokens, 64, dtype=torch.float32),
        portable.integers(tokens, 2).int() % 3,
    )
    with launching(portable):
        y = tw.fused_moe(x, gate_up, down, torch.ones_like(ids).float(), ids)
    gate, up = torch.einsum("th,tkih->tki", x.double(), values_of(gate_up)[ids]).chunk(2, -1)
    assert_rounded(y, torch.einsum("tki,tkhi->th", F.silu(gate) * up, values_of(down)[ids]))


def test_the_hopper_family_takes_mxfp8_as_it_does_fp8():
    x = torch.empty(64, 256, dtype=torch.bfloat16, device="meta")
    fp8 = tw.quantize(x, "fp8", block=(1, 32))
    plans = [
        tw.plan(tw.linear, x, weight, target="h100")
        for weight in (fp8, tw.quantize(x, "mxfp8", block=(1, 32)))
    ]
    assert plans[0].pipeline == plans[1].pipeline


@pytest.mark.parametrize("packs", [False, True])
def test_a_graph_takes_and_makes_it(reference_only, packs):
    def function(x, weight):
        made = tw.quantize(x, "nvfp4", block=(1, 16), search=True)
        return tw.linear(made, weight), F.linear(x, weight)

    torch._dynamo.reset()
    x, compiled = torch.randn(5, 64), torch.compile(function, backend="aot_eager", fullgraph=True)
    for seed in range(2):
        weight = tw.prepack(weight_of(8, 64, seed=seed)) if packs else weight_of(8, 64, seed=seed)
        assert all(map(torch.equal, compiled(x, weight), function(x, weight)))
