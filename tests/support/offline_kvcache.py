"""Compiles the kernels of a call on a KV cache with no GPU, as `offline.py` does for products."""

import re
from typing import NamedTuple
from unittest import mock

import torch
from offline import CARDS, dump_of

import tilewright as tw
from tilewright.core.op import op_of
from tilewright.planning.targets import TARGETS


class Shape(NamedTuple):
    batch: int = 16
    queries: int = 1
    keys: int = 4096
    heads: tuple = (32, 8)
    size: int = 128
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    paged: bool = True  # and rotated
    everything: bool = False  # packed tokens, and every option that adds code


class Compiled(NamedTuple):
    plan: str
    smem_bytes: int
    planned_smem_bytes: int
    buffers: list  # of each tile that is loaded ahead
    planned_buffers: int
    code: str


def arguments_of(shape):
    def empty(*sides, dtype=shape.dtype):
        return torch.empty(sides, dtype=dtype, device="meta")

    batch, queries, keys, (heads, kv_heads), size = shape[:5]
    outer = (batch * queries,) if shape.everything else (batch, queries)
    rows = (batch * keys // 16, 16) if shape.paged else (batch, keys)
    cache = empty(*rows, kv_heads, size, dtype=shape.cache_dtype or shape.dtype)
    given = {"q": empty(*outer, heads, size), "k_cache": cache, "v_cache": cache, "causal": True}
    given |= dict.fromkeys("kv", empty(*outer, kv_heads, size))
    if shape.paged:
        given |= dict.fromkeys(("rotary_cos", "rotary_sin"), empty(keys, size // 2))
        given["block_table"] = empty(batch, keys // 16, dtype=torch.int32)
    given |= {
        "rotary_interleaved": shape.everything,
        "cache_seqlens": empty(batch, dtype=torch.int32),
    }
    if shape.everything:
        given |= {"cu_seqlens_q": empty(batch + 1, dtype=torch.int64), "max_seqlen_q": queries}
        given |= {"sinks": empty(heads), "alibi_slopes": empty(heads), "softcap": 30.0}
        given |= {"cache_leftpad": given["cache_seqlens"], "return_softmax_lse": True}
    if shape.cache_dtype:
        given |= dict.fromkeys(("k_scale", "v_scale"), empty(kv_heads))
    return given


def _kernels(function, shape, target):
    op = op_of(function, **arguments_of(shape), target=TARGETS[target])
    op.compile()
    return op.kernels


def compile_call(op, shape, target):
    """All its kernels are compiled, and the last is described."""
    kernel = _kernels(op, shape, target)[-1]
    compiled, plan = kernel.program.compiled, tw.plan(op, **arguments_of(shape), target=target)
    code = compiled.asm.get("amdgcn") or dump_of(compiled, "-res-usage", "-sass")
    rings = re.findall(r"local_alloc.*memdesc<(\d+)x\d+x\d+x", compiled.asm["ttgir"])
    planned = getattr(kernel.launch.tiling, "buffers", 0)
    sizes = (compiled.metadata.shared, plan.smem_bytes)
    return Compiled(plan.name, *sizes, list(map(int, rings)), planned, code)


def prompt_smem_bytes(card, size):
    """What the kernel takes, and what the card has."""
    with mock.patch.dict(TARGETS, CARDS):
        compiled = compile_call(tw.attention_with_kvcache, Shape(queries=512, size=size), card)
    return compiled.smem_bytes, CARDS[card].smem_bytes


def count_kernels():
    """How many kernels one layer asks for over many sizes, with a stand-in for the compiler."""
    from tilewright.runtime.triton import compiler

    with mock.patch.dict(compiler._compiled, clear=True), mock.patch("triton.compile") as stub:
        for batch in (1, 2, 7, 16, 33, 200):
            for queries in (1, 300, 1024):
                for keys in (1024, 1040, 8000):
                    _kernels(tw.attention_with_kvcache, Shape(batch, queries, keys), "h100")
        return stub.call_count
