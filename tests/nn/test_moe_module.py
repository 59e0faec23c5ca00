"""`tw.nn.MoE` beside the same layer in float64."""

import pytest
import torch
import torch.nn.functional as F
from codes import values_of
from mixtures import Mixture

import tilewright as tw


def layer_on(backend, dtype, **options):
    """Its logits are exact for integer inputs, so that rounding changes no choice."""
    torch.manual_seed(0)
    layer = tw.nn.MoE(64, 32, 4, 2, device=backend.device, dtype=dtype, **options)
    layer.router.weight.data = backend.integers(4, 64, dtype=dtype).sign() / 16
    return layer


def every_expert(x, router, gate_up, down, activation=lambda gate, up: F.silu(gate) * up):
    logits = x @ router.T
    ids = logits.argsort(stable=True, descending=True)[..., :2]
    weights = torch.zeros_like(logits).scatter(-1, ids, logits.gather(-1, ids).softmax(-1))
    hidden = activation(*torch.einsum("...h,eih->...ei", x, gate_up).chunk(2, -1))
    return torch.einsum("...e,...ei,ehi->...h", weights, hidden, down)


def tensors_of(layer, x):
    return x, layer.router.weight, layer.gate_up, layer.down


@torch.no_grad()
@pytest.mark.parametrize("shape", [(64,), (3, 7, 64)])
def test_it_routes_and_fuses(backend, monkeypatch, shape):
    Mixture.on(backend, monkeypatch)
    layer, x = layer_on(backend, torch.bfloat16), backend.integers(*shape)
    y, expected = layer(x), every_expert(*map(values_of, tensors_of(layer, x)))
    assert y.shape == shape and (y - expected).norm() < 2**-7 * expected.norm()
    assert backend.ran[1:] == [backend.name] * (0 if backend.name == "reference" else 2)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_gradients(portable, weights):
    def activation(gate, up):
        return gate.tanh() * (up + 1)

    layer = tw.patch(layer_on(portable, torch.float32, activation=activation), weights=weights)
    tensors = tensors_of(layer, portable.integers(9, 64, dtype=torch.float32).requires_grad_())
    doubles = [values_of(t.detach()).requires_grad_() for t in tensors]
    y, expected = layer(tensors[0]), every_expert(*doubles, activation)
    upstream = portable.normal(9, 64, dtype=torch.float32)
    y.backward(upstream)
    expected.backward(upstream.double())
    assert set(portable.ran) == {portable.name}
    assert [t.grad is None for t in tensors] == [False, False, bool(weights), bool(weights)]
    grads = [(t.grad, d.grad) for t, d in zip(tensors, doubles, strict=True) if t.requires_grad]
    for got, wanted in [(y, expected), *grads]:
        assert (got - wanted).norm() < 2e-6 * wanted.norm()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_no_tokens(reference_only, mode):
    with mode():
        y = tw.nn.MoE(8, 4, 3, 2)(torch.zeros(2, 0, 8))
        assert y.shape == (2, 0, 8) and y.requires_grad == torch.is_grad_enabled()


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda: tw.nn.MoE(0, 4, 3, 2), ValueError, "hidden is 0: want 1 to"),
        (lambda: tw.nn.MoE(8, 4.0, 3, 2), TypeError, "intermediate must be an int, got 4.0"),
        (lambda: tw.nn.MoE(8, 4, 1025, 2), ValueError, "experts is 1025: want 1 to 1024$"),
        (lambda: tw.nn.MoE(8, 4, 3, 4), ValueError, "top_k is 4: want 1 to 3, the number of"),
        (lambda: tw.nn.MoE(8, 4, 3, 2, activation="swish"), ValueError, "activation must be one"),
        (lambda: tw.nn.MoE(8, 4, 3, 2)(torch.ones(8, 4)), ValueError, r"want \[\.\.\., 8\]"),
        (lambda: tw.nn.MoE(8, 4, 3, 2)([1.0]), TypeError, "x must be a tensor, got list"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()
