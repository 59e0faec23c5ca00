"""A plain `linear` with `input_dtype`. Two launches leave the host little time for all else."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.core.layouts import bare_key
from tilewright.core.modes import mode
from tilewright.core.operands import keys_of
from tilewright.formats.numbers import INPUT_FORMATS
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.checks import Request
from tilewright.ops.gemm.launch.launcher import StalePlanError
from tilewright.ops.gemm.op import Prepared, prepare
from tilewright.ops.gemm.options import Recipe
from tilewright.planning.matrix import LINE_BYTES, round_up
from tilewright.pointwise.expression import Epilogue
from tilewright.runtime import memory
from tilewright.runtime.streams import on_stream

PLAIN = (Tensor, torch.nn.Parameter)
HALVES = (torch.bfloat16, torch.float16)
RECIPES = {
    name: [Recipe(True, Epilogue(bias), input_dtype=name) for bias in (False, True)]
    for name in INPUT_FORMATS
}


def _shortcut(call: Prepared, sample: Tensor) -> Callable[..., Tensor]:
    """Where nothing is copied, the codes, their scales and any workspace need no tensor."""
    step, (shape, strides, dtype, device, _) = call.quantizing, call.out
    assert step is not None
    idle = call.empty or step.idle
    if device.type != "cuda" or idle or call.copies or step.plain_kernel(sample).copies:
        return lambda x, weight, bias: call(x, weight, bias, (), None, (), None, None)
    quantize, launcher = step.plain_kernel(sample).program.launch, call.launcher
    scales_at, (take, free) = round_up(step.data.span_bytes, LINE_BYTES), memory.bare_allocator()
    workspace_at = round_up(scales_at + step.scale.span_bytes, LINE_BYTES)
    nbytes, shape = workspace_at + launcher.workspace_bytes, tuple(shape)

    def launch(x: Tensor, weight: Quantized, bias: Tensor | None, stream: int) -> Tensor:
        out, (data, scale, zero) = memory.empty_on_gpu(shape, strides, dtype), weight.memo[1]
        aux, codes = () if bias is None else (bias.data_ptr(),), take(nbytes, stream)
        try:
            quantize((x.data_ptr(), codes, codes + scales_at, None, None, None), stream)
            addresses = (codes, data, out.data_ptr(), *aux, codes + scales_at, None, scale, zero)
            launcher(addresses, (), codes + workspace_at, stream)
        finally:
            free(codes)
        return out

    return partial(on_stream, device.index, launch)


def _plain(t: Any) -> bool:
    return type(t) in PLAIN and t.layout is torch.strided and t.dtype in HALVES


def quantizing_linear(x: Tensor, weight: Any, bias: Any, input_dtype: Any) -> Tensor | None:
    """None, with nothing written, if there is anything to refuse, convert or track."""
    if mode.invariant or forward_ad._current_level >= 0:
        return None
    if type(weight) is not Quantized or weight.parts.perm is not None:
        return None
    biased = bias is not None
    if not _plain(x) or (biased and not _plain(bias)) or type(input_dtype) is not str:
        return None
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (biased and bias.requires_grad)
    ):
        return None
    recipes, of_x, (of_weight, coded) = RECIPES.get(input_dtype), bare_key(x), keys_of("", weight)
    if recipes is None or len(of_x[0]) < 2 or of_weight[2] not in HALVES:
        return None
    of_bias = bare_key(bias) if biased else None
    fields = (recipes[biased], of_x, of_weight, (None, coded), of_bias, (), None, False, None)
    call = prepare(tuple.__new__(Request, fields))  # twice as quick as `Request(*fields)`
    try:
        if call.shortcut is None:
            call.shortcut = _shortcut(call, x)
        return call.shortcut(x, weight, bias)
    except StalePlanError:
        return None
