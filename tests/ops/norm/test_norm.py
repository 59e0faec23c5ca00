import pytest
import torch
from calls import launching
from codes import values_of
from conftest import assert_rounded, needs_triton
from offline_norm import compile_norm

import tilewright as tw
from tilewright.ops.norm import api as norm


@pytest.fixture
def rms_norm(portable):
    """It proves that the kernel ran, or else the reference."""

    def call(*args, **options):
        with launching(portable):
            result = norm.rms_norm(*args, **options)
        return result

    return call


def exact(x, weight):
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + 0.25).sqrt() * weight.double()


@pytest.mark.parametrize(
    "width, dtype", [(1, torch.float32), (100, torch.float16), (4096, torch.bfloat16)]
)
def test_an_addend_joins_the_stream_before_the_norm(portable, rms_norm, width, dtype):
    x, addend = (portable.normal(3, 1, width, dtype=dtype) for _ in range(2))
    weight, total = portable.normal(width, dtype=dtype), x + addend
    assert_rounded(rms_norm(x, weight, 0.25, addend=addend), exact(total, weight))
    assert torch.equal(x, total)


@pytest.mark.parametrize("terms", [2, 16])
def test_an_addends_terms_are_summed_and_rounded_once(portable, rms_norm, terms):
    x, addend = portable.integers(3, 1, 100) * 64, portable.integers(3, terms, 100) / 4
    total = (x.double() + addend.double().sum(1, keepdim=True)).bfloat16()
    weight = portable.normal(100)
    assert_rounded(rms_norm(x, weight, 0.25, addend=addend), exact(total, weight))
    assert torch.equal(x, total)


def test_a_total_takes_the_sum_and_x_stays(portable, rms_norm):
    x, addend, weight = portable.normal(3, 1, 100), portable.normal(3, 1, 100), portable.normal(100)
    before, total = x.clone(), torch.empty_like(x)
    assert_rounded(rms_norm(x, weight, 0.25, addend=addend, total=total), exact(x + addend, weight))
    assert torch.equal(total, x + addend) and torch.equal(x, before)


@pytest.mark.parametrize("width", [100, 384, 4096])
@pytest.mark.parametrize("block", [(1, -1), (1, 128), (-1, -1)])
def test_a_result_in_fp8_has_the_nearest_codes(portable, rms_norm, width, block):
    x, weight = portable.normal(3, 1, width), portable.normal(width)
    x[2] = 0
    static = x.new_full((1, 1), 0.01, dtype=torch.float32) if block == (-1, -1) else None
    plain = rms_norm(x, weight, 0.25)
    assert_rounded(plain, exact(x, weight))
    got = rms_norm(x, weight, 0.25, format="fp8", block=(1, block[1]), scale=static)
    blocks = plain[:, 0].double().split(width if block[1] == -1 else block[1], 1)
    scales = torch.stack([part.abs().amax(1) / 448 for part in blocks], 1).float()
    scales = scales.where(scales > 0, 1) if static is None else static
    assert torch.equal(got.scale, scales)
    scaled = torch.cat([part / scales[:, i, None].double() for i, part in enumerate(blocks)], 1)
    codes = scaled.float().clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(got.qdata.float(), codes.float())


@pytest.mark.parametrize("format", ["int8", "bf8"])
@pytest.mark.parametrize("block, static", [((1, -1), None), ((1, 128), None), ((1, -1), 0.02)])
def test_other_formats_have_the_codes_of_quantize(portable, rms_norm, format, block, static):
    x, weight = portable.normal(3, 1, 300), portable.normal(300)
    x[1, 0, 7] = torch.nan
    scale = static and x.new_full((1, 1), static, dtype=torch.float32)
    got = rms_norm(x, weight, 0.25, format=format, block=block, scale=scale)
    expected = tw.quantize(rms_norm(x, weight, 0.25)[:, 0], format, block=block, scale=static)
    assert got.format == format and values_of(got)[1].isnan().all()
    torch.testing.assert_close(values_of(got), values_of(expected), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("start", [0, 1])
def test_q_and_k_take_their_own_weights_within_a_wider_row(portable, rms_norm, start):
    row = torch.full((3, 7 * 24 + 8), torch.nan, dtype=torch.bfloat16, device=portable.device)
    x = row[:, start : start + 5 * 24].unflatten(1, (5, 24)).copy_(portable.normal(3, 5, 24))
    of_q, of_k = portable.normal(24), portable.normal(24)
    expected = torch.cat([exact(x[:, :3], of_q), exact(x[:, 3:], of_k)], 1)
    assert_rounded(rms_norm(x, of_q, 0.25, later_weight=of_k, first_heads=3), expected)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"x": torch.ones(2, 8)}, r"x is \[2, 8\].*want \[tokens, heads"),
        ({"x": torch.ones(2, 1, 16)[..., ::2]}, "each token contiguous"),
        ({"weight": torch.ones(7)}, r"weight is \[7\].*want a contiguous \[8\]"),
        ({"addend": torch.ones(1, 1, 8)}, r"addend is \[1, 1, 8\].*\[2, 1, 8\]"),
        ({"addend": torch.ones(2, 17, 8)}, r"addend is \[2, 17, 8\].*\[2, 16, 8\]"),
        ({"total": torch.ones(1, 1, 8)}, r"total is \[1, 1, 8\].*\[2, 1, 8\]"),
        ({"format": "fp8", "block": (1, 3)}, r"block is \(1, 3\): want"),
        ({"weight": torch.ones(8, requires_grad=True)}, "weight requires grad"),
    ],
)
def test_what_the_kernel_cannot_read_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        norm.rms_norm(**{"x": torch.ones(2, 1, 8), "weight": torch.ones(8), "eps": 0.1} | changes)


@needs_triton
@pytest.mark.parametrize("target, load", [("h100", "ld.global.v4"), ("mi300x", "load_dwordx4")])
def test_it_compiles_to_loads_of_16_bytes_that_follow_the_wait(elsewhere, target, load):
    before, found, _ = elsewhere(compile_norm, target).partition(load)
    assert found and ("griddepcontrol.wait" in before) == (target == "h100")
