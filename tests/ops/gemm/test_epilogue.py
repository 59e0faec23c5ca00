"""Bias, gates, activations and traced functions."""

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_rounded, exact

import tilewright as tw
from tilewright.pointwise.activations import trace_epilogue
from tilewright.pointwise.expression import OPERATIONS

ACTIVATIONS = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def in_place(x, r):
    alias = x
    x += r
    F.relu(x, inplace=True)
    return alias.mul_(2)


FUNCTIONS = {
    "arithmetic": lambda x, r: (2 - x) * r / (3 + x.abs()) - torch.add(-x, r, alpha=0.5),
    "powers": lambda x, r: x**2 + x.pow(3) / 9 + (r * r + 1) ** -0.5 + 2**x + (x * x + 1) ** -1,
    "any power": lambda x, r: x.abs() ** 1.7 + r**5 / 99 + torch.pow(x.abs() + 1, r / 4),
    "logs": lambda x, r: (x.abs() + 1).log() + (r * r).log1p() + x.expm1() + (x * x + 2).log2(),
    "roots": lambda x, r: x.abs().sqrt() * torch.rsqrt(r * r + 1) + x.exp() + r.exp2(),
    "waves": lambda x, r: torch.sin(x) + r.cos() + torch.erf(x) + torch.tanh(x * r) + x.sigmoid(),
    "clamps": lambda x, r: x.clamp(-1, 1) + x.clamp(max=r) + torch.max(x, r) + r.clamp_min(0),
    "steps": lambda x, r: r.floor() + (r / 3).ceil() + r.sign() + torch.zeros_like(x),
    "masks": lambda x, r: torch.where((r > 0) & ~(r >= 2) | (r == -1), x, 0.25) + (r != 1) * 3,
    "method masks": lambda x, r: x.where(r < 0, r).masked_fill((r <= -2) ^ (r == 0), 7),
    "modules": lambda x, r: torch.nn.GELU()(x) + torch.nn.LeakyReLU(0.2)(x) + torch.nn.SiLU()(r),
    "soft": lambda x, r: F.softplus(x * 9) + F.elu(x) + F.mish(x) + F.softplus(r, 2, 5),
    "hard": lambda x, r: F.hardswish(x) + F.hardsigmoid(x) + F.relu6(x * 4) + F.hardtanh(x),
    "mixes": lambda x, r: torch.lerp(x, r, 0.3) + torch.addcmul(x, x, r, value=2),
    "casts": lambda x, r: (r / 3).bfloat16().to(x.dtype) + (r / 7).half().type_as(x),
    "activations": lambda x, r: F.gelu(x, approximate="tanh") + F.silu(x) * F.relu(r),
    "only aux": lambda x, r: r,
    "in place": in_place,
}


@pytest.fixture
def operands(backend):
    return backend.normal(20, 72), backend.normal(48, 72, std=0.12), backend.normal(48)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_named_activations(backend, operands, name):
    x, weight, bias = operands
    y = backend.linear(x, weight, bias, epilogue=name)
    assert_rounded(y, ACTIVATIONS[name](exact(x, weight) + bias))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_named_gates(backend, operands, name):
    x, weight, bias = operands
    gate, up = (exact(x, weight) + bias).chunk(2, -1)
    assert_rounded(backend.linear(x, weight, bias, gate=name), ACTIVATIONS[name](gate) * up)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_mean_what_pytorch_means(backend, operands, name):
    (x, weight, _), r = operands, backend.integers(20, 48)
    y = backend.linear(x, weight, epilogue=FUNCTIONS[name], aux=(r,), out_dtype=torch.float32)
    assert_rounded(y, FUNCTIONS[name](exact(x, weight), r.double()))


def test_those_functions_cover_every_operation():
    traced = [trace_epilogue(f, [torch.zeros(1)])[0] for f in FUNCTIONS.values()]
    assert {name for e in traced for name, _ in e.steps} == {*OPERATIONS, "number"}


@pytest.mark.parametrize(
    "function",
    [F.relu, F.silu, torch.tanh, torch.sigmoid, torch.expm1, torch.log1p, lambda r: r.clamp(-1, 1)],
)
def test_small_large_and_missing_values_keep_their_precision(backend, function):
    values = [
        0,
        1e-20,
        -1e-7,
        3e-4,
        -0.1,
        0.24,
        0.26,
        -0.9,
        5,
        50,
        1e30,
        float("inf"),
        float("nan"),
    ]
    r = torch.tensor(values, device=backend.device)
    x, weight = backend.integers(1, 8), backend.integers(len(values), 8)
    y = backend.linear(x, weight, epilogue=lambda _, r: function(r), aux=(r,), out_dtype=r.dtype)
    expected = function(r.double()).float()
    torch.testing.assert_close(y[0], expected, rtol=1e-5, atol=0, equal_nan=True)


def test_a_gate_function_runs_before_the_epilogue(backend, operands):
    def clamped(gate, up):
        gate = gate.clamp(max=1.0)
        return (up.clamp(-1, 1) + 1) * gate * torch.sigmoid(1.702 * gate)

    (x, weight, bias), r = operands, backend.normal(20, 24)
    y = backend.linear(x, weight, bias, gate=clamped, epilogue=lambda h, r: h * 0.5 + r, aux=[r])
    assert_rounded(y, clamped(*(exact(x, weight) + bias).chunk(2, -1)) * 0.5 + r)


def test_a_gate_takes_any_width(portable):
    x, weight, bias = portable.integers(9, 40), portable.integers(26, 40), portable.integers(26)
    gate, up = (exact(x, weight) + bias).chunk(2, -1)
    assert torch.equal(portable.linear(x, weight, bias, gate="relu"), (gate.relu() * up).bfloat16())


@pytest.mark.parametrize("m", [20, 300])
def test_aux_of_any_shape_and_dtype(backend, m):
    x, weight = backend.integers(m, 40), backend.integers(136, 40)
    aux = (
        backend.integers(m, 1, dtype=torch.float32),
        backend.integers(136, dtype=torch.float64),
        backend.integers(dtype=torch.int64),
        backend.integers(136, m).T,
        backend.integers(m, 136),
        backend.integers(m, 136) > 0,
    )

    def mix(acc, rows, cols, one, transposed, plain, mask):
        return torch.where(~mask, acc * rows + cols, one * transposed) + plain

    y = backend.linear(x, weight, epilogue=mix, aux=aux)
    assert torch.equal(y, mix(exact(x, weight), *aux).bfloat16())


def test_a_residual_may_be_the_output(backend):
    x, weight, r = backend.integers(200, 40), backend.integers(136, 40), backend.integers(200, 136)
    expected = (exact(x, weight) + r).bfloat16()
    assert torch.equal(backend.linear(x, weight, epilogue=torch.add, aux=(r,), out=r), expected)


def test_an_aux_may_overlap_the_output(backend):
    x, weight, out = (
        backend.integers(200, 40),
        backend.integers(136, 40),
        backend.integers(200, 136),
    )
    expected = (exact(x, weight) + out[0]).bfloat16()
    assert torch.equal(backend.linear(x, weight, out[0], out=out), expected)


def test_changed_numbers_take_effect_without_a_new_kernel(backend):
    x, weight = backend.integers(9, 40), backend.integers(24, 40)
    expressions = set()
    for scale in (0.5, 3, -1):

        def scaled(acc, scale=scale):
            return acc * scale

        y = backend.linear(x, weight, epilogue=scaled)
        assert torch.equal(y, (exact(x, weight) * scale).bfloat16())
        expressions.add(trace_epilogue(scaled, ())[0])
    assert len(expressions) == 1


@pytest.mark.parametrize(
    "function, named",
    [
        (lambda x: F.softmax(x, -1), "softmax"),
        (lambda x: x - x.mean(), "mean"),
        (lambda x: x / x.max(), "max as a reduction"),
        (lambda x: torch.max(x, 1), "max as a reduction"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x.T, "T"),
        (lambda x: x * x.shape[0], "shape"),
        (lambda x: x[0], "indexing"),
        (lambda x: F.dropout(x), "dropout"),
        (lambda x: x if x > 0 else -x, "torch.where"),
        (lambda x: x * float(x), "Python number"),
        (lambda x: x + torch.ones(4), "aux"),
        (lambda x: torch.ones(4) * x, "aux"),
        (lambda x: torch.div(x, 2, rounding_mode="floor"), "rounding_mode"),
        (lambda x: x.to(torch.int32), "int32"),
        (lambda x: x & x, "bitwise_and"),
    ],
)
def test_what_cannot_be_fused_is_refused_by_name(function, named):
    with pytest.raises(ValueError, match=f"^epilogue .*{named}"):
        tw.linear(torch.ones(4, 4), torch.ones(4, 4), epilogue=function)
