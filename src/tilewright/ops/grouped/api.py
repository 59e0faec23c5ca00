"""`grouped_linear`, with its custom ops and its gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import check_dense
from tilewright.core.modes import within
from tilewright.core.op import plannable
from tilewright.core.operands import autocast, check_dtype
from tilewright.formats.quantized import VALUE_DTYPES, Quantized
from tilewright.ops.gemm.api import epilogue_of
from tilewright.ops.gemm.gradients import _of_epilogue
from tilewright.ops.grouped import products
from tilewright.ops.grouped.checks import Options, result_shape
from tilewright.ops.grouped.reference import Rows, ends_of
from tilewright.pointwise.activations import Pointwise
from tilewright.pointwise.expression import Epilogue


@plannable
def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Pointwise | None = None,
    epilogue: Pointwise | None = None,
    aux: Sequence[Tensor] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` for rows that are sorted into groups, with a weight and a bias for each group.

    Args:
        x: `[T, K]`.
        weight: `[E, N, K]`, of the same dtype or `Quantized`.
        offsets: `[E]` integers on the same device: the row before which each group ends. Rows
            past the last group give zeros.
        bias: `[E, N]`.
        gate: As for `linear`, and so are the rest. Each of `aux` broadcasts to the result.
    """
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    check_dense("x", x)
    check_dense("offsets", offsets)
    if not isinstance(weight, Quantized):
        check_dense("weight", weight)
    for name, t in (("bias", bias), ("out", out)):
        if t is not None:
            check_dense(name, t)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, VALUE_DTYPES)
    fused, numbers = epilogue_of(bias, gate, epilogue, aux, False)
    return _multiply(fused, out_dtype, x, weight, offsets, bias, aux, numbers, out)


def _multiply(
    epilogue: Epilogue,
    out_dtype: torch.dtype | None,
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    aux: Sequence[Tensor] = (),
    numbers: Sequence[float] = (),
    out: Tensor | None = None,
) -> Tensor:
    """A call that needs a gradient takes the custom op, which has one."""
    tensors = (x, weight, bias, out, *aux) if torch.is_grad_enabled() else ()
    tracked = any(t is not None and t.requires_grad for t in tensors)
    if tracked and out is not None:
        raise ValueError("out is given while a tensor requires grad: want out=None, or no_grad")
    if not (tracked or custom.tracing()):
        options = Options(epilogue, out_dtype)
        return products.product(options, Rows(x), weight, offsets, bias, aux, numbers, out)
    text = repr(custom.flat_epilogue(epilogue))
    given = (x, weight, offsets, bias, list(aux), list(numbers), text, out_dtype)
    if out is None:
        return _custom(*given)
    _custom_into(out, *given)
    return out


def _epilogue_from(text: str) -> Epilogue:
    return custom.epilogue_from(custom.parsed(text))


def _real(x: Tensor, *arguments: Any, out: Tensor | None = None) -> Tensor:
    weight, offsets, bias, aux, numbers, text, out_dtype = arguments
    options = Options(_epilogue_from(text), out_dtype)
    return products.product(options, Rows(x), weight, offsets, bias, aux, numbers, out)


def _real_into(out: Tensor, *arguments: Any) -> None:
    _real(*arguments, out=out)


def _fake(x: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    shape = result_shape(_epilogue_from(rest[-2]), x.shape, weight.shape)
    return x.new_empty(shape, dtype=rest[-1])


def _real_sums(grad: Tensor, x: Tensor | None, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight's gradient, or without `x` the bias's."""
    if x is None:
        return products.bias_gradient(Rows(grad), None, ends, dtype)
    return products.weight_gradient(Rows(grad), Rows(x), ends, dtype)


def _fake_sums(grad: Tensor, x: Tensor | None, ends: Tensor, dtype: torch.dtype) -> Tensor:
    columns = () if x is None else x.shape[1:]
    return grad.new_empty((ends.shape[0], grad.shape[1], *columns), dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, offsets, bias, aux, ctx.numbers, ctx.text, *_ = inputs
    ctx.save_for_backward(x, weight, offsets, bias, *aux)


@within(invariant=False, static_weights=False)
def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """The sums are made again if the epilogue needs them."""
    custom.refuse_second_derivative("grouped_linear")
    (x, weight, offsets, bias, *aux), needs = ctx.saved_tensors, ctx.needs_input_grad
    epilogue, ends, of_aux = _epilogue_from(ctx.text), ends_of(offsets, x.shape[0]), []
    if epilogue.gate or epilogue.function:
        sums = _multiply(Epilogue(epilogue.bias), torch.float32, x, weight, ends, bias)
        tensors = [sums, None, *(t.expand(grad.shape) for t in aux)]
        unbiased, wanted = epilogue._replace(bias=False), (False, *(needs[4] or ()))
        grad, _, *whole = _of_epilogue(unbiased, tuple(ctx.numbers), tensors, wanted, grad)
        live = torch.arange(x.shape[0], device=x.device)[:, None] < ends[-1]
        of_aux = [
            None if one is None else one.where(live, 0).sum_to_size(t.shape)
            for one, t in zip(whole, aux, strict=True)
        ]
    of_bias = _custom_sums(grad, None, ends, bias.dtype) if needs[3] else None
    grad = grad.to(x.dtype).contiguous()
    of_weight = _custom_sums(grad, x, ends, weight.dtype) if needs[1] else None

    def times(turned: Tensor) -> Tensor:
        return _multiply(Epilogue(), None, grad, turned, ends)

    of_x = products.input_gradient(times, weight) if needs[0] else None
    return of_x, of_weight, None, of_bias, of_aux, *custom.no_gradients(needs[5:])


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor offsets, Tensor? bias, Tensor[] aux, float[] numbers, "
    "str epilogue, ScalarType? out_dtype"
)
_custom = custom.define("grouped_linear", _ARGUMENTS, "Tensor", _real, _fake, (_save, _backward))
_custom_into = custom.define(
    "grouped_linear_into", f"Tensor(a!) out, {_ARGUMENTS}", "()", _real_into, lambda *_: None
)
_custom_sums = custom.define(
    "group_sums",
    "Tensor grad, Tensor? x, Tensor ends, ScalarType dtype",
    "Tensor",
    _real_sums,
    _fake_sums,
)
