"""What the plugin puts into vLLM's graphs. Each is opaque, so it plans for every size anew."""

from collections.abc import Callable, Sequence
from operator import add
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.modes import within
from tilewright.formats.quantized import Block
from tilewright.ops.gemm import api as gemm
from tilewright.ops.norm.api import rms_norm
from tilewright.ops.quantize.api import quantize
from tilewright.ops.rope.api import rope as rotate
from tilewright.vllm.warmup import rehearsed
from tilewright.vllm.weights import joined

WHOLE = (-1, -1)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
_library = torch.library.Library("tilewright_vllm", "DEF")


def _schema_of(real: Any) -> str:
    return torch.library.infer_schema(real, mutates_args=(), op_name=real.__name__)


def _define(real: Any, fake: Any, schema: str = "") -> Any:
    """`torch.library.custom_op` would cost each call as much again as the launch does."""
    name = _library.define(schema or _schema_of(real))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright_vllm::{name}", fake, lib=_library)
    return getattr(torch.ops.tilewright_vllm, name).default


def input_block(weight_block: Sequence[int], static_scale: object) -> Block:
    return (1, weight_block[1]) if static_scale is None else WHOLE


def _operands(x: Tensor, x_scale: Any, data: Tensor, scale: Any, *rest: Any) -> tuple[Any, ...]:
    """The input, the weight, and the format that the product is to quantize its input to."""
    zero, static_scale, format, block, shuffled, fp8_input, dtype = rest
    weight = data
    if scale is not None:
        weight = joined(data, scale, zero, format, (block[0], block[1]), shuffled, dtype)
    if x.dtype == torch.float8_e4m3fn:
        x_scale, x_block = (
            x_scale if static_scale is None else static_scale,
            input_block(block, static_scale),
        )
        return joined(x, x_scale, None, "fp8", x_block, False, dtype), weight, None
    if static_scale is not None:
        return quantize(x, "fp8", block=WHOLE, scale=static_scale), weight, None
    return x, weight, "fp8" if fp8_input else None


def _codes(made: Any, static_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """With their dynamic scales, or else an empty tensor."""
    return made.qdata, made.scale if static_scale is None else made.scale.new_empty(0)


def _codes_like(x: Tensor, block: Any, static_scale: Any) -> tuple[Tensor, Tensor]:
    shape = (x.shape[0], 1 if block[1] == -1 else -(-x.shape[1] // block[1]))
    scales = x.new_empty(shape if static_scale is None else 0, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.float8_e4m3fn), scales


@rehearsed(by_token=3)
def linear(
    x: Tensor,
    x_scale: Tensor | None,
    residual: Tensor | None,
    data: Tensor,
    scale: Tensor | None,
    zero: Tensor | None,
    bias: Tensor | None,
    static_scale: Tensor | None,
    format: str,
    block: Sequence[int],
    shuffled: bool,
    fp8_input: bool,
    gate: str | None,
    dtype: torch.dtype,
) -> Tensor:
    """With `fp8_input`, `x [tokens, K]` is quantized here, unless it comes as codes."""
    how = (static_scale, format, block, shuffled, fp8_input, dtype)
    x, weight, input_dtype = _operands(x, x_scale, data, scale, zero, *how)
    options: Any = {} if residual is None else {"epilogue": add, "aux": (residual,)}
    with within(static_weights=True):
        return gemm.linear(x, weight, bias, gate=gate, input_dtype=input_dtype, **options)


@rehearsed(by_token=3)
def linear_to_fp8(*given: Any) -> tuple[Tensor, Tensor]:
    """The arguments of `linear`, with no residual, and then the result's block and static scale."""
    x, x_scale, _, data, scale, zero, bias, *how, gate, dtype, block, static_scale = given
    x, weight, input_dtype = _operands(x, x_scale, data, scale, zero, *how, dtype)
    results = ("fp8", (block[0], block[1]), static_scale)
    made = gemm.linear_for_next(x, weight, bias, gate, (input_dtype, None), results)
    return _codes(made, static_scale)


def _linear_to_fp8_like(*given: Any) -> tuple[Tensor, Tensor]:
    return _codes_like(_linear_like(*given[:-2]), *given[-2:])


def _linear_like(x: Tensor, x_scale: Any, residual: Any, data: Tensor, *rest: Any) -> Tensor:
    *_, gate, dtype = rest
    return x.new_empty(x.shape[0], data.shape[0] // (2 if gate else 1), dtype=dtype)


@rehearsed(by_token=2)
def norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    eps: float,
    fp8_block: Sequence[int] | None,
    static_scale: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Of `x + addend`: the result, its dynamic scales and that sum. Absent ones are empty."""
    total = x.new_empty(0 if addend is None else x.shape)
    adding: Any = {} if addend is None else {"addend": addend[:, None], "total": total[:, None]}
    if not fp8_block:
        normed = rms_norm(x[:, None], weight, eps, **adding).view(x.shape)
        return normed, x.new_empty(0, dtype=torch.float32), total
    how: Any = {"format": "fp8", "block": (1, fp8_block[1]), "scale": static_scale}
    return *_codes(rms_norm(x[:, None], weight, eps, **adding, **how), static_scale), total


def _norm_like(
    x: Tensor, addend: Any, weight: Any, eps: float, fp8_block: Any, static_scale: Any
) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(0 if addend is None else x.shape)
    if not fp8_block:
        return x.new_empty(x.shape), x.new_empty(0, dtype=torch.float32), total
    return *_codes_like(x, fp8_block, static_scale), total


def rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """One kernel serves every size, so there is nothing to rehearse."""
    return rotate(
        q, k, cos, sin, None if positions is None else positions[: len(q)], q_weight, k_weight, eps
    )


def _rope_like(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape)


def gate(x: Tensor, activation: str) -> Tensor:
    """Marks a gate for `fusion`, which moves it into the product that makes `x`."""
    gates, ups = x.chunk(2, -1)
    return (ACTIVATIONS[activation](gates) * ups).contiguous()


LINEAR, NORM, GATE = _define(linear, _linear_like), _define(norm, _norm_like), _define(gate, gate)
ROPE = _define(rope, _rope_like)
LINEAR_TO_FP8 = _define(
    linear_to_fp8,
    _linear_to_fp8_like,
    _schema_of(linear)
    .replace("linear", "linear_to_fp8")
    .replace(") -> Tensor", ", int[] out_block, Tensor? out_scale) -> (Tensor, Tensor)"),
)
