"""Experts one at a time on `linear`, for the modules that train. It waits for the device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.gemm.api import linear
from tilewright.ops.moe.checks import Options, Tensors
from tilewright.ops.moe.reference import halves
from tilewright.pointwise.activations import trace_hidden


def needs_gradient(tensors: Tensors) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _each(t: Tensor | None, experts: int) -> Any:
    """Indexing would make a gradient as large as all experts for each one of them."""
    return [None] * experts if t is None else t.unbind() if t.requires_grad else t


@torch._disable_dynamo
def run(t: Tensors, options: Options) -> Tensor:
    """As `api.run`, without smoothing, a map, an `out` or `weight_on_input`."""
    (tokens, top_k), (experts, hidden, _) = t.topk_ids.shape, t.down.shape
    ids = t.topk_ids.flatten()
    ids = ids.where((ids >= 0) & (ids < experts), experts)
    *counts, dropped = ids.bincount(minlength=experts + 1).tolist()
    pairs = ids.argsort(stable=True)[: len(ids) - dropped]
    first, first_bias, second, second_bias = (
        _each(x, experts) for x in (t.gate_up, t.gate_up_bias, t.down, t.down_bias)
    )
    epilogue, numbers = trace_hidden(options.activation, options.gated, False)
    results: list[Tensor] = []
    gemm = partial(linear, input_dtype=options.input_dtype)
    for e, rows in enumerate(t.x[pairs // top_k].split(counts)):
        if results and not len(rows):  # The first always runs, so that the result has a gradient.
            continue
        sums = gemm(rows, first[e], first_bias[e], input_scale=options.input_scale)
        accs = halves(sums, options.interleaved, epilogue.num_accs)
        rows = epilogue.evaluate(accs, (), numbers).to(sums.dtype)
        results.append(gemm(rows, second[e], second_bias[e], input_scale=options.hidden_scale))
    weighted = torch.cat(results) * t.topk_weights.flatten()[pairs, None].float()
    by_token = weighted.new_zeros(len(ids), hidden).index_copy(0, pairs, weighted)
    return by_token.view(tokens, top_k, hidden).sum(1).to(results[0].dtype)
