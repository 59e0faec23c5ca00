"""An activation's derivatives, as expressions that kernels and PyTorch can both evaluate.

They are carried forward, so a branch that `where` does not take never reaches them. Going backward,
its overflow would meet a zero and make NaN, as in the `exp` of a large `softplus`.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import pi, sqrt
from typing import Any, NamedTuple

import torch

from tilewright.pointwise.expression import Expression
from tilewright.pointwise.recorder import Tape, Value

FLAT = ("number", "lt", "le", "eq", "floor")
PASSING = ("add", "round_to_float16", "round_to_bfloat16")
TANH_FACTOR = 2 * sqrt(2 / pi)


def _of_logistic(odds: Any, factor: Any) -> Any:
    """Of `x * sigmoid(odds)`. `factor` is `x` times the derivative of the odds."""
    share = odds.sigmoid()
    return share + factor * (share * (1 - share))


def _of_gelu_tanh(x: Any) -> Any:
    cubic = 0.044715 * x * x
    return _of_logistic(TANH_FACTOR * x * (1 + cubic), TANH_FACTOR * x * (1 + 3 * cubic))


# For each operand, the derivative as a function of the operands and then the result.
RULES: dict[str, Sequence[Callable[..., Any]]] = {
    "sub": (lambda x, y, r: 1, lambda x, y, r: -1),
    "mul": (lambda x, y, r: y, lambda x, y, r: x),
    "div": (lambda x, y, r: 1 / y, lambda x, y, r: -r / y),
    "pow": (
        lambda x, y, r: torch.where(y == 0, 0, y * x ** (y - 1)),
        lambda x, y, r: torch.where(r == 0, 0, r * x.log()),
    ),
    "neg": (lambda x, r: -1,),
    "abs": (lambda x, r: x.sign(),),
    "exp": (lambda x, r: r,),
    "expm1": (lambda x, r: x.exp(),),
    "log": (lambda x, r: 1 / x,),
    "log1p": (lambda x, r: 1 / (x + 1),),
    "sqrt": (lambda x, r: 0.5 / r,),
    "rsqrt": (lambda x, r: -0.5 * r * r * r,),
    "sin": (lambda x, r: x.cos(),),
    "cos": (lambda x, r: -x.sin(),),
    "erf": (lambda x, r: 2 / sqrt(pi) * (-x * x).exp(),),
    "tanh": (lambda x, r: 1 - r * r,),
    "sigmoid": (lambda x, r: r * (1 - r),),
    "relu": (lambda x, r: x > 0,),
    "silu": (lambda x, r: _of_logistic(x, x),),
    "gelu": (
        lambda x, r: (
            0.5 + 0.5 * (x * sqrt(0.5)).erf() + x * (-0.5 * x * x).exp() * (2 * pi) ** -0.5
        ),
    ),
    "gelu_tanh": (lambda x, r: _of_gelu_tanh(x),),
}


class Derived(NamedTuple):
    """They have the same steps, whose numbers are the activation's and then the `constants`."""

    value: Expression
    slopes: tuple[Expression, ...]  # for each input
    constants: tuple[float, ...]


def _chosen(name: str, operands: list[Any], slopes: list[Any], clamps: bool) -> Any:
    """At a tie, `maximum` and `minimum` share the gradient, and a clamp passes all of it."""
    first, second = (0 if slope is None else slope for slope in slopes[-2:])
    if name == "where":
        return torch.where(operands[0], first, second)
    x, y = operands if name == "maximum" else operands[::-1]
    tie = first + second if clamps else (first + second) * 0.5
    return torch.where(x == y, tie, torch.where(x > y, first, second))


def _slope(name: str, operands: list[Any], result: Value, slopes: list[Any], one: Value) -> Any:
    """The chain rule. A slope of 0 stays so, even where the operation's own is infinite."""
    terms = []
    for place, slope in enumerate(slopes):
        if slope is None:
            continue
        if name not in PASSING:
            product = slope * RULES[name][place](*operands, result)
            slope = product if slope is one else torch.where(slope == 0, slope, product)
        terms.append(slope)
    return sum(terms[1:], terms[0])


@lru_cache(maxsize=256)
def derived(expression: Expression) -> Derived:
    inputs, steps, result = expression
    tape = Tape(inputs)
    tape.steps += steps
    values = [Value(tape, i) for i in range(inputs + len(steps))]
    numbers = {inputs + i for i, (name, _) in enumerate(steps) if name == "number"}
    one, found = Value(tape, tape.index(1)), []
    for varied in range(inputs):
        slopes: list[Any] = [one if i == varied else None for i in range(inputs)]  # None is 0.
        for name, places in steps:
            operands, inner = [values[i] for i in places], [slopes[i] for i in places]
            if name in FLAT or all(slope is None for slope in inner):
                slopes.append(None)
            elif name in ("where", "maximum", "minimum"):
                slopes.append(_chosen(name, operands, inner, not numbers.isdisjoint(places)))
            else:
                slopes.append(_slope(name, operands, values[len(slopes)], inner, one))
        found.append(tape.index(0 if slopes[result] is None else slopes[result]))
    value, *of_inputs = (Expression(inputs, tuple(tape.steps), i) for i in (result, *found))
    return Derived(value, tuple(of_inputs), tuple(tape.numbers))
