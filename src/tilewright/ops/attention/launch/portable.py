"""Launches the portable kernels."""

from itertools import accumulate
from typing import Any

import triton.language as tl

from tilewright.device.arguments import WORKSPACE
from tilewright.device.partition import reciprocal
from tilewright.formats.numbers import FORMATS, kernel_dtype
from tilewright.ops.attention.plan.launches import Append, Decode, Prefill
from tilewright.ops.attention.plan.problem import Problem, Tensors, View, width_of
from tilewright.ops.attention.plan.tilings import stages_of
from tilewright.ops.attention.portable.append import tilewright_append
from tilewright.ops.attention.portable.arguments import (
    Cache,
    Call,
    Head,
    Reciprocals,
    Rotary,
    Scoring,
    Split,
)
from tilewright.ops.attention.portable.decode import tilewright_decode
from tilewright.ops.attention.portable.prefill import tilewright_prefill
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.planning.targets import Target
from tilewright.runtime.counters import counters_for
from tilewright.runtime.memory import scratch
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

# Only for these is alignment compiled in, since only they are read 16 bytes at a time.
WIDE = ("q", "k", "v", "k_cache", "v_cache", "cos", "sin", "out")
NO_QUERIES = dict.fromkeys(("q", "out", "lse", "leftpad", "slopes", "sinks", "mask"))
NO_NEW_KEYS = dict.fromkeys(("k", "v"))


def _pointer(name: str, view: View) -> Pointer:
    return Pointer(kernel_dtype(view.dtype), name in WIDE and view.aligned)


def _strides(name: str, view: View) -> tuple[Any, ...]:
    *outer, last = view.strides
    if name in WIDE:
        outer = [hinted(stride, VECTOR_BYTES // view.dtype.itemsize) for stride in outer]
    return (*outer, tl.constexpr(1) if last == 1 and name in (*WIDE, "table") else last)


def pointers_of(views: Tensors) -> Tensors:
    return Tensors(*(view and _pointer(name, view) for name, view in views._asdict().items()))


def strides_of(views: Tensors) -> Tensors:
    return Tensors(*(view and _strides(name, view) for name, view in views._asdict().items()))


def _cache(problem: Problem, target: Target) -> Cache:
    k, v, options = problem.views.k_cache, problem.views.v_cache, problem.options
    converts = target.backend == "cuda" and int(target.arch) >= 89
    return Cache(
        problem.pages,
        tl.constexpr(problem.page_rows) if problem.views.table else problem.page_rows,
        problem.capacity,
        tl.constexpr(problem.cacheless and problem.packed),
        tl.constexpr(tl.int32 if max(k.span, v.span) < 2**31 else tl.int64),
        tl.constexpr(k.strides == v.strides),
        tl.constexpr(problem.latent),
        tl.constexpr(problem.reads_once),
        problem.format and tl.constexpr(problem.format),
        tl.constexpr(converts and problem.format == FORMATS["fp8"]),
        options.k_scale,
        options.v_scale,
    )


def _scoring(problem: Problem, target: Target) -> Scoring:
    options, scale, plain = problem.options, problem.softmax_scale, problem.plain
    # NVIDIA's tensor cores take float32 as three bfloat16 parts, which hold all its 24 bits.
    in_parts = problem.dtype.itemsize == 4 and target.backend == "cuda"
    precision = tl.constexpr("bf16x6" if in_parts else "ieee")
    return Scoring(scale, options.softcap or None, tl.constexpr(plain), *options.reach, precision)


def _head(size: int, first: int = 0) -> Head:
    return Head(*map(tl.constexpr, (size, width_of(size), first)))


def call_of(problem: Problem, views: Tensors, target: Target) -> Call:
    options, pairs, parts = problem.options, problem.pairs, problem.key_parts
    turning = map(tl.constexpr, (pairs, pairs & -pairs, options.interleaved and pairs > 0))
    return Call(
        strides_of(views),
        problem.batch,
        problem.rows,
        problem.queries,
        problem.new,
        problem.kv_heads,
        _head(problem.key_size),
        tuple(map(_head, parts, accumulate(parts, initial=0))),
        _head(problem.value_size),
        _cache(problem, target),
        Rotary._make((*turning, problem.rotary_positions, options.query_step)),
        _scoring(problem, target),
        tl.constexpr(problem.group),
        tl.constexpr(""),
    )


def _kernel_of(problem: Problem, launch: Append | Prefill | Decode) -> tuple[Any, tuple[Any, ...]]:
    """With the arguments that are its own."""
    if isinstance(launch, Append):
        heads = map(tl.constexpr, (launch.tiling.kv_heads, launch.heads))
        return tilewright_append, (launch.parts, *heads)
    sides = (launch.tiling.rows, launch.tiling.keys)
    if isinstance(launch, Prefill):
        return tilewright_prefill, (launch.decoded, *map(tl.constexpr, sides))
    partials = (launch.partial_rows, launch.partial_floats, launch.merged)
    reading = (launch.scan, launch.scans_again, launch.appended)
    constants = map(tl.constexpr, (*sides, *reading, *partials))
    invariant = (launch.segments, launch.slots, launch.most_queries)
    shares = (launch.lanes, launch.workers, launch.each, launch.least_blocks, launch.brief)
    by = Reciprocals(*map(reciprocal, (problem.kv_heads, *shares[:3])))
    return tilewright_decode, (Split(*invariant, *shares, by, *constants),)


def picked(tensors: list[Any], places: list[int], gpu: int | None) -> tuple[Any, ...]:
    """A kernel's `Tensors`. On a GPU they are addresses, and a plain tuple does."""
    if gpu is None:
        return Tensors._make(t if i in places else None for i, t in enumerate(tensors))
    given = [None] * len(tensors)
    for i in places:
        given[i] = tensors[i].data_ptr()
    return tuple(given)


class Kernel:
    """One launch. `places` are those of the call's tensors that are its business."""

    def __init__(
        self, problem: Problem, launch: Append | Prefill | Decode, target: Target, gpu: int | None
    ) -> None:
        self.launch, self.gpu, options = launch, gpu, {"num_warps": launch.tiling.warps}
        if isinstance(launch, Append):
            dropped = NO_QUERIES if problem.options.attends else {}
        else:
            dropped = {} if isinstance(launch, Decode) and launch.appended else NO_NEW_KEYS
            options["num_stages"] = stages_of(launch.tiling, problem, target)
            if launch.tiling.registers:
                options["maxnreg"] = launch.tiling.registers
        views, (kernel, own) = problem.views._replace(**dropped), _kernel_of(problem, launch)
        stand_ins = (pointers_of(views), 0, *[WORKSPACE] * isinstance(launch, Decode))
        kept = (call_of(problem, views, target), *own)
        self.places = [i for i, view in enumerate(views) if view]
        shares = isinstance(launch, Decode) and (launch.workspace_floats, launch.counters)
        self.floats, self.counters = shares or (0, 0)
        self.program = Program(kernel, stand_ins, kept, launch.grid, target, gpu, **options)

    def __call__(self, tensors: list[Any], length: int, stream: int) -> None:
        fresh = (picked(tensors, self.places, self.gpu), length)
        if not self.floats:
            return self.program.launch(fresh, stream)
        partials = scratch(self.floats, self.gpu)
        counters = counters_for(self.counters, self.gpu, stream)
        if self.gpu is None:
            return self.program.launch((*fresh, (partials, counters)), stream)
        return self.program.launch((*fresh, (partials.data_ptr(), counters.data_ptr())), stream)
