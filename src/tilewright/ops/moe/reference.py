"""Experts in plain PyTorch, with the kernels' meaning and their roundings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.core.operands import unpermuted
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.reference import gemm
from tilewright.ops.moe.checks import MoeKey, Tensors
from tilewright.pointwise.expression import Epilogue


def _local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return torch.cat([expert_map, expert_map.new_full((1,), -1)])[ids.where(known, -1)]


def experts(
    t: Tensors, key: MoeKey, numbers: Sequence[float], rounded: Callable[[int, Tensor], Tensor]
) -> Tensor:
    """`rounded` makes the input of GEMM 0 or 1."""
    ids = _local_ids(t.topk_ids, t.expert_map)
    total = t.x.new_zeros(t.x.shape, dtype=torch.float32)
    for e in ids[(ids >= 0) & (ids < len(t.down))].unique().tolist():
        tokens, slots = (ids == e).nonzero(as_tuple=True)
        weights = t.topk_weights[tokens, slots, None].float()
        rows = t.x[tokens].float() * (1 if t.input_smooth is None else t.input_smooth[e])
        rows = rounded(0, rows * weights if key.weight_on_input else rows)
        sums = total.new_empty(len(tokens), t.gate_up.shape[1])
        bias = [] if t.gate_up_bias is None else [t.gate_up_bias[e]]
        gemm(rows, t.gate_up[e].mT, sums, Epilogue(bool(bias)), bias, ())
        halves = (
            (sums[:, ::2], sums[:, 1::2])
            if key.interleaved
            else sums.chunk(key.epilogue.num_accs, 1)
        )
        smooth = [] if t.hidden_smooth is None else [t.hidden_smooth[e]]
        hidden = key.epilogue._replace(bias=False).evaluate(halves, smooth, numbers).to(t.x.dtype)
        down = t.down[e]
        if isinstance(down, Quantized) and down.perm is not None:
            hidden, down = hidden[:, down.perm], unpermuted(down)
        y, bias = (
            total.new_empty(len(tokens), len(down)),
            [] if t.down_bias is None else [t.down_bias[e]],
        )
        gemm(rounded(1, hidden), down.mT, y, Epilogue(bool(bias)), bias, ())
        total.index_add_(
            0, tokens, (y if key.weight_on_input else y * weights).to(t.x.dtype).float()
        )
    return total.to((t.x if t.out is None else t.out).dtype)
