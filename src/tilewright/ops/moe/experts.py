"""`fused_moe`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import Quantized
from tilewright.ops.aliasing import apart_from
from tilewright.ops.layouts import key_of
from tilewright.ops.moe.checks import Request, Tensors, check
from tilewright.ops.moe.prepared import Prepared, prepare
from tilewright.ops.operands import autocast, check_static_scale, coded_key, input_block, uses_tf32
from tilewright.ops.quantize import quantize
from tilewright.planning.plan import Plan
from tilewright.planning.routing import MAX_TOKENS
from tilewright.planning.targets import planned_target
from tilewright.pointwise.activations import Pointwise, trace_hidden
from tilewright.reference import moe as reference
from tilewright.runtime.devices import interpreting


class Options(NamedTuple):
    activation: Pointwise = "silu"
    gated: bool = True
    input_dtype: str | None = None
    input_scale: Tensor | float | None = None
    hidden_scale: Tensor | float | None = None
    weight_on_input: bool = False
    interleaved: bool = False  # whether gate rows and up rows alternate, as gpt-oss stores them


def fused_moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    *,
    activation: Pointwise = "silu",
    gated: bool = True,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_dtype: str | None = None,
    input_scale: Tensor | float | None = None,
    hidden_scale: Tensor | float | None = None,
    input_smooth: Tensor | None = None,
    hidden_smooth: Tensor | None = None,
    weight_on_input: bool = False,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each token's sum over its experts of `weight * down[e] @ (act(gate[e] @ x) * (up[e] @ x))`.

    Args:
        x: `[T, H]`.
        gate_up: `[E, 2I, H]` with the gate first, or `[E, I, H]` if not `gated`. May be quantized.
        down: `[E, H, I]`, likewise.
        topk_weights: `[T, top_k]`.
        topk_ids: `[T, top_k]`. An id out of range adds nothing.
        activation: A name as for `linear`, or a pointwise `f(gate, up)`; `f(up)` if not `gated`.
        gate_up_bias: `[E, 2I]`, added right after its product.
        down_bias: `[E, H]`, likewise, so before the routing weight.
        input_dtype: "fp8" or "int8", to quantize both products' inputs to match their weights.
        input_scale: A static scale for the first of those inputs.
        hidden_scale: One for the second.
        input_smooth: `[E, H]`, which multiplies the first input before it is quantized.
        hidden_smooth: `[E, I]`, likewise for the second.
        weight_on_input: Apply the routing weight to `x` instead.
        expert_map: For each id, its expert among the `E`, or -1 for one that is elsewhere.
        out: Where to write the result.
    """
    extras = (gate_up_bias, down_bias, input_smooth, hidden_smooth, expert_map, out)
    return run(
        Tensors(x, gate_up, down, topk_weights, topk_ids, *extras),
        Options(activation, gated, input_dtype, input_scale, hidden_scale, weight_on_input),
    )


def plan(op: Callable[..., Tensor], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    given = inspect.signature(op).bind(*args, **kwargs).arguments
    options = Options(**{name: given.pop(name) for name in Options._fields if name in given})
    t, request, _ = _request(Tensors(**given), options)
    check(request)
    request = _request(_turns(t)[0], options)[1]
    return Prepared(request, planned_target(target, t.x.device)).plan


def _request(t: Tensors, options: Options) -> tuple[Tensors, Request, tuple[float, ...]]:
    """The tensors after any autocast, the call without its data, and the activation's numbers."""
    if torch._C._is_any_autocast_enabled():
        t = Tensors._make((*map(autocast, t[:3]), *t[3:]))
    keys = []
    for place, (name, tensor) in enumerate(zip(t._fields, t, strict=True)):
        keys.append(None if tensor is None and place >= 5 else key_of(name, tensor))
        if isinstance(tensor, Quantized) and (
            place not in (1, 2) or (tensor.transposed and tensor.perm is not None)
        ):
            raise TypeError(
                f"{name} is {tensor!r}: only gate_up and down may be, with no perm but along K"
            )
    format, blocks = None, (None, None)
    scales = {"input_scale": options.input_scale, "hidden_scale": options.hidden_scale}
    for name, scale in scales.items():
        if scale is not None and options.input_dtype is None:
            raise ValueError(f"{name} needs an input_dtype, 'fp8' or 'int8', got None")
        check_static_scale(name, scale, t.x)
    if options.input_dtype is not None:
        format = named_format("input_dtype", options.input_dtype, INPUT_FORMATS)
        if not (isinstance(t.gate_up, Quantized) and isinstance(t.down, Quantized)):
            came = f"gate_up is a {type(t.gate_up).__name__} and down a {type(t.down).__name__}"
            raise TypeError(f"{came}: with input_dtype, want both Quantized")
        blocks = tuple(map(input_block, t[1:3], scales.values()))  # type: ignore[assignment]
    epilogue, numbers = trace_hidden(options.activation, options.gated, t.hidden_smooth is not None)
    request = Request(
        Tensors(*keys),
        (coded_key(t.gate_up), coded_key(t.down)),
        epilogue._replace(bias=t.gate_up_bias is not None),
        format,
        blocks,
        bool(options.weight_on_input),
        options.interleaved,
        uses_tf32(t.x.dtype),
    )
    return t, request, numbers


def _turns(t: Tensors) -> list[Tensors]:
    names = [
        name for name in ("x", "topk_weights", "topk_ids", "out") if getattr(t, name) is not None
    ]
    pieces = zip(*(getattr(t, name).split(MAX_TOKENS) for name in names), strict=True)
    return [t._replace(**dict(zip(names, piece, strict=True))) for piece in pieces]


def _perm_of(weight: Tensor) -> Tensor | None:
    return weight.perm if isinstance(weight, Quantized) else None


def _in_stored_order(t: Tensors) -> Tensors:
    """The first product's inputs, in the order of the columns that `gate_up` stores."""
    perm, stored = (
        t.gate_up.perm,
        Quantized.of(t.gate_up.parts._replace(perm=None), t.gate_up.dtype),
    )
    smooth = None if t.input_smooth is None else t.input_smooth.index_select(1, perm)
    return t._replace(x=t.x.index_select(1, perm), gate_up=stored, input_smooth=smooth)


@torch._disable_dynamo
def run(tensors: Tensors, options: Options) -> Tensor:
    t, request, numbers = _request(tensors, options)
    call = prepare(request)
    for name, tensor in zip(t._fields, t, strict=True) if torch.is_grad_enabled() else ():
        if tensor is not None and tensor.requires_grad:
            raise ValueError(
                f"fused_moe has no gradient, and {name} requires one: want torch.no_grad()"
            )
    if len(t.x) > MAX_TOKENS:
        out = call.output.empty() if t.out is None else t.out
        for turn in _turns(Tensors(*apart_from(out, (), t[:-1]), out)):  # type: ignore[call-arg]
            run(turn, options)
        return out
    if _perm_of(t.gate_up) is not None:
        return run(_in_stored_order(t), options)
    if not len(t.x):
        return call.output.empty() if t.out is None else t.out
    scales, perm = (options.input_scale, options.hidden_scale), _perm_of(t.down)
    if t.x.is_cpu and not interpreting():

        def rounded(which: int, rows: Tensor) -> Tensor:
            if options.input_dtype is None:
                return rows.to(t.x.dtype)
            block: Any = request.blocks[which]
            return quantize(rows, options.input_dtype, block=block, scale=scales[which])

        result = reference.experts(t, request, numbers, rounded)
        return result if t.out is None else t.out.copy_(result)
    if t.out is not None:  # Only the last kernel writes it, so it may be `x`.
        torch.autograd.graph.increment_version(t.out)
    return call(t, numbers, scales, perm)
