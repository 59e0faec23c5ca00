"""The `Target` of a real device."""

import os
import warnings
from dataclasses import replace
from functools import cache

import torch

from tilewright.planning.targets import CPU, TARGETS, Target

HOPPER_TRITONS = ("3.8.", "3.9.")
PIPELINE = "TILEWRIGHT_PIPELINE"
CURE = "install PyTorch 2.14 to 2.16, which bring one of those"
SUSTAINED = 0.9  # of the memory's peak rate
_vetoes: list[str] = []  # why the Hopper family may not run in this process


class HopperVetoError(RuntimeError):
    """The family of a plan has just been vetoed."""


def veto_hopper(reason: str) -> None:
    """Later plans take the portable family."""
    _vetoes.append(reason)
    if len(_vetoes) == 1:
        words = "tilewright runs its portable kernels, which are slower than its Hopper family"
        warnings.warn(f"{words}: {reason}", stacklevel=2)


def _only_portable() -> bool:
    if (named := os.environ.get(PIPELINE, "")) not in ("", "portable"):
        raise ValueError(f"{PIPELINE} is {named!r}: want 'portable', or nothing")
    return bool(named)


def interpreting() -> bool:
    """Whether CPU tensors run the portable kernels, in Triton's interpreter."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def target_of(device: torch.device) -> Target:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensors are on {device}: want a CUDA or ROCm GPU, or the CPU")
    target = CPU if device.type == "cpu" or interpreting() else _gpu_target(device.index)
    return _vetoed(target) if _vetoes and target.arch == 90 else target


@cache
def _vetoed(target: Target) -> Target:
    return replace(target, hopper_veto=_vetoes[0])


def describe(device: torch.device, dtype: torch.dtype, weights: str | None = None) -> str:
    """What GEMMs of this dtype run on, in words."""
    target = target_of(device)
    if target is CPU:
        how = "the portable kernels, interpreted" if interpreting() else "the PyTorch reference"
    else:
        hopper = target.runs_hopper and dtype in (torch.float16, torch.bfloat16)
        how = "the portable kernels"
        if hopper:
            how = "the Hopper kernels where they apply" if weights else "the Hopper kernels"
    numbers = str(dtype).removeprefix("torch.") + (f", {weights} weights" if weights else "")
    return f"{target.name} ({numbers}, {how})"


@cache
def _gpu_target(index: int) -> Target:
    from tilewright.runtime.triton import driver

    gpu = torch.cuda.get_device_properties(index)
    backend = "hip" if torch.version.hip else "cuda"
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else gpu.major * 10 + gpu.minor
    if isinstance(arch, int) and arch < 80:
        raise ValueError(
            f"the tensors are on a {gpu.name}, which is sm_{arch}: want sm_80 or later"
        )
    if _only_portable():
        _vetoes.append(f"{PIPELINE} is portable")
    elif arch == 90 and not driver.version().startswith(HOPPER_TRITONS):
        veto_hopper(f"it is written for Triton 3.8 and 3.9, and this is {driver.version()}; {CURE}")
    # No driver tells the tensor cores' rate, so that of each SM is the most similar card's.
    known = max(
        (t for t in TARGETS.values() if t.backend == backend),
        key=lambda t: (
            t.arch == arch,
            -abs(int(t.arch) - arch) if isinstance(arch, int) else 0,
            t.name in gpu.name.lower().replace(" ", ""),
        ),
    )
    limits = driver.utils().get_device_properties(index)
    # NVIDIA's clock is in kHz, with two transfers a cycle. AMD's does not tell how many.
    peak = limits["mem_clock_rate"] * limits["mem_bus_width"] / 4000 if backend == "cuda" else 0
    return replace(
        known,
        name=gpu.name,
        arch=arch,
        sms=gpu.multi_processor_count,
        smem_bytes=limits["max_shared_mem"],
        flops_per_us=known.flops_per_us * gpu.multi_processor_count / known.sms,
        bytes_per_us=float(f"{SUSTAINED * peak:.2g}") or known.bytes_per_us,
    )
