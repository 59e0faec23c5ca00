"""What is asked of the GPU's driver through Triton, and the hooks of Triton's profiler."""

from functools import cache
from typing import Any

import triton
from triton import knobs

NO_HOOKS = (None,) * 3  # what they are told, and those before and after a launch
UINT16 = 1  # the driver's name for the type; TMA only moves the bits
SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # the driver's names, by the bytes of a box's line


def hooked() -> bool:
    """Whether a profiler listens. A hook is a chain of `calls`, or else a function or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))


def version() -> str:
    return triton.__version__


def utils() -> Any:
    return triton.runtime.driver.active.utils


@cache
def load(compiled: Any, smem_bytes: int, gpu: int) -> int:
    """The kernel's function on the GPU, which may then take that much shared memory."""
    return utils().load_binary(compiled.name, compiled.kernel, smem_bytes, gpu)[1]


@cache
def max_clusters(function: int, ctas: int, smem_bytes: int, most_smem_bytes: int) -> int:
    """How many can run at once. Triton leaves the size that it asks about as the kernel's limit."""
    count = utils().cuOccupancyMaxActiveClusters(function, smem_bytes, ctas)
    utils().cuOccupancyMaxActiveClusters(function, most_smem_bytes, 1)
    return count


def tensor_map(address: int, box: tuple[int, ...], sizes: Any, strides: Any, swizzled: bool) -> Any:
    """A TMA descriptor of 16-bit words."""
    swizzle = SWIZZLES[box[-1] * 2 if swizzled else 16]
    return utils().fill_tma_descriptor_tiled(address, swizzle, 2, UINT16, box, sizes, strides, 0)
