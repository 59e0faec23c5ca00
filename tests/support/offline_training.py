"""Compiles whole training steps with no GPU: they run on meta tensors, and launch nothing."""

import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from offline import dump_of

import tilewright as tw
from tilewright.core.op import Op
from tilewright.ops.gemm.launch.launcher import Launcher
from tilewright.ops.grouped.products import weight_gradient
from tilewright.ops.grouped.reference import Rows
from tilewright.ops.route.api import _real_gradient
from tilewright.planning.targets import TARGETS
from tilewright.runtime.triton.program import Program


class Kernel(NamedTuple):
    name: str
    smem_bytes: int
    registers: int
    spilled_bytes: int
    code: str
    functions: int = 0  # pointwise ones


def described(compiled):
    name, smem_bytes = compiled.name.removeprefix("tilewright_"), compiled.metadata.shared
    if "amdgcn" in compiled.asm:
        return Kernel(name, smem_bytes, 0, 0, compiled.asm["amdgcn"])
    dump = dump_of(compiled, "-res-usage", "-sass")
    sizes = map(int, re.search(r"REG:(\d+) STACK:(\d+)", dump).groups())
    functions = re.findall(r"tt\.func .*functions\.epilogue", compiled.asm["source"])
    return Kernel(name, smem_bytes, *sizes, dump, len(functions))


@contextmanager
def launches_on(target):
    """Gives a list, which at the end has each launch's `Kernel`."""
    log = []
    for op in Op.__subclasses__():
        op.of.cache_clear()
    with (
        mock.patch("tilewright.core.op.target_of", lambda device: TARGETS[target]),
        mock.patch.object(Program, "__call__", lambda self, *_: log.append(self.compiled)),
        mock.patch.object(Launcher, "__call__", lambda self, *_: log.append(self.kernel.compiled)),
    ):
        yield log
    kernels = {compiled: described(compiled) for compiled in set(log)}
    log[:] = map(kernels.get, log)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


def int4(experts, rows, cols):
    codes = meta(experts, rows, cols // 2, dtype=torch.uint8)
    scales = meta(experts, rows, cols // 64).detach()
    return tw.prepack(tw.Quantized(codes, scales, block=(1, 64), format="int4"))


def experts_step(target, sizes, stack=meta, biased=False, dtype=torch.bfloat16, **options):
    tokens, experts, top_k, hidden, inner = sizes
    stacks = [stack(experts, *shape).to(dtype) for shape in ((2 * inner, hidden), (hidden, inner))]
    if biased:
        options |= {"gate_up_bias": meta(experts, 2 * inner), "down_bias": meta(experts, hidden)}
    with launches_on(target) as log:
        routing = meta(tokens, top_k), meta(tokens, top_k, dtype=torch.int32)
        y = tw.fused_moe(meta(tokens, hidden, dtype=dtype), *stacks, *routing, **options)
        y.backward(torch.empty_like(y))
    return log


def gathered_gradient(target):
    tokens, ends = (meta(size, dtype=torch.int32) for size in (8192, 128))
    with launches_on(target) as log, torch.no_grad():
        weight_gradient(
            Rows(meta(8192, 1536)), Rows(meta(1024, 2048), tokens), ends, torch.bfloat16
        )
    return log[0]


def route_gradient(target, experts, top_k, sigmoid):
    with launches_on(target) as log:
        ids = meta(100, top_k, dtype=torch.int32)
        _real_gradient(meta(100, experts), ids, ids.float(), 1.0, sigmoid, sigmoid)
    return log[0]
