"""A GEMM, checked and planned."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Layout, bare_key, fold, key_of
from tilewright.core.modes import mode
from tilewright.core.op import Op
from tilewright.core.operands import keys_of, quant_key, uses_tf32
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm import reference
from tilewright.ops.gemm.checks import NAMES, GemmKey, check, check_input, check_workspace
from tilewright.ops.gemm.launch.launcher import Launcher, at_hand
from tilewright.ops.gemm.operands import in_kernel_order
from tilewright.ops.gemm.options import NO_PINS, Options
from tilewright.ops.gemm.plan import tuning
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.quantize.op import Quantize
from tilewright.planning.matrix import LINE_BYTES, Matrix, QuantLayout, round_up
from tilewright.runtime import memory
from tilewright.runtime.devices import interpreting
from tilewright.runtime.tuning import picks_for

FLOAT32 = torch.float32
A, B, OUT = range(3)  # places among a kernel's tensors; those of the epilogue follow


def gemm_of(
    kind: Any,
    options: Options,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    aux: Sequence[Tensor],
    out: Tensor | None,
    input_scales: Tensor | None,
    workspace: Tensor | None,
) -> "Gemm":
    """`kind` is `Gemm`, or a class that extends it."""
    a_name, b_name = NAMES[options.linear]
    a_key, a_quant = (key_of(a_name, a), None) if type(a) is Tensor else keys_of(a_name, a)
    b_key, b_quant = keys_of(b_name, b)
    return kind.of(
        mode.now,
        options,
        a_key,
        b_key,
        (a_quant, b_quant),
        None if bias is None else key_of("bias", bias),
        tuple([bare_key(t) for t in aux]) if aux else (),
        None if out is None else key_of("out", out),
        (a_key[2] is FLOAT32 or b_key[2] is FLOAT32) and uses_tf32(FLOAT32),
        None if input_scales is None else bare_key(input_scales),
        None if workspace is None else key_of("workspace", workspace),
    )


def _epilogue_layouts(key: GemmKey, out: Layout) -> list[Layout]:
    tensors = dict(key.tensors())
    found = [tensors[f"aux[{i}]"] for i in range(len(key.aux))]
    if key.epilogue.accumulate:
        found.append(out)
    bias = tensors.get("bias")
    if bias is None:
        return found
    if key.epilogue.gate is None:
        return [bias, *found]
    half = bias._replace(shape=out.shape[-1:])
    up_offset = half.offset_bytes + half.shape[0] * half.strides[0] * half.dtype.itemsize
    return [half, half._replace(offset_bytes=up_offset % LINE_BYTES), *found]


def _rows_fold(key: GemmKey) -> bool:
    """Whether the matrices of `a` can be stacked without a block spanning two."""
    quant, shape = key.quants[A], key.a[0]
    return not quant or prod(shape[:-2]) == 1 or shape[-2] % quant.sides[quant.transposed] == 0


class Gemm(Op):
    """`copies` says which tensors are first copied, to a layout that the kernel can take.

    With an `input_dtype` it takes the plain `a`, and each call begins by quantizing that.
    """

    def prepare(self, *fields: Any) -> None:
        key, self.quantize = GemmKey(*fields), None
        if (format := key.options.input_dtype) and (weight := key.quants[B]):
            check_input(Layout.of(key.a))
            static, block = key.input_scales, weight.input_block(key.input_scales)
            step = Quantize(self.modes, key.a, format, block, True, static and static[2])
            scale = static if static and step.like.format.has_nan else step.scale
            self.quantize, stored = step, (step.data, scale, None)
            key = key._replace(quants=(quant_key(format, block, False, False, stored), weight))
        self.out = check(key)
        self.linear, self.epilogue, self.device = key.options.linear, key.epilogue, self.out.device
        self.problem = problem = self._problem(key)
        pins = self._pins(key.options.pins)
        self.launch, self.plan = choose(problem, self.target, pins, at_hand(self.gpu))
        for place, new in ((A, self.launch.problem.a), (B, self.launch.problem.b)):
            if new != (problem.a, problem.b)[place]:
                self.copies[place] = self._padded(place, new)
        self.room_bytes = inf
        if key.workspace:
            check_workspace(
                room := Layout.of(key.workspace), self.plan.workspace_bytes, self.device
            )
            self.room_bytes = room.span_bytes
        self.dense, self.has_pointwise = problem.dense, bool(problem.aux)

    def _pins(self, pins: Pins) -> Pins:
        if self.modes.invariant:
            for name, pinned in (("schedule", pins.schedule), ("tile", pins.tile)):
                if pinned is not None:
                    raise ValueError(f"{name} is {pinned}: under tw.batch_invariant(), want None")
            return pins._replace(invariant=True)
        for_another_card = self.modes.planning and self.modes.planning.target
        on_reference = self.device.type == "cpu" and not interpreting()
        if pins != NO_PINS or for_another_card or on_reference:
            return pins
        return Pins(pick=picks_for(self.target).get(tuning.key_of(self.problem)))

    def _problem(self, key: GemmKey) -> GemmProblem:
        self.copies: dict[int, Layout] = {}
        self.flipped: set[int] = set()  # the places of tensors that come as `[..., K, rows]`
        self.shapes: dict[int, tuple[int, ...]] = {}
        *outer, n = self.out.shape
        # Against a single `b`, a batch of `a` is only more rows, unless that would merge blocks.
        single = prod(key.b[0][:-2]) == 1
        self.batch_dims = 0 if single and _rows_fold(key) else len(outer) - 1
        aux = _epilogue_layouts(key, self.out)
        (a, a_quant), (b, b_quant) = (
            self._operand(key, i, OUT + 1 + len(aux) + 2 * i) for i in (A, B)
        )
        problem = GemmProblem(
            prod(outer[: self.batch_dims]),
            prod(outer[self.batch_dims :]),
            n,
            key.a[0][-1],
            a,
            b,
            self._fold(OUT, self.out, self.out.shape),
            tuple(self._fold(OUT + 1 + i, layout, self.out.shape) for i, layout in enumerate(aux)),
            key.epilogue,
            key.tf32,
            (a_quant, b_quant),
            key.dtype,
        )
        if self.modes.static_weights and B not in self.copies and problem.gains_by_static_weights:
            return problem._replace(static_weights=True)
        return problem

    def _operand(self, key: GemmKey, place: int, extras: int) -> tuple[Matrix, QuantLayout | None]:
        """An operand as `[batch, rows, k]`. Its scales and zero points go at `extras`."""
        quant = key.quants[place]
        flipped = (place == B and not self.linear) != bool(quant and quant.transposed)
        # `b` takes part in the batch only, and `a` in all the dimensions before its own two.
        leading = self.out.shape[: self.batch_dims if place == B else -2]
        matrices: list[Any] = []
        keys = quant.stored if quant else ((key.a, key.b)[place],)
        for at, stored in zip((place, extras, extras + 1), keys, strict=False):
            if stored is None:
                matrices.append(None)
                continue
            layout = Layout.of(stored).transposed() if flipped else Layout.of(stored)
            if flipped:
                self.flipped.add(at)
            ones = (1,) * (len(layout.shape) - 2 - len(leading))
            self.shapes[at] = (*leading, *ones, *layout.shape[-2:])
            matrices.append(self._fold(at, layout, self.shapes[at]))
        return matrices[0], quant.layout(flipped, *matrices[1:]) if quant else None

    def _fold(self, place: int, layout: Layout, shape: Sequence[int]) -> Matrix:
        tidy = place <= OUT
        matrix = fold(layout.expanded(shape), self.batch_dims, tidy=tidy)
        if matrix is None:
            self.copies[place] = Layout.contiguous(shape, layout.dtype, layout.device)
            return self._fold(place, self.copies[place], shape)
        return matrix

    def _padded(self, place: int, matrix: Matrix) -> Layout:
        """An operand's copy with rows of `matrix.row_stride`. One that broadcasts stays single."""
        shape = self.shapes[place]
        if not matrix.batch_stride:
            shape = (1,) * self.batch_dims + shape[self.batch_dims :]
        wide = Layout.contiguous((*shape[:-1], matrix.row_stride), matrix.dtype, self.device)
        return wide._replace(shape=shape)

    def _pointwise(self, bias: Tensor | None, aux: Sequence[Tensor], out: Tensor) -> list[Tensor]:
        """The epilogue's tensors."""
        found = [] if bias is None else [*bias.chunk(2)] if self.epilogue.gate else [bias]
        found += (*aux, out) if self.epilogue.accumulate else aux
        return found

    def reference(self, a: Tensor, b: Tensor, *rest: Any) -> Tensor:
        bias, aux, out, input_scales, _, numbers = rest
        if self.quantize:
            a = Quantized.of(self.quantize.reference(a, input_scales), a.dtype)
        out = self.out.empty() if out is None else out
        if out.numel():
            gemm: Any = reference.gemm_by_rows if self.modes.invariant else reference.gemm
            tensors = self._pointwise(bias, aux, out)
            gemm(a, b.mT if self.linear else b, out, self.epilogue, tensors, numbers)
        return out

    def compile(self) -> Callable[..., Tensor]:
        if not all(self.out.shape):
            return lambda a, b, bias, aux, out, *_: self.out.empty() if out is None else out
        self.launcher = Launcher(self.launch, self.gpu)
        if step := self.quantize:
            self.quantizer = step.compile()
            needs_tensors = self.gpu is None or self.copies or step.idle or step.static
            if not (needs_tensors or step.kernel.copies):
                return self._by_addresses(step)
        return self._launch

    def _by_addresses(self, step: Quantize) -> Callable[..., Tensor]:
        """Two launches leave the host little time, so codes, scales and workspace get no tensor."""
        quantize, launcher, new = step.kernel.program.launch, self.launcher, self.out[:3]
        scales_at = round_up(step.data.span_bytes, LINE_BYTES)
        workspace_at = round_up(scales_at + step.scale.span_bytes, LINE_BYTES)
        nbytes, (take, free) = workspace_at + self.plan.workspace_bytes, memory.bare_allocator()

        def launch(x: Tensor, weight: Quantized, *rest: Any) -> Tensor:
            bias, aux, out, _, workspace, numbers, stream = rest
            out = memory.empty_on_gpu(*new) if out is None else out
            if self.has_pointwise:
                aux = map(Tensor.data_ptr, self._pointwise(bias, aux, out))
            (data, scale, zero), codes = weight.memo[1], take(nbytes, stream)
            try:
                scales = codes + scales_at
                quantize((x.data_ptr(), codes, scales, None, None, None), stream)
                addresses = (codes, data, out.data_ptr(), *aux, scales, None, scale, zero)
                workspace = codes + workspace_at if workspace is None else workspace
                launcher(addresses, numbers, workspace, stream)
            finally:
                free(codes)
            return out

        return launch

    def _launch(self, a: Any, b: Tensor, *arguments: Any) -> Tensor:
        bias, aux, out, input_scales, workspace, numbers, stream = arguments
        if out is None:
            out = self.out.empty()
        if self.quantize:
            a = self.quantizer(a, input_scales, stream)
        rest = [out, *self._pointwise(bias, aux, out)] if self.has_pointwise else [out]
        tensors = [a, b, *rest] if self.dense else in_kernel_order(a, b, rest)
        for place, layout in self.copies.items() if self.copies else ():
            tensors[place] = self._copy(place, tensors[place], layout)
        self.launcher(tensors, numbers, workspace, stream)
        return out if tensors[OUT] is out else out.copy_(tensors[OUT])

    def _copy(self, place: int, tensor: Tensor, layout: Layout) -> Tensor:
        if place == OUT:
            return layout.empty()
        source = tensor.mT if place in self.flipped else tensor
        # Where the copy is single, so is what the source's batch holds.
        sizes = layout.shape[len(layout.shape) - source.dim() :]
        return layout.empty().copy_(source[tuple(slice(size) for size in sizes)])
