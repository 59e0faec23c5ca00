"""A merge, checked and planned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.core.operands import check_dtype
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.merge import reference
from tilewright.ops.merge.plan import Merging, plan_of
from tilewright.planning.matrix import MAX_COUNT
from tilewright.planning.plan import Plan


def _check_parts(argument: str, parts: list[Layout], wanted: Layout) -> None:
    for i, part in enumerate(parts):
        name = f"{argument}[{i}]"
        if part.device != wanted.device:
            raise ValueError(f"{name} is on {part.device}: want {wanted.device}, where outs[0] is")
        check_dtype(name, part.dtype, (wanted.dtype,))
        if part.shape != wanted.shape:
            raise ValueError(f"{name} is {list(part.shape)}: want {list(wanted.shape)}")


class Merge(Op):
    """It is run on the list of results and that of their log-sum-exps."""

    def prepare(self, outs: tuple[Key, ...], lses: tuple[Key, ...]) -> None:
        self.outs, self.lses = list(map(Layout.of, outs)), list(map(Layout.of, lses))
        shape, _, dtype, self.device, _ = self.outs[0]
        if len(shape) not in (3, 4):
            wanted = "[batch, queries, heads, D] or [T, heads, D]"
            raise ValueError(f"outs[0] is {list(shape)}: want {wanted}")
        check_dtype("outs[0]", dtype, VALUE_DTYPES)
        *outer, queries, heads, _ = shape
        self.out = Layout.contiguous(shape, dtype, self.device)
        self.lse = Layout.contiguous((*outer, heads, queries), torch.float32, self.device)
        _check_parts("outs", self.outs, self.out)
        _check_parts("lses", self.lses, self.lse)
        self.merging = Merging(dtype, *(1, *shape)[-4:])
        if max(self.merging.rows, self.merging.size) > MAX_COUNT:
            came = f"outs[0] is {list(shape)}"
            raise ValueError(f"{came}: want at most {MAX_COUNT} heads in all, and as many channels")

    @property
    def plan(self) -> Plan:
        return plan_of(self.merging, len(self.outs), self.target)

    def reference(self, outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
        out, lse = reference.merge(outs, lses)
        return self.out.empty().copy_(out), self.lse.empty().copy_(lse)

    def compile(self) -> Callable[..., Any]:
        from tilewright.ops.merge.launch import merger

        self.program = program = merger(self.outs, self.lses, self.merging, self.target, self.gpu)

        def launch(outs: list[Tensor], lses: list[Tensor], stream: int) -> tuple[Tensor, Tensor]:
            results = self.out.empty(), self.lse.empty()
            if self.merging.rows:
                program((tuple(outs), tuple(lses), *results), stream)
            return results

        return launch
