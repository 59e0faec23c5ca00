"""A product's three ways: straight to its kernel, through autograd, or as a custom op."""

from collections.abc import Sequence
from operator import is_
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.aliasing import apart_from, check_apart
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.checks import check_workspace, result_shape
from tilewright.ops.gemm.gradients import gradients
from tilewright.ops.gemm.launch.launcher import StalePlanError
from tilewright.ops.gemm.op import prepare, request_of
from tilewright.ops.gemm.operands import lined_up
from tilewright.ops.gemm.options import Recipe, recipe_from

ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? bias, Tensor[] aux, float[] numbers, Tensor? input_scale, "
    "str recipe, ScalarType? out_dtype"
)


def multiply(
    recipe: Recipe,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    aux: Sequence[Tensor] = (),
    numbers: tuple[float, ...] = (),
    input_scale: Tensor | float | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    tracked = torch.is_grad_enabled() and _any_requires_grad(a, b, bias, out, *aux)
    if tracked and out is not None:
        raise ValueError("out is given while a tensor requires grad: want out=None, or no_grad")
    if custom.tracing():  # A graph manages its own scratch memory, so `workspace` is not used.
        tensors = (a, b, bias, list(aux), list(numbers), custom.as_tensor(input_scale, a))
        rest = (recipe.text(), recipe.out_dtype, *custom.UNSPLIT)
        if out is None:
            return torch.ops.tilewright.product(*tensors, *rest)
        torch.ops.tilewright.product_into(out, *tensors, *rest)
        return out
    if tracked:
        return _Differentiable.apply(recipe, numbers, input_scale, workspace, a, b, bias, *aux)
    return _launch(recipe, a, b, bias, aux, numbers, input_scale, out, workspace)


def _any_requires_grad(*tensors: object) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator costs a microsecond)
        if t is not None and isinstance(t, Tensor) and t.requires_grad:
            return True
    return False


def _launch(
    recipe: Recipe,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    aux: Sequence[Tensor],
    numbers: tuple[float, ...],
    input_scale: Tensor | float | None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    rows, b, scales, into = lined_up(recipe, a, given := b, input_scale, out)
    call = prepare(request_of(recipe, rows, b, bias, aux, into, scales))
    if workspace is not None:
        check_workspace(workspace, call.plan.workspace_bytes, a.device)
        check_apart(workspace, (out, a, b, bias, *aux))
    if into is not None:
        safe = apart_from(into, (rows, b), (scales, bias, *aux))
        if not all(map(is_, safe, (rows, b, scales, bias, *aux))):
            rows, b, scales, bias, *aux = safe  # A copy may have another layout.
            call = prepare(request_of(recipe, rows, b, bias, aux, into, scales))
        torch.autograd.graph.increment_version(into)
    try:
        result = call(rows, b, bias, aux, into, numbers, workspace, scales)
    except StalePlanError:
        prepare.cache_clear()
        return _launch(recipe, a, given, bias, aux, numbers, input_scale, out, workspace)
    if out is not None:
        return out
    return result[0] if rows is not a and rows.dim() > a.dim() else result


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, recipe: Recipe, numbers: Any, input_scale: Any, workspace: Any, *tensors: Any
    ) -> Tensor:
        a, b, bias, *aux = tensors
        ctx.recipe, ctx.numbers, ctx.input_scale = recipe, numbers, input_scale
        ctx.save_for_backward(*tensors)
        return _launch(recipe, a, b, bias, aux, numbers, input_scale, None, workspace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call = (ctx.recipe, ctx.numbers, ctx.input_scale)
        grads = gradients(multiply, *call, ctx.saved_tensors, ctx.needs_input_grad[4:], grad)
        return None, None, None, None, *grads


def _real(*arguments: Any, out: Tensor | None = None) -> Tensor:
    a, b, bias, aux, numbers, input_scale, text, out_dtype = arguments
    return _launch(recipe_from(text, out_dtype), a, b, bias, aux, tuple(numbers), input_scale, out)


def _real_into(out: Tensor, *arguments: Any) -> None:
    _real(*arguments, out=out)


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    recipe = recipe_from(*rest[-2:])
    coded_a = isinstance(a, Quantized) and not isinstance(b, Quantized)
    dtype = torch.int32 if a.dtype == b.dtype == torch.int8 else b.dtype if coded_a else a.dtype
    shape = result_shape(recipe, a.shape, b.shape)
    return torch.empty(shape, dtype=recipe.out_dtype or dtype, device=a.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, aux, ctx.numbers, input_scale, text, out_dtype, _, _ = inputs
    ctx.recipe = recipe_from(text, out_dtype)
    ctx.save_for_backward(input_scale, a, b, bias, *aux)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (input_scale, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
    call = (ctx.recipe, tuple(ctx.numbers), input_scale)
    a, b, bias, *aux = gradients(multiply, *call, tensors, (*needs[:3], *needs[3]), grad)
    return a, b, bias, aux, *([None] * len(x) if isinstance(x, list) else None for x in needs[4:])


_product = custom.define_quantized("product", ARGUMENTS, "Tensor", _real, _fake)
_product.register_autograd(_backward, setup_context=_save)
custom.define_quantized(
    "product_into", f"Tensor(a!) out, {ARGUMENTS}", "()", _real_into, lambda *_: None
)
