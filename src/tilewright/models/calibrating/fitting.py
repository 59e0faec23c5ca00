"""Quantizes one layer by what its inputs were: GPTQ for its weights, and static scales."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS
from tilewright.models.calibrating.observers import Moments, Routed
from tilewright.models.calibration import Inputs, set_expert_scales, set_inputs
from tilewright.models.weights import Job, Recipe, Weights
from tilewright.nn import MoE
from tilewright.ops.gemm.api import linear
from tilewright.ops.quantize.api import gptq

# Of an input's largest element over its mean size. Past it, one int8 scale for all tokens would
# leave the usual element less than two steps.
WIDEST_INT8_RANGE = 64
LEAST_ROWS = 2  # for each column of an expert. Other experts' tokens make up the number.
MOST_ELEMENTS = 2**26  # in the weights and Hessians of the experts that are rounded together


class Range(NamedTuple):
    largest: float
    typical: float

    @staticmethod
    def of(seen: Moments) -> "Range":
        return Range(float(seen.largest), seen.typical)


def _static_scale(ranges: Sequence[Range], recipe: Recipe, format: str | None) -> float | None:
    """None where each call does better to find its own. Weights in groups have inputs in groups."""
    if format is None or not recipe.static_inputs or recipe.block[1] != -1:
        return None
    largest, typical = max(x.largest for x in ranges), sum(x.typical for x in ranges) / len(ranges)
    if not largest or (format == "int8" and largest > WIDEST_INT8_RANGE * typical):
        return None
    return float(torch.tensor(largest / FORMATS[format].largest, dtype=torch.float32))


def _rounded(path: str, weight: Tensor, seen: Sequence[Moments], recipe: Recipe) -> Tensor:
    """`weight` is `[B, N, K]`."""
    hessian = torch.stack([one.hessian for one in seen]).to(weight.device)
    if not weight.isfinite().all():
        raise ValueError(f"the weights of {path} hold NaN or infinity: want finite ones")
    if not hessian.isfinite().all():
        came = f"on the calibration data, the inputs of {path} hold NaN or infinity"
        raise ValueError(f"{came}: want finite ones, which float16 models may give in bfloat16")
    tokens = hessian.new_tensor([one.tokens for one in seen])
    how = (FORMATS[recipe.format], recipe.block, recipe.symmetric, recipe.global_scale)
    return gptq(weight, hessian, tokens, *how)


def fit_linear(path: str, job: Job, seen: Moments, activations: str | None) -> None:
    weights, recipe = job
    weights.put("weight", _rounded(path, weights.first[None], [seen], recipe)[0])
    scale = _static_scale([Range.of(seen)], recipe, activations)
    set_inputs(weights.layer, Inputs(activations, scale))


def _rows_for(expert: int, ids: Tensor, least: int) -> Tensor:
    """Its own, and then others from all over the data."""
    chosen = (ids == expert).any(1)
    own, others = chosen.nonzero()[:, 0], (~chosen).nonzero()[:, 0]
    missing = min(max(least - len(own), 0), len(others))
    spaced = torch.arange(missing, device=ids.device) * len(others) // max(missing, 1)
    return torch.cat([own, others[spaced]])


def _hidden(weights: Weights, expert: int, first: Tensor, rows: Tensor) -> Tensor:
    """What an expert's second matrix meets."""
    layer: Any = weights.layer
    if isinstance(layer, MoE):
        return linear(rows, first, gate=layer.activation)
    biases = getattr(layer, f"{weights.names[0]}_bias", None)
    sums = linear(rows, first, None if biases is None else biases[expert])
    if hasattr(layer, "has_gate"):
        return (layer._apply_gate if layer.has_gate else layer.act_fn)(sums)
    gate, up = sums.chunk(2, -1)
    return layer.act_fn(gate) * up


def fit_experts(path: str, job: Job, seen: Routed, activations: str | None) -> None:
    weights, recipe = job
    rows, ids = torch.cat(seen.rows), torch.cat(seen.ids)
    seen.rows.clear()
    stacks = [weights.along_k(name) for name in weights.names]
    least = LEAST_ROWS * max(stack.shape[2] for stack in stacks)
    most = max(MOST_ELEMENTS // max(x.shape[2] * sum(x.shape[1:]) for x in stacks), 1)
    made: list[list[Tensor]] = [[] for _ in stacks]
    ranges: list[list[Range]] = [[] for _ in stacks]
    for start in range(0, len(stacks[0]), most):
        experts = range(len(stacks[0]))[start : start + most]
        for which, stack in enumerate(stacks):
            moments = []
            for expert in experts:
                x = rows[_rows_for(expert, ids, least)]
                x = _hidden(weights, expert, made[0][-1][expert - start], x) if which else x
                moments.append(Moments(stack).add(x))
            ranges[which] += map(Range.of, moments)
            made[which].append(_rounded(path, stack[start : start + most], moments, recipe))
    scales = [_static_scale(one, recipe, activations) for one in ranges]
    weights.layer.input_dtype = activations
    for name, pieces, scale in zip(weights.names, made, scales, strict=True):
        weights.put(name, torch.cat(pieces))
        if scale and all(scales):  # A checkpoint has them for both products or for neither.
            set_expert_scales(weights.layer, name, [[scale]])
