"""gfx942's tensor cores take FNUZ floats. Without that card, they are interpreted and compiled."""

import math
import re
from dataclasses import replace

import offline
import pytest
import torch
from codes import STORAGE, TABLES, all_codes, coded, values_of
from compiling import needs_gluon
from conftest import GPU, TARGET, Backend, exact, plan_anew

import tilewright as tw
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.plan.portable.dequant import dequants

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tilewright.device.codes import halved_fnuz  # noqa: E402


def fnuz_value(code, mantissa_bits):
    if code == 0x80:
        return math.nan
    exponent, mantissa = divmod(code % 128, 2**mantissa_bits)
    bias = 2 ** (6 - mantissa_bits)
    size = ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)
    return -size if code > 127 else size


@triton.jit
def recode(out, FORMAT: tl.constexpr):
    codes = tl.arange(0, 256)
    tl.store(out + codes, halved_fnuz(codes.to(tl.uint8), FORMAT))


@pytest.mark.parametrize("format, mantissa_bits", [("fp8", 3), ("bf8", 2)])
def test_every_code_becomes_half_its_value(format, mantissa_bits):
    out = torch.empty(256, dtype=torch.uint8, device="cuda" if GPU else "cpu")
    recode[(1,)](out, FORMATS[format], **({"enable_fp_fusion": True} if GPU else {}))
    got = [2 * fnuz_value(code, mantissa_bits) for code in out.tolist()]
    wanted = [value if math.isfinite(value) else math.nan for value in TABLES[format]]
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def gfx942(ran, monkeypatch):
    """Multiplies, and proves that both operands were FNUZ."""
    if GPU and TARGET.arch != "gfx942":
        pytest.skip("needs gfx942 or the interpreter")
    target = replace(TARGET, arch="gfx942")
    plan_anew(monkeypatch, lambda device: target)
    backend = Backend("portable", "cuda" if GPU else "cpu", ran)

    def linear(x, weight, **options):
        launch = tw.plan(tw.linear, x, weight, **options).work._launch
        assert all(how.fnuz for how in dequants(launch.problem, launch.tiling.shape, target))
        return backend.linear(x, weight, out_dtype=torch.float32, **options).double()

    return backend, linear


@needs_gluon  # An older interpreter has no FNUZ types.
@pytest.mark.parametrize("format", ["fp8", "bf8", "int4", "mxfp4"])
def test_every_finite_code_reaches_the_product(gfx942, format):
    backend, linear = gfx942
    q = all_codes(format, backend.device)
    finite = values_of(q)[:, 0].isfinite()
    data = q.qdata.view(torch.uint8)[finite].view(q.qdata.dtype)
    weight = tw.Quantized(data, q.scale, block=q.block, format=format)
    x = tw.Quantized(q.scale.expand(1, 2).to(STORAGE["fp8"]), q.scale, block=q.block)
    assert torch.equal(linear(x, weight), exact(values_of(x), values_of(weight)))


@needs_gluon
@pytest.mark.parametrize(
    "a, b",
    [
        (("fp8", (1, 128)), ("fp8", (128, 128))),
        (("bf8", (1, -1)), ("fp8", (1, -1))),
        (("int4", (1, 64)), ("bf8", (1, -1))),
    ],
    ids=str,
)
def test_scales_make_up_for_the_halves(gfx942, a, b):
    backend, linear = gfx942
    x, weight = coded(backend, (9, 328), a), coded(backend, (48, 328), b)
    gate, up = exact(values_of(x), values_of(weight)).chunk(2, -1)
    assert torch.equal(linear(x, weight, gate=torch.sub, schedule=tw.SplitK(2)), gate - up)


@pytest.mark.parametrize(
    "format, kind", [("fp8", "fp8"), ("bf8", "bf8"), ("int4", "fp8"), ("mxfp4", "fp8")]
)
@pytest.mark.one_in(2)
def test_fp8_inputs_compile_to_the_8_bit_tensor_cores(elsewhere, format, kind):
    _, compiled = elsewhere(offline.compile_format, "mi300x", format)
    found = set(re.findall(r"v_mfma_f32_\d+x\d+x\d+_?(\w+)", compiled.code))
    assert found and all(sorted(types.split("_")) == [kind, "fp8"] for types in found)
