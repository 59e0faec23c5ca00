"""`gemm`, `linear` and `plan`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.formats.views import handles
from tilewright.ops.aliasing import apart_from, check_apart
from tilewright.ops.checks import Request, check_workspace, pins_of
from tilewright.ops.gradients import Differentiable
from tilewright.ops.layouts import key_of
from tilewright.ops.operands import autocast, coded_key, paired, uses_tf32
from tilewright.ops.prepared import Prepared, prepare
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import Schedule
from tilewright.planning.targets import planned_target
from tilewright.pointwise.activations import Pointwise, trace_epilogue, trace_gate
from tilewright.pointwise.expression import Epilogue

UNTRACED = (None, ())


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
    result = (out, out_dtype, accumulate)
    return _run(
        False, a, b, bias, None, epilogue, aux, result, (schedule, tile, pipeline), workspace
    )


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
    `Quantized` weight, or with a static `input_scale`. The other arguments are those of `gemm`.
    """
    result, pins = (out, out_dtype, accumulate), (schedule, tile, pipeline)
    if input_dtype is not None or input_scale is not None:
        rows, weight = paired(autocast(x), weight, True, input_dtype, input_scale)
        if rows.dim() > x.dim():
            result = (_as_row(out), out_dtype, accumulate)
            y = _run(True, rows, weight, bias, gate, epilogue, aux, result, pins, workspace)
            return y[0] if out is None else out
        x = rows
    return _run(True, x, weight, bias, gate, epilogue, aux, result, pins, workspace)


def plan(op: Callable[..., Tensor], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    """What `op(*args, **kwargs)` launches. It raises what that call would.

    With a `target`, such as "h100", no GPU is needed, and meta tensors will do.
    """
    if op is not gemm and op is not linear:
        raise TypeError(f"op must be tw.gemm or tw.linear, got {op!r}")
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    a, b = (autocast(operand) for operand in bound.args[:2])
    a, b = paired(a, b, op is linear, given.get("input_dtype"), given.get("input_scale"))
    vector = given.get("input_dtype") is not None and given["x"].dim() == 1
    out = _as_row(given["out"]) if vector else given["out"]
    result = (out, given["out_dtype"], given["accumulate"])
    pins = (given["schedule"], given["tile"], given["pipeline"])
    pointwise = (given["bias"], given.get("gate"), given["epilogue"], given["aux"])
    request, _ = _request(op is linear, a, b, *pointwise, result, pins)
    call = Prepared(request, planned_target(target, a.device))
    if given["workspace"] is not None:
        check_workspace(given["workspace"], call.plan.workspace_bytes, a.device)
    return call.plan


def _as_row(out: Any) -> Any:
    """For a vector that is quantized first, since a `Quantized` has at least two dimensions."""
    return out[None] if isinstance(out, Tensor) else out


def _request(
    is_linear: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    gate: Pointwise | None,
    epilogue: Pointwise | None,
    aux: Sequence[Tensor],
    result: tuple[Tensor | None, torch.dtype | None, bool],
    pins: tuple[Any, Any, Any],
) -> tuple[Request, tuple[float, ...]]:
    """The call without its data, and the numbers in its functions."""
    out, out_dtype, accumulate = result
    if not isinstance(aux, (tuple, list)):
        raise TypeError(f"aux must be a tuple of tensors, as in aux=(r,), got {type(aux).__name__}")
    aux_keys = tuple([key_of(f"aux[{i}]", t) for i, t in enumerate(aux)]) if aux else ()
    if isinstance(bias, Quantized) or isinstance(out, Quantized) or Quantized in map(type, aux):
        raise TypeError("bias, aux and out must be plain tensors, and one is Quantized")
    gating, gate_numbers = UNTRACED if gate is None else trace_gate(gate)
    function, numbers = UNTRACED if epilogue is None and not aux else trace_epilogue(epilogue, aux)
    request = Request(
        is_linear,
        key_of("x" if is_linear else "a", a),
        key_of("weight" if is_linear else "b", b),
        None if bias is None else key_of("bias", bias),
        aux_keys,
        None if out is None else key_of("out", out),
        out_dtype,
        Epilogue(bias is not None, gating, function, bool(accumulate)),
        pins_of(*pins),
        uses_tf32(a.dtype, b.dtype),
        (coded_key(a), coded_key(b)),
    )
    return request, gate_numbers + numbers


# torch.compile runs this as it is, between the graphs that it makes.
@torch._disable_dynamo
def _run_outside_graph(*arguments: Any) -> Tensor:
    return _run(*arguments)


def _run(
    is_linear: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    gate: Pointwise | None,
    epilogue: Pointwise | None,
    aux: Sequence[Tensor],
    result: tuple[Tensor | None, torch.dtype | None, bool],
    pins: tuple[Any, Any, Any],
    workspace: Tensor | None,
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _run_outside_graph(
            is_linear, a, b, bias, gate, epilogue, aux, result, pins, workspace
        )
    if torch._C._is_any_autocast_enabled():
        a, b = autocast(a), autocast(b)
    if isinstance(b, Quantized) or isinstance(a, Quantized):
        a, b = paired(a, b, is_linear, None, None)
    request, numbers = _request(is_linear, a, b, bias, gate, epilogue, aux, result, pins)
    call, out = prepare(request), result[0]
    inputs = (a, b, bias, *aux)
    tracked = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (out, *inputs)
    )
    if out is not None:
        if tracked:
            raise ValueError("out is given while a tensor requires grad: want out=None, or no_grad")
        safe = apart_from(out, (a, b), (bias, *aux))
        if any(copy is not tensor for copy, tensor in zip(safe, inputs, strict=True)):
            a, b, bias, *aux = safe
            return _run(is_linear, a, b, bias, gate, epilogue, aux, result, pins, workspace)
    if workspace is not None:
        check_workspace(workspace, call.plan.workspace_bytes, a.device)
        check_apart(workspace, (out, *inputs))
    if tracked:
        return Differentiable.apply(call, gemm, numbers, workspace, *inputs)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return call(a, b, bias, aux, out, numbers, workspace)


# PyTorch's own products, `F.linear` among them, come here when an operand is quantized.
handles(torch.ops.aten.linear)(linear)
handles(torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.matmul)(gemm)


@handles(torch.ops.aten.addmm)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return gemm(a, b, bias=bias)
    return gemm(a, b, epilogue=lambda total, t: alpha * total + beta * t, aux=(bias,))
