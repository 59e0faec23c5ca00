"""A plain `linear` with `input_dtype`. Two launches leave the host little time for all else."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.formats.numbers import INPUT_FORMATS
from tilewright.formats.quantized import Quantized
from tilewright.ops.checks import Request
from tilewright.ops.layouts import bare_key
from tilewright.ops.modes import mode
from tilewright.ops.operands import keys_of
from tilewright.ops.prepared import prepare
from tilewright.ops.recipes import Recipe
from tilewright.pointwise.expression import Epilogue
from tilewright.runtime.launcher import StalePlanError

PLAIN = (Tensor, torch.nn.Parameter)
HALVES = (torch.bfloat16, torch.float16)
RECIPES = {
    name: [Recipe(True, Epilogue(bias), input_dtype=name) for bias in (False, True)]
    for name in INPUT_FORMATS
}


def _plain(t: Any) -> bool:
    return type(t) in PLAIN and t.layout is torch.strided and t.dtype in HALVES


def quantizing_linear(x: Tensor, weight: Any, bias: Any, input_dtype: Any) -> Tensor | None:
    """None, with nothing written, if there is anything to refuse, convert or track."""
    if mode.invariant or mode.resting or forward_ad._current_level >= 0:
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
    request = Request(
        recipes[biased], of_x, of_weight, (None, coded), of_bias, (), None, False, None
    )
    try:
        return prepare(request)(x, weight, bias, (), None, (), None, None)
    except StalePlanError:
        return None
