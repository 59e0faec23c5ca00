"""Compiles RMSNorm with no GPU, in a process where the interpreter is off."""

import torch

from tilewright.core.op import op_of
from tilewright.ops.norm.api import rms_norm
from tilewright.planning.targets import TARGETS


def program_of(target, terms, total=True, block=None):
    """For a row of 4,096."""
    x, addend = (torch.ones(3, rows, 4096, dtype=torch.bfloat16) for rows in (1, terms))
    options = {"later_weight": x[0, 0], "addend": addend, "total": x if total else None}
    op = op_of(rms_norm, x, x[0, 0], 1e-6, **options, fp8_block=block, target=TARGETS[target])
    op.compile()
    return op.program


def compile_norm(target, block=None):
    """The assembly, with everything that the kernel can take."""
    code = program_of(target, 8, block=block).compiled.asm
    return code.get("ptx") or code["amdgcn"]
