"""`rms_norm`, which the decoder and the vLLM plugin run between GEMMs. It is not exported."""

from torch import Tensor

from tilewright.core.layouts import key_of
from tilewright.core.modes import mode
from tilewright.core.operands import check_untracked
from tilewright.formats.quantized import Block
from tilewright.ops.norm.op import MAX_TERMS, MAX_WIDTH, NAMES, Norm

__all__ = ["MAX_TERMS", "MAX_WIDTH", "rms_norm"]


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    addend: Tensor | None = None,
    total: Tensor | None = None,
    later_weight: Tensor | None = None,
    first_heads: int = 0,
    format: str | None = None,
    block: Block = (1, -1),
    scale: Tensor | None = None,
) -> Tensor:
    """Each head of `x [tokens, heads, D]` over its root mean square, times `weight [D]`.

    Args:
        addend: Added to `x` first, in place. With one head, the sum of `[tokens, terms, D]`.
        total: Takes that sum, in place of `x`.
        later_weight: Stands in for `weight` after the `first_heads`.
        format: One of 8 bits, for a `Quantized` result `[tokens * heads, D]`.
        block: `(1, -1)` or `(1, a power of two)`.
        scale: A static one, `[1, 1]`, in place of the block.
    """
    tensors = (x, weight, later_weight, addend, total, scale)
    keys = [None if t is None else key_of(name, t) for name, t in zip(NAMES, tensors, strict=True)]
    check_untracked("rms_norm", NAMES, tensors)
    return Norm.of(mode.now, format, block, *keys).run(tensors, float(eps), first_heads)
