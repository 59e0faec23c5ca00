"""Fast, readable GPU kernels for the hot layers of language models."""

from tilewright import nn
from tilewright.formats.quantized import Quantized
from tilewright.models.patch import patch
from tilewright.ops.moe.experts import fused_moe
from tilewright.ops.moe.route import route
from tilewright.ops.product import gemm, linear, plan
from tilewright.ops.quantize import prepack, quantize
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, SplitK, StreamK

__all__ = [
    "DataParallel",
    "Plan",
    "Quantized",
    "SplitK",
    "StreamK",
    "fused_moe",
    "gemm",
    "linear",
    "nn",
    "patch",
    "plan",
    "prepack",
    "quantize",
    "route",
]
