"""Turns a Python function into an `Expression` by calling it on stand-ins for tensors."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NoReturn

import torch

from tilewright.pointwise.expression import OPERATIONS, Expression

Traced = tuple[Expression, tuple[float, ...]]


class NotFusableError(ValueError):
    """A function did something that cannot run on one element at a time."""


class Tape:
    """The steps and numbers recorded so far."""

    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.steps: list[tuple[str, tuple[int, ...]]] = []
        self.numbers: list[float] = []

    def append(self, name: str, operands: tuple[int, ...]) -> int:
        self.steps.append((name, operands))
        return self.inputs + len(self.steps) - 1

    def index(self, operand: object) -> int:
        if isinstance(operand, Value):
            return operand.index
        if isinstance(operand, torch.Tensor):
            raise NotFusableError("uses a tensor that is not one of its arguments: pass it in aux")
        if not isinstance(operand, Real):
            raise NotFusableError(f"computes with {operand!r}, where a number is wanted")
        self.numbers.append(float(operand))
        return self.append("number", ())


class Value:
    """Stands for a float32 tensor, and records what is done to it."""

    dtype = torch.float32

    def __init__(self, tape: Tape, index: int, *, boolean: bool = False) -> None:
        self.tape, self.index, self.boolean = tape, index, boolean

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> "Value":
        name = func.__name__
        return _call(OPERATORS.get(name.strip("_"), name), *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., "Value"]:
        if name.startswith("_"):
            raise AttributeError(name)
        _lookup(name)
        return partial(_call, name, self)

    def __bool__(self) -> NoReturn:
        raise NotFusableError("branches on a tensor's value: use torch.where")

    def __float__(self) -> NoReturn:
        raise NotFusableError("turns a tensor into a Python number: use torch's functions")

    def __getitem__(self, index: object) -> NoReturn:
        raise NotFusableError("uses indexing, which is not pointwise")


def _record(name: str, *operands: Any) -> Any:
    tape = next(x.tape for x in operands if isinstance(x, Value))
    index = tape.append(name, tuple([tape.index(x) for x in operands]))
    return Value(tape, index, boolean=name in ("lt", "le", "eq"))


def _primitive(name: str) -> Callable[..., Value]:
    """An operation of the table, under the argument names that PyTorch gives it."""
    if OPERATIONS[name].arity == 1:
        return lambda input: _record(name, input)
    return lambda input, other: _record(name, input, other)


def _constant(like: Value, number: float) -> Value:
    return Value(like.tape, like.tape.index(number))


def _add(input: Any, other: Any, *, alpha: float = 1) -> Value:
    if _is_mask(input) and _is_mask(other):  # PyTorch adds booleans as a logical or.
        return (input != 0) | (other != 0)
    return _record("add", input, other if alpha == 1 else other * alpha)


def _is_mask(x: object) -> bool:
    return isinstance(x, bool) or (isinstance(x, Value) and x.boolean)


def _bitwise(name: str) -> Callable[..., Value]:
    def logical(*operands: Any) -> Value:
        if not all(map(_is_mask, operands)):
            raise NotFusableError(f"uses bitwise_{name} on a value that is not boolean")
        return _call(f"logical_{name}", *operands)

    return logical


def _power(input: Any, exponent: Any) -> Value:
    if isinstance(exponent, Real) and exponent in SIMPLE_POWERS:
        return SIMPLE_POWERS[float(exponent)](input)
    return _record("pow", input, exponent)


def _clamp(input: Value, min: Any = None, max: Any = None) -> Any:
    floored = input if min is None else _record("maximum", input, min)
    return floored if max is None else _record("minimum", floored, max)


def _extreme(name: str) -> Callable[..., Value]:
    def pairwise(input: Value, other: Any = None, *rest: Any, **options: Any) -> Value:
        if rest or options or not isinstance(other, Value | torch.Tensor):
            raise NotFusableError(f"uses {name[:3]} as a reduction, which is not pointwise")
        return _record(name, input, other)

    return pairwise


def _gelu(input: Value, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise NotFusableError(f"uses gelu(approximate={approximate!r}): want 'none' or 'tanh'")
    return _record("gelu" if approximate == "none" else "gelu_tanh", input)


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = input * beta
    return _record("where", scaled > threshold, input, scaled.exp().log1p() / beta)


def _where(condition: Any, input: Any, other: Any) -> Value:
    chosen = _record("where", condition, input, other)
    chosen.boolean = _is_mask(input) and _is_mask(other)
    return chosen


def _cast(input: Any, dtype: torch.dtype) -> Value:
    if dtype == torch.float32:
        return Value(input.tape, input.index)
    if dtype == torch.bool:
        return input != 0
    if dtype not in (torch.float16, torch.bfloat16):
        raise NotFusableError(f"casts to {dtype}: want float32, float16, bfloat16 or bool")
    return _record(f"round_to_{str(dtype).removeprefix('torch.')}", input)


SIMPLE_POWERS: dict[float, Callable[[Any], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: x.rsqrt(),
    -1: lambda x: 1 / x,
}

# PyTorch's functions and methods, by name, in terms of the operations of the table.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _primitive(name) for name in OPERATIONS},
    "add": _add,
    "sub": lambda input, other, *, alpha=1: _record(
        "sub", input, other if alpha == 1 else other * alpha
    ),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: input + tensor1 * tensor2 * value,
    "lerp": lambda input, end, weight: input + (end - input) * weight,
    "pow": _power,
    "square": SIMPLE_POWERS[2],
    "reciprocal": SIMPLE_POWERS[-1],
    "exp2": lambda input: (input * 0.6931471805599453).exp(),
    "log2": lambda input: input.log() * 1.4426950408889634,
    "ceil": lambda input: -(-input).floor(),
    "sign": lambda input: (input > 0) - (input < 0),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "gt": lambda input, other: _record("lt", other, input),
    "ge": lambda input, other: _record("le", other, input),
    "ne": lambda input, other: _record("eq", input, other) == 0,
    "isnan": lambda input: input.ne(input),
    "logical_not": lambda input: input == 0,
    "logical_and": lambda input, other: (input != 0) * (other != 0) != 0,
    "logical_or": lambda input, other: (input == 0) * (other == 0) == 0,
    "logical_xor": lambda input, other: (input == 0) != (other == 0),
    **{f"bitwise_{name}": _bitwise(name) for name in ("not", "and", "or", "xor")},
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "zeros_like": lambda input: _constant(input, 0),
    "ones_like": lambda input: _constant(input, 1),
    "full_like": lambda input, fill_value: _constant(input, fill_value),
    "gelu": _gelu,
    "leaky_relu": lambda input, negative_slope=0.01: _where(
        input > 0, input, input * negative_slope
    ),
    "elu": lambda input, alpha=1.0: _where(input > 0, input, input.expm1() * alpha),
    "softplus": _softplus,
    "mish": lambda input: input * _softplus(input).tanh(),
    "hardtanh": lambda input, min_val=-1.0, max_val=1.0: _clamp(input, min_val, max_val),
    "relu6": lambda input: _clamp(input, 0, 6),
    "hardsigmoid": lambda input: _clamp(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _clamp(input + 3, 0, 6) / 6,
    "to": _cast,
    "type_as": lambda input, other: _cast(input, other.dtype),
    "float": partial(_cast, dtype=torch.float32),
    "half": partial(_cast, dtype=torch.float16),
    "bfloat16": partial(_cast, dtype=torch.bfloat16),
    "bool": partial(_cast, dtype=torch.bool),
    "clone": lambda input: Value(input.tape, input.index, boolean=input.boolean),
}
SYNONYMS = {
    "multiply": "mul",
    "subtract": "sub",
    "divide": "div",
    "true_divide": "div",
    "negative": "neg",
    "clip": "clamp",
    "special_erf": "erf",
    "special_expit": "sigmoid",
}
# Python's operators. The last three are here so that they are refused by name.
OPERATORS = {
    name: name for name in ("add", "sub", "mul", "pow", "lt", "le", "gt", "ge", "eq", "ne")
}
OPERATORS |= {"truediv": "div", "neg": "neg", "abs": "abs", "pos": "clone", "invert": "bitwise_not"}
OPERATORS |= {name: f"bitwise_{name}" for name in ("and", "or", "xor")}
OPERATORS |= {"matmul": "matmul", "mod": "remainder", "floordiv": "floor_divide"}


def _lookup(name: str) -> Callable[..., Value]:
    plain = name.removesuffix("_")
    function = FUNCTIONS.get(SYNONYMS.get(plain, plain))
    if function is None:
        raise NotFusableError(f"uses {name}, which is not a pointwise operation that can be fused")
    return function


def _call(name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> Value:
    try:
        result = _lookup(name)(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([f"{len(args)} positional", *kwargs])
        raise NotFusableError(f"calls {name} with arguments ({given}) that cannot fuse") from error
    if inplace or name.endswith("_"):
        args[0].index = result.index
        return args[0]
    return result


def _define_operator(operator: str, name: str) -> None:
    setattr(Value, f"__{operator}__", lambda *operands: _call(name, *operands))
    setattr(Value, f"__r{operator}__", lambda self, other: _call(name, other, self))
    setattr(Value, f"__i{operator}__", lambda self, other: _call(f"{name}_", self, other))


for _operator, _name in OPERATORS.items():
    _define_operator(_operator, _name)
# As a method, `where` takes its condition second.
setattr(Value, "where", lambda self, condition, other: _where(condition, self, other))  # noqa: B010


def trace(argument: str, function: Callable[..., Any], masks: Sequence[bool]) -> Traced:
    """Record `function` on one value for each of `masks`, a boolean one where that is true."""
    tape = Tape(len(masks))
    try:
        result = function(*[Value(tape, i, boolean=mask) for i, mask in enumerate(masks)])
    except NotFusableError as error:
        raise ValueError(f"{argument} {error}") from None
    except TypeError:
        _check_arity(argument, function, len(masks))
        raise
    if not isinstance(result, Value):
        raise TypeError(
            f"{argument} must return one tensor computed from its arguments, "
            f"got {type(result).__name__}"
        )
    return Expression(tape.inputs, tuple(tape.steps), result.index), tuple(tape.numbers)


def _check_arity(argument: str, function: Callable[..., Any], count: int) -> None:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{argument} must take {count} tensors, and does not: {error}") from None
