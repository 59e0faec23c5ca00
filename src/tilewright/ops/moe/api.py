"""`fused_moe`."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.aliasing import apart_from, overlap
from tilewright.core.modes import mode
from tilewright.core.op import plannable
from tilewright.core.operands import (
    autocast,
    check_static_scale,
    unpermuted,
    uses_tf32,
)
from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import Quantized
from tilewright.ops.moe import act_order, tracked
from tilewright.ops.moe.checks import INPUTS_SCHEMA, Options, Scales, Tensors, tensor_keys
from tilewright.ops.moe.op import Moe, turns
from tilewright.ops.moe.plan import MAX_TOKENS
from tilewright.ops.moe.tracked import needs_gradient
from tilewright.ops.moe.training import Recipe
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.pointwise.activations import Pointwise, trace_hidden
from tilewright.pointwise.expression import Epilogue

__all__ = ["Options", "Tensors", "act_order", "fused_moe", "needs_gradient", "run"]
# The last kernel alone writes `out`, and of the arguments it reads at most these.
LAST_READ = ("down", "down_bias", "topk_weights", "topk_ids")


@plannable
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

    It has gradients for `x`, both stacks, both biases and `topk_weights`.

    Args:
        x: `[T, H]`, plain or `Quantized`.
        gate_up: `[E, 2I, H]` with the gate first, or `[E, I, H]` if not `gated`. May be quantized.
        down: `[E, H, I]`, likewise.
        topk_weights: `[T, top_k]`.
        topk_ids: `[T, top_k]`. An id out of range adds nothing.
        activation: A name as for `linear`, or a pointwise `f(gate, up)`; `f(up)` if not `gated`.
        gate_up_bias: `[E, 2I]`, added right after its GEMM.
        down_bias: `[E, H]`, likewise, so before the routing weight.
        input_dtype: "fp8", "bf8" or "int8", to quantize each plain input to match its weights.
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


def _check_inputs(t: Tensors, input_dtype: str | None, scales: Scales) -> None:
    for name, scale in zip(("input_scale", "hidden_scale"), scales, strict=True):
        if scale is not None:
            check_static_scale(name, scale, t.x, input_dtype)
    if isinstance(t.x, Quantized) and scales[0] is not None:
        raise ValueError("input_scale is given with a Quantized x, which has scales: want None")
    named_format("input_dtype", input_dtype, INPUT_FORMATS)
    if not (isinstance(t.gate_up, Quantized) and isinstance(t.down, Quantized)):
        came = f"gate_up is a {type(t.gate_up).__name__} and down a {type(t.down).__name__}"
        raise TypeError(f"{came}: with input_dtype, want both Quantized")


def run(t: Tensors, options: Options) -> Tensor:
    """`fused_moe`, with the options that only this package's own layers have."""
    if torch._C._is_any_autocast_enabled():
        t = Tensors(autocast(t.x), autocast(t.gate_up), autocast(t.down), *t[3:])
    scales = (options.input_scale, options.hidden_scale)
    if not (options.input_dtype is scales[0] is scales[1] is None):
        _check_inputs(t, options.input_dtype, scales)
    trains = needs_gradient(t)
    smooths = t.hidden_smooth is not None and not trains  # That is no part of what is derived.
    hidden, numbers = trace_hidden(options.activation, options.gated, smooths)
    epilogue = Epilogue(t.gate_up_bias is not None, hidden.gate, hidden.function)
    how = (options.input_dtype, bool(options.weight_on_input), bool(options.interleaved))
    if trains:
        return tracked.run(t, Recipe(epilogue, *how), numbers, scales, options.remakers)
    if not custom.tracing():
        return _launch(t, numbers, scales, (options.summed, epilogue, *how))
    text = repr((custom.flat_epilogue(epilogue), *how))
    rest = (*[custom.as_tensor(scale, t.x) for scale in scales], list(numbers), text)
    if t.out is None:
        return _custom(*t[:-1], *rest)
    _custom_into(*t, *rest)
    return t.out


def _launch(t: Tensors, numbers: tuple[float, ...], scales: Scales, how: tuple[Any, ...]) -> Tensor:
    """`how` are the last fields of a `MoeKey`."""
    keys, static = tensor_keys(t), (scales[0] is not None, scales[1] is not None)
    op = Moe.of(mode.now, *keys, static, uses_tf32(t.x.dtype), *how)
    if t.x.shape[0] > MAX_TOKENS:
        out = _like(t.x) if t.out is None else t.out
        for turn in turns(Tensors._make([*apart_from(out, (), t[:-1]), out]), MAX_TOKENS):
            _launch(turn, numbers, scales, (True, *how[1:]))
        return out
    if changes := _copies(t, op.layer.spreads):
        return _launch(t._replace(**changes), numbers, scales, how)
    result = op.run(t, numbers, scales)
    if t.out is not None:
        torch.autograd.graph.increment_version(t.out)
    return result


def _like(x: Tensor, *_: object) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _copies(t: Tensors, spreads: bool) -> dict[str, Any]:
    """Stand-ins for those tensors that the kernels cannot take as they are."""
    if isinstance(t.x, Quantized):
        permuted = any(isinstance(one, Quantized) and one.perm is not None for one in t[:2])
        if spreads or permuted or t.x.transposed:
            return {"x": t.x.dequantize()}
        codes = t.x.parts.data
        if mode.now.invariant and (not codes.is_contiguous() or codes.data_ptr() % VECTOR_BYTES):
            codes = codes.clone(memory_format=torch.contiguous_format)
            return {"x": Quantized.of(t.x.parts._replace(data=codes), t.x.dtype)}
    elif mode.now.invariant and (not t.x.is_contiguous() or t.x.data_ptr() % VECTOR_BYTES):
        return {"x": t.x.clone(memory_format=torch.contiguous_format)}  # It would pick the kernel.
    if isinstance(t.gate_up, Quantized) and (perm := t.gate_up.perm) is not None:
        inputs = {name: x for name in ("x", "input_smooth") if (x := getattr(t, name)) is not None}
        ordered = {name: x.index_select(1, perm) for name, x in inputs.items()}
        return ordered | {"gate_up": unpermuted(t.gate_up)}
    if t.out is None:
        return {}
    return {name: x.clone() for name in LAST_READ if overlap(t.out, x := getattr(t, name))}


def _real(*arguments: Any) -> Tensor:
    *tensors, input_scale, hidden_scale, numbers, text = arguments
    epilogue, *rest = custom.parsed(text)
    how = (True, custom.epilogue_from(epilogue), *rest)
    return _launch(Tensors(*tensors), tuple(numbers), (input_scale, hidden_scale), how)


def _real_into(*arguments: Any) -> None:
    _real(*arguments)


_REST = "Tensor? input_scale, Tensor? hidden_scale, float[] numbers, str options"
_custom = custom.define("fused_moe", f"{INPUTS_SCHEMA}, {_REST}", "Tensor", _real, _like)
_custom_into = custom.define(
    "fused_moe_into", f"{INPUTS_SCHEMA}, Tensor(a!) out, {_REST}", "()", _real_into, lambda *_: None
)
