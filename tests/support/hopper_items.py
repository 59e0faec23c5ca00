"""Calls for the Hopper attention kernel, and a stand-in that makes the same of its items."""

import math
import random

import torch
from kvcache import BF8, F16, FP8, Case

from tilewright.ops.attention.plan.hopper.work import Item
from tilewright.ops.attention.plan.problem import Tensors

CAUSAL = {"causal": True}
WHOLE, SHARED = "schedule", "schedule combine"
D128 = {"new": 0, "heads": (8, 2), "sizes": (128, 128), "page": 16}
D64 = {"new": 0, "heads": (7, 1), "sizes": (64, 64)}
MLA = {"new": 0, "sizes": (576, 512), "extras": ("latent",)}
# For each, the workers, the launches, the case and its options.
CASES = {
    "a prompt": (5, WHOLE, Case([290], [290], **D128), CAUSAL),
    "a mixed batch": (
        8,
        SHARED,
        Case([900, 70, -1, 1500, 0, 33, 700], [1, 70, 2, 40, 0, 33, 3], spare_tokens=3, **D128),
        CAUSAL,
    ),
    "a chunk in four lanes": (12, SHARED, Case([2100], [60], **D128), CAUSAL),
    "a wave and a rest": (5, SHARED, Case([1400, 20], [90, 30], **D128), CAUSAL),
    "many share a tile": (132, SHARED, Case([17000], [3], **D128), CAUSAL),
    "tens share a tile": (100, SHARED, Case([7000], [20], **D128), CAUSAL),
    "some share a tile": (20, SHARED, Case([3000], [20], **D128), CAUSAL),
    "a window": (8, SHARED, Case([1500, 300], [40, 70], **D128), {"window_size": (700, 5)}),
    "three groups": (7, SHARED, Case([1100, 100], 40, dtype=F16, extras=("leftpad",), **D64), {}),
    "every option": (
        7,
        "append " + SHARED,
        Case(
            [1000, 0, 200],
            [20, 45, 1],
            heads=(6, 2),
            sizes=(80, 40),
            page=5,
            rotary_dim=32,
            layout="slices",
            extras=("sinks", "alibi per sequence", "leftpad", "mask per sequence", "int64"),
        ),
        {"softcap": 3.0, "max_seqlen_q": 45},
    ),
    "fp8": (
        8,
        SHARED,
        Case([900, 140], [1, 140], cache_dtype=FP8, **D128),
        {"k_scale": 0.5, "v_scale": 3.0, **CAUSAL},
    ),
    "wide bf8": (
        2,
        WHOLE,
        Case([150, 9], 9, 0, (4, 2), (256, 256), F16, BF8, 3, extras=("scales", "mask")),
        {"num_splits": 1},
    ),
    "heads of 256": (
        3,
        WHOLE,
        Case([300], 150, 0, (2, 1), (256, 256), page=48, layout="head-major"),
        {"window_size": (100, 0), "num_splits": 1},
    ),
    "192 by 128": (
        2,
        WHOLE,
        Case([270, 270], 140, 0, (1, 1), (192, 128), extras=("cache_batch_idx",)),
        {"num_splits": 1, **CAUSAL},
    ),
    "latent": (6, SHARED, Case([700, 1, -1, 400], 2, heads=(16, 1), page=64, **MLA), CAUSAL),
    "latent, 96 heads": (6, SHARED, Case([500, 130], [1, 2], heads=(96, 1), page=1, **MLA), CAUSAL),
    "latent fp8": (
        4,
        SHARED,
        Case([330], 1, 0, (8, 1), (320, 256), cache_dtype=FP8, extras=("latent", "sinks")),
        {},
    ),
}


class StandIn:
    """Its workers follow the entries as the kernel's do, in any order."""

    def __init__(self, problem, launch, target, gpu):
        self.problem, self.launch, self.cfg = problem, launch, launch.config

    def __call__(self, tensors, lists, stream):
        entries, due = lists.items.view(-1, len(Item._fields)), list(range(self.launch.workers))
        draw = random.Random(0)
        working = list(range(len(due)))
        while working:
            worker = draw.choice(working)
            item = Item(*entries[due[worker]].tolist())
            if not item.blocks:
                working.remove(worker)
                continue
            self._run(Tensors(*tensors), lists, item)
            due[worker] = item.next or int(lists.ticket[0])
            lists.ticket[0] += not item.next

    def _read(self, t, item, keys):
        pages, rows = keys * 0 + item.page, keys
        if t.table is not None:
            pages = t.table[item.sequence, keys // self.problem.page_rows]
            pages, rows = pages.clamp(0, self.problem.pages - 1), keys % self.problem.page_rows
        options = self.problem.options
        for cache, scales, scale in (
            (t.k_cache, t.k_scale, options.k_scale),
            (t.v_cache, t.v_scale, options.v_scale),
        ):
            values = cache[pages, rows] if cache.dim() == 4 else cache[pages + rows]
            scale *= 1 if scales is None else scales.expand(cache.shape[-2])[item.kv_head]
            yield values[:, item.kv_head].double() * scale

    def _logits(self, t, item, heads, keys, scores):
        """`[tokens, heads, keys]`."""
        options, logits = self.problem.options, scores * self.problem.softmax_scale
        ahead = keys - (item.position + torch.arange(item.tokens))[:, None, None]
        if options.softcap:
            logits = options.softcap * (logits / options.softcap).tanh()
        if t.slopes is not None:
            slopes = t.slopes.expand(self.problem.batch, -1)[item.sequence, heads, None]
            logits = logits - slopes.double() * ahead.abs()
        hidden = (ahead < -options.reach[0]) | (ahead > options.reach[1])
        if t.mask is not None:
            draft = keys - item.position + item.token
            mask = t.mask.expand(self.problem.batch, -1, -1)[item.sequence, item.token :]
            hidden |= (draft >= 0) & ~mask[: item.tokens, None, draft.clamp(min=0)]
        return logits.masked_fill(hidden, -math.inf)

    def _run(self, t, lists, item):
        cfg, outer = self.cfg, () if self.problem.packed else (item.sequence,)
        heads = slice(item.head, min(item.head + cfg.heads, (item.kv_head + 1) * cfg.group))
        place = (*outer, slice(item.row, item.row + item.tokens), heads)
        keys = item.block * cfg.keys + torch.arange(item.blocks * cfg.keys)
        keys = keys[(keys >= item.begin) & (keys < item.stop)]
        k, v = self._read(t, item, keys)
        logits = self._logits(t, item, heads, keys, t.q[place].double() @ k.T)
        lse = logits.logsumexp(-1) + lists.faults[item.sequence]
        if t.sinks is not None and not item.rank:
            lse = lse.logaddexp(t.sinks[heads].double())
        out = (logits - lse.clamp(min=-1e37)[..., None]).exp() @ v
        if item.slot < 0:
            t.out[place] = out
            if t.lse is not None:
                t.lse.mT[place] = lse
            return
        partial = lists.partials.view(-1, cfg.partial_floats)[item.slot]
        rows = torch.arange(item.tokens)[:, None] * cfg.heads + torch.arange(out.shape[1])
        partial[: -cfg.rows].view(cfg.rows, -1)[rows, : cfg.value_size] = out.float()
        partial[-cfg.rows :][rows] = (lse / math.log(2)).float()
