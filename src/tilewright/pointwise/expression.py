"""The operations that can be fused, and expressions over them.

Every value is float32. A comparison gives 0 or 1, and any other value than 0 counts as true.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Operation(NamedTuple):
    arity: int
    meaning: Callable[..., Tensor]
    instructions: int  # roughly, on a GPU; the cost model weighs epilogues by it


# `device/functions.py` holds a device function of the same name for each.
OPERATIONS = {
    "add": Operation(2, torch.add, 1),
    "sub": Operation(2, torch.sub, 1),
    "mul": Operation(2, torch.mul, 1),
    "div": Operation(2, torch.div, 5),
    "pow": Operation(2, torch.pow, 30),
    "maximum": Operation(2, torch.maximum, 1),
    "minimum": Operation(2, torch.minimum, 1),
    "lt": Operation(2, torch.lt, 1),
    "le": Operation(2, torch.le, 1),
    "eq": Operation(2, torch.eq, 1),
    "where": Operation(3, lambda condition, x, y: torch.where(condition != 0, x, y), 2),
    "neg": Operation(1, torch.neg, 1),
    "abs": Operation(1, torch.abs, 1),
    "floor": Operation(1, torch.floor, 4),
    "exp": Operation(1, torch.exp, 4),
    "expm1": Operation(1, torch.expm1, 12),
    "log": Operation(1, torch.log, 20),
    "log1p": Operation(1, torch.log1p, 28),
    "sqrt": Operation(1, torch.sqrt, 4),
    "rsqrt": Operation(1, torch.rsqrt, 4),
    "sin": Operation(1, torch.sin, 30),
    "cos": Operation(1, torch.cos, 30),
    "erf": Operation(1, torch.erf, 20),
    "tanh": Operation(1, torch.tanh, 16),
    "sigmoid": Operation(1, torch.sigmoid, 8),
    "relu": Operation(1, torch.relu, 1),
    "silu": Operation(1, F.silu, 8),
    "gelu": Operation(1, F.gelu, 24),
    "gelu_tanh": Operation(1, partial(F.gelu, approximate="tanh"), 10),
    "round_to_float16": Operation(1, Tensor.half, 2),
    "round_to_bfloat16": Operation(1, Tensor.bfloat16, 2),
}


class Expression(NamedTuple):
    """A straight-line program. Its values are numbered: the inputs, then one for each step.

    A step is an operation and the values it reads, or `("number", ())`, which takes the next of
    the call's numbers. Those stay outside, so that a closure over a changing scale compiles once.
    """

    inputs: int
    steps: tuple[tuple[str, tuple[int, ...]], ...]
    result: int

    def evaluate(self, inputs: Sequence[Tensor], numbers: Sequence[float]) -> Tensor:
        """The value in plain PyTorch, with the shape of the first input."""
        values, unread = [t.float() for t in inputs], iter(numbers)
        for name, operands in self.steps:
            if name == "number":
                values.append(values[0].new_full((), next(unread)))
            else:
                values.append(OPERATIONS[name].meaning(*(values[i] for i in operands)).float())
        return values[self.result].expand_as(values[0])

    @property
    def numbers(self) -> int:
        return sum(name == "number" for name, _ in self.steps)

    @property
    def instructions(self) -> int:
        return sum(OPERATIONS[name].instructions for name, _ in self.steps if name != "number")


class Epilogue(NamedTuple):
    """What happens to a finished sum, in order.

    Its tensors come in that order too: the bias (with a gate, its gate half and its up half), the
    function's `aux`, and the output's old value. The gate's numbers precede the function's.
    """

    bias: bool = False
    gate: Expression | None = None
    function: Expression | None = None
    accumulate: bool = False

    @property
    def num_accs(self) -> int:
        """How many accumulators make one result."""
        return 1 if self.gate is None else 2

    @property
    def numbers(self) -> int:
        return sum(e.numbers for e in (self.gate, self.function) if e)

    @property
    def instructions(self) -> int:
        """Roughly how many each result costs."""
        fused = sum(e.instructions for e in (self.gate, self.function) if e)
        return fused + self.bias * self.num_accs + self.accumulate

    def evaluate(
        self, sums: Sequence[Tensor], tensors: Sequence[Tensor], numbers: Sequence[float]
    ) -> Tensor:
        """The float32 result in plain PyTorch."""
        if self.bias:
            sums = [total + bias.float() for total, bias in zip(sums, tensors, strict=False)]
            tensors = tensors[len(sums) :]
        value = sums[0]
        if self.gate:
            value, numbers = self.gate.evaluate(sums, numbers), numbers[self.gate.numbers :]
        if self.function:
            value = self.function.evaluate([value, *tensors[: self.function.inputs - 1]], numbers)
        return value + tensors[-1].float() if self.accumulate else value
