"""A checked and planned product. A request's first call makes one, and later ones reuse it."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import prod
from typing import Any

from torch import Tensor

from tilewright.core.layouts import Layout, bare_key, fold, key_of
from tilewright.core.modes import at_hand
from tilewright.core.operands import keys_of, uses_tf32
from tilewright.formats.quantized import Parts, Quantized
from tilewright.ops.gemm import reference, rows
from tilewright.ops.gemm.checks import Request, check
from tilewright.ops.gemm.launch.launcher import Launcher
from tilewright.ops.gemm.operands import in_kernel_order, input_quantizing
from tilewright.ops.gemm.options import NO_PINS, STATIC_WEIGHTS, Recipe
from tilewright.ops.gemm.plan import tuning
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import LINE_BYTES, Matrix, QuantLayout
from tilewright.planning.targets import Target
from tilewright.runtime.devices import interpreting, target_of
from tilewright.runtime.tuning import picks_for

A, B, OUT = range(3)  # places among a kernel's tensors; those of the epilogue follow


def request_of(
    recipe: Recipe,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    aux: Sequence[Tensor],
    out: Tensor | None,
    input_scales: Tensor | None = None,
) -> Request:
    if type(bias) is Quantized or type(out) is Quantized:
        name = "bias" if type(bias) is Quantized else "out"
        raise TypeError(f"{name} is Quantized: want a plain tensor")
    a_key, a_coded = keys_of("x" if recipe.linear else "a", a)
    b_key, b_coded = keys_of("weight" if recipe.linear else "b", b)
    return Request(
        recipe,
        a_key,
        b_key,
        (a_coded, b_coded),
        None if bias is None else key_of("bias", bias),
        tuple([bare_key(t) for t in aux]) if aux else (),
        None if out is None else key_of("out", out),
        uses_tf32(a_key[2], b_key[2]),
        None if input_scales is None else bare_key(input_scales),
    )


def _epilogue_layouts(request: Request, out: Layout) -> list[Layout]:
    tensors = dict(request.tensors())
    found = [tensors[f"aux[{i}]"] for i in range(len(request.aux))]
    if request.epilogue.accumulate:
        found.append(out)
    bias = tensors.get("bias")
    if bias is None:
        return found
    if request.epilogue.gate is None:
        return [bias, *found]
    half = bias._replace(shape=out.shape[-1:])
    up_offset = half.offset_bytes + half.shape[0] * half.strides[0] * half.dtype.itemsize
    return [half, half._replace(offset_bytes=up_offset % LINE_BYTES), *found]


def _rows_fold(request: Request) -> bool:
    """Whether the matrices of `a` can be stacked without a block spanning two."""
    coded, shape = request.coded[A], request.a[0]
    return not coded or prod(shape[:-2]) == 1 or shape[-2] % coded.sides[coded.transposed] == 0


class Prepared:
    """`copies` says which tensors are first copied, to a layout that the kernel can take.

    With an `input_dtype` it takes the plain `a`, and each call begins by quantizing that.
    """

    def __init__(self, request: Request, target: Target | None = None) -> None:
        self.quantizing = None
        if (format := request.recipe.input_dtype) and (weight := request.coded[B]):
            self.quantizing, x = input_quantizing(request.a, format, weight, request.input_scales)
            request = request._replace(coded=(x, weight))
        self.out = check(request)
        self.linear, self.epilogue = request.recipe.linear, request.epilogue
        self.copies: dict[int, Layout] = {}
        self.flipped: set[int] = set()  # the places of tensors that come as `[..., K, rows]`
        self.shapes: dict[int, tuple[int, ...]] = {}
        *outer, n = self.out.shape
        # Against a single `b`, a batch of `a` is only more rows, unless that would merge blocks.
        single = prod(request.b[0][:-2]) == 1
        self.batch_dims = 0 if single and _rows_fold(request) else len(outer) - 1
        aux = _epilogue_layouts(request, self.out)
        (a, a_quant), (b, b_quant) = (
            self._operand(request, i, OUT + 1 + len(aux) + 2 * i) for i in (A, B)
        )
        problem = GemmProblem(
            prod(outer[: self.batch_dims]),
            prod(outer[self.batch_dims :]),
            n,
            request.a[0][-1],
            a,
            b,
            self._fold(OUT, self.out, self.out.shape),
            tuple(self._fold(OUT + 1 + i, layout, self.out.shape) for i, layout in enumerate(aux)),
            request.epilogue,
            request.tf32,
            (a_quant, b_quant),
            request.dtype,
        )
        if (
            request.recipe.pins.static_weights
            and B not in self.copies
            and problem.gains_by_static_weights
        ):
            problem = problem._replace(static_weights=True)
        self.problem, self.pins = problem, request.recipe.pins
        self.on_cpu = self.out.device.type == "cpu"
        if target is None:
            target = target_of(self.out.device)
            if self.pins in (NO_PINS, STATIC_WEIGHTS) and (interpreting() or not self.on_cpu):
                self.pins = Pins(pick=picks_for(target).get(tuning.key_of(problem)))
        self.launch, self.plan = choose(problem, target, self.pins, at_hand(self.out.device))
        for place, old, new in ((A, a, self.launch.problem.a), (B, b, self.launch.problem.b)):
            if old != new:
                self.copies[place] = self._padded(place, new)
        self.dense, self.empty = problem.dense, not all(self.out.shape)
        self.shortcut: Callable[..., Tensor] | None = None  # `ops.shortcut` keeps its own here

    def _operand(
        self, request: Request, place: int, extras: int
    ) -> tuple[Matrix, QuantLayout | None]:
        """An operand as `[batch, rows, k]`. Its scales and zero points go at `extras`."""
        coded = request.coded[place]
        flipped = (place == B and not self.linear) != bool(coded and coded.transposed)
        # `b` takes part in the batch only, and `a` in all the dimensions before its own two.
        leading = self.out.shape[: self.batch_dims if place == B else -2]
        matrices: list[Any] = []
        keys = coded.stored if coded else ((request.a, request.b)[place],)
        for at, key in zip((place, extras, extras + 1), keys, strict=False):
            if key is None:
                matrices.append(None)
                continue
            layout = Layout(*key).transposed() if flipped else Layout(*key)
            if flipped:
                self.flipped.add(at)
            ones = (1,) * (len(layout.shape) - 2 - len(leading))
            self.shapes[at] = (*leading, *ones, *layout.shape[-2:])
            matrices.append(self._fold(at, layout, self.shapes[at]))
        return matrices[0], coded.quant(flipped, *matrices[1:]) if coded else None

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
        wide = Layout.contiguous((*shape[:-1], matrix.row_stride), matrix.dtype, self.out.device)
        return wide._replace(shape=shape)

    @cached_property
    def launcher(self) -> Launcher:
        return Launcher(self.launch, self.out.device)

    def __call__(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        aux: Sequence[Tensor],
        out: Tensor | None,
        numbers: tuple[float, ...],
        workspace: Tensor | None,
        input_scales: Tensor | None,
    ) -> Tensor:
        first: Any = a if self.quantizing is None else self.quantizing(a, input_scales)
        if out is None:
            out = self.out.empty()
        if self.empty:
            return out
        tensors: list[Any] = [a, b, out]
        if bias is not None:
            tensors += bias.chunk(2) if self.epilogue.gate else (bias,)
        tensors += (*aux, out) if self.epilogue.accumulate else aux
        if self.on_cpu and not interpreting():
            a = Quantized.of(first, a.dtype) if isinstance(first, Parts) else a
            problem = rows.product if self.pins.invariant else reference.product
            problem(a, b.mT if self.linear else b, out, self.epilogue, tensors[3:], numbers)
            return out
        if not self.dense:
            tensors = in_kernel_order(first, b, tensors[OUT:])
        for place, layout in self.copies.items():
            tensors[place] = self._copy(place, tensors[place], layout)
        self.launcher(tensors, numbers, workspace)
        return out if tensors[OUT] is out else out.copy_(tensors[OUT])

    def _copy(self, place: int, tensor: Tensor, layout: Layout) -> Tensor:
        if place == OUT:
            return layout.empty()
        source = tensor.mT if place in self.flipped else tensor
        # Where the copy is single, so is what the source's batch holds.
        sizes = layout.shape[len(layout.shape) - source.dim() :]
        return layout.empty().copy_(source[tuple(slice(size) for size in sizes)])


prepare = lru_cache(maxsize=4096)(Prepared)
