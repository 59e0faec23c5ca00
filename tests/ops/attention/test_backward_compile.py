"""Attention's backward kernels compile for each target, and keep their sums in registers."""

import re

import pytest
import torch
from compiling import ARCHITECTURES, needs_gluon
from conftest import needs_triton, seldom
from offline_backward import Shape, backward_of, compile_backward, compile_hopper

from tilewright.ops.attention.backward.plan import tilings
from tilewright.planning.targets import TARGETS

SMALL_HEADS = Shape(heads=(64, 8), sizes=(64, 64))
HARD_SHAPES = [
    Shape(heads=(14, 2), sizes=(96, 96), everything=True),
    Shape(sizes=(256, 256)),
    Shape(sizes=(256, 256), dtype=torch.float32),
]


def last_loop(code):
    """Of those with products. A barrier's retries lie past the exit, and jump back too."""
    lines = [(int(x, 16), text) for x, text in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", code)]
    jumps = [(x, re.search(r"BRA.*0x(\w+)", text)) for x, text in lines]
    spans = [(int(to[1], 16), end) for end, to in jumps if to]
    loops = ["\n".join(text for x, text in lines if start <= x <= end) for start, end in spans]
    return [loop for loop in loops if "HGMMA" in loop and "EXIT" not in loop][-1]


@needs_gluon  # The counts are those of that version of Triton.
@pytest.mark.parametrize("shape", [seldom(Shape()), seldom(SMALL_HEADS)], ids=str)
def test_a_step_spills_nothing_and_waits_only_for_its_scores(elsewhere, shape):
    compiled = elsewhere(compile_backward, shape, "h100")
    planned = tilings.tilings_of(backward_of(shape, "h100").problem, TARGETS["h100"])
    for (tiling, smem_bytes, code), wanted in zip(compiled, planned, strict=True):
        assert tiling == wanted and tiling.per_sm * smem_bytes <= TARGETS["h100"].smem_bytes
        loop = last_loop(code)
        assert "LDGSTS.E.BYPASS.128" in loop
        assert not re.search("LDL|STL|STS[M. ](?!E)", loop)
        assert loop.count("WARPGROUP.DEPBAR") == 2  # With more, ptxas has serialized the products.


@needs_gluon
@pytest.mark.parametrize(
    "shape", [Shape(), seldom(SMALL_HEADS), seldom(Shape(1, 512, (7, 1), (96, 128)))], ids=str
)
def test_the_hopper_kernel_spills_nothing_and_keeps_its_products_in_flight(elsewhere, shape):
    for code in elsewhere(compile_hopper, shape):
        assert "STACK:0" in code and "UTMALDG" in code
        assert code.count("WARPGROUP.DEPBAR") <= 6  # Two in the first step, three, and one to end.


@needs_triton
@pytest.mark.parametrize(
    "target, shape", [seldom(x, shape) for x in ARCHITECTURES for shape in HARD_SHAPES], ids=str
)
def test_the_kernels_fit_each_card(elsewhere, target, shape):
    compiled = elsewhere(compile_backward, shape, target)
    assert compiled and all(taken <= TARGETS[target].smem_bytes for _, taken, _ in compiled)


@pytest.mark.parametrize(
    "shape, splits", [(Shape(), 1), (Shape(1, 4096, (32, 4)), 2), (Shape(1, 512, (7, 1)), 7)]
)
def test_query_heads_are_split_only_to_fill_the_card(shape, splits):
    assert backward_of(shape, "h100").splits == splits
