"""Launches the Hopper GEMM.

It has no way but the `direct` one, because the cluster's size and the amount of shared memory
belong to the launch here, and not to the compiled kernel.
"""

from functools import cached_property, lru_cache
from typing import Any, cast

import torch
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.functions import device_function
from tilewright.device.partition import work_of
from tilewright.ops.gemm.hopper import dense, fp8, groupwise, int8, mixed, smem_scales
from tilewright.ops.gemm.hopper.gather import Scattered
from tilewright.ops.gemm.hopper.kernel import tilewright_hopper_gemm
from tilewright.ops.gemm.hopper.loader import Operands
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.ops.gemm.hopper.scales import Blocks
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.launch.geometries import geometries
from tilewright.ops.gemm.plan.hopper.configs import KernelConfig, in_words, kernel_config, unit_of
from tilewright.ops.gemm.plan.hopper.load_policy import load_policy, prefetched_scales
from tilewright.ops.gemm.plan.hopper.pipelines import pipeline_of
from tilewright.ops.gemm.plan.hopper.tilings import BARRIER_BYTES, TRADED_BYTES, Tiling
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Matrix, cdiv, round_up
from tilewright.runtime.triton import driver
from tilewright.runtime.triton.compiler import Pointer, TensorMap, compile_kernel, hinted
from tilewright.runtime.triton.direct import Direct, direct_with_maps
from tilewright.runtime.triton.tensor_maps import tensor_maps

ATOM_BYTES = 1024  # of the swizzle, at which each stage starts
PIPELINES = {"dense": dense, "mixed": mixed, "fp8": fp8, "int8": int8, "groupwise": groupwise}


def _operands(problem: GemmProblem, swap_ab: bool) -> Operands:
    rows = (problem.m, problem.n * problem.epilogue.num_accs)
    batched = tuple(int(matrix.batch_stride > 0) for matrix in (problem.a, problem.b))
    order = -1 if swap_ab else 1
    return Operands(*rows[::order], *batched[::order])


def _sources(launch: Launch, tiling: Tiling) -> list[tuple[int, Matrix, Blocks]]:
    """The scales and zero points, MMA-M's first, each with its place among a call's tensors."""
    problem, ctas = launch.problem, launch.partition.workers * tiling.cluster.size
    found, operands = [], (1, 0) if tiling.swap_ab else (0, 1)
    for operand, rows in zip(operands, _operands(problem, tiling.swap_ab), strict=False):
        if (quant := problem.quants[operand]) is None:
            continue
        unit_bits = (quant.block_k // unit_of(problem, tiling.config.step)).bit_length() - 1
        along_k = (max(unit_bits, 0), cdiv(problem.k, quant.block_k) - 1)
        for place, matrix in enumerate((quant.scale, quant.zero), 2 * operand - 4):
            if matrix:  # Unmarked, the strides compile the same kernel for any number of rows.
                early = prefetched_scales(problem, matrix, ctas) if operand else 0
                layout = Blocks(Strides(*matrix[1:4]), quant.block_rows, rows, *along_k, early)
                found.append((place, matrix, layout))
    return found


def _shape(problem: GemmProblem, tiling: Tiling, cfg: KernelConfig) -> Shape:
    m_bits, n_bits, k_bits = (side.bit_length() - 1 for side in tiling.cluster)
    (along_m, along_n, _), policy = tiling.cluster, load_policy(problem, tiling)
    stage_bytes = round_up(tiling.stage_bytes - min(cfg.rider_offsets, default=0), ATOM_BYTES)
    # Sharing tiles, with a gate and its bias, leaves no registers for bursts: compile them out.
    crowded = problem.dense and cfg.sharing and cfg.gated and cfg.aux
    return Shape(
        hinted(tiling.width, 32 if problem.rounding and not tiling.swap_ab else 8),
        tiling.stages_of(stage_bytes),
        stage_bytes,
        stage_bytes // 16,
        m_bits,
        n_bits,
        k_bits,
        m_ctas=sum(1 << i * along_m for i in range(along_n)) * (along_n > 1),
        n_ctas=((1 << along_m) - 1) * (along_m > 1),
        last_ctas=(cdiv(problem.k, tiling.config.k) - 1) % tiling.cluster.k + 1,
        lead=policy.lead,
        prefetch_steps=policy.prefetches * policy.stride,
        prefetch_stride=policy.stride,
        burst=tl.constexpr(0) if crowded else policy.burst - 1,
        evict_first=int(policy.evict_first),
    )


class HopperKernel:
    def __init__(self, launch: Launch, gpu: int | None) -> None:
        problem, tiling = launch.problem, cast(Tiling, launch.tiling)
        cfg = kernel_config(problem, tiling, launch.counters > 0)
        self.geometries = geometries(in_words(problem), tiling, cfg)
        sources = _sources(launch, tiling)
        self.aux_end = 3 + len(problem.aux)
        self.scale_places = [source[0] for source in sources]
        pipeline = smem_scales if tiling.config.smem_scales else PIPELINES[pipeline_of(problem)]
        self.group_sizes, self.scattered = arguments.group_sizes(problem), None
        if cfg.gathered:
            words = problem.m if problem.ragged else in_words(problem).k
            self.scattered = (problem.a.line_stride * problem.a.dtype.itemsize, words)
        operands = _operands(problem, tiling.swap_ab)
        self.grid = launch.partition.workers
        self.size = (tiling.threads // 32, tiling.cluster.size, tiling.smem_bytes)
        self.kept = (
            operands,
            tuple(source[2] for source in sources),
            arguments.result_of(problem),
            work_of(launch.grid, launch.partition, not problem.grouping),
            _shape(in_words(problem), tiling, cfg),
            tl.constexpr(pipeline.multiply),
            tl.constexpr(device_function(problem.epilogue)),
            tl.constexpr(cfg),
        )
        maps = (TensorMap(),) * sum(len(geometry.boxes) for _, geometry in self.geometries)
        self.compiled = compile_kernel(
            tilewright_hopper_gemm,
            (
                maps,
                tuple(arguments.pointer_to(source[1]) for source in sources),
                self.scattered and Scattered(Pointer(torch.uint8), *self.scattered),
                *arguments.stand_ins(launch),
                *self.kept,
            ),
            launch.target,
            gpu,
            num_warps=4,
            maxnreg=tiling.config.registers,
        )
        room = (
            cfg.ring_offset - BARRIER_BYTES - tiling.config.scale_bytes - TRADED_BYTES * cfg.trades
        )
        if self.compiled.metadata.shared > room:
            raise RuntimeError(f"the compiler took shared memory that the ring needs in {cfg}")
        staging_bytes = tiling.config.warpgroups * tiling.config.slots * cfg.slot_bytes
        if cfg.store != "direct" and self.compiled.metadata.shared >= 2 * staging_bytes:
            raise RuntimeError(f"the staging may not come first in shared memory in {cfg}")
        self.place = (launch.target.smem_bytes, gpu)

    @cached_property
    def loaded(self) -> Direct:
        """Apart from compiling: a GPU that is out of memory is no fault of this family."""
        return direct_with_maps(self.compiled, self.kept, self.grid, self.size, *self.place)

    @property
    def refusal(self) -> str:
        """Why the driver would not launch it, as on a small share of a GPU, or nothing."""
        _, ctas, smem_bytes = self.size
        function = driver.load(self.compiled, *self.place)
        if ctas == 1 or driver.max_clusters(function, ctas, smem_bytes, self.place[0]):
            return ""
        return f"the driver has no room here for a cluster of {ctas} CTAs"

    def __call__(
        self,
        addresses: tuple[Any, ...],
        numbers: tuple[float, ...],
        workspace: tuple[int | None, int | None],
        stream: int,
    ) -> None:
        """`addresses` are in the order that `GemmProblem` gives."""
        maps, scales, scattered, out, aux, groups = _addressed(self, addresses)
        self.loaded((maps, scales, scattered, out, aux, numbers, workspace, groups), stream)


@lru_cache(maxsize=4096)
def _addressed(kernel: HopperKernel, addresses: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments that they make. PyTorch's allocator comes back to the same few addresses."""
    maps: tuple[Any, ...] = ()
    for place, geometry in kernel.geometries:
        maps += tensor_maps(addresses[place], geometry)
    scales, end = tuple(addresses[place] for place in kernel.scale_places), kernel.aux_end
    scattered = kernel.scattered and (addresses[0], *kernel.scattered)
    groups = (*addresses[end : end + 2], *kernel.group_sizes) if kernel.group_sizes else None
    return maps, scales, scattered, addresses[2], addresses[3:end], groups
