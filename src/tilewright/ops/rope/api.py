"""`rope`, for an engine that writes its cache in a later step. It is not exported."""

from torch import Tensor

from tilewright.core.layouts import key_of
from tilewright.core.modes import mode
from tilewright.core.operands import check_untracked
from tilewright.ops.rope.op import MAX_HEAD_SIZE, NAMES, Rope

__all__ = ["MAX_HEAD_SIZE", "rope"]


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """`q` and `k`, each `[tokens, heads, D]`, with channel `i` rotated against `i + D / 2`.

    Args:
        cos: `[rows, D / 2]`, or `[rows, D]` with a column for each channel. So is `sin`.
        positions: Each token's row, if not its own number. One that is not there gives NaN.
        q_weight: `[D]`. With it and `k_weight`, each head first passes through RMSNorm.
    """
    tensors = (q, k, cos, sin, positions, q_weight, k_weight)
    keys = [None if t is None else key_of(name, t) for name, t in zip(NAMES, tensors, strict=True)]
    check_untracked("rope", NAMES, tensors)
    return Rope.of(mode.now, *keys).run(tensors, float(eps))
