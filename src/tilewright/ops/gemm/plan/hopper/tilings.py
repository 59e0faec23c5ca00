"""The ways in which the Hopper kernel can tile a GEMM.

A `TileConfig` is compiled. A `Tiling` adds what only the launch decides: the width, the cluster and
the number of stages. So a few kernels serve thousands of tilings.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tilewright.planning.matrix import Tile, cdiv
from tilewright.planning.targets import Target

MAX_STAGES = 16
BARRIER_BYTES = 512
SCRATCH_BYTES = 1536  # what the compiler may take beside the staging buffers
SCALE_BYTES = 17 * 1024  # for all of `hopper/smem_scales.py`
TRADED_BYTES = 2048  # for `hopper/block_scales.py`, in the half of the staging that codes leave
RIDER_BYTES = 2048  # the most that `hopper/riders.py` adds to a stage
SM_SMEM_BYTES = 233472  # of which each resident CTA costs 1,024 more than it asks for
SM_REGISTERS = 65536


@dataclass(frozen=True)
class TileConfig:
    """How the warpgroups hold a CTA's sums."""

    warpgroups: int  # that multiply
    blocks: int  # of 64 rows, in each
    widths: range
    k: int  # in 16-bit words
    chunk: int  # columns that the epilogue takes at a time
    slots: int  # staging buffers of each group; with none, results go straight from registers
    resident: int = 1  # CTAs whose registers fit one SM
    pingpong: bool = False  # whether the groups take tiles in turn, rather than rows of one tile
    cluster_split_k: bool = False  # whether a cluster may split K
    itemsize: int = 2  # of the operands' elements, as the tensor cores take them
    code_bits: int = 0  # of MMA-M's elements, if they are decoded in registers
    few_rows: int = 0  # all that MMA-M has. `wgmma` reads on into MMA-N, for sums that go unused.
    smem_scales: bool = False  # whether fp8's scales come through shared memory
    int32_sums: bool = False  # whether 8-bit products add up in the tensor cores over all of K
    staged_units: int = 0  # of MMA-N's scales, that `hopper/groupwise.py` keeps in shared memory
    passes: int = 1  # that it makes over MMA-N, each with sums of its own

    @property
    def rows(self) -> int:
        return self.few_rows or 64 * self.blocks * (1 if self.pingpong else self.warpgroups)

    @property
    def step(self) -> int:
        """In elements of K."""
        return self.k * 2 // self.itemsize

    @property
    def chunks(self) -> int:
        return cdiv(self.widths[-1], self.chunk)

    @property
    def all_blocks(self) -> tuple[int, ...]:
        return tuple(range(self.blocks))

    @property
    def all_chunks(self) -> tuple[int, ...]:
        """The numbers of one group's chunks, block after block."""
        return tuple(range(self.blocks * self.chunks))

    @property
    def slot_for_each(self) -> bool:
        """Whether no chunk has to wait until another of its tile has left."""
        return self.slots >= len(self.all_chunks)

    @property
    def group_rows(self) -> int:
        """How far below one group's rows the next one's start."""
        return 0 if self.pingpong else 64 * self.blocks

    @property
    def acc_registers(self) -> int:
        return self.blocks * self.chunks * self.chunk // 2

    @property
    def promotes(self) -> bool:
        """Whether each step's sums are added outside the tensor cores."""
        return self.itemsize == 1 and not self.int32_sums

    @property
    def product_registers(self) -> int:
        """That one instruction may write."""
        return self.acc_registers // self.blocks // self.passes

    @property
    def own_loops(self) -> tuple[int, ...]:
        """The widths that have a main loop each, which spares a jump that no MMAs hide.

        `ptxas` would serialize two loops that keep decoded values in flight, as one group's do.
        """
        exposed = self.promotes or (self.code_bits > 0 and self.warpgroups > 1)
        *narrower, widest = self.widths
        if not (exposed and narrower and widest >= (128 if self.code_bits else 32)):
            return ()
        # A second block's sums would move, and each loop takes half a second to compile.
        if self.blocks > 1 or (self.code_bits and (self.promotes or self.k < 128)):
            return (widest,)
        unit = 32 if self.promotes else 8 if self.widths.start >= 128 else 16
        return (*(x for x in narrower if x >= 96 and x % unit == 0), widest)

    @property
    def wide_pair(self) -> bool:
        """Whether it has two groups, and one's products can hide the other's decoding."""
        return self.warpgroups == 2 and self.widths[-1] > 64

    @property
    def pairs_up(self) -> bool:
        """Whether two CTAs may split an expert's rows, and share its weights."""
        return self.warpgroups > 1 and not (self.promotes or self.code_bits)

    def row_bytes(self, side: str) -> int:
        """Of "m" or "n", in a stage."""
        if side == "m" and self.code_bits:
            return self.step * self.code_bits // 8
        return self.k * 2

    def line_bytes(self, side: str) -> int:
        return min(self.row_bytes(side), 128)

    @property
    def m_bytes(self) -> int:
        return self.rows * self.row_bytes("m")

    @property
    def threads(self) -> int:
        return 128 * (self.warpgroups + 1)

    @property
    def registers(self) -> int:
        """Of each thread at launch."""
        return min(SM_REGISTERS // (self.threads * self.resident) // 8 * 8, 168)

    def role_registers(self, gathered: bool) -> tuple[int, ...]:
        """Of each warpgroup after the first, once the loading one has given up what it can."""
        loader = 40 if self.registers % 16 else 32
        if gathered and self.warpgroups == self.blocks == 1:
            loader = 56  # It would spill with fewer, and thin tiles have them to spare.
        each = ((self.warpgroups + 1) * self.registers - loader) // self.warpgroups // 8 * 8
        return (min(each, 256),) * (self.warpgroups - 1) + (loader,)

    @property
    def roles(self) -> tuple[int, ...]:
        """The numbers of all its warpgroups. The last one loads."""
        return tuple(range(self.warpgroups + 1))

    @property
    def staged_firsts(self) -> tuple[int, ...]:
        """Those scales are loaded as MMA-M's are, for blocks of 64 rows."""
        return tuple(range(0, self.widths[-1], 64))

    @property
    def staged_line_bytes(self) -> int:
        return len(self.staged_firsts) * 64 * 4

    @property
    def scale_bytes(self) -> int:
        staged_bytes = self.warpgroups * self.staged_units * self.staged_line_bytes
        return self.smem_scales * SCALE_BYTES + staged_bytes

    @property
    def ring_offset(self) -> int:
        staging_bytes = self.warpgroups * self.slots * 64 * self.chunk * 2
        return staging_bytes + SCRATCH_BYTES + self.scale_bytes + BARRIER_BYTES


class Cluster(NamedTuple):
    """CTAs along each side. Those along K split the sum, and the others share loads."""

    mma_m: int = 1
    mma_n: int = 1
    k: int = 1

    @property
    def size(self) -> int:
        return self.mma_m * self.mma_n * self.k


@dataclass(frozen=True)
class Tiling:
    config: TileConfig
    swap_ab: bool  # whether MMA-M is the GEMM's N
    width: int
    cluster: Cluster
    resident: int  # CTAs that the shared memory of an SM is divided among

    family: ClassVar = "hopper"

    def tile(self, num_accs: int) -> Tile:
        """A worker's tile. With a gate, each column of the result takes two `num_accs`."""
        mma_m, mma_n = self.config.rows * self.cluster.mma_m, self.width * self.cluster.mma_n
        m, n = (mma_n, mma_m) if self.swap_ab else (mma_m, mma_n)
        return Tile(m, n // num_accs, self.config.k * 2 // self.config.itemsize * self.cluster.k)

    @property
    def per_sm(self) -> int:
        """CTAs of one launch. With few rows one keeps memory busy, and the next kernel has room."""
        return 1 if self.config.few_rows else self.resident

    def max_workers(self, target: Target) -> int:
        return int(max_clusters(self.cluster.size, target.sms)) * self.per_sm

    @property
    def label(self) -> str:
        config, cluster = self.config, "x".join(map(str, self.cluster))
        way = (
            "_swapped" * self.swap_ab
            + "_pingpong" * config.pingpong
            + "_sheets" * config.smem_scales
        )
        return f"groups{config.warpgroups}{way}_cluster{cluster}_stages{self.stages}"

    @property
    def jumps(self) -> bool:
        """Whether its main loop serves several widths."""
        return len(self.config.widths) > 1 and self.width not in self.config.own_loops

    @property
    def threads(self) -> int:
        return self.config.threads

    @property
    def parts(self) -> int:
        return self.cluster.size * self.config.warpgroups

    @property
    def partial_floats(self) -> int:
        return 128 * self.config.acc_registers

    @property
    def one_tile_each(self) -> bool:
        return self.cluster.k > 1

    @property
    def stage_bytes(self) -> int:
        return self.config.m_bytes + self.width * self.config.row_bytes("n")

    @property
    def inbox_bytes(self) -> int:
        config, splits = self.config, self.cluster.k
        chunks = (config.blocks - 1) * config.chunks + cdiv(self.width, config.chunk)
        return cdiv(chunks, splits) * (splits - 1) * config.warpgroups * 64 * config.chunk * 4

    @property
    def smem_bytes(self) -> int:
        """Its whole share, so that no more than `resident` CTAs crowd onto one SM."""
        return SM_SMEM_BYTES // self.resident // 1024 * 1024 - 1024

    @property
    def stages(self) -> int:
        return self.stages_of(self.stage_bytes)

    def stages_of(self, stage_bytes: int) -> int:
        free_bytes = self.smem_bytes - self.config.ring_offset - self.inbox_bytes
        return min(free_bytes // stage_bytes, MAX_STAGES)


def max_clusters(cluster_size: Any, sms: int) -> Any:
    """How many clusters run at once with an SM for each CTA. It takes arrays too.

    A cluster lies within one GPC. Those come in pairs of SMs, and larger clusters leave some over.
    """
    return (sms - (cluster_size > 2) * (sms // 11)) // cluster_size


def width_unit(along_k: bool, gated: str) -> int:
    return 64 if not along_k else 16 if gated == "n" else 8


def fits(tiling: Tiling, n_along_k: bool, gated: str) -> bool:
    """Whether the ring has room, and each slice of a shared operand is whole swizzle atoms."""
    config, cluster = tiling.config, tiling.cluster
    unit = width_unit(n_along_k, gated) * (cluster.mma_m if n_along_k else 1)
    dequantizes = config.code_bits > 0 and config.itemsize == 2
    return (
        tiling.width % unit == 0
        and config.rows % (cluster.mma_n * (16 if gated == "m" else 8)) == 0
        and (cluster.k == 1 or config.cluster_split_k)
        and not (config.few_rows and cluster.size > cluster.k)
        and tiling.resident <= config.resident
        and tiling.stages_of(tiling.stage_bytes + RIDER_BYTES * dequantizes) >= 2
    )
