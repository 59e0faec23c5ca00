"""Launches the list of items, and the Hopper kernel for dQ and then for dK and dV."""

from typing import Any

import torch
import triton.language as tl

from tilewright.core.layouts import Layout
from tilewright.device.arguments import INTEGERS
from tilewright.ops.attention.backward.hopper.items import Facts
from tilewright.ops.attention.backward.hopper.kernel import tilewright_hopper_attention_backward
from tilewright.ops.attention.backward.launch.portable import stand_ins_of
from tilewright.ops.attention.backward.plan import hopper as plan
from tilewright.ops.attention.backward.plan.hopper import TILING, Config, Item
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.backward.portable.items import (
    LISTED,
    Queue,
    tilewright_attention_items,
)
from tilewright.ops.attention.launch.portable import call_of, pointers_of
from tilewright.ops.attention.launch.ringed import RingedKernel
from tilewright.ops.attention.plan.hopper.configs import SLAB
from tilewright.ops.attention.plan.problem import Problem, Tensors
from tilewright.planning.matrix import cdiv
from tilewright.planning.targets import Target
from tilewright.runtime.memory import scratch
from tilewright.runtime.triton.compiler import Pointer, TensorMap
from tilewright.runtime.triton.program import Program, addresses
from tilewright.runtime.triton.tensor_maps import Geometry, tensor_maps

QUEUE = Queue(INTEGERS, INTEGERS)
REGISTERS = 168  # of each thread at launch
# Of Q, dO, the result, K and V: what each launch streams, and then what it holds.
READ = {False: (3, 4, 0, 1, 2), True: (0, 1, 3, 4)}


def _geometry(x: Layout) -> Geometry:
    """As `hopper/loader.py` describes it. Packed tokens are a batch of one."""
    batch, tokens, heads, size = (1, *x.shape)[-4:]
    steps = zip((batch, tokens, heads), (0, *x.strides)[-4:-1], strict=True)
    of_batch, of_token, of_head = (step if count > 1 else SLAB for count, step in steps)
    sizes, box = (batch, heads, tokens, TILING.block, size), (1, 1, 1, TILING.block, SLAB)
    return Geometry(sizes, (of_batch, of_head, of_token, of_token, 1), (box,))


class Summing(RingedKernel):
    """One launch of the Hopper kernel."""

    def __init__(
        self,
        problem: Problem,
        cfg: Config,
        items: int,
        layouts: Gradients,
        target: Target,
        gpu: int | None,
    ) -> None:
        gradient, reach = layouts.k if cfg.of_keys else layouts.q, problem.options.reach
        sizes = (items, *gradient.shape[-3:-1], *layouts.q.shape[-3:-1])
        scale, self.read = float(problem.softmax_scale), READ[cfg.of_keys]
        facts = Facts._make((*sizes, scale, *(reach[::-1] if cfg.of_keys else reach)))
        lse = Pointer(torch.float32, aligned=False)
        super().__init__(
            tilewright_hopper_attention_backward,
            ((TensorMap(),) * len(self.read), lse, stand_ins_of(layouts), QUEUE),
            (facts, tl.constexpr(cfg)),
            min(items, target.sms),
            (TILING.warps + 4, 1, cfg.number_ring.end),
            target,
            gpu,
            num_warps=TILING.warps,
            maxnreg=REGISTERS,
        )

    def __call__(self, maps: list[Any], arguments: tuple[Any, ...], stream: int) -> None:
        self.loaded((tuple([maps[i] for i in self.read]), *arguments), stream)


class HopperKernels:
    def __init__(
        self,
        problem: Problem,
        read: tuple[Layout, ...],
        layouts: Gradients,
        target: Target,
        gpu: int | None,
    ) -> None:
        """`read` are as in `READ`."""
        views = Tensors(starts=problem.views.starts, key_starts=problem.views.key_starts)
        key_heads = layouts.k.shape[-2]
        splits = key_heads // problem.kv_heads
        orders = plan.orders_of(problem, splits, target)
        counts = [order.tiles * order.lanes for order in orders]
        self.sums = [
            Summing(problem, cfg, count, layouts, target, gpu)
            for cfg, count in zip(plan.configs_of(problem, splits), counts, strict=True)
        ]
        stand_ins = (pointers_of(views), stand_ins_of(layouts), (QUEUE, QUEUE))
        kept = (call_of(problem, views, target), orders, key_heads)
        grid = max(cdiv(max(counts), LISTED.value), target.sms * problem.packed)
        self.list = Program(tilewright_attention_items, stand_ins, kept, grid, target, gpu)
        self.words = [*(count * len(Item._fields) for count in counts), 4, 4]
        self.geometries, self.gpu = [_geometry(x) for x in read], gpu

    def __call__(self, t: Tensors, grads: Gradients, stream: int) -> None:
        room = scratch(sum(self.words), self.gpu)
        of_queries, of_keys, *tickets = room.view(torch.int32).split(self.words)
        queues = (Queue(of_queries, tickets[0]), Queue(of_keys, tickets[1]))
        self.list((Tensors(starts=t.starts, key_starts=t.key_starts), grads, queues), stream)
        self.add_up(t, grads, queues, stream)

    def add_up(self, t: Tensors, grads: Gradients, queues: tuple[Queue, ...], stream: int) -> None:
        read = zip((t.q, grads.out, t.out, t.k_cache, t.v_cache), self.geometries, strict=True)
        maps = [tensor_maps(x.data_ptr(), geometry)[0] for x, geometry in read]
        for summing, queue in zip(self.sums, queues, strict=True):
            summing(maps, addresses((t.lse, grads, queue)), stream)
