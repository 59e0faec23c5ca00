"""A call on a KV cache, described without its data."""

from typing import Any, NamedTuple

import torch

from tilewright.formats.numbers import Format
from tilewright.planning.matrix import power_of_two

MAX_KEY_SIZE, MAX_VALUE_SIZE = 576, 512
MAX_HEAD_SIZE = 256  # that is one tile, and that a model's layers are patched for
MAX_LENGTH = 2**29 - 1  # of a sequence, so that a position plus a window fits 32 bits


class Tensors(NamedTuple):
    """Something for each tensor of a call, such as its address or its strides, or else None."""

    q: Any = None
    k: Any = None
    v: Any = None
    k_cache: Any = None
    v_cache: Any = None
    cos: Any = None
    sin: Any = None
    lengths: Any = None
    table: Any = None
    cache_rows: Any = None
    starts: Any = None  # of packed sequences
    k_scale: Any = None
    v_scale: Any = None
    slots: Any = None
    positions: Any = None
    leftpad: Any = None
    slopes: Any = None
    sinks: Any = None
    mask: Any = None
    key_starts: Any = None  # of packed keys, where they are not those of the queries
    out: Any = None  # attention's result, or the rotated q of an append
    lse: Any = None


class View(NamedTuple):
    dtype: torch.dtype
    strides: tuple[int, ...]  # 0 for a dimension that it lacks, or that has one element
    aligned: bool  # to 16 bytes
    span: int  # elements from its first to its last


class Options(NamedTuple):
    """The arguments that are no tensors."""

    attends: bool
    causal: bool
    interleaved: bool
    k_scale: float = 1.0
    v_scale: float = 1.0
    softmax_scale: float | None = None
    window: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    splits: int = 0
    wants_lse: bool = False
    max_queries: int | None = None
    max_keys: int | None = None
    masked: bool = False

    @property
    def reach(self) -> tuple[int, int]:
        """How many keys a query sees to its left and to its right."""
        left, right = (side if 0 <= side < MAX_LENGTH else MAX_LENGTH for side in self.window)
        return left, 0 if self.causal and not self.masked else right

    @property
    def query_step(self) -> int:
        """Without any mask, all queries are rotated as the first is."""
        return int(self.causal or self.masked or max(self.window) >= 0)


class Problem(NamedTuple):
    views: Tensors
    options: Options
    batch: int
    rows: int  # of a sequence in q or k, whichever has more; if packed, of all sequences
    queries: int  # in a sequence; if packed, the most
    new: int  # likewise, keys
    kv_heads: int
    group: int  # query heads to a KV head
    key_size: int
    value_size: int
    pages: int
    page_rows: int
    capacity: int  # positions that one sequence can hold
    cacheless: bool  # whether the new keys and values are all that there is
    latent: bool  # whether the values are the first channels of the keys, in memory too
    format: Format | None  # of an 8-bit cache
    pairs: int  # of channels that are rotated
    rotary_positions: int
    invariant: bool  # whether a sequence's bits must not depend on the others
    static_weights: bool  # whether the GEMM after it has static weights

    @property
    def packed(self) -> bool:
        return self.views.starts is not None

    @property
    def dtype(self) -> torch.dtype:
        return (self.views.q or self.views.k).dtype

    @property
    def tokens(self) -> int:
        return self.rows * (1 if self.packed else self.batch)

    @property
    def softmax_scale(self) -> float:
        given = self.options.softmax_scale
        return self.key_size**-0.5 if given is None else given

    @property
    def turned(self) -> "Problem":
        """With a compact copy of the queries in their place, if they are rotated."""
        if not self.pairs:
            return self
        token = self.kv_heads * self.group * self.key_size
        strides = (0 if self.packed else self.queries * token, token, self.key_size, 1)
        copy = View(self.dtype, strides, True, self.tokens * token)
        return self._replace(views=self.views._replace(q=copy))

    @property
    def turning(self) -> "Problem":
        """Its append alone, which also makes that copy."""
        views = Tensors(*self.views[: Tensors._fields.index("leftpad")])
        views = views._replace(out=self.turned.views.q)
        return self._replace(views=views, options=self.options._replace(attends=False))

    @property
    def plain(self) -> bool:
        """Whether logits are scores times a positive number."""
        changed = self.options.softcap or self.views.slopes or self.views.k_scale
        return self.softmax_scale > 1e-20 and not changed

    @property
    def reads_once(self) -> bool:
        """Whether the tile of the keys' first part serves as that of the values."""
        return self.latent and 2 * width_of(self.value_size) >= self.key_size

    @property
    def key_parts(self) -> tuple[int, ...]:
        """Their sizes. Tiles are powers of two wide, so a wide head takes two, as 512 and 64."""
        size = self.key_size
        front = width_of(self.value_size) if self.reads_once else width_of(size) // 2
        saves = size > MAX_HEAD_SIZE and width_of(size - front) < front
        return (front, size - front) if front < size and (saves or self.reads_once) else (size,)


def width_of(head_size: int) -> int:
    """Of the tile that holds a head. Tensor cores take no less than 16."""
    return max(power_of_two(head_size), 16)
