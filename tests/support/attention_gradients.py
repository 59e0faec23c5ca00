"""A call of `tw.attention`, its gradients, and those that autograd takes of it in float64."""

import math
from itertools import accumulate, pairwise
from typing import NamedTuple
from unittest import mock

import torch
from drawing import guarded
from kvcache import F32

import tilewright as tw
from tilewright.ops.attention.backward import api, reference
from tilewright.ops.attention.backward.op import Backward
from tilewright.ops.attention.backward.plan import hopper
from tilewright.runtime.triton.program import Program

CAUSAL = {"causal": True}
LAUNCHES = {"reference": [], "portable": ["dq", "dkv", "dkv"], "hopper": ["items"]}


class Case(NamedTuple):
    """Counts that are lists make the tokens packed, with NaN in two more before and after them."""

    queries: int | list
    keys: int | list
    options: dict = CAUSAL
    heads: tuple = (2, 1)
    sizes: tuple = (16, 16)
    dtype: torch.dtype = F32
    extras: tuple = ()
    batch: int = 1


def exact(q, k, v, sinks, slopes, causal=False, window_size=(-1, -1), softcap=0, **rest):
    """One sequence's result and LSE. A sink of -1e4 stands for none, and keeps NaN away."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    logits = torch.einsum("qhd,khd->hqk", q, k) * rest.get("softmax_scale", q.shape[-1] ** -0.5)
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    places = torch.arange(len(k) - len(q), len(k), device=q.device)
    ahead = torch.arange(len(k), device=q.device) - places[:, None]
    left, right = (math.inf if side < 0 else side for side in window_size)
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    logits = (logits - slopes[:, None, None] * ahead.abs()).masked_fill(hidden, -math.inf)
    logits = torch.cat([logits, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", logits.softmax(-1)[..., :-1], v), logits.logsumexp(-1)


class Scene:
    def __init__(self, backend, case):
        self.backend, self.case, self.options = backend, case, dict(case.options)
        self.packed, (heads, kv_heads) = isinstance(case.queries, list), case.heads
        self.spans = [self._spans(*one) for one in (("q", case.queries), ("k", case.keys))]
        shapes = ((heads, case.sizes[0]), (kv_heads, case.sizes[0]), (kv_heads, case.sizes[1]))
        self.leaves = list(map(self._tokens, (case.queries, case.keys, case.keys), shapes))
        self.dout = self._tokens(case.queries, (heads, case.sizes[1]))
        self.dlse = backend.normal(*self.dout.shape[:-1], dtype=F32).mT * ("lse" in case.extras)
        if "sinks" in case.extras:
            self.leaves.append(backend.normal(heads, dtype=case.dtype))
        self.slopes = backend.normal(len(self.spans[0]), heads, dtype=F32).abs() / 30
        self.slopes *= "alibi" in case.extras
        if "alibi" in case.extras:
            self.options["alibi_slopes"] = self.slopes

    def _spans(self, name, counts):
        if not self.packed:
            return range(self.case.batch)
        starts = list(accumulate(counts, initial=2))
        self.options[f"cu_seqlens_{name}"] = torch.tensor(starts, device=self.backend.device)
        return [slice(*span) for span in pairwise(starts)]

    def _tokens(self, counts, head):
        outer = (sum(counts) + 4,) if self.packed else (self.case.batch, counts)
        t = self.backend.normal(*outer, *head, dtype=self.case.dtype)
        if self.packed:
            t[:2] = t[-2:] = math.nan
        return t

    def attend(self, q, k, v, sinks=None):
        return tw.attention(q, k, v, sinks=sinks, return_softmax_lse=True, **self.options)

    def gradients(self, attend=None, launches=2):
        """Proves that the kernels gave them, or on the reference's backend, the reference."""
        leaves = [t.detach().requires_grad_() for t in self.leaves]
        results = (attend or self.attend)(*leaves)[: 1 + ("lse" in self.case.extras)]
        can_run = hopper.can_run if self.backend.name == "hopper" else lambda *_: False
        with (
            mock.patch.object(hopper, "can_run", can_run),
            mock.patch.object(Backward, "of", Backward),
            mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as ran,
            mock.patch.object(reference, "run", wraps=reference.run) as evaluate,
            mock.patch.object(api, "_backward", guarded()(api._backward)),
        ):
            grads = torch.autograd.grad(results, leaves, (self.dout, self.dlse)[: len(results)])
        names = [one.args[0].kernel.fn.__name__.split("_")[-1] for one in ran.mock_calls]
        ours = [name for name in names if name in ("dq", "dkv", "items")]
        assert ours == LAUNCHES[self.backend.name][:launches]
        assert evaluate.call_count == (self.backend.name == "reference")
        return grads

    def expected(self):
        leaves = [t.double().requires_grad_() for t in self.leaves]
        q, k, v, sinks = (*leaves, torch.full_like(self.slopes[0], -1e4).double())[:4]
        loss = 0
        if self.packed:  # The LSE of padding is its sink.
            loss = (self.dlse[:, [0, 1, -2, -1]].sum(1) * sinks).sum()
        for own, seen, slopes in zip(*self.spans, self.slopes.double(), strict=True):
            out, lse = exact(q[own], k[seen], v[seen], sinks, slopes, **self.case.options)
            loss = loss + (out * self.dout[own]).sum() + (lse.T * self.dlse.mT[own]).sum()
        return torch.autograd.grad(loss, leaves)

    def check(self, grads):
        """On the way the result, the weights and the gradient are each rounded by half a step."""
        step = torch.finfo(self.case.dtype).eps + 1e-5
        for got, leaf, wanted in zip(grads, self.leaves, self.expected(), strict=True):
            assert (got.shape, got.dtype) == (leaf.shape, leaf.dtype)
            if leaf.numel():
                assert (got - wanted).abs().max() <= 2 * step * max(wanted.abs().max(), 1)
            # Terms of about 1 cancel in a sink's, and to nothing where each query sees one key.
            if leaf.dim() > 1 and wanted.any():
                assert (got - wanted).norm() <= step * wanted.norm()


def assert_same_bits(got, expected):
    assert all(torch.equal(one, other) for one, other in zip(got, expected, strict=True))
