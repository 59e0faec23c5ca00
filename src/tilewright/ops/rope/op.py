"""Rotary embedding, checked and planned."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.core.operands import check_dtype
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.rope import reference

MAX_HEAD_SIZE = 512
NAMES = ("q", "k", "cos", "sin", "positions", "q_weight", "k_weight")


def _check(layouts: Sequence[Any]) -> None:
    q, k, cos, _, _, q_weight, k_weight = layouts
    if len(q.shape) != 3 or q.shape[2] % 2 or not 0 < q.shape[2] <= MAX_HEAD_SIZE:
        raise ValueError(f"q is {list(q.shape)}: want [tokens, heads, even up to {MAX_HEAD_SIZE}]")
    if (q_weight is None) != (k_weight is None):
        raise ValueError("only one of q_weight and k_weight is given: want both or neither")
    tokens, _, size = q.shape
    table = (*cos.shape[:1], size if cos.shape[1:] == (size,) else size // 2)
    shapes = (q.shape, (tokens, *k.shape[1:2], size), table, table, (tokens,))
    dtypes = {"k": (q.dtype,), "positions": (torch.int32, torch.int64)}
    for name, t, shape in zip(NAMES, layouts, (*shapes, (size,), (size,)), strict=True):
        if t is None:
            continue
        check_dtype(name, t.dtype, dtypes.get(name, VALUE_DTYPES))
        if t.shape != shape or t.device != q.device or (name != "positions" and t.strides[-1] != 1):
            came = f"{name} is {list(t.shape)} with strides {list(t.strides)} on {t.device}"
            raise ValueError(f"{came}: want {list(shape)} on {q.device}, with contiguous rows")


class Rope(Op):
    """Its tensors are those in `NAMES`."""

    def prepare(self, *keys: Key | None) -> None:
        self.layouts = [Layout.of(key) for key in keys]
        _check(self.layouts)
        self.device = self.layouts[0].device
        self.results = [Layout.contiguous(x.shape, x.dtype, x.device) for x in self.layouts[:2]]

    def reference(self, tensors: Sequence[Any], eps: float) -> tuple[Tensor, ...]:
        q, k, cos, sin, positions, q_weight, k_weight = tensors
        cos, sin = (reference.rows_of(table, positions, len(q)) for table in (cos, sin))
        return reference.rope(q, q_weight, cos, sin, eps), reference.rope(
            k, k_weight, cos, sin, eps
        )

    def compile(self) -> Callable[..., tuple[Tensor, ...]]:
        from tilewright.ops.rope.launch import rotator

        self.program = program = rotator(self.layouts, self.target, self.gpu)

        def launch(tensors: Sequence[Any], eps: float, stream: int) -> tuple[Tensor, ...]:
            results = (self.results[0].empty(), self.results[1].empty())
            if program.grid[0]:
                program((*tensors, *results, eps), stream)
            return results

        return launch
