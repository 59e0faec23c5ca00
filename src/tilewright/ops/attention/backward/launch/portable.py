"""Launches the portable kernels of the backward pass."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import triton.language as tl

from tilewright.core.layouts import Layout
from tilewright.ops.attention.backward.plan import tilings as plan
from tilewright.ops.attention.backward.plan.tilings import Gradients, Order, Tiling
from tilewright.ops.attention.backward.portable.keys import tilewright_attention_dkv
from tilewright.ops.attention.backward.portable.queries import tilewright_attention_dq
from tilewright.ops.attention.launch.portable import call_of, pointers_of
from tilewright.ops.attention.plan.problem import Problem, Tensors, width_of
from tilewright.ops.attention.portable.arguments import Call, Head
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

STREAMED = ("q", "k_cache", "v_cache", "out")


def _compiled_in(strides: tuple[Any, ...]) -> tuple[Any, ...]:
    """With a constant stride between tokens, all of a thread's rows share one address.

    It is fixed by the model, unless the batch or the heads' own rows lie inside a token.
    """
    outer, token, *inner = strides
    fixed = not 0 < outer < token and token < 2**20
    return (outer, tl.constexpr(int(token)) if fixed else token, *inner)


def _call(problem: Problem, target: Target) -> Call:
    call, sizes = call_of(problem, problem.views, target), plan.key_parts(problem)
    parts = zip(sizes, map(width_of, sizes), accumulate(sizes, initial=0), strict=False)
    streamed = {name: _compiled_in(getattr(call.strides, name)) for name in STREAMED}
    return call._replace(
        strides=call.strides._replace(**streamed),
        key_parts=tuple(Head(*map(tl.constexpr, part)) for part in parts),
    )


def _strides(layout: Layout, by_page: bool) -> tuple[int, ...]:
    """Packed keys are found as in a cache, where each token starts a page."""
    strides = layout.strides[:-1]
    if len(strides) == 2:
        strides = (strides[0] * by_page, *strides)
    return tuple(hinted(stride, VECTOR_BYTES // layout.dtype.itemsize) for stride in strides)


def _pointer(name: str, layout: Layout) -> Pointer:
    wide = name in ("q", "k", "v", "out")
    return Pointer(layout.dtype, wide and layout.offset_bytes % VECTOR_BYTES == 0)


def stand_ins_of(layouts: Gradients) -> Gradients:
    return Gradients(*(x and _pointer(name, x) for name, x in layouts._asdict().items()))


class Kernel:
    """One launch. It leaves alone the gradients whose `layouts` are None."""

    def __init__(
        self, problem: Problem, layouts: Gradients, tiling: Tiling, target: Target, gpu: int | None
    ) -> None:
        self.layouts, named = layouts, layouts._asdict().items()
        stand_ins = pointers_of(problem.views), stand_ins_of(layouts)
        strides = Gradients(*(x and _strides(x, n != "q") for n, x in list(named)[:3]))
        kernel, order_of, own = _kernel_of(problem, layouts, target)
        for self.tiling in plan.shrinking(tiling):
            held, block, warps, stages, _, registers = self.tiling
            order = order_of(self.tiling)
            kept = (_call(problem, target), strides, order, *map(tl.constexpr, (held, block, *own)))
            options = {"num_warps": warps, "num_stages": stages}
            options |= {"maxnreg": registers} if registers else {}
            grid = order.tiles * order.lanes
            self.program = Program(kernel, stand_ins, kept, grid, target, gpu, **options)
            compiled = self.program.compiled
            if compiled is None or compiled.metadata.shared <= target.smem_bytes:
                return
        came = f"q is {problem.dtype} with heads of size {problem.key_size}"
        raise ValueError(
            f"{came}: want 16 bits for the gradient of so wide a head on {target.name}"
        )

    def __call__(self, tensors: Tensors, grads: Gradients, stream: int) -> None:
        own = Gradients(*(x and t for x, t in zip(self.layouts, grads, strict=True)))
        self.program((tensors, own), stream)


def _kernel_of(
    problem: Problem, layouts: Gradients, target: Target
) -> tuple[Any, Callable[[Tiling], Order], tuple[int, ...]]:
    """With its order under a tiling, and the constants that are its own."""
    if layouts.q:
        return tilewright_attention_dq, lambda x: plan.query_order(problem, x, target), ()
    splits = (layouts.k or layouts.v).shape[-2] // problem.kv_heads
    members = problem.group // splits
    return (
        tilewright_attention_dkv,
        lambda x: plan.key_order(problem, splits, x, target),
        (members,),
    )


def portable_kernels(
    problem: Problem, layouts: Gradients, target: Target, gpu: int | None
) -> list[Kernel]:
    """They run in this order, since the first stores what the others need of each query."""
    of_queries, of_keys = plan.tilings_of(problem, target)
    kernels = [Kernel(problem, layouts._replace(k=None, v=None), of_queries, target, gpu)]
    rest = layouts._replace(q=None, lse=None)
    parts = [rest._replace(v=None), rest._replace(k=None)] if plan.sums_apart(problem) else [rest]
    return kernels + [Kernel(problem, part, of_keys, target, gpu) for part in parts]
