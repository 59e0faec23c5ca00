"""The `Target` of a real device."""

import os
import warnings
from dataclasses import replace
from functools import cache

import torch

from tilewright.planning.hopper.variants import PTX_TYPES
from tilewright.planning.targets import CPU, TARGETS, Target

HOPPER_TRITON = "3.9"
_vetoes: list[str] = []  # why the Hopper family may not run in this process


def veto_hopper(reason: str) -> None:
    """Later plans take the portable family."""
    _vetoes.append(reason)
    if len(_vetoes) == 1:
        words = "tilewright runs its portable kernels, which are slower than its Hopper family"
        warnings.warn(f"{words}: {reason}", stacklevel=2)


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
    """What products of this dtype run on, in words."""
    target = target_of(device)
    if target is CPU:
        how = "the portable kernels, interpreted" if interpreting() else "the PyTorch reference"
    else:
        hopper = target.runs_hopper and dtype in PTX_TYPES
        how = "the portable kernels"
        if hopper:
            how = "the Hopper kernels where they apply" if weights else "the Hopper kernels"
    numbers = str(dtype).removeprefix("torch.") + (f", {weights} weights" if weights else "")
    return f"{target.name} ({numbers}, {how})"


@cache
def _gpu_target(index: int) -> Target:
    import triton

    gpu = torch.cuda.get_device_properties(index)
    backend = "hip" if torch.version.hip else "cuda"
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else gpu.major * 10 + gpu.minor
    if isinstance(arch, int) and arch < 80:
        raise ValueError(
            f"the tensors are on a {gpu.name}, which is sm_{arch}: want sm_80 or later"
        )
    # Rates come from the card of that name, or else from the most similar one.
    known = max(
        TARGETS.values(),
        key=lambda t: (
            t.name in gpu.name.lower().replace(" ", ""),
            t.arch == arch,
            t.backend == backend,
        ),
    )
    if arch == 90 and not triton.__version__.startswith(f"{HOPPER_TRITON}."):
        veto_hopper(f"it is written for Triton {HOPPER_TRITON}, and this is {triton.__version__}")
    return replace(
        known,
        name=gpu.name,
        arch=arch,
        sms=gpu.multi_processor_count,
        smem_bytes=triton.runtime.driver.active.utils.get_device_properties(index)[
            "max_shared_mem"
        ],
        flops_per_us=known.flops_per_us * gpu.multi_processor_count / known.sms,
    )
