"""Fast, readable GPU kernels for the hot layers of language models."""

from tilewright import nn
from tilewright.models.patch import patch
from tilewright.ops.product import gemm, linear, plan
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, SplitK, StreamK

__all__ = ["DataParallel", "Plan", "SplitK", "StreamK", "gemm", "linear", "nn", "patch", "plan"]
