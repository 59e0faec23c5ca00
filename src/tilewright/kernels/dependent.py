"""Programmatic dependent launch: a kernel is set up while the one before it in the stream ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr) -> None:
    """Every program calls this before it stores, or loads what the kernel before may write.

    `DEPENDENT` is the kernel's last parameter, which `Program` fills in.
    """
    if DEPENDENT:
        gdc_wait()
        gdc_launch_dependents()
