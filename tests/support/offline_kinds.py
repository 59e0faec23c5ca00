"""Compiles a kernel of each kind. As a program, it does so under whichever Triton is installed."""

from dataclasses import replace
from importlib.metadata import version

import offline
import offline_backward
import offline_kvcache
import offline_norm
import torch
from offline_kvcache import Shape

import tilewright as tw
from tilewright.ops.gemm.plan.hopper import candidates
from tilewright.ops.gemm.plan.portable.tilings import PLAIN_CONFIGS
from tilewright.runtime.devices import HOPPER_TRITONS

ATTEND, TILE = tw.attention_with_kvcache, PLAIN_CONFIGS[3].tile
INT4_CONFIG = replace(candidates.MIXED_CONFIGS[0], code_bits=4)
PORTABLE = {
    "dense": (offline.compile_portable, "a100", TILE, "gated", torch.bfloat16, True),
    "epilogue": (offline.compile_portable, "h100", TILE, "residual", torch.float16, False),
    "int4": (offline.compile_format, "a100", "int4"),
    "fp8": (offline.compile_format, "h100", "fp8"),
    "mxfp4": (offline.compile_format, "mi300x", "mxfp4"),
    "words": (offline.compile_planned, "a100", 8, None, "int4", (1, 128)),
    "blocks": (offline.compile_planned, "rtx4090", 8, "fp8", "fp8", (128, 128)),
    "experts": (offline.compile_experts, "a100", 300, None),
    "few experts": (offline.compile_experts, "a100", 1, "int4"),
    "smoothing": (offline.compile_smoothing, "a100"),
    "norm": (offline_norm.compile_norm, "a100", (1, -1)),
    "decode": (offline_kvcache.compile_call, ATTEND, Shape(everything=True), "h100"),
    "prefill": (offline_kvcache.compile_call, ATTEND, Shape(2, 1024), "a100"),
    "merge": (offline_kvcache.compile_merge, "a100"),
    "backward": (offline_backward.compile_backward, offline_backward.Shape(), "a100"),
}
HOPPER = {
    "dense": (offline.compile_hopper, (candidates.WIDE, True), "gated", True),
    "residual": (offline.compile_hopper, (candidates.MEDIUM, False), "residual", False),
    "static weights": (offline.compile_hopper, (candidates.THIN, True), "static weights", False),
    "fp8": (offline.compile_hopper, (candidates.FP8_TINY, True), "fp8 rows", False),
    "fp8 gated": (offline.compile_hopper, (candidates.FP8_TALL, True), "fp8 gated", False),
    "smem": (offline.compile_hopper, (candidates.FP8_WIDEST, False), "fp8 blocks", False, True),
    "int4": (offline.compile_hopper, (INT4_CONFIG, True), "int4", False),
    "mxfp4": (offline.compile_planned, "h100", 16, None, "mxfp4", (1, 32), "hopper"),
    "int8": (offline.compile_planned, "h100", 16, "int8", "int8", (1, -1), "hopper"),
    "groupwise": (offline.compile_planned, "h100", 16, "fp8", "int4", (1, 128), "hopper"),
    "experts": (offline.compile_experts, "h100", 100, None),
    "gemvs": (offline.compile_experts, "h100", 1, "fp8", True),
    "attention": (offline_kvcache.compile_family, Shape(4, 64, 8192)),
    "latent": (offline_kvcache.compile_hopper, Shape(heads=(16, 1), size=576, value_size=512)),
}

if __name__ == "__main__":
    release = version("triton")
    families = [PORTABLE, HOPPER] if release.startswith(HOPPER_TRITONS) else [PORTABLE]
    for kinds in families:
        for kind, (function, *arguments) in kinds.items():
            compiled = function(*arguments)
            assert function is not offline.compile_hopper or compiled.spilled_bytes <= 64, kind
    print(f"{sum(map(len, families))} kinds of kernel compile under Triton {release}.")
