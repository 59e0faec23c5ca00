"""The kernels of a training step compile for each card, and on an H100 as they were meant to."""

import pytest
import torch
from compiling import ARCHITECTURES, needs_gluon
from conftest import needs_triton, seldom

from tilewright.planning.targets import TARGETS

pytestmark = needs_triton
offline_training = pytest.importorskip("offline_training")
SORT, PRODUCT = ["count_pairs", "sort_pairs"], ["list_groups", "hopper_gemm"]
FORWARD = [*SORT, *PRODUCT, "activate", *PRODUCT, "combine"]
BACKWARD = [*PRODUCT, "activate_backward", "hopper_gemm", *PRODUCT, "combine"]


@needs_gluon
@pytest.mark.parametrize(
    "sizes", [(1024, 128, 8, 2048, 768), seldom((16384, 8, 2, 4096, 14336))], ids=str
)
def test_a_step_on_an_h100(elsewhere, sizes):
    kernels = elsewhere(offline_training.experts_step, "h100", sizes)
    assert [k.name for k in kernels] == [*FORWARD, *BACKWARD, "hopper_gemm"]
    for gradient in (kernels[-5], kernels[-1]):  # Serialized, each product would have a wait.
        assert 4 * gradient.code.count("WARPGROUP.DEPBAR") <= gradient.code.count("HGMMA")
        assert "LDGSTS.E.BYPASS.128" in gradient.code and not gradient.spilled_bytes
    for name, smem_bytes, _, spilled_bytes, code, functions in kernels:
        assert smem_bytes <= TARGETS["h100"].smem_bytes, name
        assert spilled_bytes <= 8 * (name == "hopper_gemm"), name
        if name.startswith("activate"):
            assert "LDG.E.128" in code and "LDG.E.U16" not in code
        if name == "activate_backward":  # The value and its two slopes are three functions.
            assert functions == 3


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("target", [x for x in ARCHITECTURES if TARGETS[x].arch != 90])
def test_a_step_fits_other_cards(elsewhere, target, dtype):
    arguments = (target, (300, 8, 2, 512, 256), offline_training.meta, True, dtype)
    for kernel in elsewhere(offline_training.experts_step, *arguments):
        assert kernel.smem_bytes <= TARGETS[target].smem_bytes
        assert (
            kernel.name != "weight_gradient"
            or "mma" in kernel.code.lower()
            or "mfma" in kernel.code
        )


@pytest.mark.parametrize("case", [("h100", 128, 8, False), seldom(("mi300x", 6, 2, True))], ids=str)
def test_the_gradient_of_route_needs_no_shared_memory_to_speak_of(elsewhere, case):
    kernel = elsewhere(offline_training.route_gradient, *case)
    assert kernel.name == "route_gradient" and kernel.smem_bytes <= 512 and not kernel.spilled_bytes
