"""The kernels of the KV cache compile for each target, fit their plans, and stream their keys."""

import re

import offline_kvcache as offline
import pytest
import torch
from compiling import ARCHITECTURES, needs_gluon
from conftest import needs_triton, seldom, some
from offline_kvcache import Shape, arguments_of

import tilewright as tw
from tilewright.planning.targets import TARGETS

ATTEND = tw.attention_with_kvcache
PROMPT = Shape(1, 4096, paged=False)
LATENT = Shape(heads=(16, 1), size=576, value_size=512)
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
@pytest.mark.one_in(2)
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
@pytest.mark.one_in(3)
def test_attention_fits_its_plan(elsewhere, target, shape):
    compiled = elsewhere(offline.compile_call, ATTEND, shape, target)
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes


@needs_triton
@pytest.mark.parametrize("card", ["sm_103", pytest.param("sm_110", marks=pytest.mark.exhaustive)])
def test_wide_heads_fit_each_blackwell(elsewhere, card):
    taken, there = elsewhere(offline.prompt_smem_bytes, card, 256)
    assert taken <= there


@needs_triton
@pytest.mark.parametrize(
    "target, shape",
    [
        ("rtx4090", LATENT._replace(paged=False)),
        *(seldom(x, LATENT._replace(queries=64, paged=False)) for x in ("h100", "a100", "mi300x")),
        seldom("rtx4090", Shape(size=512, paged=False)),
        seldom("a100", LATENT._replace(dtype=torch.float32, paged=False)),
    ],
    ids=str,
)
def test_wide_heads_fit_their_plans(elsewhere, target, shape):
    compiled = elsewhere(offline.compile_call, ATTEND, shape, target)
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes
    assert not shape.value_size or len(compiled.buffers) <= 2  # The values are not read again.


@needs_triton
@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["h100", "rtx4090"])
def test_a_masked_prompt_fits_its_plan(elsewhere, target):
    compiled = elsewhere(offline.compile_call, ATTEND, Shape(queries=512, everything=True), target)
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes


@needs_gluon
@pytest.mark.parametrize(
    "shape, groups",
    [
        (Shape(queries=512), 1),
        seldom(Shape(queries=512, size=64), 2),
        seldom(Shape(queries=512, size=256), 1),
        seldom(Shape(queries=512, cache_dtype=torch.float8_e4m3fn), 1),
    ],
    ids=str,
)
def test_the_hopper_softmax_runs_beside_a_product(elsewhere, shape, groups):
    """`groups` are the copies of the code. Each has an item's first step, and a loop."""
    code = elsewhere(offline.compile_hopper, shape)
    waits = re.findall(r"DEPBAR.LE gsb0, 0x1(.*?)WARPGROUP.DEPBAR.LE gsb0, 0x0", code, re.DOTALL)
    # With more waits, ptxas has serialized the products.
    assert code.count("WARPGROUP.DEPBAR") == 2 * len(waits) == 4 * groups
    for loop in waits[1::2]:
        assert loop.count("MUFU.EX2") >= 32 and not re.search("LDL|STL|MEMBAR", loop)
    # The loader finds its descriptors from the first one's address.
    kinds = re.findall(r"\.param (.*?) \w+_param_\d+(\[128\])?", code)[:9]
    assert kinds == [(".align 64 .b8", "[128]"), (".u32", ""), (".u64", "")] * 3


@needs_gluon
def test_the_latent_kernel_waits_once_for_each_product(elsewhere):
    code = elsewhere(offline.compile_hopper, LATENT)
    assert code.count("WARPGROUP.DEPBAR") == 3 and "STACK:0 " in code and "UTMALDG.5D" in code


@needs_gluon
@pytest.mark.exhaustive
def test_the_hopper_family_compiles_with_every_option(elsewhere):
    names = elsewhere(offline.compile_family, Shape(4, 64, 8192, everything=True))
    assert names == [f"tilewright_{x}" for x in ("schedule", "hopper_attention", "combine")]


@needs_triton
def test_a_merge_moves_16_bytes_at_a_time(elsewhere):
    code = elsewhere(offline.compile_merge, "a100")
    assert code.count("LDG.E.128") == 2 and code.count("STG.E.128") == 1


@needs_triton
@pytest.mark.parametrize("veto, most", [("vetoed", 8), pytest.param("", 12, marks=needs_gluon)])
def test_new_sizes_seldom_compile(elsewhere, veto, most):
    assert 1 < elsewhere(offline.count_kernels, veto) <= most


def planned(shape, op=ATTEND, target="h100", **changes):
    return tw.plan(op, **arguments_of(shape) | changes, target=target)


def test_scratch_does_not_grow_with_length():
    plans = [planned(Shape(keys=keys)) for keys in (64, 4096, 2**22)]
    short, middling, long = (plan.workspace_bytes for plan in plans)
    assert short <= middling == long  # A cache with few blocks has no use for all the workers.
    assert len({plan.workspace_bytes / plan.grid for plan in plans}) == 1
    assert 0 < long < 2**21 and all(plan.grid <= plan.max_workers for plan in plans)
    assert planned(PROMPT, target="a100").workspace_bytes == 0


def test_a_plan_names_its_kernel():
    assert planned(Shape()).name.startswith("portable_decode_bfloat16_16x")
    assert planned(Shape(), num_splits=1).name.startswith("portable_prompt")
    assert planned(Shape(), tw.append_kv).name.startswith("portable_append")
    assert "the append is a launch of its own" in str(planned(PROMPT))
    with pytest.raises(ValueError, match="the tensors are on meta"):
        tw.plan(ATTEND, **arguments_of(Shape()))
