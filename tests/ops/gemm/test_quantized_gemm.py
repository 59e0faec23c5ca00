"""Every pairing of formats and blocks. Scales are powers of two, so that results are exact."""

import pytest
import torch
from codes import FORMATS, STORAGE, coded, values_of
from conftest import assert_rounded, exact

import tilewright as tw

M, N, K = 37, 50, 328  # no multiples of any block or tile


PAIRINGS = [
    *((torch.bfloat16, (format, (1, 128))) for format in ("fp8", "bf8", "int8", "int4")),
    (torch.bfloat16, ("mxfp4", (1, 32))),
    (torch.float16, ("int4", (1, 64), torch.uint8)),
    (torch.bfloat16, ("int4", (8, 24), torch.float16)),
    (torch.float32, ("int8", (1, -1), torch.int8)),
    (("fp8", (1, 128)), torch.bfloat16),
    (("fp8", (1, 128)), ("fp8", (128, 128))),
    (("fp8", (1, 64)), ("bf8", (-1, -1))),
    (("bf8", (-1, -1)), ("bf8", (16, 128))),
    (("fp8", (1, -1)), ("fp8", (1, -1))),
    (("int8", (1, -1)), ("int8", (1, -1))),
    (("int8", (1, 40)), ("fp8", (1, 128))),
    (("fp8", (1, 128)), ("int4", (1, 128))),
    (("int8", (1, -1)), ("int4", (1, 64))),
    (("int4", (1, 128)), ("bf8", (1, -1))),
    (("mxfp4", (1, 32)), ("mxfp4", (1, 32))),
    (torch.bfloat16, ("mxfp8", (1, 32))),
    (("mxfp8", (1, 32)), ("mxfp8", (1, 32))),
    (torch.float16, ("nvfp4", (1, 16))),
    (torch.bfloat16, ("nvfp4", (8, 128))),
    (("fp8", (1, -1)), ("nvfp4", (1, -1))),
    (("nvfp4", (1, 16)), ("nvfp4", (1, 16))),
]


def assert_exact(y, expected):
    assert torch.equal(y, expected.to(y.dtype))


@pytest.mark.parametrize("a, b", PAIRINGS, ids=str)
@pytest.mark.one_in(2)
def test_each_pairing(portable, a, b):
    x, weight = coded(portable, (M, K), a), coded(portable, (N, K), b)
    y = portable.linear(x, weight)
    assert y.dtype == next((kind for kind in (a, b) if isinstance(kind, torch.dtype)), x.dtype)
    assert_exact(y, exact(values_of(x), values_of(weight)))


@pytest.mark.parametrize("a, b", PAIRINGS[3::3], ids=str)
def test_shared_tiles_gates_and_epilogues(portable, a, b):
    x, weight = coded(portable, (2, 9, K), a), tw.prepack(coded(portable, (N, K), b))
    bias, out = portable.integers(N), portable.integers(2, 9, N // 2, dtype=torch.float32)
    gate, up = (exact(values_of(x), values_of(weight)) + bias).chunk(2, -1)
    expected = (gate - up).relu() + out
    options = {"out": out, "accumulate": True, "schedule": tw.StreamK(3)}
    assert_exact(
        portable.linear(x, weight, bias, gate=torch.sub, epilogue="relu", **options), expected
    )


@pytest.mark.parametrize("kind", [("int4", (32, 16)), ("fp8", (128, 1))], ids=str)
def test_either_operand_may_be_stored_along_the_other_side(portable, kind):
    a, b = coded(portable, (3, K, 20), kind).mT, coded(portable, (K, N), kind)
    assert_exact(portable.gemm(a, b), values_of(a) @ values_of(b))


def test_batches_keep_their_blocks_apart(portable):
    a, b = (
        coded(portable, (2, 1, 20, 64), ("int8", (16, 32))),
        coded(portable, (3, N, 64), ("fp8", (1, -1))),
    )
    assert_exact(portable.gemm(a, b.mT), exact(values_of(a), values_of(b)))
    assert_exact(portable.linear(a, b[1]), exact(values_of(a), values_of(b[1])))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu])
def test_scales_of_any_float_dtype(portable, dtype):
    x, weight = portable.integers(M, K), coded(portable, (N, K), ("int4", (1, 64)), dtype)
    assert_exact(portable.linear(x, weight), exact(x, values_of(weight)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_reaches_the_product(kernels, format, dtype):
    bits = torch.arange(256, dtype=torch.uint8, device=kernels.device)[:, None].repeat(1, 32)
    ones = torch.ones(256, 1, device=kernels.device)
    data = bits.view(STORAGE.get(format, torch.uint8))
    weight = tw.prepack(tw.Quantized(data, ones, block=(1, -1), format=format))
    x = kernels.integers(1, weight.shape[1], dtype=dtype).abs() + 1
    y = kernels.linear(x, weight, out_dtype=torch.float32)
    torch.testing.assert_close(
        y.double(), exact(x, values_of(weight)), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("zero", [None, torch.uint8, torch.float32], ids=str)
@pytest.mark.one_in(2)
def test_float32_scales_and_zero_points_keep_their_precision(kernels, dtype, zero):
    weight = tw.quantize(kernels.normal(72, 256, std=1e-3), "int4", block=(1, 128), symmetric=False)
    zeros = zero and (weight.zero + 0.3).to(zero)
    weight = tw.Quantized(weight.qdata, weight.scale, block=(1, 128), format="int4", zero=zeros)
    y = kernels.linear(torch.eye(256, dtype=dtype, device=kernels.device), tw.prepack(weight))
    assert_rounded(y * 1024, values_of(weight).T * 1024, slack=torch.finfo(dtype).eps / 8)


def test_a_quantized_first_operand_by_a_batch_of_plain_ones(kernels):
    a, b = tw.prepack(coded(kernels, (2, 70, 160), ("int4", (1, 32)))), kernels.integers(2, 160, 72)
    assert_exact(kernels.gemm(a, b), values_of(a) @ b.double())


@pytest.mark.parametrize("tile", [(16, 32, 16), (16, 32, 64)])
def test_the_portable_kernel_reads_prepacked_codes_either_way(portable, tile):
    plain = coded(portable, (N, 160), ("int4", (1, 32)))
    weight = tw.Quantized.of(plain.parts.ordered(True), plain.dtype)
    x, y = portable.integers(M, 160), portable.integers(M, N)
    assert_exact(portable.linear(x, weight, tile=tile), exact(x, values_of(plain)))
    assert_exact(portable.gemm(y, weight, tile=tile), y.double() @ values_of(plain))


def test_a_perm_reorders_the_columns(portable):
    x, stored = portable.integers(M, K), coded(portable, (N, K), ("int4", (1, 128)))
    perm = torch.randperm(K, generator=portable.generator).to(portable.device)
    weight = tw.Quantized(stored.qdata, stored.scale, block=(1, 128), format="int4", perm=perm)
    assert_exact(weight.dequantize(), values_of(weight))
    assert_exact(portable.linear(x, weight), exact(x, values_of(weight)))


@pytest.mark.parametrize("format, scale", [("fp8", None), ("int8", None), ("int8", 0.05)])
def test_inputs_are_quantized_to_match_the_weight(portable, format, scale):
    x, weight = portable.normal(M, K), tw.quantize(portable.normal(N, K), format, block=(16, 128))
    y = portable.linear(x, weight, input_dtype=format, input_scale=scale)
    rounded = tw.quantize(x, format, block=(1, 128), scale=scale)
    expected = exact(values_of(rounded), values_of(weight))
    assert (y - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize(
    "format, block", [("fp8", (1, -1)), ("fp8", (128, 128)), ("int8", (1, -1))]
)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("first", [0, 1])  # With 1, `x` has to be copied.
@pytest.mark.one_in(2)
def test_input_dtype_quantizes_as_quantize_does(portable, format, block, biased, first):
    weight, bias = tw.quantize(portable.normal(N, 256), format, block=block), portable.normal(N)
    x = portable.normal(3, 2, 256).transpose(0, first)
    codes = tw.quantize(x, format, block=(1, block[1]))
    y = tw.linear(x, weight, bias if biased else None, input_dtype=format)
    assert len(portable.ran) == 1 and (portable.ran == ["reference"]) == (
        portable.name == "reference"
    )
    expected = exact(values_of(codes), values_of(weight)) + bias * biased
    assert y.shape == expected.shape and (y - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("tracked", range(2))
def test_input_dtype_drops_no_gradient(reference_only, tracked):
    weight = tw.quantize(torch.ones(8, 128), "fp8", block=(1, -1)).bfloat16()
    x, bias = tensors = [torch.ones(shape, dtype=torch.bfloat16) for shape in ((2, 128), 8)]
    tensors[tracked].requires_grad_()
    tw.linear(x, weight, bias, input_dtype="fp8").sum().backward()
    assert (tensors[tracked].grad == (8, 2)[tracked]).all()


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize("m", [1, 5])  # A single row reads the caller's scale where it lies.
@pytest.mark.one_in(3)
def test_one_layout_of_x_serves_any_scale_and_may_be_overwritten(portable, format, m):
    weight = tw.quantize(portable.normal(128, 128), format, block=(1, -1))
    scales = torch.tensor([0.03, 0.05], device=portable.device)
    for scale in (None, scales[0], scales[1], scales[1:].half()[None, None], 0.07, None):
        x = portable.normal(m, 128)
        expected = portable.linear(tw.quantize(x, format, block=(1, -1), scale=scale), weight)
        options = {"input_dtype": format, "input_scale": scale}
        assert torch.equal(portable.linear(x, weight, **options), expected)
        assert torch.equal(portable.linear(x, weight, out=x, **options), expected)


@pytest.mark.parametrize("schedule", [None, tw.SplitK(3)], ids=str)
def test_two_plain_int8_operands_give_exact_int32(portable, schedule):
    x = torch.full((5, 2049), 127, dtype=torch.int8, device=portable.device)
    y = portable.linear(x, x, schedule=schedule)
    assert y.dtype == torch.int32 and (y == 127 * 127 * 2049).all()


@pytest.mark.parametrize("k", [128, 8192])
@pytest.mark.one_in(3)
def test_the_error_of_fp8_sums_does_not_grow_with_k(backend, k):
    data = torch.ones(64, k, device=backend.device)
    data[:, 0] = 448
    x = tw.Quantized(data.to(torch.float8_e4m3fn), data[:1, 1:2], block=(-1, -1))
    y = backend.linear(x, x, out_dtype=torch.float32, schedule=tw.DataParallel())
    # Only the 127 ones that share a step with the large product can be lost.
    assert (y - (448**2 + k - 1)).abs().max() <= 127


def test_a_quantized_weight_passes_the_gradient_to_its_input(portable):
    x, weight = (
        portable.integers(M, K).requires_grad_(),
        coded(portable, (N, K), ("int4", (1, 128))),
    )
    upstream = portable.integers(M, N)
    tw.linear(x, weight).backward(upstream)
    assert_exact(x.grad, upstream.double() @ values_of(weight))


@pytest.mark.parametrize("block", [(1, -1), (128, 128)])
@pytest.mark.one_in(3)
def test_batches_of_fp8_with_a_residual(backend, block):
    a, b = (
        coded(backend, (3, 70, 272), ("fp8", (1, block[1]))),
        coded(backend, (3, 136, 272), ("fp8", block)),
    )
    b = tw.Quantized(b.qdata, b.scale.to(torch.float8_e4m3fn), block=block)
    r = backend.integers(3, 70, 136)
    y = backend.gemm(a, b.mT, epilogue=torch.add, aux=(r,))
    assert_exact(y, exact(values_of(a), values_of(b)) + r)


def test_a_vector_is_quantized_as_one_row(portable):
    weight, bias = coded(portable, (N, K), ("int8", (1, -1))), portable.integers(N)
    x, out = portable.integers(K), portable.integers(N, dtype=torch.float32)
    x[0] = 127  # So its scale is 1.
    expected = values_of(weight) @ x.double() + bias
    assert_exact(portable.linear(x, weight, bias, input_dtype="int8"), expected)
    expected, options = expected + out, {"input_dtype": "int8", "out": out, "accumulate": True}
    assert portable.linear(x, weight, bias, **options) is out
    assert_exact(out, expected)
    assert "_int8_" in tw.plan(tw.linear, x, weight, bias, target="a100", **options).name
