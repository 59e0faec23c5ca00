"""What planning needs to know of a device."""

from dataclasses import dataclass

RESERVED_BYTES = 1024  # of shared memory, that the driver keeps for each program


@dataclass(frozen=True)
class Target:
    name: str
    backend: str  # "cuda" or "hip", as Triton names them, or "cpu" for its interpreter
    arch: int | str
    sms: int
    smem_bytes: int  # the most that one worker may take
    flops_per_us: float  # of 16-bit tensor cores
    bytes_per_us: float
    hopper_veto: str = ""  # why the Hopper family may not run, although the chip is one

    @property
    def runs_hopper(self) -> bool:
        return self.arch == 90 and not self.hopper_veto

    @property
    def has_tensor_memory(self) -> bool:
        """Whether it is a Blackwell with `tcgen05`, as those from sm_120 on are not."""
        return self.backend == "cuda" and 100 <= int(self.arch) < 120

    @property
    def warp_size(self) -> int:
        return 64 if str(self.arch).startswith("gfx9") else 32

    def room_for(self, smem_bytes: int) -> int:
        """How many programs of that size an SM's shared memory holds."""
        return (self.smem_bytes + RESERVED_BYTES) // (smem_bytes + RESERVED_BYTES)


TARGETS = {
    target.name: target
    for target in (
        Target("h100", "cuda", 90, 132, 232448, 8.0e8, 3.0e6),
        Target("h200", "cuda", 90, 132, 232448, 8.0e8, 4.3e6),
        Target("a100", "cuda", 80, 108, 166912, 2.8e8, 1.8e6),
        Target("rtx3090", "cuda", 86, 82, 101376, 0.7e8, 0.85e6),
        Target("rtx4090", "cuda", 89, 128, 101376, 1.6e8, 0.9e6),
        Target("l40s", "cuda", 89, 142, 101376, 2.5e8, 0.75e6),
        Target("b200", "cuda", 100, 148, 232448, 1.5e9, 7.0e6),
        Target("rtx5090", "cuda", 120, 170, 101376, 2.0e8, 1.6e6),
        Target("mi300x", "hip", "gfx942", 304, 65536, 6.5e8, 4.0e6),
        Target("mi355x", "hip", "gfx950", 256, 163840, 1.4e9, 6.5e6),
    )
}
CPU = Target("cpu", "cpu", "cpu", 4, 232448, 1e4, 1e4)


def named_target(name: str) -> Target:
    if not isinstance(name, str) or name.lower() not in TARGETS:
        raise ValueError(f"target must be one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name.lower()]
