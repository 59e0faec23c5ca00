"""Device code for each operation of `pointwise/expression.py`, and for whole epilogues.

It serves Triton, Gluon and the interpreter alike, so it makes no tensors of its own and calls no
vendor library.
"""

import hashlib
import linecache
from collections.abc import Iterator
from functools import cache
from typing import Any

import triton
import triton.language as tl

from tilewright.pointwise.expression import Epilogue, Expression
from tilewright.runtime.triton.interpreter import narrow, widen

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def logistic2(x: tl.tensor, minus_log2_odds: tl.tensor) -> tl.tensor:
    """`x / (1 + 2 ** minus_log2_odds)`, the shape of sigmoid, SiLU and the tanh form of GELU."""
    # The square of rsqrt needs none of the range checks that make a division cost twice as much.
    root = tl.rsqrt(1.0 + tl.exp2(minus_log2_odds))
    return x * root * root


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720)))))
    return tl.where(tl.abs(x) < 0.25, series, tl.exp(x) - 1.0)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    one_more = 1.0 + x
    corrected = tl.log(one_more) * tl.where(tl.abs(x) < 1.0, x / (one_more - 1.0), 1.0)
    return tl.where(one_more == 1.0, x, corrected)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    shrunk = expm1(-2.0 * tl.abs(x))
    return tl.where(x < 0, shrunk, -shrunk) / (shrunk + 2.0)


@triton.jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(y * 0.5) * 2.0 == y, size, -size)
    not_real = tl.where(x == -INFINITY, size, size * 0.0 * INFINITY)  # NaN
    of_negative = tl.where(tl.floor(y) == y, signed, not_real)
    return tl.where(x < 0, of_negative, size)


SOURCES = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "pow": "power({0}, {1})",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "lt": "({0} < {1}).to(tl.float32)",
    "le": "({0} <= {1}).to(tl.float32)",
    "eq": "({0} == {1}).to(tl.float32)",
    "where": "tl.where({0} == 0, {2}, {1})",
    "neg": "{0} * -1.0",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "exp": "tl.exp({0})",
    "expm1": "expm1({0})",
    "log": "tl.log({0})",
    "log1p": "log1p({0})",
    "sqrt": "tl.sqrt({0})",
    "rsqrt": "tl.rsqrt({0})",
    "sin": "tl.sin({0})",
    "cos": "tl.cos({0})",
    "erf": "tl.erf({0})",
    "tanh": "tanh({0})",
    "sigmoid": "logistic2(1.0, {0} * -LOG2_E)",
    "relu": "tl.maximum({0}, 0.0, propagate_nan=tl.PropagateNan.ALL)",
    "silu": "logistic2({0}, {0} * -LOG2_E)",
    "gelu": "0.5 * {0} * (1.0 + tl.erf({0} * 0.7071067811865476))",
    # The numbers are -2 * log2(e) * sqrt(2 / pi), and 0.044715 times that.
    "gelu_tanh": "logistic2({0}, {0} * (-2.302208198144325 - 0.1029432395800235 * {0} * {0}))",
    "round_to_float16": "widen(narrow({0}, tl.float16))",
    "round_to_bfloat16": "widen(narrow({0}, tl.bfloat16))",
}
HELPERS = {f.__name__: f for f in (logistic2, expm1, log1p, tanh, power, narrow, widen)}


def _statements(
    expression: Expression, prefix: str, inputs: list[str], numbers: Iterator[str]
) -> list[str]:
    """Lines that leave the expression's result in `value`."""
    names = [f"{prefix}{i}" for i in range(expression.inputs + len(expression.steps))]
    sources = inputs + [
        next(numbers) if name == "number" else SOURCES[name].format(*(names[i] for i in operands))
        for name, operands in expression.steps
    ]
    lines = [f"{name} = {source}" for name, source in zip(names, sources, strict=True)]
    return [*lines, f"value = {names[expression.result]}"]


def epilogue_source(epilogue: Epilogue) -> str:
    """`Epilogue.evaluate`, as the text of a device function."""
    reads = epilogue.num_accs + (epilogue.function.inputs if epilogue.function else 1)
    tensors = iter([f"widen(tensors[{i}])" for i in range(reads)])
    numbers = iter([f"tl.cast(numbers[{i}], tl.float32)" for i in range(epilogue.numbers)])
    acc = [f"acc[{i}]" for i in range(epilogue.num_accs)]
    if epilogue.bias:
        acc = [f"{total} + {next(tensors)}" for total in acc]
    lines = _statements(epilogue.gate or Expression(1, (), 0), "g", acc, numbers)
    if epilogue.function:
        aux = [next(tensors) for _ in range(epilogue.function.inputs - 1)]
        lines += _statements(epilogue.function, "f", ["value", *aux], numbers)
    if epilogue.accumulate:
        lines.append(f"value = value + {next(tensors)}")
    lines.append("return tl.broadcast(value, acc[0])[0]")
    return "def epilogue(acc, tensors, numbers):\n" + "".join(f"    {line}\n" for line in lines)


@cache
def device_function(epilogue: Epilogue) -> Any:
    """`f(acc, tensors, numbers)`, which gives the epilogue's float32 result."""
    source = epilogue_source(epilogue)
    # Triton reads a function's text through `inspect`, which finds it in `linecache`.
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    file = f"<tilewright epilogue {digest}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "LOG2_E": LOG2_E, **HELPERS}
    exec(compile(source, file, "exec"), scope)
    # Within a kernel, Triton takes two functions of one name for the same.
    scope["epilogue"].__qualname__ = f"epilogue_{digest}"
    return triton.jit(scope["epilogue"])
