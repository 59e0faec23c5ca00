"""The kernels of the KV cache compile for each target, fit their plans, and stream their keys."""

import re

import offline_kvcache as offline
import pytest
import torch
from compiling import ARCHITECTURES, needs_gluon
from conftest import needs_triton, some
from offline_kvcache import Shape, arguments_of

import tilewright as tw
from tilewright.planning.targets import TARGETS

ATTEND = tw.attention_with_kvcache
PROMPT = Shape(1, 4096, paged=False)
HARD_SHAPES = [
    Shape(queries=4, size=256, everything=True),
    Shape(queries=512, size=96, cache_dtype=torch.float8_e4m3fn),
    Shape(queries=512, size=256),
    Shape(dtype=torch.float32, size=64),
    PROMPT,
]


@needs_gluon  # The counts are those of that version of Triton.
@pytest.mark.parametrize(
    "shape",
    some(
        [[Shape(1)], [Shape(256)], [PROMPT._replace(paged=True)], [Shape(32, 1, 4096, (64, 8), 64)]]
    ),
    ids=str,
)
def test_keys_arrive_ahead_and_16_bytes_at_a_time(elsewhere, shape):
    compiled = elsewhere(offline.compile_call, ATTEND, shape, "h100")
    assert compiled.buffers == [compiled.planned_buffers] * 2
    assert "LDGSTS.E.BYPASS.128" in compiled.code and "STACK:0 " in compiled.code
    # Until the kernel before has ended, nothing is stored, and L1 keeps nothing that is loaded.
    early, _ = compiled.code.split("ACQBULK")
    assert "STG" not in early and all("STRONG" in x for x in re.findall(r" LDG\S*", early))


@needs_gluon
def test_a_prompt_hides_its_softmax(elsewhere):
    """Behind another program's products, or with small heads behind its own."""
    compiled = elsewhere(offline.compile_call, ATTEND, PROMPT, "h100")
    assert "REG:128 " in compiled.code and 2 * compiled.smem_bytes < TARGETS["h100"].smem_bytes
    code = elsewhere(offline.compile_call, ATTEND, PROMPT._replace(size=64), "h100").code
    # One wait in the loop and one after it. With more, ptxas has serialized the products.
    assert code.count("WARPGROUP.DEPBAR") == 2


@needs_triton
def test_the_append_moves_16_bytes_at_a_time(elsewhere):
    compiled = elsewhere(offline.compile_call, tw.append_kv, Shape(), "h100")
    assert set(re.findall(r"STG\S*", compiled.code)) == {"STG.E.128"}
    assert len(re.findall(r"LDG\.E(?!\.128)", compiled.code)) == 2  # a length and a page


@needs_triton
@pytest.mark.parametrize(
    "target, shape",
    some([(x, HARD_SHAPES[i % len(HARD_SHAPES)]) for i, x in enumerate(ARCHITECTURES)], 3),
    ids=str,
)
def test_attention_fits_its_plan(elsewhere, target, shape):
    compiled = elsewhere(offline.compile_call, ATTEND, shape, target)
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes


@needs_triton
@pytest.mark.parametrize("card", ["sm_103", pytest.param("sm_110", marks=pytest.mark.exhaustive)])
def test_wide_heads_fit_each_blackwell(elsewhere, card):
    taken, there = elsewhere(offline.prompt_smem_bytes, card, 256)
    assert taken <= there


@needs_triton
def test_new_sizes_seldom_compile(elsewhere):
    assert 1 < elsewhere(offline.count_kernels) <= 8


def planned(shape, op=ATTEND, **changes):
    return tw.plan(op, **arguments_of(shape) | changes, target="h100")


def test_scratch_does_not_grow_with_length():
    plans = [planned(Shape(keys=keys)) for keys in (64, 4096, 2**22)]
    short, middling, long = (plan.workspace_bytes for plan in plans)
    assert short <= middling == long  # A cache with few blocks has no use for all the workers.
    assert len({plan.workspace_bytes / plan.grid for plan in plans}) == 1
    assert 0 < long < 2**21 and all(plan.grid <= plan.max_workers for plan in plans)
    assert planned(PROMPT).workspace_bytes == 0


def test_a_plan_names_its_kernel():
    assert planned(Shape()).name.startswith("portable_decode_bfloat16_16x")
    assert planned(Shape(), num_splits=1).name.startswith("portable_prompt")
    assert planned(Shape(), tw.append_kv).name.startswith("portable_append")
    assert "the append is a launch of its own" in str(planned(PROMPT))
    with pytest.raises(ValueError, match="the tensors are on meta"):
        tw.plan(ATTEND, **arguments_of(Shape()))
