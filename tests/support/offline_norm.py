"""Compiles RMSNorm and the rotation with no GPU, in a process where the interpreter is off."""

import torch

from tilewright.core.op import op_of
from tilewright.ops.norm.api import rms_norm
from tilewright.ops.rope.api import rope
from tilewright.planning.targets import TARGETS


def program_of(target, terms, total=True, block=None):
    """For a row of 4,096."""
    x, addend = (torch.ones(3, rows, 4096, dtype=torch.bfloat16) for rows in (1, terms))
    options = {"later_weight": x[0, 0], "addend": addend, "total": x if total else None}
    rounding = {"format": "fp8", "block": block} if block else {}
    op = op_of(rms_norm, x, x[0, 0], 1e-6, **options, **rounding, target=TARGETS[target])
    op.compile()
    return op.program


def compile_norm(target, block=None):
    """The assembly, with everything that the kernel can take."""
    code = program_of(target, 8, block=block).compiled.asm
    return code.get("ptx") or code["amdgcn"]


def compile_rope():
    q, k, _ = torch.ones(3, 48, 128, dtype=torch.bfloat16).split([32, 8, 8], 1)
    given = (*q[0].chunk(2, 1), torch.arange(3), q[0, 0], k[0, 0])
    op = op_of(rope, q, k, *given, target=TARGETS["h100"])
    op.compile()
    return op.program.compiled.asm["ptx"]
