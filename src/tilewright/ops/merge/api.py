"""`merge_attention`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import bare_key, check_dense
from tilewright.core.modes import mode
from tilewright.core.op import plannable
from tilewright.core.operands import check_untracked
from tilewright.ops.merge.op import Merge
from tilewright.ops.merge.plan import MAX_PARTS


@plannable
def merge_attention(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp over all keys, from those over disjoint sets of them.

    A part whose log-sum-exp is minus infinity counts for nothing, whatever its result holds.

    Args:
        outs: Each `[batch, queries, heads, D]`, or `[T, heads, D]`. They may come stacked.
        lses: Each float32 `[batch, heads, queries]`, or `[heads, T]`.
    """
    outs, lses = _parts("outs", outs), _parts("lses", lses)
    if len(outs) != len(lses):
        came = f"outs has {len(outs)} parts and lses has {len(lses)}"
        raise ValueError(f"{came}: want a log-sum-exp for each result")
    return (_custom if custom.tracing() else _real)(outs, lses)


def _parts(argument: str, given: Any) -> list[Tensor]:
    stacked = isinstance(given, Tensor) and given.dim() > 0
    if not stacked and not isinstance(given, (tuple, list)):
        raise TypeError(f"{argument} must be a list of tensors, got {type(given).__name__}")
    if not 0 < len(given) <= MAX_PARTS:
        raise ValueError(f"{argument} has {len(given)} parts: want 1 to {MAX_PARTS}")
    parts, names = list(given), [f"{argument}[{i}]" for i in range(len(given))]
    for name, part in zip(names, parts, strict=True):
        check_dense(name, part)
    check_untracked("merge_attention", names, parts)
    return parts


def _real(outs: list[Tensor], lses: list[Tensor]) -> Any:
    keys = tuple(map(bare_key, outs)), tuple(map(bare_key, lses))
    return Merge.of(mode.now, *keys).run(outs, lses)


def _fake(outs: list[Tensor], lses: list[Tensor]) -> Any:
    return outs[0].new_empty(outs[0].shape), outs[0].new_empty(lses[0].shape, dtype=torch.float32)


_custom = custom.define(
    "merge_attention", "Tensor[] outs, Tensor[] lses", "(Tensor, Tensor)", _real, _fake
)
