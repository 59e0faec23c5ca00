"""The reasons to refuse a call on a KV cache. They need only the layouts of its tensors."""

import torch

from tilewright.core.layouts import Layout
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.attention.arguments import names_of
from tilewright.ops.attention.plan.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE, Options, Tensors

CACHE_FORMATS = {FORMATS[name].storage: FORMATS[name] for name in ("fp8", "bf8")}
INDICES = (
    *("lengths", "table", "cache_rows", "starts", "key_starts", "slots", "positions", "leftpad"),
)
TOGETHER = (("k", "v"), ("k_cache", "v_cache"), ("cos", "sin"))
APART = (
    ("table", "cache_rows"),
    *(("slots", x) for x in ("lengths", "table", "cache_rows", "starts")),
)
Shape = tuple[int | str, ...]  # a word stands for any size


class Checker:
    """`given` has the layout of each tensor that came, by its name in `Tensors`."""

    def __init__(self, layouts: Tensors, options: Options, has_length: bool) -> None:
        self.given: dict[str, Layout] = {name: x for name, x in layouts._asdict().items() if x}
        self.names, self.options = names_of(options)._asdict(), options
        self.present = {*self.given, *["lengths"] * has_length}

    def check(self) -> None:
        self._presence()
        self._types()
        self._tokens()
        self._caches()
        self._extras()

    @property
    def lead(self) -> str:
        """The tensor that the others have to agree with."""
        return "q" if self.options.attends else "k"

    @property
    def flat(self) -> bool:
        """Whether tokens come as `[T, heads, D]`."""
        return "starts" in self.given or "slots" in self.given

    @property
    def batch(self) -> int:
        if "starts" in self.given:
            return self.given["starts"].shape[0] - 1
        return 1 if self.flat else self.given[self.lead].shape[0]

    def _needs(self, name: str, other: str) -> None:
        if name in self.present and other not in self.present:
            came = f"{self.names[name]} is given and {self.names[other]} is None"
            raise ValueError(f"{came}: want {self.names[other]} too")

    def _presence(self) -> None:
        for name in ("q",) if self.options.attends else ("k_cache", "k"):
            if name not in self.present:
                raise TypeError(f"{name} must be a dense tensor, got None")
        for first, second in TOGETHER:
            self._needs(first, second)
            self._needs(second, first)
        for pair in APART:
            if self.present.issuperset(pair):
                first, second = (self.names[name] for name in pair)
                raise ValueError(f"{first} and {second} are both given: want one of them")
        if not self.present & {"k", "k_cache"}:
            raise ValueError("k_cache and k are both None: want keys in one of them")
        for name in ("lengths", "table", "cache_rows"):
            self._needs(name, "k_cache")
        self._needs("cos", "k")
        self._needs("key_starts", "starts")
        if "slots" in self.present:
            self._needs("cos", "positions")
        elif "k_cache" in self.present:
            self._needs("k", "lengths")
            self._needs("table", "lengths")

    def _types(self) -> None:
        lead = self.given[self.lead]
        for name, layout in sorted(self.given.items(), key=lambda item: item[0] != self.lead):
            if layout.device != lead.device:
                came = f"{self.names[name]} is on {layout.device}"
                raise ValueError(f"{came}: want {lead.device}, where {self.lead} is")
            allowed: tuple[torch.dtype, ...] = VALUE_DTYPES
            if name in INDICES:
                allowed = (torch.int32, torch.int64)
            elif name == "mask":
                allowed = (torch.bool,)
            elif name == "k_cache":
                allowed = (lead.dtype, *CACHE_FORMATS)
            elif name == "v_cache":
                allowed = (self.given["k_cache"].dtype,)
            elif name in ("q", "k", "v") and name != self.lead:
                allowed = (lead.dtype,)
            if layout.dtype not in allowed:
                wanted = " or ".join(str(one).removeprefix("torch.") for one in allowed)
                raise TypeError(f"{self.names[name]} is {layout.dtype}: want {wanted}")

    def _shape(self, name: str, *allowed: Shape) -> None:
        if name not in self.given:
            return
        shape = self.given[name].shape
        for wanted in allowed:
            if len(shape) == len(wanted) and all(
                isinstance(want, str) or size == want
                for size, want in zip(shape, wanted, strict=True)
            ):
                return
        words = " or ".join(f"[{', '.join(map(str, wanted))}]" for wanted in allowed)
        raise ValueError(f"{self.names[name]} is {list(shape)}: want {words}")

    def _tokens(self) -> None:
        self._shape("starts", ("batch + 1",))
        self._shape(self.lead, (*(("T",) if self.flat else ("batch", "tokens")), "heads", "D"))
        outer, *_, size = self.given[self.lead].shape
        if "starts" in self.given and self.batch < (outer > 0):
            came = f"{self.names['starts']} has {self.batch + 1} entries"
            raise ValueError(f"{came}: want one more than there are sequences")
        leading = (outer,) if self.flat else (outer, "tokens")
        self._shape("q", (*leading, "heads", size))
        self._shape("k", (*(("T",) if "key_starts" in self.given else leading), "kv_heads", size))
        self._shape("key_starts", (self.batch + 1,))
        if "k" in self.given:
            self._shape("v", (*self.given["k"].shape[:-1], "D of V"))
            self._shape("positions", self.given["k"].shape[:-2])
        if "positions" in self.given:
            self._shape("q", (*self.given["k"].shape[:-2], "heads", size))
        self._shape("slots", (outer,))
        for name in ("lengths", "cache_rows", "leftpad"):
            self._shape(name, (self.batch,))
        self._shape("table", (self.batch, "pages of a sequence"))
        if self.options.max_queries == 0 and outer and self.flat:
            raise ValueError(f"max_seqlen_q is 0: want 1 or more, as q has {outer} tokens")
        if "mask" in self.given:
            self._mask()

    def _mask(self) -> None:
        """Packed sequences take its upper left corner, so for them it may be larger."""
        self._shape("mask", ("queries", "queries"), (self.batch, "queries", "queries"))
        side = self.given["q"].shape[-3]
        if self.flat:
            side = max(self.given["mask"].shape[-1], min(self.options.max_queries or 1, side))
        self._shape("mask", (side, side), (self.batch, side, side))

    def _caches(self) -> None:
        k, v, size = self.given.get("k"), self.given.get("v"), self.given[self.lead].shape[-1]
        paged = self.present & {"table", "slots"}
        outer = ("pages", "page_size") if paged else ("batch", "positions")
        self._shape("k_cache", (*outer, k.shape[-2] if k else "kv_heads", size))
        if "k_cache" not in self.given:
            return
        shape = self.given["k_cache"].shape
        self._shape("v_cache", (*shape[:3], v.shape[-1] if v else "D of V"))
        if paged and not (shape[0] and shape[1]):
            raise ValueError(f"k_cache is {list(shape)}: want at least one page of one row")
        if not paged and "cache_rows" not in self.given and shape[0] < self.batch:
            came = f"k_cache is {list(shape)} and the batch is {self.batch}"
            raise ValueError(f"{came}: want a row for each sequence, or a block_table")
        for name in ("k_cache", "v_cache") if k else ():
            if self.given[name].may_overlap_itself:
                came = f"{name} has strides {list(self.given[name].strides)}"
                raise ValueError(f"{came}: want strides that keep its dimensions apart in memory")

    def _extras(self) -> None:
        k, v = ("k_cache", "v_cache") if "k_cache" in self.given else ("k", "v")
        *_, kv_heads, size = self.given[k].shape
        for name, most in ((k, MAX_KEY_SIZE), (v, MAX_VALUE_SIZE)):
            if not 0 < self.given[name].shape[-1] <= most:
                came = f"{name} has heads of size {self.given[name].shape[-1]}"
                raise ValueError(f"{came}: want 1 to {most}")
        heads = self.given["q"].shape[-2] if "q" in self.given else kv_heads
        if not (heads and kv_heads) or heads % kv_heads:
            came = f"{'q' if 'q' in self.given else 'k'} has {heads} heads and {k} has {kv_heads}"
            raise ValueError(
                f"{came}: want the same positive number of query heads for each KV head"
            )
        self._shape("slopes", (heads,), (self.batch, heads))
        self._shape("sinks", (heads,))
        self._shape("cos", ("positions", "rotary_dim / 2"))
        if "cos" in self.given:
            shape = self.given["cos"].shape
            self._shape("sin", shape)
            if not 0 < 2 * shape[1] <= size:
                came = f"rotary_cos is {list(shape)}"
                raise ValueError(f"{came}: want 1 to {size // 2} columns, for heads of size {size}")
        for name in ("k_scale", "v_scale"):
            self._shape(name, (), (1,), (kv_heads,))
            scales = name in self.given or getattr(self.options, name) != 1
            if scales and self.given[k].dtype not in CACHE_FORMATS:
                raise ValueError(
                    f"{name} is given and {k} is {self.given[k].dtype}: want an fp8 cache"
                )
