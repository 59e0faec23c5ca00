"""Compiles the quantizing kernel with no GPU, as `offline` does the others."""

import torch
from offline import compile_launch, compiled_op, dump_of

import tilewright as tw
from tilewright.planning.targets import TARGETS


def compile_search(target, format, block, symmetric):
    """The machine code, where the card is NVIDIA's."""
    t = torch.ones(2, 200, 256, dtype=torch.bfloat16)
    options = {"block": block, "symmetric": symmetric, "search": True, "target": TARGETS[target]}
    compiled = compiled_op(tw.quantize, t, format, **options).kernel.program.compiled
    return compiled.asm.get("amdgcn") or dump_of(compiled, "-res-usage") + compiled.asm["ptx"]


def compile_nvfp4_products(target):
    """With global scales by row, by K as in a gradient, and by expert. And int4's gradient."""
    x, ids = torch.ones(200, 256, dtype=torch.bfloat16), torch.zeros(200, 2).int()
    weight = tw.prepack(torch.cat([tw.quantize(x[:128], "nvfp4", block=(1, 16))] * 2))
    large = x.new_empty(4096, 4096, device="meta")
    joined = torch.cat([tw.quantize(large[:2048], "nvfp4", block=(1, 16))] * 2)
    integers = tw.quantize(large, "int4", block=(1, 128), symmetric=False)
    plans = [tw.plan(tw.gemm, large, b, target=target) for b in (joined.T, joined, integers)]
    stacks = weight.expand(4, -1, -1), weight[:, :128].expand(4, -1, -1)
    op = compiled_op(tw.fused_moe, x, *stacks, ids.float(), ids, target=TARGETS[target])
    launches = [plan.work._launch for plan in plans] + [launch for launch, _ in op.layer.chosen]
    return [*map(compile_launch, launches)]
