"""`gemm`, `linear` and their `plan`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import check_dense
from tilewright.core.operands import autocast
from tilewright.formats.quantized import Quantized
from tilewright.formats.views import handles
from tilewright.ops.gemm.checks import check_workspace
from tilewright.ops.gemm.multiply import multiply
from tilewright.ops.gemm.op import Prepared, request_of
from tilewright.ops.gemm.operands import check_input_dtype, lined_up
from tilewright.ops.gemm.options import Recipe, pins_of
from tilewright.ops.gemm.shortcut import quantizing_linear
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import Schedule
from tilewright.planning.targets import planned_target
from tilewright.pointwise.activations import Pointwise, trace_epilogue, trace_gate
from tilewright.pointwise.expression import Epilogue

BARE, BIASED = Epilogue(), Epilogue(bias=True)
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
    if torch._C._is_any_autocast_enabled():
        a, b = autocast(a), autocast(b)
    fused, numbers = epilogue_of(bias, None, epilogue, aux, accumulate)
    recipe = Recipe(False, fused, out_dtype, pins_of(schedule, tile, pipeline))
    return multiply(recipe, a, b, bias, aux, numbers, None, out, workspace)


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
    if torch._C._is_any_autocast_enabled():
        x, weight = autocast(x), autocast(weight)
    if input_dtype is not None or input_scale is not None:
        if (
            not custom.tracing()
            and gate is input_scale is epilogue is out is out_dtype is workspace is None
            and schedule is tile is pipeline is None
            and type(aux) is tuple
            and not (aux or accumulate)
            and (result := quantizing_linear(x, weight, bias, input_dtype)) is not None
        ):
            return result
        check_input_dtype(x, weight, input_dtype, input_scale)
    fused, numbers = epilogue_of(bias, gate, epilogue, aux, accumulate)
    recipe = Recipe(True, fused, out_dtype, pins_of(schedule, tile, pipeline), input_dtype)
    return multiply(recipe, x, weight, bias, aux, numbers, input_scale, out, workspace)


def plan(op: Callable[..., Tensor], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    a, b = (autocast(operand) for operand in bound.args[:2])
    input_dtype, input_scale = given.get("input_dtype"), given.get("input_scale")
    if input_dtype is not None or input_scale is not None:
        check_input_dtype(a, b, input_dtype, input_scale)
    bias, aux = given["bias"], given["aux"]
    fused, _ = epilogue_of(bias, given.get("gate"), given["epilogue"], aux, given["accumulate"])
    pins = pins_of(given["schedule"], given["tile"], given["pipeline"])
    recipe = Recipe(op is linear, fused, given["out_dtype"], pins, input_dtype)
    a, b, scales, out = lined_up(recipe, a, b, input_scale, given["out"])
    request = request_of(recipe, a, b, bias, aux, out, scales)
    call = Prepared(request, planned_target(target, a.device))
    if given["workspace"] is not None:
        check_workspace(given["workspace"], call.plan.workspace_bytes, a.device)
    return call.plan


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
        if isinstance(t, Quantized):
            raise TypeError(f"aux[{i}] is Quantized: want a plain tensor")
    gating, gate_numbers = UNTRACED if gate is None else trace_gate(gate)
    function, numbers = UNTRACED if epilogue is None and not aux else trace_epilogue(epilogue, aux)
    return Epilogue(bias is not None, gating, function, bool(accumulate)), gate_numbers + numbers


# PyTorch's own products, `F.linear` among them, come here when an operand is quantized.
handles(torch.ops.aten.linear)(linear)
handles(torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.matmul)(gemm)


@handles(torch.ops.aten.addmm)
def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    if beta == alpha == 1:
        return gemm(a, b, bias=bias)
    return gemm(a, b, epilogue=lambda total, t: alpha * total + beta * t, aux=(bias,))
