"""What the tests of the experts' gradients share."""

from contextlib import contextmanager
from unittest import mock

import torch
from codes import values_of
from drawing import assert_nothing_beside, poisoned

import tilewright as tw
from tilewright.core.layouts import Layout


@contextmanager
def in_poison():
    """As `drawing.guarded`, but it reaches into custom ops and backward passes."""
    made = []

    def empty(layout):
        like = torch.empty(0, dtype=layout.dtype, device=layout.device)
        made.append(poisoned(layout.shape, layout.strides, like))
        return made[-1].detach()

    with mock.patch.object(Layout, "empty", empty):
        yield
    for t in made:
        assert_nothing_beside(t)


def trains(t):
    return torch.is_tensor(t) and t.is_floating_point() and not isinstance(t, tw.Quantized)


def gradients(function, arguments, upstream, names=None):
    """The result as "y", and the gradients for `names`, by default all plain floats."""
    names = names or [name for name, t in arguments.items() if trains(t)]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    y = function(**arguments | leaves)
    found = torch.autograd.grad(y, [*leaves.values()], upstream.to(y.dtype), materialize_grads=True)
    return {"y": y.detach()} | dict(zip(names, found, strict=True))


def in_float64(arguments):
    floats = {n: t for n, t in arguments.items() if torch.is_tensor(t) and t.is_floating_point()}
    return arguments | {name: values_of(t) for name, t in floats.items()}


def assert_all_near(got, expected, bound):
    """Each matrix of a stack by itself, so that a wrong expert cannot hide, nor one of zeros."""
    for name, t in got.items():
        assert t.shape == expected[name].shape, name
        dims = (-2, -1) if t.dim() == 3 else None
        errors, sizes = (
            torch.linalg.vector_norm(one, dim=dims) for one in (t - expected[name], expected[name])
        )
        assert (errors <= bound * sizes).all(), (name, errors / sizes)
