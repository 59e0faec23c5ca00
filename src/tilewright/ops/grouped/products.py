"""The grouped products as functions of tensors, for `grouped_linear` and for experts that train."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.aliasing import apart_from
from tilewright.core.layouts import bare_key, key_of
from tilewright.core.modes import mode
from tilewright.core.operands import keys_of, unpermuted, uses_tf32
from tilewright.formats.quantized import Quantized
from tilewright.ops.grouped.checks import Options
from tilewright.ops.grouped.op import BiasGradient, GroupedLinear, WeightGradient
from tilewright.ops.grouped.reference import Rows
from tilewright.planning.matrix import VECTOR_BYTES


def in_stored_order(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """With the columns of both as the weight stores its own."""
    if not isinstance(weight, Quantized) or weight.perm is None:
        return x, weight
    if weight.transposed:
        raise TypeError(f"weight is {weight!r}: want no perm but along K")
    if x.shape[-1:] != weight.perm.shape:  # The checks will say so.
        return x, weight
    return x.index_select(-1, weight.perm), unpermuted(weight)


def _op_of(options: Options, rows: Rows, weight: Tensor, offsets: Tensor, *rest: Any) -> Any:
    bias, aux, out = rest
    (x, x_quant), (stack, quant) = keys_of("x", rows.matrix), keys_of("weight", weight)
    return GroupedLinear.of(
        *(mode.now, options, x, stack, (x_quant, quant), key_of("offsets", offsets)),
        None if bias is None else key_of("bias", bias),
        tuple([bare_key(t) for t in aux]),
        None if out is None else key_of("out", out),
        None if rows.tokens is None else len(rows.tokens),
        uses_tf32(x[2]),
    )


def product(
    options: Options,
    rows: Rows,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    aux: Sequence[Tensor] = (),
    numbers: Sequence[float] = (),
    out: Tensor | None = None,
) -> Tensor:
    """`grouped_linear`, whose rows may be gathered or quantized."""
    x, weight = in_stored_order(rows.matrix, weight)
    if mode.now.invariant and not isinstance(x, Quantized):  # Its layout would pick the kernel.
        packed = x.is_contiguous() and x.data_ptr() % VECTOR_BYTES == 0
        x = x if packed else x.clone(memory_format=torch.contiguous_format)
    given = (Rows(x, rows.tokens), weight, offsets, bias, aux, out)
    op = _op_of(options, *given)
    if out is None:
        return op.run(*given, tuple(numbers))
    operands: Any = (x, weight, offsets, bias)
    x, weight, offsets, bias, *aux = apart_from(out, operands, aux)
    given = (Rows(x, rows.tokens), weight, offsets, bias, aux, out)
    _op_of(options, *given).run(*given, tuple(numbers))  # A copy may have another layout.
    torch.autograd.graph.increment_version(out)
    return out


def input_gradient(times: Callable[[Tensor], Tensor], weight: Tensor) -> Tensor:
    """`times` multiplies the result's gradient by a weight. Quantized ones are read in place."""
    if isinstance(weight, Quantized) and weight.perm is not None:
        return times(unpermuted(weight).mT).index_select(1, weight.perm.argsort())
    return times(weight.mT)


def weight_gradient(grad: Rows, x: Rows, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`[E, N, K]`. `ends` are as `ends_of` makes them."""
    keys = (bare_key(grad.matrix), bare_key(x.matrix))
    gathers = (grad.tokens is not None, x.tokens is not None)
    sizes = (len(ends), len(x.matrix if x.tokens is None else x.tokens))
    op = WeightGradient.of(mode.now, *keys, gathers, *sizes, dtype, uses_tf32(x.matrix.dtype))
    return op.run(grad, x, ends)


def bias_gradient(grad: Rows, factors: Tensor | None, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`[E, N]`, likewise."""
    given = (grad.tokens is not None, factors is not None)
    op = BiasGradient.of(mode.now, bare_key(grad.matrix), *given, len(ends), dtype)
    return op.run(grad, factors, ends)
