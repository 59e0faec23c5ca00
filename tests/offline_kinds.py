"""Compiles a kernel of each kind. As a program, it does so under whichever Triton is installed."""

import offline
import offline_kvcache
import offline_norm
import torch
from offline_kvcache import Shape

import tilewright as tw
from tilewright.planning.portable import DEFAULT_TILES

ATTEND, TILE = tw.attention_with_kvcache, DEFAULT_TILES[3]
PORTABLE = {
    "dense": (offline.compile_portable, "a100", TILE, "gated", torch.bfloat16, True),
    "epilogue": (offline.compile_portable, "h100", TILE, "residual", torch.float16, False),
    "int4": (offline.compile_format, "a100", "int4"),
    "fp8": (offline.compile_format, "h100", "fp8"),
    "mxfp4": (offline.compile_format, "mi300x", "mxfp4"),
    "experts": (offline.compile_experts, "a100", 300, None),
    "few experts": (offline.compile_experts, "a100", 1, "int4"),
    "smoothing": (offline.compile_smoothing, "a100"),
    "norm": (offline_norm.compile_norm, "a100", (1, -1)),
    "decode": (offline_kvcache.compile_call, ATTEND, Shape(everything=True), "h100"),
    "prompt": (offline_kvcache.compile_call, ATTEND, Shape(2, 1024), "a100"),
}
