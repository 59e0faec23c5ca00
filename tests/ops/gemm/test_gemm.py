"""Sizes, dtypes, strides and batches."""

import pytest
import torch
from conftest import GPU, assert_rounded, exact, needs_gpu

import tilewright as tw

NAN = float("nan")


@pytest.mark.parametrize(
    "m, n, k",
    [
        (1, 1, 1),
        (1, 72, 64),
        (7, 1, 40),
        (5, 9, 1),
        (33, 136, 200),
        (130, 67, 129),
        (300, 264, 520),
    ],
)
def test_any_size_is_exact(backend, m, n, k):
    x, weight = backend.integers(m, k), backend.integers(n, k)
    assert torch.equal(backend.linear(x, weight), exact(x, weight).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("out_dtype", [None, torch.float32, torch.float16])
def test_sums_are_rounded_once(backend, dtype, out_dtype):
    x, weight = backend.normal(40, 328, dtype=dtype), backend.normal(72, 328, dtype=dtype, std=0.05)
    y = backend.linear(x, weight, out_dtype=out_dtype)
    assert y.dtype == (out_dtype or dtype)
    assert_rounded(y, exact(x, weight))


def test_float32_keeps_all_its_bits(portable):
    x, weight = (portable.normal(n, 100, dtype=torch.float32, std=0.3) for n in (40, 50))
    assert_rounded(portable.linear(x, weight), exact(x, weight), slack=2e-6)


def test_float32_passes_through_an_identity_unchanged(portable):
    x = portable.normal(40, 64, dtype=torch.float32) * torch.logspace(-20, 20, 64).to(
        portable.device
    )
    assert torch.equal(portable.gemm(x, torch.eye(64, device=portable.device)), x)
    x[3, 5] = float("inf")
    assert portable.gemm(x, torch.ones_like(x).T)[3].eq(float("inf")).all()


@needs_gpu
def test_tf32_follows_the_switch_of_pytorch(monkeypatch):
    x = torch.full((64, 64), 1 + 2**-15, device="cuda")
    assert tw.gemm(x, torch.eye(64, device="cuda"))[0, 0] == 1 + 2**-15
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert tw.gemm(x, torch.eye(64, device="cuda"))[0, 0] == 1


@pytest.mark.parametrize("a, b", [((0, 8), (8, 5)), ((4, 8), (8, 0)), ((0, 4, 8), (0, 8, 5))])
def test_an_empty_result_launches_nothing(backend, a, b):
    a, b = backend.integers(*a), backend.integers(*b)
    assert backend.gemm(a, b).shape == (a @ b).shape


@pytest.mark.parametrize("schedule", [None, tw.StreamK(3), tw.SplitK(2)])
def test_no_k_gives_the_bias(portable, schedule):
    x, weight, bias = portable.integers(5, 0), portable.integers(9, 0), portable.integers(9)
    assert torch.equal(portable.linear(x, weight, bias, schedule=schedule), bias.expand(5, 9))


def laid_out(t, layout):
    """A copy of the matrix `t`, with NaN in the memory around it."""
    rows, cols = t.shape
    if layout == "columns":
        return laid_out(t.T, "rows").T
    room = t.new_full((2 * rows + 16, 2 * cols + 32 - 2 * cols % 8), NAN)
    views = {
        "rows": room[8 : 8 + rows, 8 : 8 + cols],
        "shifted": room[1 : 1 + rows, 1 : 1 + cols],
        "strided": room[: 2 * rows : 2, : 2 * cols : 2],
    }
    return views[layout].copy_(t)


@pytest.mark.parametrize(
    "layouts",
    [
        *[
            (a, b, c)
            for a in ("rows", "columns")
            for b in ("rows", "columns")
            for c in ("rows", "columns")
        ],
        ("shifted", "shifted", "shifted"),
        ("strided", "strided", "strided"),
    ],
)
@pytest.mark.parametrize("m, n, k", [(72, 136, 200), (37, 51, 75)])
@pytest.mark.one_in(2)
def test_any_layout_is_read_and_written_in_place(backend, layouts, m, n, k):
    a, b = backend.integers(m, k), backend.integers(k, n)
    a_view, b_view, out = map(laid_out, (a, b, backend.integers(m, n)), layouts)
    assert backend.gemm(a_view, b_view, out=out) is out
    assert torch.equal(out, exact(a, b.T).bfloat16())
    assert out._base.isnan().sum() == out._base.numel() - m * n


@pytest.mark.parametrize(
    "a, b",
    [
        ((3, 20, 40), (3, 40, 24)),
        ((3, 20, 40), (40, 24)),
        ((20, 40), (3, 40, 24)),
        ((2, 1, 20, 40), (3, 40, 24)),
        ((2, 3, 20, 37), (1, 3, 37, 24)),
        ((20, 37), (3, 37, 24)),
        ((20, 40), (1, 1, 40, 24)),
    ],
)
def test_batches_broadcast(backend, a, b):
    a, b = backend.integers(*a), backend.integers(*b)
    assert torch.equal(backend.gemm(a, b), (a.double() @ b.double()).bfloat16())


def test_leading_dimensions_need_not_fold(backend):
    x, weight = backend.integers(5, 3, 40).transpose(0, 1), backend.integers(24, 40)
    scale, out = backend.integers(3, 1, 24), backend.integers(5, 3, 24).transpose(0, 1)
    expected = (exact(x, weight) * scale + out).bfloat16()
    backend.linear(x, weight, epilogue=torch.mul, aux=(scale,), out=out, accumulate=True)
    assert torch.equal(out, expected)


def test_a_vector_is_one_row(backend):
    x, weight = backend.integers(40), backend.integers(24, 40)
    assert torch.equal(backend.linear(x, weight), exact(x, weight).bfloat16())


def test_operands_may_repeat_a_row(backend):
    x, weight = backend.integers(1, 40).expand(9, 40), backend.integers(24, 1).expand(24, 40)
    assert torch.equal(backend.linear(x, weight), exact(x, weight).bfloat16())


def test_out_may_be_an_operand(backend):
    x, weight = backend.integers(200, 200), backend.integers(200, 200)
    expected = exact(x, weight).bfloat16()
    assert torch.equal(backend.linear(x, weight, out=x), expected)


def test_nan_stays_in_its_row_and_column(backend):
    x, weight = backend.integers(20, 72), backend.integers(24, 72)
    x[3, 70], weight[5, 0] = NAN, NAN
    assert_rounded(backend.linear(x, weight), exact(x, weight))


@pytest.mark.skipif(not GPU, reason="the interpreter would copy the whole buffer")
def test_offsets_pass_32_bits(kernels, room_on):
    room = room_on("cuda", torch.bfloat16)
    x, weight, aux, out = (room.as_strided((4, 64), (2**30, 1), 64 * i) for i in range(4))
    weight, aux, out = weight[:, :], aux[:, :4], out[:, :4]
    for t in (x, weight, aux):
        t.copy_(kernels.integers(*t.shape))
    expected = (exact(x, weight) + aux).bfloat16()
    kernels.linear(x, weight, epilogue=torch.add, aux=(aux,), out=out)
    assert torch.equal(out, expected)


def test_autocast_sets_the_dtype(backend):
    x, weight = (backend.integers(n, 40, dtype=torch.float32) for n in (9, 24))
    with torch.autocast(backend.device, torch.bfloat16):
        y = backend.linear(x, weight)
    assert torch.equal(y, exact(x, weight).bfloat16())


def test_a_compiled_function_may_call_it(backend):
    x, weight = backend.integers(9, 40), backend.integers(24, 40)
    compiled = torch.compile(
        lambda x, **pins: tw.linear(x + 1, weight, **pins) * 2, backend="eager"
    )
    assert torch.equal(backend.call(compiled, x), exact(x + 1, weight).bfloat16() * 2)
