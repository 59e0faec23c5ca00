"""Launches the Hopper product.

It goes to Triton's C launcher directly, because the cluster's size and the amount of shared memory
belong to the launch here, and not to the compiled kernel.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.backends.nvidia.driver import annotate_arguments, make_kernel_signature

from tilewright.kernels.functions import device_function
from tilewright.kernels.hopper.ring import Shape
from tilewright.kernels.hopper.skeleton import Operands, tilewright_hopper_product
from tilewright.kernels.partition import Work
from tilewright.planning.hopper.tilings import BARRIER_BYTES, Tiling
from tilewright.planning.hopper.variants import variant_of
from tilewright.planning.product import Product, cdiv
from tilewright.planning.schedules import Grid, Partition
from tilewright.planning.targets import Target
from tilewright.runtime.arguments import WORKSPACE, output_stand_ins, result_of
from tilewright.runtime.compiler import TensorMap, compile_kernel, hinted
from tilewright.runtime.tensor_maps import MAP_TYPES, geometries, tensor_maps


@cache
def _load(compiled: Any, smem_bytes: int, device: int) -> tuple[Any, ...]:
    """The kernel's function on the device, and how the launcher is to read its arguments."""
    utils = triton.runtime.driver.active.utils
    function = utils.load_binary(compiled.name, compiled.kernel, smem_bytes, device)[1]
    maps, *rest = compiled.src.signature.values()
    types = [(MAP_TYPES,) * len(maps), *rest]
    return utils.launch, function, annotate_arguments(types), make_kernel_signature(types)


class HopperLaunch:
    def __init__(
        self,
        product: Product,
        tiling: Tiling,
        grid: Grid,
        partition: Partition,
        target: Target,
        device: int | None,
        prefetch_steps: int = 0,
    ) -> None:
        variant = variant_of(product, tiling.frame, tiling.swap, partition.sharers > 0)
        self.geometries = geometries(product, tiling, variant)
        self.workers = partition.workers
        self.size = (tiling.frame.threads // 32, tiling.cluster.size, tiling.smem_bytes)
        order = -1 if tiling.swap else 1
        rows = (product.m, product.n * product.epilogue.sums)[::order]
        batched = [int(matrix.batch_stride > 0) for matrix in (product.a, product.b)][::order]
        bits = [side.bit_length() - 1 for side in tiling.cluster]
        last_seats = (cdiv(product.k, tiling.frame.k) - 1) % tiling.cluster.k + 1
        ring = (hinted(tiling.width, 8), tiling.stages, tiling.stage_bytes)
        self.kept = (
            Operands(*rows, *batched),
            result_of(product),
            Work(grid, partition),
            Shape(*ring, *bits, last_seats, prefetch_steps),
            tl.constexpr(device_function(product.epilogue)),
            tl.constexpr(variant),
        )
        maps = (TensorMap(),) * sum(len(geometry.boxes) for _, geometry in self.geometries)
        workspace = WORKSPACE if variant.sharing else (None, None)
        self.compiled = compile_kernel(
            tilewright_hopper_product,
            (maps, *output_stand_ins(product), workspace, *self.kept),
            target,
            device,
            num_warps=4,
            maxnreg=tiling.frame.registers,
        )
        if self.compiled.metadata.shared > variant.ring_offset - BARRIER_BYTES:
            raise RuntimeError(f"the compiler took shared memory that the ring needs in {variant}")
        if device is not None:
            self.loaded = _load(self.compiled, target.smem_bytes, device)

    def __call__(
        self,
        operands: Sequence[Tensor],
        out: Tensor,
        aux: tuple[Tensor, ...],
        numbers: tuple[float, ...],
        workspace: tuple[Tensor | None, Tensor | None],
        stream: int,
    ) -> None:
        addresses = [t.data_ptr() for t in (*operands, out, *aux)]
        maps: tuple[Any, ...] = ()
        for place, geometry in self.geometries:
            maps += tensor_maps(addresses[place], geometry)
        launch, function, annotations, signature = self.loaded
        arguments = (maps, addresses[2], addresses[3:], numbers, workspace, *self.kept)
        cooperative, dependent, hooks_and_scratch = False, True, (None,) * 5
        launch(
            *(self.workers, 1, 1, stream, function, cooperative, dependent, self.size),
            *(*hooks_and_scratch, annotations, signature, arguments),
        )
