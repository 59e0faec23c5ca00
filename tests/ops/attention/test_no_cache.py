"""`tw.attention`, called as FlashAttention is."""

import math
from itertools import accumulate, pairwise

import pytest
import torch
from kvcache import F16, F32, call

import tilewright as tw


def exact(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, slopes=None, sinks=None):
    """One sequence's result, its LSE, and the size of the result's terms."""
    q, k, v = (t.cpu().double().transpose(0, 1) for t in (q, k, v))
    k, v = (t.repeat_interleave(len(q) // len(t), 0) for t in (k, v))
    logits = q @ k.mT * q.shape[-1] ** -0.5
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    if slopes is not None:
        logits = logits - slopes.cpu()[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in map(int, window_size))
    logits = logits.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    lse = logits.logsumexp(-1)
    lse = lse if sinks is None else lse.logaddexp(sinks.cpu().double()[:, None])
    shares = (logits - lse[..., None]).exp().nan_to_num()
    return (shares @ v).transpose(0, 1), lse, (shares @ v.abs()).transpose(0, 1)


def assert_agrees(out, lse, expected):
    exact_out, exact_lse, size = expected
    assert ((out.cpu() - exact_out).abs() <= (torch.finfo(out.dtype).eps + 1e-5) * size).all()
    torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=1e-6, atol=1e-5)


def starts_of(backend, counts):
    return torch.tensor([0, *accumulate(counts)], dtype=torch.int32, device=backend.device)


@pytest.mark.parametrize(
    "kernels, queries, keys, options",
    [
        ("prefill", 40, 40, {"causal": True}),
        ("prefill", 33, 7, {"causal": True, "softcap": 2.0}),
        ("prefill", 20, 90, {"window_size": torch.tensor([30, 2])}),
        ("decode", 3, 150, {"window_size": tuple(torch.tensor([70, 1]))}),
        ("decode", 2, 0, {}),
    ],
)
def test_a_batch_agrees_with_float64(portable, kernels, queries, keys, options):
    q, (k, v) = portable.normal(2, queries, 4, 24), portable.normal(2, keys, 2, 2, 24).unbind(2)
    out, lse = call(portable, tw.attention, kernels, q, k, v, return_softmax_lse=True, **options)
    for b in range(2):
        assert_agrees(out[b], lse[b], exact(q[b], k[b], v[b], **options))


@pytest.mark.parametrize(
    "kernels, queries, keys",
    [("prefill", [20, 0, 5, 3], [70, 9, 2, 0]), ("decode", [1, 2, 0], [200, 1, 5])],
)
def test_packed_queries_and_keys_have_lengths_of_their_own(portable, kernels, queries, keys):
    q = portable.normal(sum(queries), 2, 32, dtype=F16)
    k, v = (portable.normal(sum(keys), 1, size, dtype=F16) for size in (32, 16))
    slopes, sinks = portable.normal(len(keys), 2, dtype=F32).abs() / 9, portable.normal(2)
    starts = [starts_of(portable, counts) for counts in (queries, keys)]
    out, lse = call(
        *(portable, tw.attention, kernels, q, k, v),
        **{"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1]},
        **{"max_seqlen_q": max(queries), "max_seqlen_k": torch.tensor(max(keys))},
        **{"causal": True, "alibi_slopes": slopes, "sinks": sinks, "return_softmax_lse": True},
    )
    spans = ([slice(*span) for span in pairwise(one.tolist())] for one in starts)
    for b, (own, seen) in enumerate(zip(*spans, strict=True)):
        expected = exact(q[own], k[seen], v[seen], True, slopes=slopes[b], sinks=sinks)
        assert_agrees(out[own], lse[:, own], expected)


@pytest.mark.parametrize("starts", [[0, 6, 5], [-1, 4, 8], [0, 5, 10], [0, 1, 9]], ids=str)
def test_bad_starts_of_keys_spoil_everything(portable, starts):
    q, k = portable.normal(2, 1, 16), portable.normal(9, 1, 16)
    options = {"cu_seqlens_q": starts_of(portable, [1, 1]), "max_seqlen_k": 7}
    options["cu_seqlens_k"] = torch.tensor(starts, device=portable.device)
    if portable.name == "reference":
        with pytest.raises(ValueError, match="cu_seqlens_k goes from"):
            tw.attention(q, k, k, **options)
    else:
        assert call(portable, tw.attention, "decode", q, k, k, **options).isnan().all()


PACKED = dict.fromkeys("qkv", torch.ones(6, 2, 8))
STARTS = torch.tensor([0, 2, 6])


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"k": None}, "k must be a dense tensor, got None"),
        ({"k": torch.ones(1, 5, 2, 8)}, r"k is \[1, 5, 2, 8\]: want \[2, tokens, kv_heads, 8\]"),
        ({"k": torch.ones(2, 5, 2, 8).half()}, "k is torch.float16: want float32"),
        ({"window_size": (-2, None)}, r"window_size\[0\] is -2"),
        ({"window_size": torch.ones(2)}, r"window_size\[0\] must be an int"),
        ({"max_seqlen_k": -1}, "max_seqlen_k is -1"),
        (PACKED | {"cu_seqlens_q": STARTS}, "cu_seqlens_q is given and cu_seqlens_k is None"),
        (PACKED | {"cu_seqlens_k": STARTS}, "cu_seqlens_k is given and cu_seqlens_q is None"),
        (PACKED | {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS[1:]}, r"is \[2\]: want \[3\]"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.attention(**dict.fromkeys("qkv", torch.ones(2, 5, 2, 8)) | changes)
