"""A call on a KV cache, checked and planned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.modes import Modes
from tilewright.core.op import Op
from tilewright.ops.attention import reference
from tilewright.ops.attention.checks import CACHE_FORMATS, Checker
from tilewright.ops.attention.plan.description import plan_of
from tilewright.ops.attention.plan.launches import launches_of
from tilewright.ops.attention.plan.problem import (
    MAX_HEAD_SIZE,
    MAX_LENGTH,
    Options,
    Problem,
    Tensors,
    View,
)
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.planning.plan import Plan

RANKS = dict.fromkeys(("q", "k", "v", "out"), 4) | {
    "lse": 3,
    "mask": 3,
    "slopes": 2,
    "positions": 2,
}


def _view(name: str, layout: Layout) -> View:
    """With the dimensions that the kernels expect, in their order."""
    missing = RANKS.get(name, 1) - len(layout.shape)
    strides = layout.expanded((1,) * missing + layout.shape).strides
    if name in ("lse", "positions"):
        strides = (*strides[:-2], strides[-1], strides[-2])
    if len(strides) == 3 and name.endswith("cache"):  # Packed tokens: each starts a page.
        strides = (strides[0], *strides)
    span = layout.span_bytes // layout.dtype.itemsize
    return View(layout.dtype, strides, layout.offset_bytes % VECTOR_BYTES == 0, span)


def _problem(
    layouts: Tensors, options: Options, checker: Checker, modes: Modes, latent: bool
) -> Problem:
    q, k, v = (checker.given.get(name) for name in "qkv")
    queries, new = (x.shape[-3] if x else 0 for x in (layouts.q, k))
    rows, cacheless = max(queries, new), "k_cache" not in checker.given
    if layouts.key_starts:
        rows, new = queries, min(options.max_keys or new, new)
    if layouts.starts:
        queries = min(options.max_queries or rows, layouts.mask.shape[-1] if layouts.mask else rows)
        queries = min(queries, rows)
        new = new if layouts.key_starts else min(new, queries)
    *outer, page_rows, kv_heads, key_size = layouts.k_cache.shape
    pages = outer[0] if outer else page_rows
    capacity = page_rows * (layouts.table.shape[1] if layouts.table else 1)
    if layouts.key_starts:
        capacity = new
    positions, pairs = layouts.cos.shape if layouts.cos else (0, 0)
    return Problem(
        Tensors(*(x and _view(name, x) for name, x in layouts._asdict().items())),
        options,
        checker.batch,
        rows,
        queries,
        new,
        kv_heads,
        q.shape[-2] // kv_heads if q else 1,
        key_size,
        (v or layouts.v_cache).shape[-1],
        pages,
        page_rows,
        min(capacity, MAX_LENGTH),
        cacheless,
        latent,
        CACHE_FORMATS.get(layouts.k_cache.dtype),
        pairs,
        min(positions, MAX_LENGTH),
        modes.invariant,
        modes.static_weights,
    )


def _check_sizes(problem: Problem) -> None:
    """Offsets have 64 bits where they need them, but counts have 32."""
    cached = not problem.cacheless
    counts = (
        ("tokens times heads", problem.tokens * problem.kv_heads * problem.group, 29),
        ("the tokens of k", bool(problem.views.key_starts) * problem.pages, 29),
        ("the rows of k_cache", cached * problem.pages * problem.page_rows, 30),
        ("the batch times a sequence's capacity", cached * problem.batch * problem.capacity, 34),
    )
    for what, count, bits in counts:
        if count >= 2**bits:
            raise ValueError(f"{what} come to {count}: want under 2**{bits}")


def _kernel_layouts(layouts: Tensors, options: Options) -> Tensors:
    """The tensors as the kernels get them: with the results, and always with a cache."""
    q, k, v = layouts[:3]
    if not options.attends:
        out = Layout.contiguous(q.shape, q.dtype, q.device) if q and layouts.cos else None
        return layouts._replace(q=out and q, out=out)
    *outer, queries, heads, _ = q.shape
    value_size = (v or layouts.v_cache).shape[-1]
    layouts = layouts._replace(
        out=Layout.contiguous((*q.shape[:-1], value_size), q.dtype, q.device)
    )
    if options.wants_lse:
        layouts = layouts._replace(
            lse=Layout.contiguous((*outer, heads, queries), torch.float32, q.device)
        )
    if layouts.k_cache:
        return layouts
    if not layouts.cos:
        return layouts._replace(k=None, v=None, k_cache=k, v_cache=v)
    k_cache, v_cache = (Layout.contiguous(x.shape, x.dtype, x.device) for x in (k, v))
    return layouts._replace(k_cache=k_cache, v_cache=v_cache)


def _check_out(out: Layout, wanted: Layout) -> None:
    alike = (out.shape, *out[2:4]) == (wanted.shape, *wanted[2:4])
    if not (alike and out.is_contiguous) or out.offset_bytes % VECTOR_BYTES:
        came = f"out is {list(out.shape)} of {out.dtype} on {out.device}"
        raise ValueError(f"{came}: want a contiguous and aligned {list(wanted.shape)}, like q")


def _may_be_latent(given: Tensors) -> bool:
    """Whether the values are the first channels of wide keys, if both start at one address."""
    k, v = given[3:5] if given.k_cache else given[1:3]
    copied = given.cos and not given.k_cache
    alike = k.expanded(k.shape).strides == v.expanded(v.shape).strides
    return alike and not copied and v.shape[-1] <= k.shape[-1] > MAX_HEAD_SIZE


class Attention(Op):
    """It is run on `Tensors` and a `length_of`, and gives the result and the log-sum-exp."""

    def prepare(
        self, keys: tuple[Key | None, ...], options: Options, has_length: bool, latent: bool = False
    ) -> None:
        if options.splits > 1 and self.modes.invariant:
            came = f"num_splits is {options.splits}"
            raise ValueError(f"{came}: under tw.batch_invariant(), want 0 or 1")
        given = Tensors._make(map(Layout.of, keys))
        given, out = given._replace(out=None), given.out
        checker = Checker(given, options, has_length)
        checker.check()
        self.layouts = _kernel_layouts(given, options)
        if out:
            _check_out(out, self.layouts.out)
        self.problem = _problem(self.layouts, options, checker, self.modes, latent)
        self.may_be_latent = _may_be_latent(given)
        self.has_lengths = bool(given.lengths or given.slots)
        _check_sizes(self.problem)
        self.device, self.writes = self.layouts.k_cache.device, bool(given.k and given.k_cache)

    @property
    def plan(self) -> Plan:
        return plan_of(self.problem, launches_of(self.problem, self.target), self.target)

    def length_of(self, length: int | None) -> int:
        """The length of every sequence, where no tensor has them."""
        if self.has_lengths:
            return 0
        problem = self.problem
        if length is not None and length < 0:
            return -1
        if length is None and not problem.cacheless and problem.page_rows > MAX_LENGTH:
            came = f"cache_seqlens is None and k_cache has {problem.page_rows} positions"
            raise ValueError(f"{came}: want a length of at most {MAX_LENGTH}")
        if length is None:
            length = 0 if problem.cacheless else problem.capacity
        # Only the device knows how long packed sequences are.
        new, queries = (min(x, 1) if problem.packed else x for x in (problem.new, problem.queries))
        if length + new > problem.capacity:
            came = f"cache_seqlens is {length} with {new} new tokens"
            raise ValueError(f"{came}: want at most the {problem.capacity} that the cache holds")
        needed = length + max(new, (queries - 1) * problem.options.query_step + 1)
        if problem.pairs and not problem.views.positions and needed > problem.rotary_positions:
            came = f"rotary_cos has {problem.rotary_positions} rows"
            raise ValueError(f"{came}: want {needed}, one for each position")
        return length

    def _for_kernels(self, tensors: Tensors) -> list[Any]:
        """As `_kernel_layouts` describes them, in the order of `Tensors`."""
        layouts, found = self.layouts, list(tensors)
        if layouts.out:
            out = layouts.out.empty() if tensors.out is None else tensors.out
            found[-2:] = out, layouts.lse and layouts.lse.empty()
        else:
            found[0] = None
        if tensors.k_cache is None and layouts.k:
            found[3:5] = layouts.k_cache.empty(), layouts.v_cache.empty()
        elif tensors.k_cache is None:
            found[1:5] = None, None, tensors.k, tensors.v
        return found

    def reference(self, tensors: Tensors, length: int) -> tuple[Tensor | None, ...]:
        tensors = Tensors._make(self._for_kernels(tensors))
        reference.run(self.problem, tensors, length)
        return tensors[-2:]

    def compile(self) -> Callable[..., tuple[Tensor | None, ...]]:
        from tilewright.ops.attention.launch import kernels_of

        self.kernels = kernels_of(self.problem, self.target, self.gpu)

        def launch(tensors: Tensors, length: int, stream: int) -> tuple[Tensor | None, ...]:
            found = self._for_kernels(tensors)
            for kernel in self.kernels:
                kernel(found, length, stream)
            return found[-2], found[-1]

        return launch
