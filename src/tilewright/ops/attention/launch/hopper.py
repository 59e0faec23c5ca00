"""Launches the Hopper kernel, between the schedule that it follows and the sums of its partials."""

from itertools import accumulate
from typing import Any

import torch
import triton.language as tl

from tilewright.device.arguments import FLOATS, INTEGERS
from tilewright.ops.attention.hopper.arguments import Facts, Source
from tilewright.ops.attention.hopper.kernel import tilewright_hopper_attention
from tilewright.ops.attention.launch.portable import call_of, picked, pointers_of, strides_of
from tilewright.ops.attention.launch.ringed import RingedKernel
from tilewright.ops.attention.plan.hopper import work
from tilewright.ops.attention.plan.hopper.configs import SLAB, Config, Side
from tilewright.ops.attention.plan.hopper.work import Lists, Persistent
from tilewright.ops.attention.plan.problem import Problem, Tensors, View
from tilewright.ops.attention.portable.combine import Partials, tilewright_combine
from tilewright.ops.attention.portable.schedule import Deal, tilewright_schedule
from tilewright.planning.matrix import LINE_BYTES, cdiv
from tilewright.planning.targets import Target
from tilewright.runtime.memory import scratch
from tilewright.runtime.triton.compiler import TensorMap
from tilewright.runtime.triton.program import Program
from tilewright.runtime.triton.tensor_maps import Geometry, tensor_maps

LISTS = Lists(FLOATS, INTEGERS, INTEGERS, FLOATS)
SCHEDULE_WARPS = 8
COMBINERS = 2  # programs for each partial
# The tensors that each launch is given.
SCHEDULED = ("lengths", "table", "cache_rows", "starts", "key_starts", "leftpad", "sinks")
READ = ("k_cache", "v_cache", "table", "k_scale", "v_scale", "slopes", "sinks", "mask")
RESULTS = ("out", "lse")


def _only(views: Tensors, names: tuple[str, ...]) -> tuple[Tensors, list[int]]:
    """With their places."""
    kept = Tensors(**{name: getattr(views, name) for name in names})
    return kept, [i for i, view in enumerate(kept) if view]


def _q_geometry(problem: Problem, cfg: Config) -> Geometry:
    sizes, strides = work.q_sizes(problem), problem.views.q.strides
    box = (1, min(cfg.tokens, problem.queries), cfg.heads, SLAB)
    return Geometry(sizes, tuple(stride or SLAB for stride in strides), (box,))


def _cache_geometry(cache: View, side: Side) -> Geometry:
    """A box starts at any offset, and lands in the order that `Side` describes."""
    unit, row = work.unit_of(cache), cache.strides[1]
    box = (1, side.box_rows // 8, side.slabs, 8, SLAB)
    return Geometry((cdiv(cache.span, unit), *box[1:]), (unit, 8 * row, SLAB, row, 1), (box,))


def _source(cache: View) -> Source:
    unit = work.unit_of(cache)
    return Source(unit * cache.dtype.itemsize, *(stride // unit for stride in cache.strides[:3]))


def _facts(problem: Problem, views: Tensors, cfg: Config) -> Facts:
    options, tokens = problem.options, min(cfg.tokens, problem.queries)
    return Facts(
        Tensors(*(view and view.strides for view in views._replace(k_cache=None, v_cache=None))),
        _source(views.k_cache),
        _source(views.v_cache),
        problem.pages,
        tokens * cfg.heads * cfg.k.slabs * LINE_BYTES,
        int(not problem.packed),
        int(problem.queries <= cfg.tokens and cfg.head_tiles == 1),
        problem.softmax_scale,
        options.softcap or None,
        options.k_scale,
        options.v_scale,
        *options.reach,
    )


class Attending(RingedKernel):
    """The Hopper kernel itself."""

    def __init__(
        self, problem: Problem, launch: Persistent, target: Target, gpu: int | None
    ) -> None:
        cfg, (views, self.places) = launch.config, _only(problem.views, READ + RESULTS)
        queries = (0, _q_geometry(problem, cfg))  # It also stands in for a map that is not used.
        sides = ((3, views.k_cache, cfg.k), (4, views.v_cache, None if cfg.latent else cfg.v))
        self.geometries = [queries] + [
            (place, _cache_geometry(cache, side)) if side and side.box_rows else queries
            for place, cache, side in sides
        ]
        super().__init__(
            tilewright_hopper_attention,
            ((TensorMap(),) * 3, pointers_of(views), LISTS),
            (_facts(problem, views, cfg), tl.constexpr(cfg)),
            launch.workers,
            (4 * cfg.warpgroups + 4, 1, cfg.smem_bytes),
            target,
            gpu,
            num_warps=4 if cfg.latent else 4 * min(cfg.warpgroups, 2),
            maxnreg=cfg.registers,
        )

    def __call__(self, tensors: list[Any], lists: Lists, stream: int) -> None:
        maps = [tensor_maps(tensors[i].data_ptr(), geometry)[0] for i, geometry in self.geometries]
        self.loaded((tuple(maps), picked(tensors, self.places, self.gpu), lists), stream)


def _schedule(
    problem: Problem, views: Tensors, launch: Persistent, target: Target, gpu: int | None
) -> Program:
    cfg, starved = launch.config, int(launch.tiles < launch.workers)
    tile = (cfg.tokens, cfg.heads, cfg.head_tiles, cfg.keys)
    costs = (work.ITEM_COST, work.SHARING_COST, work.LEAST_STRETCH, work.TOLERANCE)
    deal = Deal(
        *(launch.workers, launch.section_blocks, launch.decoded, starved),
        *map(tl.constexpr, (launch.shares, *tile, *costs, 32 * SCHEDULE_WARPS)),
    )
    stand_ins, kept = (pointers_of(views), 0, LISTS), (call_of(problem, views, target), deal)
    grid = 2 * problem.batch + 1
    return Program(
        tilewright_schedule, stand_ins, kept, grid, target, gpu, num_warps=SCHEDULE_WARPS
    )


def _combine(views: Tensors, launch: Persistent, target: Target, gpu: int | None) -> Program:
    cfg, grid = launch.config, 2 * launch.workers * COMBINERS
    sizes = (cfg.rows, cfg.partial_width, cfg.value_size, cfg.heads, cfg.group, COMBINERS)
    kept = (strides_of(views), Partials(launch.workers, *map(tl.constexpr, sizes)))
    stand_ins = (pointers_of(views), LISTS)
    return Program(tilewright_combine, stand_ins, kept, grid, target, gpu, num_warps=4)


class HopperKernels:
    def __init__(
        self, problem: Problem, launch: Persistent, target: Target, gpu: int | None
    ) -> None:
        self.launch, self.gpu, problem = launch, gpu, problem.turned
        self.attend = Attending(problem, launch, target, gpu)
        views, self.scheduled = _only(problem.views, SCHEDULED + RESULTS)
        self.schedule = _schedule(problem, views, launch, target, gpu)
        views, self.results = _only(problem.views, RESULTS)
        self.combine = _combine(views, launch, target, gpu) if launch.shares else None
        *self.starts, self.floats = accumulate(launch.words, initial=0)

    def _lists(self, room: torch.Tensor) -> Any:
        if self.gpu is None:
            parts = zip(room.split(list(self.launch.words)), LISTS, strict=True)
            return Lists._make(part.view(pointer.dtype) for part, pointer in parts)
        address = room.data_ptr()
        return tuple([address + 4 * start for start in self.starts])

    def __call__(self, tensors: list[Any], length: int, stream: int) -> None:
        lists = self._lists(room := scratch(self.floats, self.gpu))
        self.schedule.launch((picked(tensors, self.scheduled, self.gpu), length, lists), stream)
        self.attend(tensors, lists, stream)
        if self.combine:
            self.combine.launch((picked(tensors, self.results, self.gpu), lists), stream)
        del room  # Not before, or the allocator could give it to another thread's launch.
