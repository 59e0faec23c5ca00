"""The scales of nvfp4 and mxfp8, and the search for each block's range."""

import offline_quantize
import pytest
import torch
import torch.nn.functional as F
from calls import launching
from codes import MICROSCALED, TABLES, values_of
from conftest import needs_triton, seldom

import tilewright as tw
from tilewright.formats.numbers import FORMATS, decode, encode, nearest
from tilewright.planning.targets import TARGETS

NAN, INF = float("nan"), float("inf")
KINDS = [
    ("int4", (1, 128), False),
    ("int4", (5, 24), True),
    ("mxfp4", (1, 32), True),
    ("nvfp4", (1, 16), True),
    seldom("nvfp4", (2, 12), True),
    seldom("mxfp8", (1, 32), True),
    seldom("int8", (1, -1), False),
    seldom("fp8", (1, 32), True),
    seldom("bf8", (-1, -1), True),
]


def by_block(t, block):
    sides = [n if s == -1 else s for n, s in zip(t.shape[-2:], block, strict=True)]
    return F.avg_pool2d(t[None], sides, ceil_mode=True, divisor_override=1)


def errors(q, t):
    return by_block((values_of(q) - t).square(), q.block)


def bits(q):
    return [t.cpu().view(torch.uint8).tolist() for t in q.parts[:3] if t is not None]


@pytest.mark.parametrize("format, block", MICROSCALED.items())
def test_each_element_gets_the_nearest_code_under_its_formats_scales(portable, format, block):
    t = portable.normal(2, 200, 9, dtype=torch.float16).mT * 3 ** portable.integers(2, 1, 1).half()
    with launching(portable):
        q = tw.quantize(t, format, block=block).cpu()
    t = t.cpu().double()
    largest, scale = F.max_pool2d(t.abs(), block, ceil_mode=True), q.scale.float().double()
    if format == "mxfp8":
        assert q.scale.dtype == torch.float8_e8m0fnu and q.global_scale is None
        assert torch.equal(scale, 2 ** (largest / 448).log2().ceil())
    else:
        assert q.scale.dtype == torch.float8_e4m3fn
        expected = (largest.amax((1, 2), keepdim=True) / (6 * 448)).float()
        torch.testing.assert_close(q.global_scale, expected, rtol=2e-7, atol=0)
        assert torch.equal(scale, (largest / 6 / q.global_scale).to(q.scale.dtype).double())
        scale = scale * q.global_scale
    codes = torch.tensor(TABLES[format], dtype=torch.float64).nan_to_num(0)
    grid = scale.repeat_interleave(block[1], -1)[..., :200, None] * codes
    assert ((values_of(q) - t).abs() <= (grid - t[..., None]).abs().amin(-1) + 3e-7 * t.abs()).all()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("format", [*MICROSCALED, "int4", "mxfp4"])
def test_zeros_stay_infinities_saturate_and_nan_shows(portable, format, search):
    rows = [[0, 0, 0, 0], [INF, -INF, 6, 0], [NAN, 1, 1, 1]]
    t = torch.tensor([rows, [[0] * 4] * 3, [[3.4e38] * 4] * 3, [[1e-38] * 4] * 3])
    q = tw.quantize(t.to(portable.device), format, block=(1, -1), search=search)
    values = q.dequantize().cpu()
    assert not values[0, 0].any() and values[0, 2, 0].isnan() and not values[1].any()
    torch.testing.assert_close(values[0, 1], t.new_tensor([6, -6, 6, 0]), rtol=0.2, atol=0)
    assert values[3].isfinite().all() and not values[2].isnan().any()
    assert tw.quantize(t[:, :0], format, block=(1, 2), search=search).shape == (4, 0, 4)


@pytest.mark.parametrize("format, block, symmetric", KINDS)
def test_a_search_is_never_worse_and_the_kernel_finds_the_same(
    portable, monkeypatch, format, block, symmetric
):
    t = portable.normal(1 + (format == "nvfp4"), 10, 200 if block == (1, 128) else 40, std=0.02)
    t[0, 0], t[0, 1] = t[0, 0].abs(), t[0, 1].sign() / 64
    options = {"block": block, "symmetric": symmetric}
    with launching(portable):
        found = [tw.quantize(t, format, **options, search=search) for search in (False, True)]
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for q, search in zip(found, (False, True), strict=True):
        assert bits(q) == bits(tw.quantize(t.cpu(), format, **options, search=search))
    usual, searched = (errors(q, t) for q in found)
    assert (searched <= usual * 1.00001 + 1e-15).all()
    assert FORMATS[format].bits == 8 or searched.sum() < 0.97 * usual.sum()


def test_a_search_reads_a_block_of_many_parts_whole(portable):
    t = portable.normal(4200, 1, dtype=torch.float32).expand(-1, 2).T
    q = tw.quantize(t, "int4", block=(1, -1), search=True)
    scales = t.abs().max() / 7 * (1 - 3 / 128 * torch.arange(20, device=t.device))[:, None]
    each = ((t[0] / scales).round().clamp(-8, 7) * scales - t[0]).double().square().sum(1)
    torch.testing.assert_close(q.scale, scales[each.argmin()].expand(2, 1))


@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_a_search_comes_near_the_best_of_all_scales(reference_only, format):
    t = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    q = tw.quantize(t, format, block=(1, -1), search=True)
    scales = {
        "int4": torch.linspace(0.1, 0.7, 400),
        "mxfp4": 2.0 ** torch.arange(-6, 4),
        "nvfp4": torch.tensor(TABLES["fp8"][1:127]) * t.abs().max() / (6 * 448),
    }[format]
    grid = scales[:, None] * (torch.tensor(TABLES[format]) - 8 * (format == "int4"))
    least = (t[..., None, None] - grid).square().amin(-1).sum(1).amin(-1)
    assert errors(q, t).sum() < 1.03 * least.sum()


def test_a_given_global_scale_is_used_and_copied(portable):
    t, given = portable.normal(2, 4, 32), torch.tensor([2.0**-9, 2.0**-7], device=portable.device)
    q = tw.quantize(t, "nvfp4", block=(1, 16), global_scale=given)
    alone = tw.quantize(t[1], "nvfp4", block=(1, 16), global_scale=2.0**-7)
    given.zero_()
    assert q.global_scale.flatten().tolist() == [2.0**-9, 2.0**-7] and bits(q[1]) == bits(alone)
    assert (values_of(q) - t).norm() < 0.12 * t.norm()


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_nearest_is_what_the_codes_mean(format):
    grid = torch.tensor(TABLES[format.name]).float().nan_to_num(0, 0, 0).unique() - format.zero
    t = torch.cat([grid, grid * 1.01, grid * 9, (grid[1:] + grid[:-1]) / 2]).repeat(2)
    shifted = t if format.lowest is None else t.round() + format.zero
    assert torch.equal(nearest(t, format), decode(encode(shifted, format), format) - format.zero)


@pytest.mark.parametrize(
    "format, options, message",
    [
        ("int4", {"search": 1}, "search must be True or False, got 1"),
        ("int4", {"search": True, "scale": 1.0}, "scale is given with search=True"),
        ("nvfp4", {"scale": 1.0}, "scale is given with 'nvfp4', which takes a global_scale"),
        ("nvfp4", {"symmetric": False}, "needs 'int8' or 'int4'"),
        ("mxfp4", {"global_scale": 1.0}, "want it only with 'nvfp4'"),
        ("nvfp4", {"global_scale": 0.0}, "global_scale must be positive and finite"),
        ("nvfp4", {"global_scale": torch.ones(3)}, r"global_scale is \[3\]: want one element"),
    ],
)
def test_bad_options_are_told_what_would_work(format, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.quantize(torch.ones(4, 32), format, block=(1, 16), **options)


@needs_triton
@pytest.mark.parametrize(
    "target, format, block, symmetric",
    [
        ("h100", "int4", (1, 128), False),
        ("h100", "nvfp4", (1, 16), True),
        seldom("h100", "mxfp4", (1, 32), True),
        seldom("h100", "mxfp8", (1, 32), True),
        seldom("h100", "fp8", (128, 128), True),
        seldom("a100", "int4", (1, -1), True),
        seldom("mi300x", "nvfp4", (1, 16), True),
    ],
)
def test_the_search_compiles_without_spills(elsewhere, target, format, block, symmetric):
    code = elsewhere(offline_quantize.compile_search, target, format, block, symmetric)
    assert "STACK:0 " in code or "private_segment_fixed_size: 0" in code


@needs_triton
@pytest.mark.parametrize("target", ["h100", seldom("rtx4090")])
def test_products_that_scale_each_element_fit_shared_memory(elsewhere, target):
    for compiled in elsewhere(offline_quantize.compile_nvfp4_products, target):
        assert compiled.smem_bytes <= TARGETS[target].smem_bytes
        assert "mma" in compiled.code or "mfma" in compiled.code
