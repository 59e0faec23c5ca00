"""`plan`, for every operation."""

from collections.abc import Callable
from typing import Any

from tilewright.ops.attention import api as calls
from tilewright.ops.gemm import api as product
from tilewright.ops.moe import api as experts
from tilewright.planning.plan import Plan

# Each is called as `plan` is.
PLANNERS: dict[Callable[..., Any], Callable[..., Plan]] = {
    product.gemm: product.plan,
    product.linear: product.plan,
    experts.fused_moe: experts.plan,
    calls.append_kv: calls.plan,
    calls.attention_with_kvcache: calls.plan,
}


def plan(op: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    """What `op(*args, **kwargs)` launches. It raises what that call would.

    With a `target`, such as "h100", no GPU is needed, and meta tensors will do.
    """
    if not callable(op) or op not in PLANNERS:
        names = " or ".join(f"tw.{known.__name__}" for known in PLANNERS)
        raise TypeError(f"op must be {names}, got {op!r}")
    return PLANNERS[op](op, *args, target=target, **kwargs)
