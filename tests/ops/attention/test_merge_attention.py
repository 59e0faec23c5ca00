import math

import pytest
import torch
from calls import launching
from conftest import assert_rounded
from kvcache import BF16, F16, F32

import tilewright as tw


def merged(backend, outs, lses):
    with launching(backend):
        return tw.merge_attention(outs, lses)


@pytest.mark.parametrize(
    "parts, shape, dtype", [(2, (3, 5, 4, 40), BF16), (5, (7, 3, 128), F16), (1, (2, 1, 1030), F32)]
)
def test_parts_agree_with_float64_and_absent_ones_count_for_nothing(portable, parts, shape, dtype):
    outs = portable.normal(parts, *shape, dtype=dtype)
    lses = portable.normal(parts, *shape[:-1], dtype=F32, std=3) + 200
    absent = portable.normal(*lses.shape) > 0.3
    absent.view(parts, -1)[:, 0] = True
    lses[absent] = -math.inf
    expected = (lses.double().softmax(0).nan_to_num()[..., None] * outs).sum(0)
    outs[absent] = math.nan
    out, lse = merged(portable, list(outs), tuple(lses.mT))
    assert out.dtype == dtype
    assert_rounded(out, expected)
    torch.testing.assert_close(lse.mT.double(), lses.double().logsumexp(0), rtol=1e-6, atol=0)


def test_attention_in_parts_is_attention_over_all(portable):
    q, k, v = (portable.normal(2, count, 2, 16, dtype=F32) for count in (3, 50, 50))
    spans = (slice(0, 20), slice(20, 20), slice(20, 50))
    parts = [tw.attention(q, k[:, span], v[:, span], return_softmax_lse=True) for span in spans]
    whole = tw.attention(q, k, v, return_softmax_lse=True)
    torch.testing.assert_close(merged(portable, *zip(*parts, strict=True)), whole)


def test_a_spoiled_part_spoils_only_its_row(portable):
    outs, lses = portable.normal(2, 3, 1, 8), portable.normal(2, 1, 3, dtype=F32)
    lses[1, 0, 2] = math.nan
    out, lse = merged(portable, outs, lses)
    assert out.isnan().all(-1).flatten().tolist() == lse.isnan()[0].tolist() == [False, False, True]


def test_no_queries_give_empty_results(portable):
    out, lse = tw.merge_attention(portable.normal(2, 0, 4, 8), portable.normal(2, 4, 0, dtype=F32))
    assert (out.shape, lse.shape) == ((0, 4, 8), (4, 0))


OUT, LSE = torch.ones(2, 3, 4, 8), torch.ones(2, 4, 3)


@pytest.mark.parametrize(
    "outs, lses, message",
    [
        (None, [LSE], "outs must be a list of tensors, got NoneType"),
        ([], [], "outs has 0 parts: want 1 to 64"),
        ([OUT, OUT], [LSE], "outs has 2 parts and lses has 1"),
        ([OUT, 1.0], [LSE, LSE], r"outs\[1\] must be a dense tensor"),
        ([OUT[0, 0]], [LSE], r"outs\[0\] is \[4, 8\]: want \[batch, queries"),
        ([OUT, OUT[:1]], [LSE, LSE], r"outs\[1\] is \[1, 3, 4, 8\]: want \[2, 3, 4, 8\]"),
        ([OUT, OUT.half()], [LSE, LSE], r"outs\[1\] is torch.float16: want .*float32"),
        ([OUT.double()], [LSE], r"outs\[0\] is torch.float64"),
        ([OUT], [LSE.mT], r"lses\[0\] is \[2, 3, 4\]: want \[2, 4, 3\]"),
        ([OUT], [LSE.half()], r"lses\[0\] is torch.float16: want .*float32"),
        ([OUT], [LSE.clone().requires_grad_()], r"lses\[0\] requires grad, and merge_attention"),
    ],
)
def test_bad_arguments_are_refused_by_name(outs, lses, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.merge_attention(outs, lses)


def test_it_is_planned():
    plan = tw.plan(tw.merge_attention, [OUT] * 3, [LSE] * 3, target="a100")
    assert (plan.name, plan.grid) == ("portable_merge_float32_128x3x8", 1)
