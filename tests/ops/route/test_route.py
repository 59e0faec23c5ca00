"""`route` beside a loop in Python's floats."""

import math

import pytest
import torch
from calls import launching
from conftest import assert_rounded
from mixtures import routed

import tilewright as tw
from tilewright.ops.route import reference


@pytest.fixture
def route(portable, monkeypatch):
    if portable.name != "reference":
        monkeypatch.delattr(reference, "route")
    return lambda logits, top_k, bias=None, **options: tw.route(
        logits.to(portable.device),
        top_k,
        bias=bias if bias is None else bias.to(portable.device),
        **options,
    )


def test_padding_gets_no_expert(portable, route):
    logits, padding = portable.normal(5, 8), torch.tensor([0, 1, 0, 0, 1]).bool()
    (weights, ids), plain = route(logits, 2, padding=padding.to(portable.device)), route(logits, 2)
    assert (ids[padding] == -1).all() and torch.equal(ids[~padding], plain[1][~padding])
    assert torch.equal(weights, plain[0])
    with pytest.raises(ValueError, match=r"padding is \[4\].*want \[5\]"):
        route(logits, 2, padding=padding[:4])


@pytest.mark.parametrize(
    "experts, top_k, options",
    [
        (1, 1, {}),
        (8, 2, {}),
        (60, 4, {"renormalize": False}),
        (7, 7, {"scoring": "sigmoid", "scale": 2.5}),
        (1024, 6, {"bias": -0.001}),
        (256, 8, {"scoring": "sigmoid", "bias": 0.1, "groups": 8, "top_groups": 4, "scale": 2.5}),
        (30, 5, {"scoring": "sigmoid", "bias": -100, "groups": 3, "top_groups": 1}),
        (12, 3, {"groups": 6, "top_groups": 2}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_chooses_the_best(route, experts, top_k, options, dtype):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(experts, 7, generator=generator).to(dtype).T
    if "bias" in options:
        options = options | {"bias": torch.rand(experts, generator=generator) * options["bias"]}
    weights, ids = route(logits, top_k, **options)
    expected = [routed(row, top_k, **options) for row in logits]
    assert ids.dtype == torch.int32 and ids.tolist() == [one[1] for one in expected]
    torch.testing.assert_close(weights.cpu(), torch.tensor([one[0] for one in expected]))


@pytest.mark.parametrize("options", [{}, {"groups": 3, "top_groups": 2}], ids=str)
def test_ties_go_to_the_lower_id_and_nan_comes_last(route, options):
    nan, inf = math.nan, math.inf
    logits = torch.tensor(
        [
            [-0.0, 0, 0, 0, 0, 0],
            [nan] * 6,
            [-inf] * 6,
            [nan, -inf, 1, nan, nan, nan],
            [5, 4, 3, 2, 1, 0],
        ]
    )
    weights, ids = route(logits, 3, **options)
    assert ids.tolist() == [[0, 1, 2], [0, 1, 2], [0, 1, 2], [2, 1, 0], [0, 1, 2]]
    torch.testing.assert_close(weights[4].cpu(), logits[4, :3].softmax(0))


def test_no_tokens(route):
    assert [t.shape for t in route(torch.empty(0, 8), 2)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    "shape, options, words",
    [
        ((8,), {}, r"logits is \[8\]"),
        ((2, 1025), {}, "1 to 1024 experts"),
        ((2, 8), {"top_k": 9}, "top_k is 9: want 1 to 8"),
        ((2, 8), {"top_k": 3, "groups": 4}, "top_k is 3: want 1 to 2"),
        ((2, 8), {"groups": 3}, "groups is 3: want a divisor"),
        ((2, 8), {"groups": 2, "top_groups": 3}, "top_groups is 3"),
        ((2, 8), {"scoring": "tanh"}, "scoring must be"),
        ((2, 8), {"bias": torch.zeros(7)}, r"bias is \[7\]"),
    ],
)
def test_refusals(shape, options, words):
    with pytest.raises(ValueError, match=words):
        tw.route(torch.zeros(shape), **{"top_k": 2} | options)


def weights_of(logits, ids, scoring="softmax", renormalize=True, scale=1, **_):
    scores = (logits.softmax(1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids.long())
    return scale * (scores / scores.sum(1, keepdim=True) if renormalize else scores)


@pytest.mark.parametrize(
    "experts, top_k, options",
    [
        (1, 1, {}),
        (8, 2, {}),
        (60, 3, {"renormalize": False, "scale": 0.5}),
        (7, 7, {"scoring": "sigmoid", "renormalize": False}),
        (30, 5, {"scoring": "sigmoid", "bias": 1, "groups": 3, "top_groups": 2, "scale": 2.5}),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_of_the_logits(portable, route, experts, top_k, options, dtype):
    logits = portable.normal(experts, 7, dtype=dtype).T.requires_grad_()
    if "bias" in options:
        options = options | {"bias": portable.normal(experts).requires_grad_()}
    weights, ids = route(logits, top_k, **options)
    double, upstream = logits.detach().double().requires_grad_(), portable.normal(top_k, 7).T
    weights_of(double, ids, **options).backward(upstream.double())
    ids.fill_(10**6)  # They are the caller's to change.
    with launching(portable):
        weights.backward(upstream.float())
    assert_rounded(logits.grad, double.grad, slack=1e-6)
    assert "bias" not in options or options["bias"].grad is None


@pytest.mark.parametrize("renormalize", [False, True])
def test_padding_gets_a_gradient_of_zeros(portable, route, renormalize):
    logits, padding = portable.normal(3, 8), torch.tensor([False, True, False])
    logits[1, 3] = math.nan
    options = {"padding": padding.to(portable.device), "renormalize": renormalize}
    route(logits.requires_grad_(), 2, **options)[0][:, 0].sum().backward()
    assert not logits.grad[1].any() and logits.grad[0].any() and logits.grad.isfinite().all()


def test_a_second_derivative_is_refused(reference_only):
    logits = torch.randn(3, 8, requires_grad=True)
    with pytest.raises(ValueError, match="create_graph is True, and route has no second"):
        torch.autograd.grad(tw.route(logits, 2)[0].sum(), logits, create_graph=True)
