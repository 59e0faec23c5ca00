"""Formats, quantizing, and what a `Quantized` can do."""

import copy

import pytest
import torch
import torch.nn.functional as F
from codes import FORMATS, all_codes, values_of
from conftest import exact, some

import tilewright as tw
from tilewright.ops.quantize import reference

BLOCKS = [(-1, -1), (1, -1), (1, 32), (16, 48)]
HALF_STEP = {"fp8": 16, "bf8": 4096, "int8": 0.5, "int4": 0.5, "mxfp4": 2}  # in scales; mxfp4 clips
NAN, INF = float("nan"), float("inf")


@pytest.fixture
def quantize(portable, monkeypatch):
    if portable.name != "reference":
        monkeypatch.delattr(reference, "quantize")
    return tw.quantize


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_decodes_as_its_format_defines(portable, format):
    q = all_codes(format, portable.device)
    expected = values_of(q)
    torch.testing.assert_close(q.dequantize().double(), expected, rtol=0, atol=0, equal_nan=True)
    ones = torch.ones(1, 2, device=portable.device, dtype=torch.bfloat16)
    y = portable.linear(ones, q, out_dtype=torch.float32)[0]
    torch.testing.assert_close(y.double(), expected.sum(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("format", FORMATS)
def test_values_round_to_the_nearest_code_with_ties_to_even(quantize, portable, format):
    grid = values_of(all_codes(format, portable.device))[:, 0]
    codes = torch.arange(len(grid), device=grid.device)[grid.isfinite()]
    grid, order = grid[codes].sort()
    middles = (grid[1:] + grid[:-1]) / 2
    even = torch.where(codes[order][1:] % 2 == 0, grid[1:], grid[:-1])
    points = [
        grid,
        middles,
        middles - grid.diff() / 8,
        middles + grid.diff() / 8,
        grid[[0, -1]] * 9,
    ]
    expected = torch.cat([grid, even, grid[:-1], grid[1:], grid[[0, -1]]])
    t = torch.cat(points).float().expand(2, -1).T
    assert torch.equal(values_of(quantize(t, format, block=(-1, -1), scale=1.0))[:, 0], expected)


@pytest.mark.parametrize("format", some([[name] for name in FORMATS]))
@pytest.mark.one_in(3)
def test_quotients_are_rounded_once_beside_every_tie_at_any_scale(quantize, portable, format):
    """Each row has its largest value, and then what lies up to two floats from a tie."""
    grid = values_of(all_codes(format, "cpu"))[:, 0]
    grid = grid[grid.isfinite() & (grid >= 0)].unique()
    ties, generator = (grid[1:] + grid[:-1]) / 2, torch.Generator().manual_seed(0)
    largest = (1 + torch.rand(250, 1, generator=generator)) * 2.0 ** torch.arange(-124, 126)[
        :, None
    ]
    scale = quantize(largest.expand(-1, 2).to(portable.device), format, block=(1, -1)).scale
    scale = scale.cpu().float()
    near = (ties * scale).float().view(torch.int32)[..., None] + torch.arange(-2, 3).int()
    near = near.clamp(min=0).view(torch.float32).flatten(1).minimum(largest)
    t = torch.cat([largest, -largest, near, -near], 1)
    quotients = (t.double() / scale.double()).float().to(portable.device)
    expected = quantize(quotients, format, block=(-1, -1), scale=1.0)
    found = quantize(t.to(portable.device), format, block=(1, -1))
    assert torch.equal(found.scale.cpu().float(), scale)
    assert torch.equal(values_of(found).cpu(), values_of(expected).cpu() * scale.double())


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize(
    "format, symmetric", [*((f, True) for f in FORMATS), ("int4", False), ("int8", False)]
)
def test_each_block_is_rounded_to_its_own_scale(quantize, portable, format, symmetric, block):
    t = portable.normal(2, 100, 37, dtype=torch.float16, std=1e-3).mT + 5e-4
    q = quantize(t, format, block=block, symmetric=symmetric)
    assert (q.shape, q.dtype, q.format, q.block) == (t.shape, t.dtype, format, block)
    rows, cols = (size if side == -1 else side for side, size in zip(block, (37, 100), strict=True))
    error = F.max_pool2d((values_of(q) - t).abs(), (rows, cols), ceil_mode=True)
    scale = q.scale.float()
    assert (error <= HALF_STEP[format] * 1.0001 * scale).all()
    largest = F.max_pool2d(t.float().abs(), (rows, cols), ceil_mode=True)
    fewest_steps = {"fp8": 448, "bf8": 57344, "int8": 127, "int4": 7, "mxfp4": 4}[format]
    assert (scale <= largest / fewest_steps * 1.0001).all()


@pytest.mark.parametrize("format", FORMATS)
def test_zeros_stay_infinities_saturate_and_nan_shows(quantize, portable, format):
    t = torch.tensor([[0, 0, 0, 0], [INF, -INF, 6, 0], [NAN, 1, 1, 1]], device=portable.device)
    values = quantize(t, format, block=(1, -1)).dequantize()
    assert not values[0].any() and values[2, 0].isnan()
    torch.testing.assert_close(values[1], t.new_tensor([6, -6, 6, 0]), rtol=0.15, atol=0)
    scale = torch.ones(3, 1, device=portable.device)
    assert quantize(t, format, block=(1, -1), scale=scale).dequantize().isnan()[:, 0].tolist() == [
        0,
        0,
        1,
    ]
    assert (scale == 1).all()
    assert quantize(t[:0], format, block=(1, 2)).dequantize().shape == (0, 4)


@pytest.fixture
def weight(reference_only):
    t = torch.randn(2, 24, 40, generator=torch.Generator().manual_seed(0))
    return tw.quantize(t, "int4", block=(8, 16), symmetric=False)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.mT,
        lambda t: t.reshape(1, -1, 24, 40).expand(3, -1, -1, -1),
        lambda t: t[1].T.T,
        lambda t: t[:, 8:, 16:38],
        lambda t: t[0].T[32:, :16],
        lambda t: t.chunk(3, 1)[2],
        lambda t: torch.cat([t[:, :16], t], 1),
        lambda t: torch.cat(t.split([32, 8], -1), -1),
        lambda t: t.to(torch.bfloat16),
        lambda t: t.clone().copy_(torch.cat([t[1:], t[:1]])),
        copy.deepcopy,
        tw.prepack,
    ],
)
def test_views_commute_with_dequantizing(weight, change, mode):
    with mode():
        changed = change(weight)
        assert isinstance(changed, tw.Quantized)
        assert torch.equal(changed.dequantize(), change(weight.dequantize()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_pytorch_multiplies_by_it(weight, mode, ran):
    layer = torch.nn.Linear(40, 24)
    layer.weight = torch.nn.Parameter(weight[0], requires_grad=False)
    x = torch.randn(3, 5, 40).bfloat16()
    with mode():
        y = layer.bfloat16()(x)
    expected = exact(x, values_of(weight[0])) + layer.bias
    assert ran == ["reference"] and (y - expected).norm() < 2**-8 * expected.norm()


BYTES, ONE = torch.zeros(4, 8, dtype=torch.uint8), torch.ones(1, 1)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda w: tw.quantize(ONE, "int3", block=(1, 1)), "format must be one of 'fp8'.*'int3'"),
        (lambda w: tw.quantize(ONE, "int4", block=(1, -1)), "want even numbers"),
        (lambda w: tw.quantize(ONE, "fp8", block=(0, 1)), "block must have positive sides"),
        (
            lambda w: tw.quantize(ONE, "fp8", block=(1, 1), symmetric=False),
            "needs 'int8' or 'int4'",
        ),
        (lambda w: tw.quantize(w, "fp8", block=(1, 1)), "t is Quantized: want a plain tensor"),
        (
            lambda w: tw.Quantized(BYTES, ONE, block=(-1, -1)),
            "one of 'int4', 'mxfp4', 'nvfp4', got",
        ),
        (
            lambda w: tw.Quantized(BYTES, ONE, block=(1, 5), format="int4"),
            r"scale is \[1, 1\]: want \[4, 4\]",
        ),
        (
            lambda w: tw.Quantized(BYTES.char(), ONE, block=(-1, -1), perm=BYTES[0].long()),
            "perm repeats",
        ),
        (lambda w: w[:, 3:], "start at a block border"),
        (lambda w: w.view(torch.uint8), "view got torch.uint8: want a shape"),
        (lambda w: w[:, :3].copy_(w[:, 8:11]), "shares scales"),
        (lambda w: torch.cat([w, w], -1), "want joins at the borders"),
        (lambda w: w + 1, r"takes no Quantized tensor: dequantize\(\) it first"),
        (lambda w: tw.linear(ONE, ONE, input_dtype="fp8"), "want a plain x and a Quantized weight"),
        (
            lambda w: tw.linear(ONE, w[0], input_dtype="int4"),
            "input_dtype must be one of 'fp8', 'bf8', 'int8'",
        ),
        (lambda w: tw.linear(ONE, w[0], input_scale=1.0), "input_scale needs an input_dtype"),
        (lambda w: tw.linear(ONE.char(), ONE.char(), ONE[0]), "want a float out_dtype"),
    ],
)
def test_bad_input_is_told_what_would_work(weight, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(weight)


@pytest.mark.parametrize("cols", [2049, 14336, 16385])
def test_a_long_row_is_scaled_by_its_last_value_too(quantize, portable, cols):
    t = torch.ones(3, cols, device=portable.device)
    t[:, -1] = 448 * torch.tensor([1, -2, 4])
    assert torch.equal(values_of(quantize(t, "fp8", block=(1, -1))), t.double())
