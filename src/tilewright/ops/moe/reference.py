"""Experts in plain PyTorch, with the kernels' meaning and their roundings."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.core.operands import unpermuted
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.reference import gemm
from tilewright.ops.moe.checks import MoeKey, Tensors
from tilewright.pointwise.expression import Epilogue


def halves(t: Tensor, interleaved: bool, num_accs: int) -> Sequence[Tensor]:
    """The gate's columns and the up's, or without a gate, all."""
    return (t[:, ::2], t[:, 1::2]) if interleaved else t.chunk(num_accs, 1)


def _linear(x: Tensor, weight: Tensor, biases: Tensor | None, e: int) -> Tensor:
    out = torch.empty(len(x), len(weight), dtype=torch.float32, device=x.device)
    gemm(x, weight.mT, out, Epilogue(biases is not None), [] if biases is None else [biases[e]], ())
    return out


def local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    if expert_map is None:
        return ids
    known = (ids >= 0) & (ids < len(expert_map))
    return torch.cat([expert_map, expert_map.new_full((1,), -1)])[ids.where(known, -1)]


def experts(
    t: Tensors,
    key: MoeKey,
    numbers: Sequence[float],
    rounded: Callable[[int, Tensor], Tensor],
    dtype: torch.dtype,
) -> Tensor:
    """`rounded` makes the input of GEMM 0 or 1, and `dtype` is that of their results."""
    ids = local_ids(t.topk_ids, t.expert_map)
    total = t.x.new_zeros(t.x.shape, dtype=torch.float32)
    for e in ids[(ids >= 0) & (ids < len(t.down))].unique().tolist():
        tokens, slots = (ids == e).nonzero(as_tuple=True)
        weights = t.topk_weights[tokens, slots, None].float()
        rows = t.x[tokens].float() * (1 if t.input_smooth is None else t.input_smooth[e])
        rows = rounded(0, rows * weights if key.weight_on_input else rows)
        sums = _linear(rows, t.gate_up[e], t.gate_up_bias, e)
        accs = halves(sums, key.interleaved, key.epilogue.num_accs)
        smooth = [] if t.hidden_smooth is None else [t.hidden_smooth[e]]
        hidden = key.epilogue._replace(bias=False).evaluate(accs, smooth, numbers).to(dtype)
        down = t.down[e]
        if isinstance(down, Quantized) and down.perm is not None:
            hidden, down = hidden[:, down.perm], unpermuted(down)
        y = _linear(rounded(1, hidden), down, t.down_bias, e)
        y = y if key.weight_on_input else y * weights
        total.index_add_(0, tokens, y.to(dtype).float())
    return total.to(dtype if t.out is None else t.out.dtype)
