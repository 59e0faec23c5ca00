"""The `epilogue` and `gate` arguments: a name, or a function to trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.pointwise.expression import Epilogue
from tilewright.pointwise.recorder import Traced, trace

Pointwise = str | Callable[..., Any]

ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def _gated(activation: Callable[[Any], Any]) -> Traced:
    return trace("gate", lambda gate, up: activation(gate) * up, (False, False))


EPILOGUES = {name: trace("epilogue", f, (False,)) for name, f in ACTIVATIONS.items()}
GATES = {name: _gated(f) for name, f in ACTIVATIONS.items()}


def _named(argument: str, name: object, known: dict[str, Traced]) -> Traced:
    wanted = f"{argument} must be one of {', '.join(map(repr, known))} or a function, got {name!r}"
    if not isinstance(name, str):
        raise TypeError(wanted)
    if name not in known:
        raise ValueError(wanted)
    return known[name]


def trace_epilogue(epilogue: Pointwise | None, aux: Sequence[torch.Tensor]) -> Traced:
    if callable(epilogue):
        return trace("epilogue", epilogue, [False, *[t.dtype == torch.bool for t in aux]])
    if aux:
        raise ValueError(f"aux needs an epilogue function to take it, got epilogue={epilogue!r}")
    return _named("epilogue", epilogue, EPILOGUES)


def trace_gate(gate: Pointwise) -> Traced:
    return trace("gate", gate, (False, False)) if callable(gate) else _named("gate", gate, GATES)


TIMES = trace("epilogue", torch.mul, (False, False))[0]


def trace_hidden(
    activation: Pointwise, gated: bool, smooth: bool
) -> tuple[Epilogue, tuple[float, ...]]:
    """What follows the first product of an expert. With `smooth`, one more tensor multiplies it."""
    if callable(activation):
        traced, numbers = trace("activation", activation, (False, False)[: 1 + gated])
    else:
        traced, numbers = _named("activation", activation, GATES if gated else EPILOGUES)
    if gated:
        return Epilogue(gate=traced, function=TIMES if smooth else None), numbers
    if smooth:
        function = activation if callable(activation) else ACTIVATIONS[activation]
        traced, numbers = trace("activation", lambda x, by: function(x) * by, (False, False))
    return Epilogue(function=traced), numbers
