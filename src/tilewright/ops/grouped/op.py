"""A grouped product and the sums for its gradients, checked and planned."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout, matrix_of
from tilewright.core.op import Op
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.launch.launcher import Launcher, at_hand
from tilewright.ops.gemm.operands import in_kernel_order
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.grouped import reference
from tilewright.ops.grouped.checks import GroupedKey, check
from tilewright.ops.grouped.plan import problem_of, ragged_launch
from tilewright.ops.grouped.reference import Rows
from tilewright.planning.matrix import VECTOR_BYTES, Matrix


class GroupedLinear(Op):
    """It is run on `Rows`, the weight, the offsets, the bias, the aux, `out` and the numbers."""

    def prepare(self, *fields: Any) -> None:
        self.key = key = GroupedKey(*fields)
        self.result, out = check(key), Layout.of(key.out)
        self.device, self.epilogue = self.result.device, key.options.epilogue
        # Along its rows, TMA could not end a store where a group ends.
        self.in_place = out and out.is_contiguous and out.offset_bytes % VECTOR_BYTES == 0
        problem, pins = problem_of(key, self.result), Pins(invariant=self.modes.invariant)
        self.launch, plan = choose(problem, self.target, pins, at_hand(self.gpu))
        self.plan = replace(plan, name=f"grouped_{plan.name}", work=())

    def _halves(self, bias: Tensor | None) -> Sequence[Tensor]:
        return () if bias is None else bias.tensor_split(self.epilogue.num_accs, 1)

    def reference(self, rows: Rows, weight: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        bias, aux, out, numbers = rest
        if isinstance(rows.matrix, Quantized):
            rows = rows._replace(matrix=rows.matrix.dequantize(torch.float32))
        out = self.result.empty() if out is None else out
        how = (self.epilogue, numbers, self.modes.invariant)
        if out.numel():
            reference.product(rows, weight, offsets, self._halves(bias), aux, out, *how)
        return out

    def compile(self) -> Callable[..., Tensor]:
        if not all(self.result.shape):
            return lambda *given: self.result.empty() if given[5] is None else given[5]
        from tilewright.ops.grouped.launch import lister, table_size

        self.launcher, offsets = Launcher(self.launch, self.gpu), Layout.of(self.key.offsets)
        self.lister = lister(self.launch, offsets, self.key.options.clears, self.gpu)
        self.table = Layout.contiguous((table_size(self.launch),), torch.int32, self.device)
        return self._launch

    def _launch(self, rows: Rows, weight: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
        bias, aux, out, numbers, stream = rest
        result, table = out if self.in_place else self.result.empty(), self.table.empty()
        self.lister((offsets, table, result if self.key.options.clears else None), stream)
        others = [result, *self._halves(bias), *aux, table, rows.tokens]
        if self.launch.problem.dense:
            self.launcher([rows.matrix, weight, *others], numbers, None, stream)
        else:
            self.launcher(in_kernel_order(rows.matrix, weight, others), numbers, None, stream)
        return result if out is None or out is result else out.copy_(result)


class WeightGradient(Op):
    """It is run on two `Rows` and the groups' ends, which it trusts."""

    def prepare(self, left: Key, right: Key, gathers: tuple[bool, bool], *rest: Any) -> None:
        (groups, rows, dtype, tf32), self.gathers = rest, gathers
        self.layouts, self.device = (Layout.of(left), Layout.of(right)), left[3]
        m, n = (layout.shape[1] for layout in self.layouts)
        a, b = (matrix_of(layout.transposed()) for layout in self.layouts)
        self.out = Layout.contiguous((groups, m, n), dtype, self.device)
        self.problem = GemmProblem(groups, m, n, rows, a, b, Matrix(dtype, m * n, n, 1), tf32=tf32)

    def reference(self, left: Rows, right: Rows, ends: Tensor) -> Tensor:
        return reference.weight_gradient(left, right, ends, self.out.empty())

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.grouped.launch import weight_gradient

        if not all(self.out.shape):
            return lambda *_: self.out.empty()
        if launch := ragged_launch(self.problem, self.gathers, self.target):
            self.launcher = Launcher(launch, self.gpu)
            return self._launch_gemm
        place = (self.target, self.gpu)
        self.program = weight_gradient(self.problem, self.layouts, self.gathers, *place)
        return self._launch

    def _launch_gemm(self, left: Rows, right: Rows, ends: Tensor, stream: int) -> Tensor:
        (a, b), out = (right, left) if self.gathers[1] else (left, right), self.out.empty()
        self.launcher([a.matrix, b.matrix, out, ends, a.tokens], (), None, stream)
        return out

    def _launch(self, left: Rows, right: Rows, ends: Tensor, stream: int) -> Tensor:
        self.program((tuple(left), tuple(right), ends, out := self.out.empty()), stream)
        return out


class BiasGradient(Op):
    """It is run on `Rows`, a float32 factor for each or None, and the groups' ends."""

    def prepare(self, rows: Key, gathers: bool, weighs: bool, groups: int, dtype: Any) -> None:
        self.rows, self.device = (Layout.of(rows), gathers, weighs), rows[3]
        self.out = Layout.contiguous((groups, rows[0][1]), dtype, self.device)

    def reference(self, rows: Rows, factors: Tensor | None, ends: Tensor) -> Tensor:
        return reference.bias_gradient(rows, factors, ends, self.out.empty())

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.grouped.launch import bias_gradient

        if not all(self.out.shape):
            return lambda *_: self.out.empty()
        self.program = bias_gradient(*self.rows, self.out, self.target, self.gpu)
        return self._launch

    def _launch(self, rows: Rows, factors: Tensor | None, ends: Tensor, stream: int) -> Tensor:
        self.program((tuple(rows), factors, ends, out := self.out.empty()), stream)
        return out
