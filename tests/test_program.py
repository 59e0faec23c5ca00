"""A `Program` goes around Triton's own way to launch, unless a profiler listens."""

import torch
from conftest import needs_gpu

import tilewright as tw


@needs_gpu
def test_tritons_launch_hooks_hear_of_a_kernel_that_has_run_before():
    from triton import knobs

    x, heard = torch.randn(4, 128, device="cuda"), []
    expected = tw.quantize(x, "fp8", block=(1, -1)).dequantize()
    knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        got = tw.quantize(x, "fp8", block=(1, -1)).dequantize()
    finally:
        knobs.runtime.launch_enter_hook.remove(heard.append)
    assert [told.get()["name"] for told in heard] == ["tilewright_quantize"]
    assert torch.equal(got, expected)
