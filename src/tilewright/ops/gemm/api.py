"""`gemm` and `linear`, with their custom op and their way into autograd."""

from collections.abc import Sequence
from operator import is_
from typing import Any, cast

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.aliasing import apart_from
from tilewright.core.layouts import check_dense
from tilewright.core.op import plannable
from tilewright.core.operands import autocast, check_dtype, check_untracked
from tilewright.formats.numbers import INPUT_FORMATS
from tilewright.formats.quantized import VALUE_DTYPES, Block, Quantized
from tilewright.formats.views import handles
from tilewright.ops.gemm.checks import result_shape
from tilewright.ops.gemm.gradients import gradients
from tilewright.ops.gemm.op import Gemm, gemm_of
from tilewright.ops.gemm.operands import check_apart, check_input_dtype, lined_up, result_dtype
from tilewright.ops.gemm.options import NO_PINS, Codes, Options, options_from, pins_of
from tilewright.ops.gemm.to_codes import FUSED_FORMATS, checked_codes, multiply_to_codes
from tilewright.ops.quantize.api import quantize
from tilewright.planning.schedules import Schedule
from tilewright.pointwise.activations import Pointwise, trace_epilogue, trace_gate
from tilewright.pointwise.expression import Epilogue

__all__ = ["FUSED_FORMATS", "gemm", "linear", "linear_for_next"]
BARE, BIASED = Epilogue(), Epilogue(bias=True)
UNTRACED = (None, ())
NO_AUX: tuple[Any, ...] = ()
PLAIN = {  # the options of the commonest calls, which take the host a microsecond to make
    name: [Options(True, epilogue, input_dtype=name) for epilogue in (BARE, BIASED)]
    for name in (None, *INPUT_FORMATS)
}


@plannable
def gemm(
    a: Tensor,
    b: Tensor,
    *,
    bias: Tensor | None = None,
    epilogue: Pointwise | None = None,
    aux: Sequence[Tensor] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    accumulate: bool = False,
    schedule: Schedule | None = None,
    tile: tuple[int, int, int] | None = None,
    pipeline: str | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`epilogue(a @ b + bias, *aux)` for `[..., M, K] @ [..., K, N]`, in float32 and rounded once.

    Args:
        a: float16, bfloat16, float32 or int8 with any strides, or `Quantized`.
        b: Of the same dtype, or `Quantized`. The batch dimensions of the two broadcast.
        bias: Broadcasts to the result.
        epilogue: "relu", "relu2", "gelu", "gelu_tanh", "silu", or a function of pointwise
            PyTorch operations that takes the sum and then each of `aux`.
        aux: Tensors that broadcast to the result.
        out: Where to write the result.
        out_dtype: The result's dtype; by default that of `out`, or else of `a`.
        accumulate: Add the result to `out`.
        schedule: `StreamK`, `SplitK` or `DataParallel`. A cost model picks what is left None.
        tile: A worker's `(M, N, K)`.
        pipeline: "portable" or "hopper".
        workspace: uint8, with at least the plan's `workspace_bytes` and any contents.
    """
    if torch._C._is_any_autocast_enabled():
        a, b = autocast(a), autocast(b)
    fused, numbers = epilogue_of(bias, None, epilogue, aux, accumulate)
    options = Options(False, fused, out_dtype, pins_of(schedule, tile, pipeline))
    return multiply(options, a, b, bias, aux, numbers, None, out, workspace)


@plannable
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gate: Pointwise | None = None,
    input_dtype: str | None = None,
    input_scale: Tensor | float | None = None,
    epilogue: Pointwise | None = None,
    aux: Sequence[Tensor] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_block: Block | None = None,
    out_scale: Tensor | float | None = None,
    accumulate: bool = False,
    schedule: Schedule | None = None,
    tile: tuple[int, int, int] | None = None,
    pipeline: str | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """`epilogue(x @ weight.T + bias, *aux)` for `x [..., K]` and `weight [N, K]`.

    `gate` reads `weight` as `[2I, K]` and `bias` as `[2I]`, gate rows first, and yields `[..., I]`
    before any `epilogue`. An activation's name gives `act(gate) * up`, and a pointwise function is
    called as `f(gate, up)`.

    `input_dtype`, "fp8" or "int8", quantizes a plain `x` first: row by row in the blocks of a
    `Quantized` weight, or with a static `input_scale`.

    `out_format` gives a `Quantized`: what `quantize` makes of the float32 result, in blocks of
    `out_block` (by default rows) or with a static `out_scale`. The other arguments are those of
    `gemm`.
    """
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    if input_dtype is not None or input_scale is not None:
        check_input_dtype(x, weight, input_dtype, input_scale)
    unpinned = schedule is tile is pipeline is None
    if unpinned and gate is epilogue is out_dtype is None and aux is NO_AUX and not accumulate:
        options, numbers = PLAIN[input_dtype][0 if bias is None else 1], NO_AUX
    else:
        fused, numbers = epilogue_of(bias, gate, epilogue, aux, accumulate)
        options = Options(True, fused, out_dtype, pins_of(schedule, tile, pipeline), input_dtype)
    if out_format is out_block is out_scale is None:
        return multiply(options, x, weight, bias, aux, numbers, input_scale, out, workspace)
    codes = checked_codes(x, weight, out, out_format, out_block, out_scale)
    check_untracked(
        "out_format", ("x", "weight", "bias", *["aux"] * len(aux)), (x, weight, bias, *aux)
    )
    given, dtype = (
        (x, weight, bias, aux, numbers, input_scale),
        out_dtype or result_dtype(x, weight),
    )
    check_dtype("out_dtype", dtype, VALUE_DTYPES)
    if codes.format in FUSED_FORMATS:
        options = options._replace(out_dtype=torch.float32, codes=codes)
        return multiply_to_codes(options, *given, out_scale, workspace, dtype)
    values = multiply(options._replace(out_dtype=torch.float32), *given, None, workspace)
    made = quantize(values, codes.format, block=codes.block, scale=out_scale)
    return made.to(dtype) if custom.tracing() else Quantized.of(made.parts, dtype)


def linear_for_next(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Pointwise | None,
    inputs: tuple[str | None, Tensor | float | None],
    results: tuple[str, Block, Tensor | None],
) -> Tensor:
    """`linear` with an `input_dtype` and `input_scale`, and an `out_format`, block and scale.

    Where quantizing the result is a launch of its own, that reads 16 bits, as the next layer's
    `input_dtype` would have.
    """
    (fused, numbers), (format, block, scale) = epilogue_of(bias, gate, None, (), False), results
    options = Options(
        True, fused, None, NO_PINS, inputs[0], Codes(format, block, scale is not None)
    )
    return multiply_to_codes(options, x, weight, bias, (), numbers, inputs[1], scale, None, x.dtype)


def epilogue_of(
    bias: Tensor | None,
    gate: Pointwise | None,
    epilogue: Pointwise | None,
    aux: Sequence[Tensor],
    accumulate: bool,
) -> tuple[Epilogue, tuple[float, ...]]:
    """With the numbers in its functions."""
    if not isinstance(aux, (tuple, list)):
        raise TypeError(f"aux must be a tuple of tensors, as in aux=(r,), got {type(aux).__name__}")
    if gate is None and epilogue is None and not aux and not accumulate:
        return BARE if bias is None else BIASED, ()
    for i, t in enumerate(aux):
        check_dense(f"aux[{i}]", t)
    gating, gate_numbers = UNTRACED if gate is None else trace_gate(gate)
    function, numbers = UNTRACED if epilogue is None and not aux else trace_epilogue(epilogue, aux)
    return Epilogue(bias is not None, gating, function, bool(accumulate)), gate_numbers + numbers


def multiply(
    options: Options,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    aux: Sequence[Tensor] = (),
    numbers: tuple[float, ...] = (),
    input_scale: Tensor | float | None = None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    """A GEMM's three ways: as a custom op, through autograd, or straight to its kernel."""
    tracked = torch.is_grad_enabled() and _any_requires_grad(a, b, bias, out, *aux)
    if tracked and out is not None:
        raise ValueError("out is given while a tensor requires grad: want out=None, or no_grad")
    if custom.tracing():  # A graph manages its own scratch memory, so `workspace` is not used.
        tensors = (a, b, bias, list(aux), list(numbers), custom.as_tensor(input_scale, a))
        if out is None:
            return _custom(*tensors, options.text(), options.out_dtype)
        _custom_into(out, *tensors, options.text(), options.out_dtype)
        return out
    if tracked:
        return _Differentiable.apply(options, numbers, input_scale, workspace, a, b, bias, *aux)
    return _launch(options, a, b, bias, aux, numbers, input_scale, out, workspace)


def _any_requires_grad(*tensors: object) -> bool:
    for t in tensors:  # noqa: SIM110 (a generator costs a microsecond)
        if t is not None and isinstance(t, Tensor) and t.requires_grad:
            return True
    return False


def _launch(
    options: Options,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    aux: Sequence[Tensor],
    numbers: tuple[float, ...],
    input_scale: Tensor | float | None,
    out: Tensor | None = None,
    workspace: Tensor | None = None,
) -> Tensor:
    rows, b, scales, into = lined_up(options, a, b, input_scale, out)
    op = gemm_of(Gemm, options, rows, b, bias, aux, into, scales, workspace)
    if workspace is not None:
        check_apart(workspace, out, a, b, bias, *aux)
    if into is None:
        result = op.run(rows, b, bias, aux, None, scales, workspace, numbers)
        return result[0] if rows is not a and rows.dim() > a.dim() else result
    safe = apart_from(into, (rows, b), (scales, bias, *aux))
    if not all(map(is_, safe, (rows, b, scales, bias, *aux))):
        rows, b, scales, bias, *aux = safe  # A copy may have another layout.
        op = gemm_of(Gemm, options, rows, b, bias, aux, into, scales, workspace)
    op.run(rows, b, bias, aux, into, scales, workspace, numbers)
    torch.autograd.graph.increment_version(into)
    return cast(Tensor, out)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, options: Options, numbers: Any, input_scale: Any, workspace: Any, *tensors: Any
    ) -> Tensor:
        a, b, bias, *aux = tensors
        ctx.options, ctx.numbers, ctx.input_scale = options, numbers, input_scale
        ctx.save_for_backward(*tensors)
        return _launch(options, a, b, bias, aux, numbers, input_scale, None, workspace)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call = (ctx.options, ctx.numbers, ctx.input_scale)
        grads = gradients(multiply, *call, ctx.saved_tensors, ctx.needs_input_grad[4:], grad)
        return None, None, None, None, *grads


def _real(*arguments: Any, out: Tensor | None = None) -> Tensor:
    a, b, bias, aux, numbers, input_scale, text, out_dtype = arguments
    return _launch(options_from(text, out_dtype), a, b, bias, aux, tuple(numbers), input_scale, out)


def _real_into(out: Tensor, *arguments: Any) -> None:
    _real(*arguments, out=out)


def _fake(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    options = options_from(*rest[-2:])
    shape, dtype = result_shape(options, a.shape, b.shape), options.out_dtype or result_dtype(a, b)
    return torch.empty(shape, dtype=dtype, device=a.device)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, aux, ctx.numbers, input_scale, text, out_dtype, *_ = inputs
    ctx.options = options_from(text, out_dtype)
    ctx.save_for_backward(input_scale, a, b, bias, *aux)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (input_scale, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
    call = (ctx.options, tuple(ctx.numbers), input_scale)
    a, b, bias, *aux = gradients(multiply, *call, tensors, (*needs[:3], *needs[3]), grad)
    return a, b, bias, aux, *custom.no_gradients(needs[4:])


_ARGUMENTS = (
    "Tensor a, Tensor b, Tensor? bias, Tensor[] aux, float[] numbers, Tensor? input_scale, "
    "str options, ScalarType? out_dtype"
)
_custom = custom.define("gemm", _ARGUMENTS, "Tensor", _real, _fake, (_save, _backward))
_custom_into = custom.define(
    "gemm_into", f"Tensor(a!) out, {_ARGUMENTS}", "()", _real_into, lambda *_: None
)

# PyTorch's own GEMMs, `F.linear` among them, come here when an operand is quantized.
handles(torch.ops.aten.linear)(linear)
handles(torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.matmul)(gemm)


@handles(torch.ops.aten.addmm)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return gemm(a, b, bias=bias)
    return gemm(a, b, epilogue=lambda total, t: alpha * total + beta * t, aux=(bias,))
