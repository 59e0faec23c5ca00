"""Each limit in `docs/limits.md` is the real one: it is taken, and one more is refused."""

import re
from unittest import mock

import pytest
import torch
from conftest import ROOT

import tilewright as tw

PAGE = (ROOT / "docs/limits.md").read_text()
STATED = dict(re.findall(r"^\| (.+) \| (\d.*) \|$", PAGE, re.MULTILINE))
SMALL = {"tile": (16, 16, 16), "schedule": tw.DataParallel()}


def number(text):
    """From "1,024" or "2^31 - 2^20"."""
    terms = [term.replace(",", "").partition("^") for term in text.split(" - ")]
    first, *rest = (int(base) ** int(power or 1) for base, _, power in terms)
    return first - sum(rest)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def planned(op, *args, **options):
    assert all(tw.plan(op, *args, target=target, **options).grid for target in ("h100", "a100"))


def product(m=1, n=1, k=8, batch=1, **options):
    planned(tw.gemm, meta(batch, m, k), meta(batch, k, n), **options)


def route(tokens=1, experts=1024, **options):
    with mock.patch("tilewright.ops.route.api._real") as run:
        tw.route(torch.zeros(1).expand(tokens, experts), 1, **options)
    run.assert_called_once()


def mixture(tokens=1, experts=2, top_k=1, hidden=8):
    weights = meta(experts, 16, hidden), meta(experts, hidden, 8)
    ids = meta(tokens, top_k, dtype=torch.int32)
    planned(tw.fused_moe, meta(tokens, hidden), *weights, ids.float(), ids)


def attention(batch=1, key=16, value=16, pages=1, rows=1, columns=1):
    caches = (meta(pages, rows, 1, size) for size in (key, value))
    table = meta(batch, columns, dtype=torch.int32)
    options = {"block_table": table, "cache_seqlens": table[:, 0]}
    planned(tw.attention_with_kvcache, meta(batch, 1, 1, key), *caches, **options)


def with_batch(count):
    """A batch and a table's width whose product is `count`."""
    batch = next(batch for batch in range(64, 2**16) if count % batch == 0)
    attention(batch, columns=count // batch)


CALLS = {
    "Rows of a product": lambda n: product(m=n),
    "Columns of a product, with those of its gate": lambda n: product(n=n),
    "K": lambda n: product(k=n, schedule=tw.DataParallel()),
    "Output tiles of a product, over its batch": lambda n: product(
        16 * 2, batch=-(-n // 2), **SMALL
    ),
    "K steps of all the tiles that workers share": lambda n: product(
        k=32, batch=-(-n // 2), tile=(16, 16, 16), schedule=tw.SplitK(2)
    ),
    "Rows to quantize, over the batch": lambda n: tw.quantize(meta(n, 1), "fp8", block=(-1, 1)),
    "Columns to quantize": lambda n: tw.quantize(meta(1, n), "fp8", block=(1, -1)),
    "Blocks to quantize": lambda n: tw.quantize(meta(2, -(-n // 2)), "fp8", block=(1, 1)),
    "Experts to route among": lambda n: route(experts=n),
    "Groups of experts": lambda n: route(experts=n, groups=n),
    "Tokens to route": lambda n: route(tokens=n),
    "Experts of `fused_moe`": lambda n: mixture(experts=n),
    "Groups of `grouped_linear`": lambda n: planned(
        tw.grouped_linear, meta(1, 8), meta(n, 8, 8), meta(n, dtype=torch.int32)
    ),
    "`top_k` of `fused_moe`": lambda n: mixture(top_k=n),
    "Tokens times `top_k`": lambda n: mixture(tokens=-(-n // 2), top_k=2),
    "Hidden size, or rows of an expert's `gate_up`": lambda n: mixture(hidden=n),
    "Head size of K": lambda n: attention(key=n),
    "Head size of V": lambda n: attention(value=n),
    "Packed keys of `attention`": lambda n: planned(
        *(tw.attention, meta(1, 1, 16), *[meta(n, 1, 16)] * 2),
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), meta(2, dtype=torch.int32)),
    ),
    "Parts to merge": lambda n: planned(
        tw.merge_attention, meta(n, 1, 1, 8), meta(n, 1, 1, dtype=torch.float32)
    ),
    "Heads to merge, over all queries": lambda n: planned(
        tw.merge_attention, meta(1, n, 1, 8), meta(1, 1, n, dtype=torch.float32)
    ),
    "Tokens times query heads": lambda n: attention(batch=n),
    "Length of a sequence": lambda n: planned(
        tw.attention_with_kvcache, meta(1, 1, 1, 16), *[meta(1, n, 1, 16)] * 2
    ),
    "Rows of a cache, over all its pages or sequences": lambda n: attention(pages=n),
    "Batch times the positions that a sequence can hold": with_batch,
}


@pytest.mark.parametrize("quantity", sorted({*STATED, *CALLS}))
def test_a_limit_is_taken_and_one_more_is_refused(quantity, reference_only):
    call, limit = CALLS[quantity], number(STATED[quantity])
    call(limit)
    with pytest.raises(ValueError, match=rf"(want|must be) .*({limit}|2\*\*{limit.bit_length()})"):
        call(limit + 1)
