"""A `Program` goes around Triton's own way to launch, unless a profiler listens."""

import os
import subprocess
import sys

import pytest
import torch
from conftest import HOPPER, needs_gpu

import tilewright as tw


@needs_gpu
def test_tritons_launch_hooks_hear_of_kernels_that_have_run_before():
    from triton import knobs

    x, heard = torch.randn(64, 128, device="cuda").bfloat16(), []
    weight = tw.quantize(x, "fp8", block=(1, -1))
    expected = tw.linear(x, weight, input_dtype="fp8")
    knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        got = tw.linear(x, weight, input_dtype="fp8")
    finally:
        knobs.runtime.launch_enter_hook.remove(heard.append)
    product = f"tilewright_{'hopper' if HOPPER else 'portable'}_gemm"
    assert [told.get()["name"] for told in heard] == ["tilewright_quantize", product]
    assert torch.equal(got, expected)


CAPTURE = """
import torch
import tilewright as tw

x = torch.randint(-4, 5, (64, 256), device="cuda").bfloat16()
weight = tw.quantize(x, "fp8", block=(1, -1))
experts, keys = x.repeat(16, 1).view(4, 256, 256), x.view(1, 128, 1, 128)

def step(x):
    x = x + 0  # It lies in the graph's own memory.
    return (
        tw.linear(x, weight, input_dtype="fp8", schedule=tw.StreamK()),
        tw.fused_moe(x, experts, experts, *tw.route(x[:, :4], 2), gated=False),
        tw.attention_with_kvcache(x.view(1, 128, 1, 128)[:, :1], keys, keys),
    )

expected, graph = step(x), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    got = step(x)
graph.replay()
assert all(map(torch.equal, got, expected))
"""


@needs_gpu
@pytest.mark.parametrize("allocator", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_each_operation_is_captured_under_other_allocators(allocator):
    env = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": allocator}
    done = subprocess.run([sys.executable, "-c", CAPTURE], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
