"""What the host can see is refused. What only the device can see gives NaN, and writes nothing."""

import math

import numpy as np
import pytest
import torch
from kvcache import BF16, FP8, Case, Scene

import tilewright as tw

PAGED = {"page": 16, "rotary_dim": 32}


def spoil(scene, fault):
    """Makes sequence 0 faulty. Returns the reference's complaint, and the tokens that are lost."""
    options, everything = scene.options, range(scene.new[0])
    if fault == "a long length":
        options["cache_seqlens"][0] = 2**31 - 1
        return "cache_seqlens", everything
    if fault == "an old page":
        options["block_table"][0, 1] = -1
        return "block_table", ()
    if fault == "the new page":
        options["block_table"][0, 9:] = scene.pages
        return "block_table", everything
    if fault == "a row":
        options["cache_batch_idx"][0] = scene.pages
        return "cache_batch_idx", everything
    last = scene.case.past[0] + scene.new[0] - 1
    if fault == "a full cache":
        scene.caches = [cache[:, :last] for cache in scene.caches]
        return "cache_seqlens", everything[-1:]
    options["rotary_cos"], options["rotary_sin"] = (
        options["rotary_cos"][:last],
        options["rotary_sin"][:last],
    )
    return "rotary_cos", everything[-1:]


@pytest.mark.parametrize("kernels, queries", [("decode", 2), ("append prefill", 17)])
@pytest.mark.parametrize(
    "fault",
    ["a long length", "an old page", "the new page", "short tables", "a row", "a full cache"],
)
@pytest.mark.one_in(2)
def test_a_fault_spoils_only_its_sequence(portable, kernels, queries, fault):
    unpaged = {"extras": ("cache_batch_idx",)}
    scene = Scene(
        portable,
        Case([150, 20], queries, **(unpaged if fault in ("a row", "a full cache") else PAGED)),
    )
    complaint, lost = spoil(scene, fault)
    if portable.name == "reference":
        with pytest.raises(ValueError, match=complaint):
            scene.attend(kernels)
        return scene.check_caches([(b, i) for b in range(2) for i in range(queries)])
    out, lse = scene.attend(kernels, num_splits=3 if kernels == "decode" else 1)
    assert out[0].isnan().all() and lse[0].isnan().all()
    scene.check_caches([(0, i) for i in lost])
    scene.check_attention(out, lse, [1])


def test_pages_before_the_window_may_be_gone(portable):
    scene = Scene(portable, Case([150, 20], 2, **PAGED), window_size=(5, 0))
    scene.options["block_table"][0, :9] = -1
    scene.check_attention(*scene.attend("decode"))


@pytest.mark.parametrize("kernels, longest", [("decode", 2), ("append prefill", 20)])
@pytest.mark.parametrize("flaw", ["falls", "negative", "past the end", "too long"])
def test_bad_packing_spoils_everything(portable, kernels, longest, flaw):
    scene = Scene(portable, Case([5, 9], [longest, 1], **PAGED), max_seqlen_q=longest)
    starts = {
        "falls": [0, 2, 1],
        "negative": [-1, 1, 2],
        "past the end": [1, longest, longest + 2],
        "too long": [0, 0, longest + 1],
    }
    changes = {"cu_seqlens_q": scene.integers(starts[flaw])}
    if portable.name == "reference":
        with pytest.raises(ValueError, match="cu_seqlens_q"):
            scene.attend(kernels, **changes)
    else:
        assert all(result.isnan().all() for result in scene.attend(kernels, **changes))
    scene.check_caches([(b, i) for b in range(2) for i in range(longest)])


def test_a_bad_slot_or_position_writes_nothing(portable):
    scene = Scene(portable, Case([0], [3], page=4, rotary_dim=16))
    slots = torch.tensor([4 * scene.pages, 2**32, 0], device=portable.device)
    options = dict.fromkeys(("cache_seqlens", "block_table", "cu_seqlens"))
    options |= {"slot_mapping": slots, "positions": scene.integers([0, 1, scene.capacity])}
    if portable.name == "reference":
        with pytest.raises(ValueError, match="slot_mapping has slot"):
            scene.append(**options)
    else:
        assert scene.append(**options)[2].isnan().all()
    scene.check_caches([(0, i) for i in range(3)])


def zeros(*shape, dtype=BF16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


def indices(*shape):
    return zeros(*shape, dtype=torch.int32)


def good_call():
    tokens = {"q": zeros(2, 1, 4, 32), "k": zeros(2, 1, 2, 32) + 1, "v": zeros(2, 1, 2, 32) + 1}
    return tokens | {
        "k_cache": zeros(2, 8, 2, 32),
        "v_cache": zeros(2, 8, 2, 32),
        "cache_seqlens": 3,
    }


def tables(*shape):
    return {"rotary_cos": zeros(*shape), "rotary_sin": zeros(*shape)}


SHARED_REFUSALS = [
    ({"q": [1.0]}, "q must be a dense tensor, got list"),
    ({"v": None}, "k is given and v is None"),
    ({"v_cache": None}, "k_cache is given and v_cache is None"),
    ({"cache_seqlens": None}, "k is given and cache_seqlens is None"),
    ({"cache_seqlens": 8}, "cache_seqlens is 8 with 1 new tokens: want at most the 8"),
    ({"cache_seqlens": 1.5}, "cache_seqlens must be a tensor or an int"),
    ({"cache_seqlens": indices(3)}, r"cache_seqlens is \[3\]: want \[2\]"),
    ({"cache_seqlens": zeros(2)}, "cache_seqlens is torch.bfloat16: want int32 or int64"),
    ({"v": zeros(2, 1, 2, 32, device="meta")}, "v is on meta: want cpu"),
    ({"v": zeros(2, 1, 2, 32).half()}, "v is torch.float16: want bfloat16"),
    ({"v": zeros(2, 2, 2, 32)}, r"v is \[2, 2, 2, 32\]: want \[2, 1, 2, D of V\]"),
    ({"q": zeros(2, 1, 3, 32)}, "q has 3 heads and k_cache has 2"),
    ({"q": zeros(2, 1, 4, 32, requires_grad=True)}, "q requires grad"),
    ({"k_cache": zeros(2, 8, 2, 16)}, r"k_cache is \[2, 8, 2, 16\]: want"),
    ({"k_cache": zeros(2, 8, 2, 32, dtype=FP8)}, "v_cache is torch.bfloat16: want float8_e4m3fn"),
    ({"k_cache": zeros(1, 8, 2, 32).expand(2, -1, -1, -1)}, "k_cache has strides"),
    ({"k_cache": zeros(1, 8, 2, 32), "v_cache": zeros(1, 8, 2, 32)}, "a row for each sequence"),
    ({"v": zeros(2, 1, 2, 520), "v_cache": zeros(2, 8, 2, 520)}, "size 520: want 1 to 512"),
    ({"rotary_cos": zeros(8, 16)}, "rotary_cos is given and rotary_sin is None"),
    (tables(8, 32), "want 1 to 16 columns"),
    (tables(3, 16), "rotary_cos has 3 rows: want 4"),
    ({"block_table": indices(2, 1), "cache_batch_idx": indices(2)}, "are both given"),
    ({"k_scale": 2.0}, "k_scale is given and k_cache is torch.bfloat16"),
    ({"v_scale": 0.0}, "v_scale is 0.0"),
]


@pytest.mark.parametrize(
    "op, changes, message",
    [
        *((op, *x) for op in (tw.append_kv, tw.attention_with_kvcache) for x in SHARED_REFUSALS),
        (tw.append_kv, {"slot_mapping": indices(2)}, "slot_mapping and cache_seqlens are both"),
        (tw.append_kv, {"cu_seqlens": indices(3)}, r"k is \[2, 1, 2, 32\]: want \[T, heads, D\]"),
        (tw.attention_with_kvcache, {"window_size": 5}, "window_size must be two ints"),
        (tw.attention_with_kvcache, {"softcap": -1}, "softcap is -1"),
        (tw.attention_with_kvcache, {"softmax_scale": math.nan}, "softmax_scale is nan"),
        (tw.attention_with_kvcache, {"num_splits": -1}, "num_splits is -1"),
        (tw.attention_with_kvcache, {"sinks": zeros(2)}, r"sinks is \[2\]: want \[4\]"),
        (tw.attention_with_kvcache, {"mask": zeros(1, 1)}, "mask is torch.bfloat16: want bool"),
        (tw.attention_with_kvcache, {"mask": zeros(2, 2) > 0}, r"want \[1, 1\] or \[2, 1, 1\]"),
        (tw.attention_with_kvcache, {"alibi_slopes": zeros(3, 4)}, r"want \[4\] or \[2, 4\]"),
    ],
)
def test_bad_arguments_are_refused_by_name_before_any_write(op, changes, message):
    arguments = good_call() | changes
    attempts = (op, lambda **given: tw.plan(op, target="h100", **given))
    for attempt in attempts[: 1 if "grad" in message else 2]:
        with pytest.raises((TypeError, ValueError), match=message):
            attempt(**arguments)
    assert not arguments["k_cache"].float().any()


def test_a_tensor_that_requires_grad_runs_under_no_grad(reference_only):
    arguments = good_call() | {"q": zeros(2, 1, 4, 32, requires_grad=True)}
    with torch.no_grad():
        assert (tw.attention_with_kvcache(**arguments) == 0.25).all()


@pytest.mark.parametrize("pair", [list, torch.tensor, np.array])
def test_a_window_is_any_pair(reference_only, pair):
    q, k, v = (torch.randn(2, length, 2, 32) for length in (3, 40, 40))
    expected = tw.attention_with_kvcache(q, k, v, window_size=(7, 1))
    assert torch.equal(tw.attention_with_kvcache(q, k, v, window_size=pair([7, 1])), expected)
    assert not torch.equal(tw.attention_with_kvcache(q, k, v), expected)
