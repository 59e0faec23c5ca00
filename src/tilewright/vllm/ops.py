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
from tilewright.vllm.warmup import rehearsed
from tilewright.vllm.weights import joined

WHOLE = (-1, -1)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}
_library = torch.library.Library("tilewright_vllm", "DEF")


def _define(real: Any, fake: Any) -> Any:
    """`torch.library.custom_op` would cost each call as much again as the launch does."""
    name = _library.define(torch.library.infer_schema(real, mutates_args=(), op_name=real.__name__))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright_vllm::{name}", fake, lib=_library)
    return getattr(torch.ops.tilewright_vllm, name).default


def input_block(weight_block: Sequence[int], static_scale: object) -> Block:
    return (1, weight_block[1]) if static_scale is None else WHOLE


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
    weight, options = data, {} if residual is None else {"epilogue": add, "aux": (residual,)}
    if scale is not None:
        weight = joined(data, scale, zero, format, (block[0], block[1]), shuffled, dtype)
    input_dtype, x_block = None, input_block(block, static_scale)
    if x.dtype == torch.float8_e4m3fn:
        x_scale = x_scale if static_scale is None else static_scale
        x = joined(x, x_scale, None, "fp8", x_block, False, dtype)  # type: ignore[arg-type]
    elif static_scale is not None:
        x = quantize(x, "fp8", block=x_block, scale=static_scale)
    elif fp8_input:
        input_dtype = "fp8"
    with within(static_weights=True):
        return gemm.linear(x, weight, bias, gate=gate, input_dtype=input_dtype, **options)  # type: ignore[arg-type]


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
    block = (fp8_block[0], fp8_block[1]) if fp8_block else None
    made: Any = rms_norm(x[:, None], weight, eps, fp8_block=block, scale=static_scale, **adding)
    scales = made.scale if block and static_scale is None else x.new_empty(0, dtype=torch.float32)
    return made.qdata if block else made.view(x.shape), scales, total


def _norm_like(
    x: Tensor, addend: Any, weight: Any, eps: float, fp8_block: Any, static_scale: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shape: Any = (0,)
    if fp8_block and static_scale is None:
        shape = (x.shape[0], 1 if fp8_block[1] == -1 else -(-x.shape[1] // fp8_block[1]))
    return (
        x.new_empty(x.shape, dtype=torch.float8_e4m3fn if fp8_block else x.dtype),
        x.new_empty(shape, dtype=torch.float32),
        x.new_empty(0 if addend is None else x.shape),
    )


def gate(x: Tensor, activation: str) -> Tensor:
    """Marks a gate for `fusion`, which moves it into the product that makes `x`."""
    gates, ups = x.chunk(2, -1)
    return (ACTIVATIONS[activation](gates) * ups).contiguous()


LINEAR, NORM, GATE = _define(linear, _linear_like), _define(norm, _norm_like), _define(gate, gate)
