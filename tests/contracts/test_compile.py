"""Every kernel compiles for each target that it claims."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import offline
import pytest
import torch
from compiling import ARCHITECTURES, needs_gluon
from conftest import crossed, needs_triton, seldom, some

from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.plan.hopper import candidates
from tilewright.ops.gemm.plan.portable.tilings import PLAIN_CONFIGS
from tilewright.planning.targets import TARGETS

pytestmark = needs_triton
SPILLS = r"\b(LDL|STL|scratch_)"
DEFAULT_TILES = [config.tile for config in PLAIN_CONFIGS]
# Each tile config twice, with `swap_ab` first in every other one.
BY_TURNS = [(x, bool((i + j) % 2)) for i, x in enumerate(candidates.TILE_CONFIGS) for j in (0, 1)]


@needs_gluon
@pytest.mark.parametrize(
    "kernel, kind, shares",
    [
        *some([(kernel, "plain", False) for kernel in BY_TURNS]),
        *some([(kernel, "plain", True) for kernel in candidates.SHARING_KERNELS], 3),
        ((candidates.FLAT, False), "gated", False),
        ((candidates.THIN, True), "static weights", False),
        *crossed(
            candidates.WHOLE_TILE_KERNELS[:6],
            [("gated", True), ("residual", False), ("transposed", False)],
            every=6,
        ),
        *some([(kernel, "residual", False) for kernel in candidates.WHOLE_TILE_KERNELS[6:]], 3),
    ],
)
@pytest.mark.one_in(2)
def test_hopper_kernels_keep_their_products_in_flight(elsewhere, kernel, kind, shares):
    compiled = elsewhere(offline.compile_hopper, kernel, kind, shares)
    assert "HGMMA" in compiled.code and "UTMALDG" in compiled.code
    # One wait in each group's loop and one after it. With more, ptxas has serialized the products.
    assert compiled.code.count("WARPGROUP.DEPBAR") == 2 * kernel[0].warpgroups
    assert compiled.spilled_bytes <= (0 if kind == "plain" and not shares else 64)
    assert compiled.code.count("R2UR") < 200  # Without uniform registers, each product needs four.
    # Each group leaves at its end, and only the loading one might go back for more.
    assert compiled.code.count("USETMAXREG.TRY_ALLOC") == kernel[0].warpgroups + 1
    # The loader finds its descriptors from the first one's address.
    kinds = re.findall(r"\.param (.*?) \w+_param_\d+(\[128\])?", compiled.code)[:12]
    assert kinds == [(".align 64 .b8", "[128]"), (".u32", ""), (".u64", "")] * 4


@needs_gluon
@pytest.mark.parametrize(
    "kernel, kind",
    [
        *some([(kernel, "fp8 rows") for kernel in candidates.FP8_KERNELS[1::2]]),
        *some([(kernel, "fp8 blocks") for kernel in candidates.FP8_KERNELS[::2]]),
        ((candidates.FP8_TALL, False), "fp8 gated"),
    ],
)
@pytest.mark.one_in(2)
def test_hopper_kernels_wait_once_for_each_step_of_fp8(elsewhere, kernel, kind):
    compiled = elsewhere(offline.compile_hopper, kernel, kind, False)
    config, products = kernel[0], compiled.code.count("QGMMA")
    # Some widths have a loop of their own, and every fourth step has a copy that loads scales.
    copies = (len(config.own_loops) + 1) * (2 if kind == "fp8 blocks" else 1)
    assert (
        0
        < compiled.code.count("WARPGROUP.DEPBAR")
        <= min(products // 4, copies * config.warpgroups * config.blocks)
    )
    assert compiled.spilled_bytes <= 32


@needs_gluon
@pytest.mark.parametrize(
    "config", [seldom(candidates.FP8_WIDE), candidates.FP8_WIDEST, candidates.FP8_TALL]
)
def test_smem_scales_leave_one_wait_in_each_loop_and_no_spills(elsewhere, config):
    compiled = elsewhere(offline.compile_hopper, (config, False), "fp8 blocks", False, True)
    loops = config.warpgroups * (4 if config is candidates.FP8_WIDE else 1)  # 96, 128, 160, others
    assert compiled.code.count("WARPGROUP.DEPBAR") == loops * config.blocks
    assert "QGMMA" in compiled.code and not compiled.spilled_bytes


@needs_gluon
@pytest.mark.parametrize("gemvs", some([[True], [False]]))
def test_a_process_that_has_compiled_for_hopper_ends_in_silence(tmp_path, gemvs):
    code = f"import offline; offline.compile_experts('h100', 1, None, {gemvs})"
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code],
        env=env,
        cwd=Path(offline.__file__).parent,
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"") and any(tmp_path.iterdir())


@needs_gluon
@pytest.mark.parametrize("config", some([[config] for config in candidates.MIXED_CONFIGS]))
@pytest.mark.one_in(2)
def test_hopper_kernels_decode_while_products_run(elsewhere, config):
    kernel = (replace(config, code_bits=4), True)
    compiled = elsewhere(offline.compile_hopper, kernel, "int4", False)
    # A wait for each of a step's runs, and one for its end.
    runs = config.k // 32 if config.warpgroups > 2 else 2 * config.blocks
    loops = min(len(kernel[0].own_loops) + 1, len(config.widths))
    waits = (runs + 1) * config.warpgroups * loops
    assert 0 < compiled.code.count("WARPGROUP.DEPBAR") <= waits
    assert "HGMMA" in compiled.code and not compiled.spilled_bytes


@needs_gluon
@pytest.mark.parametrize(
    "m, inputs, weights, block",
    crossed(
        [4096, 16, 256],
        [
            ("int8", "int8", (1, -1)),
            ("fp8", "int4", (1, 128)),
            ("int8", "int4", (1, 128)),
            ("fp8", "fp8", (1, 32)),
        ],
        3,
    ),
)
@pytest.mark.one_in(2)
def test_hopper_kernels_take_8_bit_products(elsewhere, m, inputs, weights, block):
    compiled = elsewhere(offline.compile_planned, "h100", m, inputs, weights, block, "hopper")
    assert {"int8": "IGMMA", "fp8": "QGMMA"}[inputs] in compiled.code
    assert "HGMMA" not in compiled.code and not re.search(SPILLS, compiled.main_loop())


@needs_gluon
@pytest.mark.parametrize("tokens, format", crossed([1, 8000], [["int4"], [None], ["fp8"]], 2))
@pytest.mark.one_in(2)
def test_experts_compile_for_hopper(elsewhere, tokens, format):
    first, second = elsewhere(offline.compile_experts, "h100", tokens, format)
    assert ("LDGSTS" in first.code) == (tokens > 1) and "LDGSTS" not in second.code
    if tokens > 1:  # `wgmma` reads the gathered rows through another proxy.
        assert re.search(r"fence\.proxy\.async.*wgmma\.mma_async", first.code, re.DOTALL)
    for compiled in (first, second):
        assert compiled.code.count("GMMA") > compiled.code.count("WARPGROUP.DEPBAR") > 0


@needs_gluon
@pytest.mark.parametrize("format", [None, "fp8"])
def test_gemvs_read_vectors_and_only_the_second_before_its_wait(elsewhere, format):
    products = elsewhere(offline.compile_experts, "h100", 1, format, True)
    for settled, compiled in enumerate(products):
        before, after = compiled.code.split("ACQBULK", 1)
        assert ("LDG" in before) == settled and "STG" not in before and "PREEXIT" not in before
        assert "LDG.E.EF.128" in (before if settled else after) and "LDG.E.128" not in before
        assert not re.search(r"LDG\S*U(8|16)", compiled.code) and not compiled.spilled_bytes
        assert compiled.smem_bytes <= compiled.planned_smem_bytes


@needs_gluon
def test_rows_are_read_in_vectors_and_a_tokens_all_at_once(elsewhere):
    codes = elsewhere(offline.compile_movers)
    for name, code in codes.items():
        assert re.search(r"LDG\S*\.128", code) and not re.search(r"LDG\S*U16", code), name
    assert codes["combine"].split("FADD")[0].count("LDG.E.EF.128") == 8


@pytest.mark.parametrize("target", some([[x] for x in ARCHITECTURES if TARGETS[x].arch != 90], 3))
@pytest.mark.one_in(3)
def test_experts_compile_for_other_targets(elsewhere, target):
    for compiled in elsewhere(offline.compile_experts, target, 300, None):
        assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes
        assert "mma" in compiled.code or "mfma" in compiled.code


@pytest.mark.parametrize("target, format", crossed(ARCHITECTURES, [[name] for name in FORMATS], 5))
@pytest.mark.one_in(2)
def test_each_format_compiles_for_each_target(elsewhere, target, format):
    for compiled in elsewhere(offline.compile_format, target, format):
        assert compiled.smem_bytes <= TARGETS[target].smem_bytes
        assert "mma" in compiled.code or "mfma" in compiled.code


@pytest.mark.parametrize(
    "target, tile, kind, dtype, shares",
    crossed(
        ARCHITECTURES,
        [
            *((tile, "plain", torch.bfloat16, False) for tile in DEFAULT_TILES),
            (DEFAULT_TILES[0], "gated", torch.float16, True),
            (DEFAULT_TILES[3], "transposed", torch.float32, False),
            (DEFAULT_TILES[5], "residual", torch.bfloat16, True),
        ],
        every=8,
    ),
    ids=str,
)
@pytest.mark.one_in(2)
def test_portable_kernels_fit_their_plans(elsewhere, target, tile, kind, dtype, shares):
    compiled = elsewhere(offline.compile_portable, target, tile, kind, dtype, shares)
    if compiled is None:
        pytest.skip("the tile is too large for this target")
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes
    assert dtype == torch.float32 or "mma" in compiled.code or "mfma" in compiled.code


HALVES, FP8, INT8 = r"\.f32\.bf16\.bf16", r"\.f32\.e4m3\.e4m3", r"\.s32\.s8\.s8"
MMA = tuple(r"mma\.sync\S*" + types for types in (HALVES, FP8, INT8))
# For 16 bits, fp8 and int8. An A100 has no fp8.
INSTRUCTIONS = {
    "a100": (MMA[0], MMA[0], MMA[2]),
    "rtx4090": MMA,
    "b200": tuple(
        rf"{old}|tcgen05\.mma\S*kind::{new}"
        for old, new in zip(MMA, ("f16", "f8f6f4", "i8"), strict=True)
    ),
    "rtx5090": MMA,
    "mi300x": (r"v_mfma_f32\w+bf16", r"v_mfma_f32\w+fp8_fp8", r"v_mfma_i32\w+i8"),
    "mi355x": (r"v_mfma_f32\w+bf16", r"v_mfma\w+(fp8_fp8|f8f6f4)", r"v_mfma_i32\w+i8"),
}
USUAL = [
    (None, None, None),
    (None, "int4", (1, 128)),
    ("fp8", "fp8", (128, 128)),
    ("int8", "int8", (1, -1)),
]


@pytest.mark.parametrize(
    "target, m, inputs, weights, block",
    crossed(INSTRUCTIONS, [(m, *kind) for m in (8, 128, 4096) for kind in USUAL], 5),
)
def test_the_usual_portable_tiles_compile_well(elsewhere, target, m, inputs, weights, block):
    compiled = elsewhere(offline.compile_planned, target, m, inputs, weights, block)
    assert re.search(INSTRUCTIONS[target][[None, "fp8", "int8"].index(inputs)], compiled.code)
    wide = r"cp\.async\.cg\.shared\.global.*0x10|(global|buffer)_load_(lds_)?dwordx4"
    assert re.search(wide, compiled.code)
    if TARGETS[target].backend == "hip":
        assert not compiled.spilled_bytes
    else:  # Beside the largest tiles' sums, some addresses wait in memory until the epilogue.
        assert not re.search(SPILLS, compiled.main_loop())
    assert compiled.smem_bytes <= compiled.planned_smem_bytes <= TARGETS[target].smem_bytes


@pytest.mark.parametrize("target, gate", crossed(["mi355x", "b200"], [[None], ["silu"]], 2))
def test_the_largest_tiles_are_shared_with_no_spills_in_their_loop(elsewhere, target, gate):
    compiled = elsewhere(offline.compile_shared, target, gate)
    assert re.search(r"MMA|v_mfma", compiled.main_loop())
    assert not re.search(SPILLS, compiled.main_loop())
    assert compiled.spilled_bytes <= {"mi355x": 0 if gate else 20, "b200": 80}[target]


@pytest.mark.parametrize(
    "target, m, weights", crossed(["rtx5090", "a100"], [(4096, None), (64, "int4")], 2)
)
def test_a_gate_adds_nothing_to_the_loop_of_products(elsewhere, target, m, weights):
    halved = elsewhere(offline.compile_gated, target, m, weights, "silu").main_loop()
    plain = elsewhere(offline.compile_gated, target, m, weights, None).main_loop()
    assert halved.count("LDSM") == plain.count("LDSM") > 0 and not re.search(SPILLS, halved)


@pytest.mark.parametrize("m, kind", crossed([8, 4096], [(kind,) for kind in USUAL], 4))
def test_portable_products_touch_no_memory_before_their_wait(elsewhere, m, kind):
    compiled = elsewhere(offline.compile_planned, "h100", m, *kind, "portable")
    before, after = compiled.code.split("ACQBULK", 1)
    assert not re.search("LDG|STG|ATOM|PREEXIT", before) and "LDGSTS" in after


@pytest.mark.parametrize("m, inputs, weights, block", [(4096, *USUAL[2]), (128, *USUAL[1])])
def test_portable_loads_start_while_a_steps_own_sums_are_made(elsewhere, m, inputs, weights, block):
    compiled = elsewhere(offline.compile_planned, "h100", m, inputs, weights, block, "portable")
    after_products = compiled.main_loop().rsplit("GMMA", 1)[1]
    assert "LDGSTS" in after_products.split("WARPGROUP.DEPBAR.LE gsb0, 0x0")[0]


@pytest.mark.parametrize("card", ["gfx90a", "gfx1100", "mi300x"])
def test_tf32_compiles_where_the_card_has_none(elsewhere, card):
    arguments = (card, DEFAULT_TILES[5], "plain", torch.float32, False, True)
    assert ("xf32" in elsewhere(offline.compile_portable, *arguments).code) == (card == "mi300x")


@pytest.mark.parametrize("target", [pytest.param("h100", marks=needs_gluon), "a100"])
@pytest.mark.parametrize("n, k", [(4096, 4096), (1000, 14336)])
def test_any_m_needs_at_most_16_kernels(elsewhere, target, n, k):
    assert 1 < elsewhere(offline.count_kernels, target, n, k) <= 16
