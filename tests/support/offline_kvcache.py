"""Compiles the kernels of a call on a KV cache with no GPU, as `offline.py` does for products."""

import re
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import torch
from offline import CARDS, dump_of

import tilewright as tw
from tilewright.core.op import op_of
from tilewright.ops.attention.plan.hopper import work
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
    value_size: int = 0  # if the values are the keys' first channels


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
    given = {"q": empty(*outer, heads, size), "k_cache": cache, "causal": True}
    given["v_cache"] = cache if shape.value_size else torch.empty_like(cache)
    given |= dict.fromkeys("kv", empty(*outer, kv_heads, size))
    if shape.value_size:
        given |= {name: given[name][..., : shape.value_size] for name in ("v", "v_cache")}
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
        given["mask"] = empty(queries, queries, dtype=torch.bool)
    if shape.cache_dtype:
        given |= dict.fromkeys(("k_scale", "v_scale"), empty(kv_heads))
    return given


def _compiled_op(function, shape, target, veto="only the portable kernels are wanted"):
    op = op_of(function, **arguments_of(shape), target=replace(TARGETS[target], hopper_veto=veto))
    op.compile()
    return op


def compile_hopper(shape):
    """The Hopper kernel's machine code."""
    from tilewright.ops.attention.launch.hopper import Attending

    target = TARGETS["h100"]
    problem = op_of(tw.attention_with_kvcache, **arguments_of(shape), target=target).problem
    assert work.can_run(problem, target)
    kernel = Attending(problem.turned, work.persistent(problem, target), target, None)
    return dump_of(kernel.compiled, "-res-usage", "-sass") + kernel.compiled.asm["ptx"]


def compile_family(shape):
    """The names of all the kernels of a call that the Hopper family takes."""
    op = _compiled_op(tw.attention_with_kvcache, shape._replace(paged=False), "h100", veto="")
    hopper = op.kernels[-1]
    return [one.compiled.name for one in (hopper.schedule, hopper.attend, hopper.combine) if one]


def compile_merge(target):
    outs = torch.empty(2, 64, 1, 32, 128, dtype=torch.bfloat16, device="meta")
    op = op_of(tw.merge_attention, outs, outs[..., 0].mT.float(), target=TARGETS[target])
    op.compile()
    return dump_of(op.program.compiled, "-sass")


def compile_call(op, shape, target):
    """All its portable kernels are compiled, and the last is described."""
    op = _compiled_op(op, shape, target)
    kernel, plan = op.kernels[-1], op.plan
    compiled = kernel.program.compiled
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


def count_kernels(veto):
    """How many kernels one layer asks for over many sizes, with a stand-in for the compiler."""
    from tilewright.runtime.triton import compiler

    with mock.patch.dict(compiler._compiled, clear=True), mock.patch("triton.compile") as stub:
        stub.return_value.metadata.shared = 0
        for batch in (1, 2, 7, 16, 33, 200):
            for queries in (1, 300, 1024):
                for keys in (1024, 1040, 8000):
                    _compiled_op(
                        tw.attention_with_kvcache, Shape(batch, queries, keys), "h100", veto
                    )
        return stub.call_count
