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
