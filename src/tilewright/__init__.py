"""Fast, readable GPU kernels for the hot layers of language models."""

from tilewright import startup as startup  # isort: skip
from tilewright import nn
from tilewright.checkpoints.load import load
from tilewright.checkpoints.save import save
from tilewright.formats.quantized import Quantized
from tilewright.models.patch import patch
from tilewright.models.unpatch import unpatch
from tilewright.ops.attention.calls import append_kv, attention_with_kvcache
from tilewright.ops.modes import batch_invariant
from tilewright.ops.moe.experts import fused_moe
from tilewright.ops.moe.route import route
from tilewright.ops.plan import plan
from tilewright.ops.product import gemm, linear
from tilewright.ops.quantize import prepack, quantize
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, SplitK, StreamK

__all__ = [
    "DataParallel",
    "Plan",
    "Quantized",
    "SplitK",
    "StreamK",
    "append_kv",
    "attention_with_kvcache",
    "batch_invariant",
    "fused_moe",
    "gemm",
    "linear",
    "load",
    "nn",
    "patch",
    "plan",
    "prepack",
    "quantize",
    "route",
    "save",
    "unpatch",
]
