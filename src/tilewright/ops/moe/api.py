"""`fused_moe`."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.aliasing import apart_from, overlap
from tilewright.core.modes import mode
from tilewright.core.operands import autocast, check_static_scale, unpermuted
from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.launch.launcher import StalePlanError
from tilewright.ops.moe import reference
from tilewright.ops.moe.checks import Recipe, Scales, Tensors, check, request_of
from tilewright.ops.moe.op import Prepared, prepare
from tilewright.ops.moe.plan import MAX_TOKENS
from tilewright.ops.quantize.api import quantize_checked
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.planning.plan import Plan
from tilewright.planning.targets import planned_target
from tilewright.pointwise.activations import Pointwise, trace_hidden
from tilewright.pointwise.expression import Epilogue
from tilewright.runtime.devices import interpreting

LAST_READ = ("down", "down_bias", "topk_weights", "topk_ids")  # while `out` may be written


class Options(NamedTuple):
    activation: Pointwise = "silu"
    gated: bool = True
    input_dtype: str | None = None
    input_scale: Tensor | float | None = None
    hidden_scale: Tensor | float | None = None
    weight_on_input: bool = False
    interleaved: bool = False  # whether gate rows and up rows alternate, as gpt-oss stores them
    summed: bool = True  # If not, the result may be `[T, top_k, H]`, and ids must be in range.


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
    t, recipe, _ = _recipe(Tensors(**given), options)
    scales = (options.input_scale, options.hidden_scale)
    check(request_of(t, recipe, scales))
    request = request_of(_turns(t, MAX_TOKENS)[0], recipe, scales)
    return Prepared(request, planned_target(target, t.x.device)).plan


def _recipe(t: Tensors, options: Options) -> tuple[Tensors, Recipe, tuple[float, ...]]:
    """The tensors after any autocast, what is done with them, and the activation's numbers."""
    if torch._C._is_any_autocast_enabled():
        t = Tensors(autocast(t.x), autocast(t.gate_up), autocast(t.down), *t[3:])
    for name, scale in (
        ("input_scale", options.input_scale),
        ("hidden_scale", options.hidden_scale),
    ):
        if scale is not None and options.input_dtype is None:
            raise ValueError(f"{name} needs an input_dtype, 'fp8' or 'int8', got None")
        check_static_scale(name, scale, t.x)
    if options.input_dtype is not None:
        named_format("input_dtype", options.input_dtype, INPUT_FORMATS)
        if not (isinstance(t.gate_up, Quantized) and isinstance(t.down, Quantized)):
            came = f"gate_up is a {type(t.gate_up).__name__} and down a {type(t.down).__name__}"
            raise TypeError(f"{came}: with input_dtype, want both Quantized")
    epilogue, numbers = trace_hidden(options.activation, options.gated, t.hidden_smooth is not None)
    epilogue = Epilogue(t.gate_up_bias is not None, epilogue.gate, epilogue.function)
    flags = (bool(options.weight_on_input), bool(options.interleaved), mode.invariant)
    return t, Recipe(epilogue, options.input_dtype, *flags), numbers


def _turns(t: Tensors, most: int) -> list[Tensors]:
    names = [
        name for name in ("x", "topk_weights", "topk_ids", "out") if getattr(t, name) is not None
    ]
    pieces = zip(*(getattr(t, name).split(most) for name in names), strict=True)
    return [t._replace(**dict(zip(names, piece, strict=True))) for piece in pieces]


def _perm_of(weight: Tensor) -> Tensor | None:
    return weight.perm if isinstance(weight, Quantized) else None


def _in_stored_order(t: Tensors) -> Tensors:
    """The first product's inputs, in the order of the columns that `gate_up` stores."""
    perm, stored = t.gate_up.perm, unpermuted(t.gate_up)
    smooth = None if t.input_smooth is None else t.input_smooth.index_select(1, perm)
    return t._replace(x=t.x.index_select(1, perm), gate_up=stored, input_smooth=smooth)


def run(tensors: Tensors, options: Options) -> Tensor:
    t, recipe, numbers = _recipe(tensors, options)
    for name, tensor in zip(Tensors._fields, t, strict=True) if torch.is_grad_enabled() else ():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise ValueError(
                f"fused_moe has no gradient, and {name} requires one: want torch.no_grad()"
            )
    scales = (options.input_scale, options.hidden_scale)
    if not custom.tracing():
        return _launch(t, recipe, numbers, scales, options.summed)
    text = repr((custom.flat_epilogue(recipe.epilogue), *recipe[1:]))
    rest = (
        *[custom.as_tensor(scale, t.x) for scale in scales],
        list(numbers),
        text,
        *custom.UNSPLIT,
    )
    if t.out is None:
        return torch.ops.tilewright.fused_moe(*t[:-1], *rest)
    torch.ops.tilewright.fused_moe_into(*t, *rest)
    return t.out


def _launch(
    t: Tensors, recipe: Recipe, numbers: tuple[float, ...], scales: Scales, summed: bool = True
) -> Tensor:
    request = request_of(t, recipe, scales)
    call, on_reference = prepare(request), t.x.is_cpu and not interpreting()
    if recipe.invariant and (not t.x.is_contiguous() or t.x.data_ptr() % VECTOR_BYTES):
        x = t.x.clone(memory_format=torch.contiguous_format)  # Its layout would pick the kernel.
        return _launch(t._replace(x=x), recipe, numbers, scales)
    most = 1 if on_reference and recipe.invariant else MAX_TOKENS
    if len(t.x) > most:
        out = call.output.empty() if t.out is None else t.out
        for turn in _turns(Tensors(*apart_from(out, (), t[:-1]), out), most):  # type: ignore[call-arg]
            _launch(turn, recipe, numbers, scales)
        return out
    if _perm_of(t.gate_up) is not None:
        return _launch(_in_stored_order(t), recipe, numbers, scales)
    if not len(t.x):
        return call.output.empty() if t.out is None else t.out
    if on_reference:

        def rounded(which: int, rows: Tensor) -> Tensor:
            format, block = request.format, request.blocks[which]
            if format and block:
                return quantize_checked(rows, format, block, True, scales[which])
            return rows.to(t.x.dtype)

        result = reference.experts(t, request, numbers, rounded)
        return result if t.out is None else t.out.copy_(result)
    if t.out is not None and not call.sorts:  # With a sort, the last kernel reads only scratch.
        last = {name: x for name in LAST_READ if (x := getattr(t, name)) is not None}
        if copies := {name: x.clone() for name, x in last.items() if overlap(t.out, x)}:
            return _launch(t._replace(**copies), recipe, numbers, scales)
    if t.out is not None:  # Only the last kernel writes it, so it may be `x`.
        torch.autograd.graph.increment_version(t.out)
    try:
        return call(t, numbers, scales, _perm_of(t.down), summed)
    except StalePlanError:
        prepare.cache_clear()
        return _launch(t, recipe, numbers, scales)


def _real(*arguments: Any) -> Tensor:
    *tensors, input_scale, hidden_scale, numbers, text = arguments
    epilogue, *rest = custom.parsed(text)
    recipe = Recipe(custom.epilogue_from(epilogue), *rest)
    return _launch(Tensors(*tensors), recipe, tuple(numbers), (input_scale, hidden_scale))


def _real_into(*arguments: Any) -> None:
    _real(*arguments)


_INPUTS = ", ".join(f"Tensor{'?' * (i >= 5)} {x}" for i, x in enumerate(Tensors._fields[:-1]))
_REST = "Tensor? input_scale, Tensor? hidden_scale, float[] numbers, str recipe"
custom.define_quantized(
    "fused_moe", f"{_INPUTS}, {_REST}", "Tensor", _real, lambda x, *_: x.new_empty(x.shape)
)
custom.define_quantized(
    "fused_moe_into", f"{_INPUTS}, Tensor(a!) out, {_REST}", "()", _real_into, lambda *_: None
)
