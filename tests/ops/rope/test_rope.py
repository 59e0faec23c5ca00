"""The rotary embedding that the vLLM plugin runs, beside complex numbers in float64."""

import pytest
import torch
from calls import launching
from conftest import assert_rounded, needs_triton
from drawing import guarded
from offline_norm import compile_rope

from tilewright.ops.rope.api import rope


def exact(x, angles, weight=None):
    x = x.double()
    if weight is not None:
        x = x / (x.square().mean(-1, keepdim=True) + 0.25).sqrt() * weight.double()
    turned = torch.complex(*x.chunk(2, -1)) * torch.complex(*angles.double()[:, None].chunk(2, -1))
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(
    "heads, kv_heads, size", [(32, 8, 128), (3, 1, 6), (5, 5, 80), (0, 2, 512)]
)
@pytest.mark.parametrize("normed", [False, True])
def test_slices_of_a_fused_row_are_rotated(portable, heads, kv_heads, size, normed):
    row, table = portable.normal(3, heads + 2 * kv_heads, size), portable.normal(9, size)
    q, k, v = row.split([heads, kv_heads, kv_heads], 1)
    v.fill_(torch.nan)
    positions = torch.tensor([8, 7, 0, 7, 3, 7], device=portable.device)[::2]
    weights = [portable.normal(size) if normed else None for _ in "qk"]
    with launching(portable), guarded():
        results = rope(q, k, *table.chunk(2, 1), positions, *weights, 0.25)
    for got, x, weight in zip(results, (q, k), weights, strict=True):
        assert got.is_contiguous() and got.dtype == x.dtype
        assert_rounded(got, exact(x, table[positions], weight))


def test_tables_may_have_a_row_for_each_token_and_a_column_for_each_channel(portable):
    x, cos, sin = portable.normal(3, 2, 24), portable.normal(3, 24), portable.normal(3, 24)
    with launching(portable):
        q, _ = rope(x, x[:, :1], cos, sin)
    turned = x.double().roll(12, 2) * (torch.arange(24, device=x.device) - 11.5).sign()
    assert_rounded(q, x.double() * cos[:, None] + turned * sin[:, None])


def test_a_position_outside_the_table_gives_nan(portable):
    x, table = portable.normal(4, 2, 16), portable.normal(5, 16)
    with launching(portable):
        q, k = rope(x, x, *table.chunk(2, 1), torch.tensor([-1, 4, 5, 2**40], device=x.device))
    assert q[[0, 2, 3]].isnan().all() and k[[0, 2, 3]].isnan().all()
    assert_rounded(k[1:2], exact(x[1:2], table[4:]))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"q": torch.ones(2, 4, 7)}, r"q is \[2, 4, 7\]: want \[tokens, heads, even"),
        ({"k": torch.ones(3, 1, 8)}, r"k is \[3, 1, 8\].*want \[2, 1, 8\]"),
        ({"k": torch.ones(2, 1, 16)[..., ::2]}, "with contiguous rows"),
        ({"positions": torch.arange(1)}, r"positions is \[1\].*want \[2\]"),
        ({"sin": torch.ones(4, 4)}, r"sin is \[4, 4\].*want \[5, 4\]"),
        ({"q_weight": torch.ones(8)}, "want both or neither"),
    ],
)
def test_what_the_kernel_cannot_read_is_refused(changes, message):
    given = {"q": torch.ones(2, 4, 8), "k": torch.ones(2, 1, 8), "positions": torch.arange(2)}
    with pytest.raises(ValueError, match=message):
        rope(**given | {"cos": torch.ones(5, 4), "sin": torch.ones(5, 4)} | changes)


@needs_triton
def test_it_compiles_to_vectors_that_follow_the_wait(elsewhere):
    before, found, after = elsewhere(compile_rope).partition("ld.global.v4")
    assert found and "griddepcontrol.wait" in before and "st.global.v4" in after
    assert "global.b16" not in before + after
