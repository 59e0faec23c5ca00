"""What the Hopper kernels of attention and of its gradients share on the host."""

from functools import cached_property
from typing import Any

from tilewright.ops.attention.plan.hopper.configs import BARRIERS_AT
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import compile_kernel
from tilewright.runtime.triton.direct import Direct, direct_with_maps


class RingedKernel:
    """As for the GEMM, the shared memory of its rings belongs to the launch."""

    def __init__(
        self,
        kernel: Any,
        stand_ins: tuple[Any, ...],
        kept: tuple[Any, ...],
        grid: int,
        size: tuple[int, int, int],
        target: Target,
        gpu: int | None,
        **options: int,
    ) -> None:
        """`kept` end with the kernel's config, and `size` is as for `direct`."""
        self.compiled = compile_kernel(kernel, (*stand_ins, *kept), target, gpu, **options)
        if self.compiled.metadata.shared > BARRIERS_AT:
            raise RuntimeError(f"the compiler took shared memory that the rings need in {kept[-1]}")
        self.kept, self.grid, self.size, self.target, self.gpu = kept, grid, size, target, gpu

    @cached_property
    def loaded(self) -> Direct:
        place = (self.target.smem_bytes, self.gpu)
        return direct_with_maps(self.compiled, self.kept, self.grid, self.size, *place)
