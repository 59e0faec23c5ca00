"""A checked and planned product. A request's first call makes one, and later ones reuse it."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from math import prod

from torch import Tensor

from tilewright.ops.checks import Request, check
from tilewright.ops.layouts import Layout, fold
from tilewright.planning.choice import choose
from tilewright.planning.product import LINE_BYTES, Matrix, Product
from tilewright.planning.targets import Target
from tilewright.reference import product as reference
from tilewright.runtime.devices import interpreting, target_of
from tilewright.runtime.launcher import Launcher

A, B, OUT = range(3)  # places among a kernel's tensors; those of the epilogue follow


def _epilogue_layouts(request: Request, out: Layout) -> list[Layout]:
    tensors = dict(request.tensors())
    found = [tensors[f"aux[{i}]"] for i in range(len(request.aux))] + [
        out
    ] * request.epilogue.accumulate
    bias = tensors.get("bias")
    if bias is None:
        return found
    if request.epilogue.gate is None:
        return [bias, *found]
    half = bias._replace(shape=out.shape[-1:])
    up_offset = half.offset_bytes + half.shape[0] * half.strides[0] * half.dtype.itemsize
    return [half, half._replace(offset_bytes=up_offset % LINE_BYTES), *found]


class Prepared:
    """`copies` says which tensors are first copied, to a layout that the kernel can take."""

    def __init__(self, request: Request, target: Target | None = None) -> None:
        self.out = check(request)
        self.linear, self.epilogue = request.linear, request.epilogue
        self.copies: dict[int, Layout] = {}
        a, b = (layout for _, layout in list(request.tensors())[:2])
        b = b if self.linear else b.transposed()
        *outer, n = self.out.shape
        k, device = a.shape[-1], self.out.device
        # Against a single `b`, a batch of `a` is only more rows.
        single = prod(b.shape[:-2]) == 1
        self.batch_dims = 0 if single else len(outer) - 1
        batch, rows = outer[: self.batch_dims], outer[self.batch_dims :]
        self.shapes = [(*outer, k), b.shape if single else (*batch, n, k)]
        product = Product(
            prod(batch),
            prod(rows),
            n,
            k,
            self._fold(A, a, self.shapes[A]),
            self._fold(B, b, self.shapes[B]),
            self._fold(OUT, self.out, self.out.shape),
            tuple(
                self._fold(OUT + 1 + i, layout, self.out.shape)
                for i, layout in enumerate(_epilogue_layouts(request, self.out))
            ),
            request.epilogue,
            request.tf32,
        )
        self.launch, self.plan = choose(product, target or target_of(device), request.pins)
        for place, old, new in (
            (A, product.a, self.launch.product.a),
            (B, product.b, self.launch.product.b),
        ):
            if old != new:
                self.copies[place] = self._padded(place, new)
        self.empty = not all(self.out.shape)
        self.on_cpu = device.type == "cpu"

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
    ) -> Tensor:
        if out is None:
            out = self.out.empty()
        if self.empty:
            return out
        tensors = [a, b, out]
        if bias is not None:
            tensors += bias.chunk(2) if self.epilogue.gate else (bias,)
        tensors += (*aux, out) if self.epilogue.accumulate else aux
        if self.on_cpu and not interpreting():
            reference.product(
                a, b.mT if self.linear else b, out, self.epilogue, tensors[3:], numbers
            )
            return out
        for place, layout in self.copies.items():
            tensors[place] = self._copy(place, tensors[place], layout)
        self.launcher(tensors, numbers, workspace)
        return out if tensors[OUT] is out else out.copy_(tensors[OUT])

    def _copy(self, place: int, tensor: Tensor, layout: Layout) -> Tensor:
        if place == OUT:
            return layout.empty()
        source = tensor.mT if place == B and not self.linear else tensor
        # Where the copy is single, so is what the source's batch holds.
        sizes = layout.shape[len(layout.shape) - source.dim() :]
        return layout.empty().copy_(source[tuple(slice(size) for size in sizes)])


prepare = lru_cache(maxsize=4096)(Prepared)
