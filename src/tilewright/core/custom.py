"""The operations as PyTorch's custom ops, for `torch.compile` and all else that traces.

A plain eager call goes around them, since the dispatcher would cost more than the call itself.
"""

import re
from ast import literal_eval
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.core.modes import mode, within
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import VALUE_DTYPES, Parts, Quantized
from tilewright.formats.views import handles
from tilewright.pointwise.expression import Epilogue, Expression

parsed = lru_cache(maxsize=4096)(literal_eval)


def tracing() -> bool:
    """Whether `torch.compile` or a dispatch mode must see this call as one operation."""
    traced = torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack() > 0
    return traced and mode.now.planning is None


def flat_epilogue(epilogue: Epilogue) -> tuple[Any, ...]:
    """As plain tuples, whose `repr` an op can take."""
    bias, gate, function, accumulate = epilogue
    return bias, gate and tuple(gate), function and tuple(function), accumulate


def epilogue_from(flat: tuple[Any, ...]) -> Epilogue:
    bias, gate, function, accumulate = flat
    return Epilogue(
        bias, gate and Expression(*gate), function and Expression(*function), accumulate
    )


def as_tensor(scale: Any, like: Tensor) -> Tensor | None:
    """A static scale, which may have come as a number."""
    if scale is None or isinstance(scale, Tensor):
        return scale if scale is None else scale.detach()
    return torch.full((), float(scale), dtype=torch.float32, device=like.device)


def define(
    name: str, arguments: str, returns: str, real: Any, fake: Any, gradient: Any = None
) -> Callable[..., Any]:
    """Registers `torch.ops.tilewright.<name>`, and returns a function that calls it.

    That adds three arguments. A graph runs later, so it keeps the thread's modes. And it holds
    plain tensors only, so each `Quantized` leaves its codes in its place, and passes its other
    tensors and a description.

    Args:
        fake: It only shapes the results, since `real` checks.
        gradient: A function that saves what the backward needs, and the backward.
    """
    op = torch.library.custom_op(
        f"tilewright::{name}",
        _whole(real),
        mutates_args=re.findall(r"!\) (\w+)", arguments),
        schema=f"({arguments}, bool[2] modes, Tensor?[] parts, str quants) -> {returns}",
    )
    op.register_fake(_whole(fake))
    if gradient:
        op.register_autograd(gradient[1], setup_context=gradient[0])
    packet = getattr(torch.ops.tilewright, name)
    handles(packet)(lambda *given: packet(*_split(*given[:-2])))
    return lambda *given: packet(*given, [mode.now.invariant, mode.now.static_weights], (), "()")


def _split(*arguments: Any) -> list[Any]:
    plain, others, quants = list(arguments), [], []
    for place, t in enumerate(arguments):
        if isinstance(t, Quantized):
            plain[place], scale, extra, perm, block, _, _, shuffled = t.parts
            others += [scale, extra, perm]
            dtype = VALUE_DTYPES.index(t.dtype)
            quants.append((place, block, t.format, shuffled, dtype, t.transposed))
    return [*plain, others, repr(tuple(quants))]


def _whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """It gets the arguments and the modes that the op's caller had."""

    def called(*arguments: Any) -> Any:
        *whole, (invariant, static_weights), others, quants = arguments
        for i, (place, block, format, shuffled, dtype, transposed) in enumerate(parsed(quants)):
            scale, extra, perm = others[3 * i : 3 * i + 3]
            parts = Parts(whole[place], scale, extra, perm, block, FORMATS[format], False, shuffled)
            whole[place] = Quantized.of(parts, VALUE_DTYPES[dtype], transposed)
        if (invariant, static_weights) == mode.now[:2]:
            return function(*whole)
        with within(invariant=invariant, static_weights=static_weights):
            return function(*whole)

    return called


def refuse_second_derivative(operation: str) -> None:
    """In a backward pass, gradients are tracked only for `create_graph`."""
    if torch.is_grad_enabled():
        came = f"create_graph is True, and {operation} has no second derivative"
        raise ValueError(f"{came}: want create_graph=False")


def no_gradients(needs: Sequence[Any]) -> list[Any]:
    """For these arguments of a custom op. A list of tensors takes a list."""
    return [[None] * len(one) if isinstance(one, list) else None for one in needs]
