"""The plugin's warm-up, planned for an H100, with stand-ins for the compiler and the launches."""

import os
from contextlib import ExitStack
from unittest import mock

import torch
import vllm_on_cpu  # noqa: F401

import tilewright as tw
from tilewright.ops.gemm.launch import gemv, hopper  # noqa: F401
from tilewright.ops.moe import launch as moe  # noqa: F401
from tilewright.ops.moe.api import Options
from tilewright.ops.norm import launch as norm  # noqa: F401
from tilewright.ops.quantize import launch as quantize  # noqa: F401
from tilewright.ops.route import launch as route  # noqa: F401
from tilewright.planning.targets import TARGETS
from tilewright.runtime import devices
from tilewright.runtime.triton import compiler
from tilewright.vllm import experts, ops, warmup
from tilewright.vllm.linear import PLAIN

HALF, CODES = torch.bfloat16, torch.float8_e4m3fn
HIDDEN, INNER = 2048, 3072


def empty(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype)


def weight(kind, *shape):
    if kind is None:
        return empty(*shape)
    *outer, n, k = shape
    if kind == "int4":
        data, scale = empty(*outer, n, k // 2, dtype=torch.uint8), empty(*outer, n, k // 128)
        return tw.prepack(tw.Quantized(data, scale, block=(1, 128), format="int4"))
    scale = empty(*outer, n // 128, k // 128, dtype=torch.float32)
    return tw.Quantized(empty(*shape, dtype=CODES), scale, block=(128, 128))


def layer_of(kind):
    """A gated MLP and a layer of experts, as a function of the number of tokens."""
    fp8 = kind == "fp8"
    up, down = weight(kind, 2 * INNER, HIDDEN), weight(kind, HIDDEN, INNER)
    stacks = weight(kind, 32, 512, HIDDEN), weight(kind, 32, HIDDEN, 256)

    def linear(x, x_scale, residual, w, gate):
        parts = (*w.parts[:3], None, None, w.format, w.block, w.parts.shuffled, fp8) if kind else ()
        return ops.linear(x, x_scale, residual, *parts or (w, *[None] * 4, *PLAIN), gate, HALF)

    def layer(tokens):
        x = empty(tokens, HIDDEN)
        normed, scales, _ = ops.norm(x, x, empty(HIDDEN), 1e-6, (1, 128) if fp8 else None, None)
        linear(linear(normed, scales if fp8 else None, None, up, "silu"), None, x, down, None)
        routing = experts._route(empty(tokens, 32), None, 4, "softmax", True)
        experts._run(
            x, *routing, *stacks, None, None, None, Options(input_dtype=(fp8 and "fp8") or None)
        )

    return layer


def kernels_before_and_after(kind, most, sizes):
    """How many the warm-up compiles, and how many more those `sizes` do."""
    with ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ, TRITON_INTERPRET="1"),
            mock.patch.dict(compiler._compiled, clear=True),
            mock.patch.object(devices, "CPU", TARGETS["h100"]),
            mock.patch("tilewright.runtime.triton.program.Program.launch", lambda *_: None),
            mock.patch.object(hopper.HopperKernel, "__call__", lambda *_: None),
        ):
            stack.enter_context(patch)
        stub = stack.enter_context(mock.patch("triton.compile"))
        stub.return_value.metadata.shared = 0
        layer = layer_of(kind)
        warmup.begin()
        layer(most)
        warmup.finish()
        before = stub.call_count
        for tokens in sizes:
            layer(tokens)
        return before, stub.call_count - before
