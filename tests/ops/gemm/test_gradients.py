import pytest
import torch
import torch.nn.functional as F

import tilewright as tw


def assert_same_gradients(portable, ours, stock, *shapes):
    inputs = [portable.normal(*shape, std=0.5).requires_grad_() for shape in shapes]
    doubles = [t.detach().double().requires_grad_() for t in inputs]
    y, expected = ours(*inputs), stock(*doubles)
    upstream = portable.normal(*y.shape)
    y.backward(upstream)
    expected.backward(upstream.double())
    assert len(portable.ran) >= 3 and ("reference" in portable.ran) == (
        portable.name == "reference"
    )
    for got, wanted in zip(inputs, doubles, strict=True):
        # Two roundings to bfloat16, each of at most 2^-8 and typically half that.
        assert (got.grad - wanted.grad).norm() < 2**-8 * wanted.grad.norm()


def test_linear(portable):
    assert_same_gradients(portable, tw.linear, F.linear, (2, 8, 40), (24, 40), (24,))


def test_gemm_with_a_broadcast_batch(portable):
    assert_same_gradients(portable, tw.gemm, torch.matmul, (16, 40), (3, 40, 24))


def test_through_a_gate_and_an_epilogue(portable):
    def ours(x, weight, bias, r):
        return tw.linear(x, weight, bias, gate="silu", epilogue=lambda h, r: h.tanh() * r, aux=(r,))

    def stock(x, weight, bias, r):
        gate, up = F.linear(x, weight, bias).chunk(2, -1)
        return (F.silu(gate) * up).tanh() * r

    assert_same_gradients(portable, ours, stock, (16, 40), (48, 40), (48,), (16, 24))


@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize("kind", ["int4", "mxfp4", "fp8", "perm", "prepacked"])
@pytest.mark.one_in(2)
def test_quantized_weights_pass_it_to_their_input(portable, kind, gate):
    format = kind if kind in ("mxfp4", "fp8") else "int4"
    weight = tw.quantize(portable.normal(48, 64, std=0.2), format, block=(1, 32))
    if kind == "perm":
        perm = torch.arange(64, device=portable.device) * 7 % 64
        weight = tw.Quantized(weight.qdata, weight.scale, block=(1, 32), format=format, perm=perm)
    weight = tw.prepack(weight) if kind == "prepacked" else weight

    def ours(x, bias):
        return tw.linear(x, weight, bias, gate=gate, epilogue="silu")

    def stock(x, bias):
        y = F.linear(x, weight.dequantize(torch.float32).double(), bias)
        return F.silu(F.silu(y[..., :24]) * y[..., 24:] if gate else y)

    assert_same_gradients(portable, ours, stock, (2, 8, 64), (48,))


@pytest.mark.parametrize("shape", [(64,), (2, 8, 64)])
def test_quantizing_the_input_counts_as_the_identity(portable, shape):
    weight = tw.quantize(portable.normal(48, 64, std=0.2), "int8", block=(1, -1))

    def stock(x):
        rounded = tw.quantize(torch.atleast_2d(x.detach().float()), "int8", block=(1, -1))
        x = x + (rounded.dequantize().view(shape) - x).detach()
        return F.linear(x, weight.dequantize(torch.float32).double()).tanh()

    def ours(x):
        return tw.linear(x, weight, input_dtype="int8", epilogue=torch.tanh)

    assert_same_gradients(portable, ours, stock, shape)


def test_a_second_derivative_with_an_input_used_twice(portable):
    def penalty_gradients(function, x, weight):
        (slope,) = torch.autograd.grad(function(x, weight).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, weight))

    given = [portable.normal(n, 16, dtype=torch.float32, std=0.3) for n in (5, 16)]
    got = penalty_gradients(
        lambda x, w: tw.linear(x, w, epilogue=lambda h, r: h.tanh() * r, aux=(x,)),
        *(t.clone().requires_grad_() for t in given),
    )
    expected = penalty_gradients(
        lambda x, w: F.linear(x, w).tanh() * x, *(t.double().requires_grad_() for t in given)
    )
    for ours, theirs in zip(got, expected, strict=True):
        torch.testing.assert_close(ours, theirs.float())


def test_no_rows_and_an_unused_aux_give_zeros(portable):
    x, weight, r = (portable.normal(*x).requires_grad_() for x in ((0, 16), (8, 16), (8,)))
    tw.linear(x, weight, epilogue=lambda h, r: h.relu(), aux=(r,)).sum().backward()
    assert x.grad.shape == x.shape and not weight.grad.any() and not r.grad.any()
