"""Compiles attention's backward kernels with no GPU, as `offline.py` does for products."""

from typing import NamedTuple

import torch
from offline import dump_of

import tilewright as tw
from tilewright.core.layouts import bare_key
from tilewright.core.modes import Modes, Planning
from tilewright.core.op import op_of
from tilewright.ops.attention.backward.op import Backward
from tilewright.planning.targets import TARGETS


class Shape(NamedTuple):
    batch: int = 4
    tokens: int = 4096
    heads: tuple = (32, 8)
    sizes: tuple = (128, 128)
    dtype: torch.dtype = torch.bfloat16
    everything: bool = False  # packed tokens, and every option that adds code


def backward_of(shape, target):
    def empty(*sides, dtype=shape.dtype):
        return torch.empty(sides, dtype=dtype, device="meta")

    (heads, kv_heads), (size, value_size), options = shape.heads, shape.sizes, {}
    outer = (shape.batch * shape.tokens,) if shape.everything else shape[:2]
    q, k = empty(*outer, heads, size), empty(*outer, kv_heads, size)
    v, dout = empty(*outer, kv_heads, value_size), empty(*outer, heads, value_size)
    dlse = None
    if shape.everything:
        starts = empty(shape.batch + 1, dtype=torch.int64)
        options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "softcap": 30.0}
        options |= {"sinks": empty(heads), "alibi_slopes": empty(heads)}
        dlse = bare_key(empty(heads, *outer, dtype=torch.float32))
    card = TARGETS[target]
    options |= {"causal": True, "return_softmax_lse": True}
    keys, options, _ = op_of(tw.attention, q, k, v, **options, target=card)._key
    return Backward(Modes(planning=Planning(card)), keys, options, bare_key(dout), dlse)


def compile_backward(shape, target):
    """For each portable kernel its tiling, its shared memory and its machine code."""
    op = backward_of(shape, target)
    op.on_hopper = False
    op.compile()
    compiled = [(kernel.tiling, kernel.program.compiled) for kernel in op.kernels]
    return [
        (tiling, one.metadata.shared, one.asm.get("amdgcn") or dump_of(one, "-res-usage", "-sass"))
        for tiling, one in compiled
    ]


def compile_hopper(shape):
    """The machine code for dQ, and that for dK and dV."""
    op = backward_of(shape, "h100")
    op.compile()
    return [dump_of(one.compiled, "-res-usage", "-sass") for one in op.kernels[0].sums]
