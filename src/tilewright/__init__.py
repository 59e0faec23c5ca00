"""Fast, readable GPU kernels for the hot layers of language models."""

from tilewright import startup as startup  # isort: skip
from tilewright import nn
from tilewright.checkpoints.load import load
from tilewright.checkpoints.save import save
from tilewright.core.modes import batch_invariant
from tilewright.core.op import plan
from tilewright.formats.quantized import Quantized
from tilewright.models.patch import patch
from tilewright.models.unpatch import unpatch
from tilewright.ops.attention.api import append_kv, attention, attention_with_kvcache
from tilewright.ops.gemm.api import gemm, linear
from tilewright.ops.grouped.api import grouped_linear
from tilewright.ops.merge.api import merge_attention
from tilewright.ops.moe.api import fused_moe
from tilewright.ops.quantize.api import prepack, quantize
from tilewright.ops.route.api import route
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, SplitK, StreamK

__all__ = [
    "DataParallel",
    "Plan",
    "Quantized",
    "SplitK",
    "StreamK",
    "append_kv",
    "attention",
    "attention_with_kvcache",
    "batch_invariant",
    "fused_moe",
    "gemm",
    "grouped_linear",
    "linear",
    "load",
    "merge_attention",
    "nn",
    "patch",
    "plan",
    "prepack",
    "quantize",
    "route",
    "save",
    "unpatch",
]
