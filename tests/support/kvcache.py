"""Draws calls on a KV cache, and works out their results in float64, one query at a time."""

import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch

import tilewright as tw
from tilewright.ops.attention import reference
from tilewright.ops.attention.op import Attention
from tilewright.ops.attention.plan import launches
from tilewright.ops.attention.plan.hopper import work
from tilewright.runtime.triton.program import Program

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FP8, BF8 = torch.float8_e4m3fn, torch.float8_e5m2


@contextmanager
def family_of(backend):
    """The Hopper kernel takes all that it can on its own backend, and nothing on the others."""
    takes = work.can_run if backend.name == "hopper" else lambda *_: False
    with (
        mock.patch.object(launches, "takes_hopper", takes),
        mock.patch.object(Attention, "of", Attention),
    ):
        yield


def call(backend, op, kernels, *args, **options):
    """Proves that exactly these `kernels` ran, or on the reference's backend only the reference.

    The Hopper kernel shows by its "schedule", which writes no sequence's results.
    """
    with (
        family_of(backend),
        mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as launch,
        mock.patch.object(reference, "run", wraps=reference.run) as evaluate,
    ):
        result = op(*args, **options)
    ran = [one.args[0].kernel.fn.__name__.removeprefix("tilewright_") for one in launch.mock_calls]
    expected = ([], 1) if backend.name == "reference" else (kernels.split(), 0)
    assert (ran, evaluate.call_count) == expected
    return result


@dataclass
class Case:
    """`past` has each sequence's length. Counts that are lists make the tokens packed."""

    past: list
    queries: int | list = 1
    new: int | None = None  # as many as queries
    heads: tuple = (4, 2)
    sizes: tuple = (32, 32)
    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype | None = None
    page: int | None = None
    rotary_dim: int = 0
    table_dtype: torch.dtype = F32
    layout: str = "plain"
    extras: tuple = ()
    spare_tokens: int = 0


class Scene:
    """A case's tensors. Every byte of the caches that holds no key is NaN, as is all around."""

    def __init__(self, backend, case, **options):
        self.backend, self.case, self.options = backend, case, options
        self.packed, batch = isinstance(case.queries, list), len(case.past)
        self.queries = case.queries if self.packed else [case.queries] * batch
        self.new = self.queries if case.new is None else [case.new] * batch
        self.capacity = max(case.past) + max(self.new + self.queries) + 3
        self.starts = torch.tensor([0, *self.queries]).cumsum(0).tolist()
        self.places = self._draw_places()
        self._draw_extras()
        self._draw_tokens()
        self.arenas, self.caches = zip(*map(self._draw_cache, case.sizes), strict=True)
        if "latent" in case.extras:
            self.arenas, size = self.arenas[:1], case.sizes[1]
            self.caches, self.v = (self.caches[0], self.caches[0][..., :size]), self.k[..., :size]
        self.options["cache_seqlens"] = self.integers(case.past)

    def integers(self, values):
        dtype = torch.int64 if "int64" in self.case.extras else torch.int32
        return torch.as_tensor(values).to(self.backend.device, dtype)

    def _draw_places(self):
        """For each sequence, the (page, row) of each position."""
        case, batch = self.case, len(self.case.past)
        self.page = case.page or self.capacity
        each = math.ceil(self.capacity / self.page)
        self.pages = batch * each + 2
        table = torch.randperm(self.pages, generator=self.backend.generator)[2:].view(batch, each)
        if case.page:
            used = torch.tensor([past + new for past, new in zip(case.past, self.new, strict=True)])
            stale = torch.arange(each) * case.page >= used[:, None]
            self.options["block_table"] = self.integers(table.masked_fill(stale, 10**9))
        elif "cache_batch_idx" in case.extras:
            self.options["cache_batch_idx"] = self.integers(table[:, 0])
        else:
            table = torch.arange(batch)[:, None]
        return [[(page, row) for page in own for row in range(self.page)] for own in table.tolist()]

    def _draw_extras(self):
        case, (heads, kv_heads), normal = self.case, self.case.heads, self.backend.normal
        if case.rotary_dim:
            angle = normal(self.capacity, case.rotary_dim // 2, dtype=F32, std=3)
            self.options["rotary_cos"] = angle.cos().to(case.table_dtype)
            self.options["rotary_sin"] = angle.sin().to(case.table_dtype)
        self.leftpad = [max(past, 0) * 2 // 3 * ("leftpad" in case.extras) for past in case.past]
        drawn = {
            "leftpad": {"cache_leftpad": self.integers(self.leftpad)},
            "sinks": {"sinks": normal(heads, dtype=case.dtype)},
            "alibi": {"alibi_slopes": normal(heads, dtype=F32, std=0.1).abs()},
            "alibi per sequence": {
                "alibi_slopes": normal(len(case.past), heads, dtype=F32).abs() / 9
            },
            "scales": {f"{x}_scale": normal(kv_heads, dtype=F32).abs() + 0.3 for x in "kv"},
        }
        for extra in case.extras:
            self.options |= drawn.get(extra, {})
            if extra.startswith("mask"):
                sides = (len(case.past), max(self.queries), max(self.queries))
                self.options["mask"] = normal(*sides[extra == "mask" :]) > 0

    def _draw_tokens(self):
        case, (heads, kv_heads) = self.case, self.case.heads
        shapes = ((heads, case.sizes[0]), (kv_heads, case.sizes[0]), (kv_heads, case.sizes[1]))
        tokens = []
        for counts, shape in zip((self.queries, self.new, self.new), shapes, strict=True):
            outer = (sum(counts) + case.spare_tokens,) if self.packed else (len(counts), counts[0])
            tokens.append(self._arena((*outer, *shape), case.dtype)[1])
            tokens[-1].copy_(self.backend.normal(*outer, *shape, dtype=case.dtype))
        self.q, self.k, self.v = tokens

    def _arena(self, shape, dtype):
        """NaN, and a view into it with the case's layout."""
        rank, layout = len(shape), self.case.layout
        order = {
            "head-major": [*range(rank - 3), rank - 2, rank - 3, rank - 1],
            "column-major": [*range(rank - 3), rank - 2, rank - 1, rank - 3],
        }.get(layout, list(range(rank)))
        margin = {"slices": 16, "misaligned": 1}.get(layout, 0)
        margins = [1, *[min(margin, 1)] * (rank - 2), margin]
        sides = [shape[dim] + 2 * margins[dim] for dim in order]
        arena = torch.full(sides, math.nan, device=self.backend.device).to(dtype)
        view = arena.permute([order.index(dim) for dim in range(rank)])
        return arena, view[tuple(slice(m, m + n) for m, n in zip(margins, shape, strict=True))]

    def _draw_cache(self, size):
        dtype = self.case.cache_dtype or self.case.dtype
        shape = (self.pages, self.page, self.case.heads[1], size)
        values = torch.full(shape, math.nan)
        for places, begin, past in zip(self.places, self.leftpad, self.case.past, strict=True):
            for place in places[begin : max(past, 0)]:
                values[place] = torch.randn(shape[2:], generator=self.backend.generator)
        arena, cache = self._arena(shape, dtype)
        return arena, cache.copy_(values.to(dtype))

    def token(self, tensor, b, i):
        return tensor[self.starts[b] + i] if self.packed else tensor[b, i]

    def scale(self, name):
        return torch.as_tensor(self.options.get(name, 1.0)).cpu().double().reshape(-1, 1)

    def rotated(self, heads, position):
        x, dim = heads.cpu().double().clone(), self.case.rotary_dim
        if dim:
            cos, sin = (
                self.options[f"rotary_{f}"][position].cpu().double() for f in ("cos", "sin")
            )
            order = torch.arange(dim)
            interleaved = self.options.get("rotary_interleaved", True)
            real, imaginary = order.view(-1, 2).T if interleaved else order.view(2, -1)
            turned = torch.complex(x[:, real], x[:, imaginary]) * torch.complex(cos, sin)
            x[:, real], x[:, imaginary] = turned.real, turned.imag
        return x

    def snapshot(self):
        self.before = [arena.clone() for arena in self.arenas]

    def check_caches(self, skipped=()):
        """New tokens are there, rounded once, unless `skipped`. Every other byte is as it was."""
        for name, arena, cache, before in zip(
            "kv", self.arenas, self.caches, self.before, strict=False
        ):
            undone = arena.clone()
            geometry = (cache.shape, cache.stride(), cache.storage_offset())
            for b, past in enumerate(self.case.past):
                for i in range(self.new[b] * (past >= 0)):
                    if (b, i) in skipped:
                        continue
                    place, new = self.places[b][past + i], self.token(getattr(self, name), b, i)
                    exact = self.rotated(new, past + i) if name == "k" else new.cpu().double()
                    assert_stored(cache[place], exact / self.scale(f"{name}_scale"))
                    undone.as_strided(*geometry)[place] = before.as_strided(*geometry)[place]
            assert torch.equal(undone.view(torch.uint8), before.view(torch.uint8))

    def _packing(self, name):
        return {name: self.integers(self.starts)} if self.packed else {}

    def append(self, **changes):
        self.snapshot()
        options = self.options | self._packing("cu_seqlens") | {"q": self.q} | changes
        return call(self.backend, tw.append_kv, "append", *self.caches, self.k, self.v, **options)

    def attend(self, kernels, **changes):
        """The result and the LSE, both by token and then by head."""
        self.snapshot()
        options = self.options | self._packing("cu_seqlens_q") | {"return_softmax_lse": True}
        options |= {"k_cache": self.caches[0], "v_cache": self.caches[1]}
        options |= {"k": self.k, "v": self.v} if any(self.new) else {}
        out, lse = call(
            self.backend, tw.attention_with_kvcache, kernels, self.q, **options | changes
        )
        return out.cpu(), lse.mT.cpu()

    def exact(self, b, i, keys, values):
        """One query's result, its LSE, the size of the result's terms, and a logit's doubt."""
        options, (heads, kv_heads), past = self.options, self.case.heads, self.case.past[b]
        (left, right), causal = options.get("window_size", (-1, -1)), options.get("causal", False)
        position = past + i * (causal or left >= 0 or right >= 0 or "mask" in options)
        q = self.rotated(self.token(self.q, b, i), max(position, 0))
        # A rotated channel that lies on a tie, to within float32's noise, may round either way.
        noise = 2e-7 * q.abs().max() * bool(self.case.rotary_dim)
        low, q, high = ((q + x).to(self.case.dtype).double() for x in (-noise, 0, noise))
        at, key = len(keys) - self.queries[b] + i, torch.arange(len(keys))
        right = 0 if causal and "mask" not in options else right
        seen = (key >= self.leftpad[b]) & ((key >= at - left) | (left < 0))
        seen &= (key <= at + right) | (right < 0)
        if "mask" in options:
            count = min(self.queries[b], len(keys))
            mask = options["mask"].cpu().expand(len(self.queries), -1, -1)
            seen[len(keys) - count :] &= mask[b, i, self.queries[b] - count : self.queries[b]]
        k, v = (x[seen].repeat_interleave(heads // kv_heads, 1) for x in (keys, values))
        scale = options.get("softmax_scale", q.shape[-1] ** -0.5)
        logits, doubts = (q * k).sum(-1) * scale, ((high - low) * k.abs()).sum(-1) * abs(scale)
        if cap := options.get("softcap"):
            logits = cap * torch.tanh(logits / cap)
        if "alibi_slopes" in options:
            slopes = options["alibi_slopes"].cpu().expand(len(self.queries), heads)[b]
            logits -= slopes.double() * (key[seen] - at).abs()[:, None]
        sinks = options.get("sinks", torch.full((heads,), -math.inf)).cpu().double()
        lse = torch.cat([logits, sinks[None]]).logsumexp(0)
        terms = (logits - lse).exp()[..., None] * v
        return terms.sum(0), lse, terms.abs().sum(0), max(doubts.flatten().tolist(), default=0)

    def check_attention(self, out, lse, sequences=None):
        """Against the caches as they are now, which `check_caches` vouches for."""
        eps = torch.finfo(self.case.dtype).eps
        caches = [cache.cpu().float() for cache in self.caches]
        for b in range(len(self.queries)) if sequences is None else sequences:
            end = self.case.past[b] + self.new[b] if self.case.past[b] >= 0 else 0
            places = tuple(torch.tensor(self.places[b][:end], dtype=torch.int64).view(-1, 2).T)
            keys, values = (
                cache[places].double() * self.scale(f"{name}_scale")
                for name, cache in zip("kv", caches, strict=True)
            )
            for i in range(self.queries[b]):
                exact, exact_lse, size, doubt = self.exact(b, i, keys, values)
                # Half a step for rounding the probabilities, and half for the result.
                allowed = (eps + 1e-5 + 2 * doubt) * size
                assert ((self.token(out, b, i) - exact).abs() <= allowed).all(), (b, i)
                got = self.token(lse, b, i).double()
                torch.testing.assert_close(got, exact_lse, rtol=1e-6, atol=1e-5 + doubt)


def assert_stored(got, exact):
    """`got` is `exact` to within one rounding, and float32's noise."""
    info = torch.finfo(got.dtype)
    exact = exact.clamp(info.min, info.max)
    allowed = info.eps / 2 * exact.abs().clamp(min=info.tiny) + 1e-6 * exact.abs().max()
    assert ((got.cpu().double() - exact).abs() <= allowed).all()
