"""Launches the Hopper product.

It goes to Triton's C launcher directly, because the cluster's size and the amount of shared memory
belong to the launch here, and not to the compiled kernel.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import triton
import triton.language as tl
from torch import Tensor
from triton.backends.nvidia.driver import annotate_arguments, make_kernel_signature

from tilewright.kernels.epilogue import Strides
from tilewright.kernels.functions import device_function
from tilewright.kernels.hopper import dense, fp8
from tilewright.kernels.hopper.ring import Shape
from tilewright.kernels.hopper.skeleton import Operands, tilewright_hopper_product
from tilewright.kernels.partition import Work
from tilewright.planning.hopper.tilings import BARRIER_BYTES, Tiling
from tilewright.planning.hopper.variants import in_words, variant_of
from tilewright.planning.plan import Launch
from tilewright.planning.product import Coding, Product, cdiv
from tilewright.runtime import arguments
from tilewright.runtime.compiler import TensorMap, compile_kernel, hinted
from tilewright.runtime.tensor_maps import MAP_TYPES, geometries, tensor_maps

# Not cooperative, but dependent: it may start before the kernel ahead of it ends.
LAUNCH_FLAGS = (False, True)
NO_HOOKS_OR_SCRATCH = (None,) * 5


@cache
def _load(compiled: Any, smem_bytes: int, device: int) -> tuple[Any, ...]:
    """The launcher, the kernel's function on the device, and how its arguments are to be read."""
    utils = triton.runtime.driver.active.utils
    function = utils.load_binary(compiled.name, compiled.kernel, smem_bytes, device)[1]
    maps, *rest = compiled.src.signature.values()
    types = [(MAP_TYPES,) * len(maps), *rest]
    return utils.launch, function, (annotate_arguments(types), make_kernel_signature(types))


def _operands(product: Product, swap: bool) -> Operands:
    rows = (product.m, product.n * product.epilogue.sums)
    batched = tuple(int(matrix.batch_stride > 0) for matrix in (product.a, product.b))
    order = -1 if swap else 1
    return Operands(*rows[::order], *batched[::order])


def _scale_layout(coding: Coding, rows: int) -> fp8.Scales:
    # Unmarked, the strides compile the same kernel for any number of rows.
    return fp8.Scales(Strides(*coding.scale[1:4]), coding.block_rows, rows)


def _shape(product: Product, tiling: Tiling) -> Shape:
    p_bits, q_bits, k_bits = (side.bit_length() - 1 for side in tiling.cluster)
    return Shape(
        hinted(tiling.width, 8),
        tiling.stages,
        tiling.stage_bytes,
        p_bits,
        q_bits,
        k_bits,
        last_seats=(cdiv(product.k, tiling.frame.k) - 1) % tiling.cluster.k + 1,
        # Real loads queue behind prefetches, so only a CTA that starts early affords more.
        prefetch_steps=2 * tiling.resident,
    )


class HopperKernel:
    def __init__(self, launch: Launch, device: int | None) -> None:
        product, tiling = launch.product, cast(Tiling, launch.tiling)
        variant = variant_of(product, tiling.frame, tiling.swap, launch.counters > 0)
        self.geometries = geometries(in_words(product), tiling, variant)
        # The places of the scales among a call's tensors, P's first.
        self.aux_end, order = 3 + len(product.aux), -1 if tiling.swap else 1
        self.scales = () if product.dense else (self.aux_end, self.aux_end + 2)[::order]
        codings = [coding for coding in product.codings[::order] if coding]
        operands = _operands(product, tiling.swap)
        self.grid = (launch.partition.workers, 1, 1)
        self.size = (tiling.threads // 32, tiling.cluster.size, tiling.smem_bytes)
        self.kept = (
            operands,
            tuple(map(_scale_layout, codings, operands[:2])),
            arguments.result_of(product),
            Work(launch.grid, launch.partition),
            _shape(in_words(product), tiling),
            tl.constexpr(dense.multiply if product.dense else fp8.multiply),
            tl.constexpr(device_function(product.epilogue)),
            tl.constexpr(variant),
        )
        maps = (TensorMap(),) * sum(len(geometry.boxes) for _, geometry in self.geometries)
        self.compiled = compile_kernel(
            tilewright_hopper_product,
            (
                maps,
                tuple(arguments.pointer_to(x.scale) for x in codings),
                *arguments.stand_ins(launch),
                *self.kept,
            ),
            launch.target,
            device,
            num_warps=4,
            maxnreg=tiling.frame.registers,
        )
        if self.compiled.metadata.shared > variant.ring_offset - BARRIER_BYTES:
            raise RuntimeError(f"the compiler took shared memory that the ring needs in {variant}")
        if device is not None:
            self.loaded = _load(self.compiled, launch.target.smem_bytes, device)

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        workspace: tuple[Tensor | None, Tensor | None],
        stream: int,
    ) -> None:
        """`tensors` are in the order that `Product` gives."""
        addresses = [t.data_ptr() for t in tensors[: self.aux_end]]
        scales = [tensors[place].data_ptr() for place in self.scales]
        maps: tuple[Any, ...] = ()
        for place, geometry in self.geometries:
            maps += tensor_maps(addresses[place], geometry)
        launch, function, types = self.loaded
        values = (maps, scales, addresses[2], addresses[3:], numbers, workspace, *self.kept)
        how = (stream, function, *LAUNCH_FLAGS, self.size, *NO_HOOKS_OR_SCRATCH)
        launch(*self.grid, *how, *types, values)
