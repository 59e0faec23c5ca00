"""Compiles a kernel of each kind. As a program, it does so under whichever Triton is installed.

Between them, the Hopper kinds reach each call of `inline_asm`, which Triton 3.8 has in another way.
"""

from dataclasses import replace
from functools import partial
from importlib.metadata import version

import offline
import offline_backward
import offline_kvcache
import offline_norm
import offline_training
import torch
from offline_kvcache import Shape

import tilewright as tw
from tilewright.ops.gemm.plan.hopper import candidates
from tilewright.ops.gemm.plan.portable.tilings import PLAIN_CONFIGS
from tilewright.planning.targets import TARGETS
from tilewright.runtime.devices import HOPPER_TRITONS

ATTEND, TILE = tw.attention_with_kvcache, PLAIN_CONFIGS[3].tile
INT4_CONFIG = replace(candidates.MIXED_CONFIGS[0], code_bits=4)
PLANNED = partial(offline.compile_planned, "h100", pipeline="hopper")
TO_FP8 = partial(offline.compiled_op, tw.linear, gate="silu", out_format="fp8", out_block=(1, 128))
FP8_INPUT = tw.quantize(offline_training.meta(16, 4096).detach(), "fp8", block=(1, 128))
FP8_WEIGHT = tw.quantize(offline_training.meta(28672, 4096).detach(), "fp8", block=(128, 128))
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
    "training": (offline_training.experts_step, "a100", (300, 8, 2, 512, 256)),
    "route's gradient": (offline_training.route_gradient, "a100", 8, 2, False),
    "smoothing": (offline.compile_smoothing, "a100"),
    "norm": (offline_norm.compile_norm, "a100", (1, -1)),
    "decode": (offline_kvcache.compile_call, ATTEND, Shape(everything=True), "h100"),
    "decode on AMD": (offline_kvcache.compile_call, ATTEND, Shape(), "mi300x"),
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
    "int4 as it is": (partial(PLANNED, packs=False), 16, None, "int4", (1, 128)),
    "mxfp4": (PLANNED, 16, None, "mxfp4", (1, 32)),
    "int8": (PLANNED, 16, "int8", "int8", (1, -1)),
    "groupwise": (PLANNED, 16, "fp8", "int4", (1, 128)),
    "groupwise as it is": (partial(PLANNED, packs=False), 16, "fp8", "int4", (1, 128)),
    "groupwise in turns": (PLANNED, 4096, "fp8", "int4", (1, 128)),
    "small groups": (PLANNED, 16, "fp8", "fp8", (1, 32)),
    "to fp8": (partial(TO_FP8, target=TARGETS["h100"]), FP8_INPUT, FP8_WEIGHT),
    "ragged": (offline_training.gathered_gradient, "h100"),
    "experts": (offline.compile_experts, "h100", 100, None),
    "gemvs": (offline.compile_experts, "h100", 1, "fp8", True),
    "attention": (offline_kvcache.compile_family, Shape(4, 64, 8192)),
    "fp8 cache": (offline_kvcache.compile_hopper, Shape(2, 1024, cache_dtype=torch.float8_e4m3fn)),
    "backward": (offline_backward.compile_hopper, offline_backward.Shape(sizes=(64, 64))),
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
