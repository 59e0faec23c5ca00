"""The two GEMMs of a checked `fused_moe`, and how each is to run."""

from dataclasses import replace
from typing import Any, cast

import torch

from tilewright.core.layouts import Layout, fold, matrix_of
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import block_sides
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.grouped import as_gemv
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.ops.gemm.plan.problem import GemmProblem, Grouping
from tilewright.ops.grouped.plan import by_group, coded_matrices
from tilewright.ops.moe.checks import MoeKey, Tensors
from tilewright.planning.matrix import Matrix, QuantLayout, cdiv
from tilewright.planning.plan import Plan
from tilewright.planning.targets import Target
from tilewright.pointwise.activations import TIMES
from tilewright.pointwise.expression import Epilogue

FIRST, SECOND = range(2)
MAX_TOKENS = 32768  # at a time; more are done in turns, which bounds the scratch memory


class Layer:
    """`chosen` has each GEMM's launch and plan, and `merges` says which are `_merged`."""

    def __init__(
        self, layouts: Tensors, key: MoeKey, target: Target, invariant: bool, at_hand: Any
    ) -> None:
        self.layouts, self.key, self.target, self.dtype = layouts, key, target, layouts.x.dtype
        self.output = layouts.out or Layout.contiguous(
            layouts.x.shape, self.dtype, layouts.x.device
        )
        self.format = FORMATS[key.input_dtype] if key.input_dtype else None
        pairs = zip(key.quants, key.static, strict=True)
        self.blocks = [quant.input_block(static) if quant else None for quant, static in pairs]
        if key.of_x:
            self.blocks[FIRST] = None
        (tokens, top_k), (experts, hidden, inner) = layouts.topk_ids.shape, layouts.down.shape
        self.pairs, self.sizes = max(tokens, 1) * top_k, (hidden, inner)
        self.spreads = key.weight_on_input or layouts.input_smooth is not None
        listed = all(x.strides == (top_k, 1) for x in (layouts.topk_ids, layouts.topk_weights))
        may_skip = listed and not layouts.expert_map and not invariant
        self.sorts = not may_skip or worth_sorting(tokens, top_k, experts, as_gemvs=True)
        merged = [None if self.sorts else self._merged(i) for i in (FIRST, SECOND)]
        if not all(merged) and worth_sorting(tokens, top_k, experts, as_gemvs=False):
            self.sorts, merged = True, [None, None]
        pins = Pins(invariant=invariant)
        self.merges = [problem is not None for problem in merged]
        problems = (problem or self._gemm(i) for i, problem in enumerate(merged))
        self.chosen = [choose(x, self.target, pins, at_hand) for x in problems]

    def _weight(self, which: int) -> tuple[Any, QuantLayout | None]:
        quant = self.key.quants[which]
        return coded_matrices(quant, 1) if quant else (fold(self.layouts[1 + which], 1), None)

    def _plain_input(self, which: int) -> Any:
        if which == FIRST and not self.spreads:
            return fold(self.layouts.x, 0)
        return Matrix(self.dtype, 0, self.sizes[which], 1)

    def _input(self, which: int, rows: int) -> tuple[Any, QuantLayout | None]:
        k, format, block = self.sizes[which], self.format, self.blocks[which]
        if which == FIRST and self.key.of_x:
            return coded_matrices(self.key.of_x, 0)
        if format and block:
            block_k = block_sides(block, (rows, k))[1]
            scale = Matrix(torch.float32, 0, cdiv(k, block_k), 1)
            return Matrix(format.storage, 0, k, 1), QuantLayout(format, "", 1, block_k, scale, None)
        return self._plain_input(which), None

    def _epilogue(self, which: int) -> tuple[tuple[Matrix, ...], Epilogue]:
        layouts, key = self.layouts, self.key
        if which == FIRST:
            halves = ((2, 0), (2, 1)) if key.interleaved else ((1, 0), (1, self.sizes[1]))
            bias = layouts.gate_up_bias
            aux = [by_group(bias, *half) for half in halves[: key.epilogue.num_accs] if bias]
            aux += [by_group(layouts.hidden_smooth)] if layouts.hidden_smooth else []
            return tuple(aux), key.epilogue
        aux = [by_group(layouts.down_bias)] if layouts.down_bias else []
        if key.weight_on_input:
            return tuple(aux), Epilogue(bool(aux))
        given = layouts.topk_weights
        dtype, offset = (torch.float32, 0) if self.sorts else (given.dtype, given.offset_bytes)
        return (*aux, Matrix(dtype, 0, 1, 0, offset)), Epilogue(bool(aux), None, TIMES)

    def _gemm(self, which: int) -> GemmProblem:
        layouts, first = self.layouts, which == FIRST
        a_rows = self.pairs // (layouts.topk_ids.shape[1] if first and not self.spreads else 1)
        (a, a_quant), (b, b_quant) = self._input(which, a_rows), self._weight(which)
        n, k = self.sizes[1 - which], self.sizes[which]
        return GemmProblem(
            *(layouts.down.shape[0], self.pairs, n, k, a, b, Matrix(self.dtype, 0, n, 1)),
            *self._epilogue(which),
            tf32=self.key.tf32,
            quants=(a_quant, b_quant),
            value_dtype=self.dtype,
            grouping=Grouping(
                None if self.sorts else layouts.topk_ids.dtype, a_rows, first, not first
            ),
            interleaved=first and self.key.interleaved,
        )

    def _merged(self, which: int) -> GemmProblem | None:
        """As a GEMV that quantizes its own input, and as the second adds up a token's results."""
        format, block = self.format, self.blocks[which]
        if which == FIRST and self.key.of_x:
            return None
        problem = self._gemm(which)
        how, quants = cast(Grouping, problem.grouping), (None, problem.quants[1])
        if format and block:
            if which == FIRST and self.spreads:  # Its factors apply before anything is rounded.
                return None
            how = how._replace(quantizes=(format, block[1]))
        if which == SECOND:
            how = how._replace(summed=self.layouts.topk_ids.shape[1])
            problem = problem._replace(out=matrix_of(self.output))
        problem = problem._replace(a=self._plain_input(which), quants=quants, grouping=how)
        return problem if as_gemv(problem, self.target) else None

    @property
    def plan(self) -> Plan:
        """That of the first GEMM. Only the device knows what each worker will do."""
        first, second = (plan for _, plan in self.chosen)
        steps = ["the pairs are sorted" if self.sorts else "the pairs are not sorted", first.note]
        steps += [f"the second product is {second.name}", second.note]
        note = "; ".join(dict.fromkeys(filter(None, steps)))
        return replace(first, name=f"moe_{first.name}", note=note, work=())


def worth_sorting(tokens: int, top_k: int, experts: int, as_gemvs: bool) -> bool:
    """Without a sort, an expert's weights are read for each of its tokens.

    GEMVs read them again from L2. With even routing they would gain up to twice their limit here,
    but real tokens share more of their experts.
    """
    return (tokens - 1) * top_k * (4 if as_gemvs else 16) > experts
