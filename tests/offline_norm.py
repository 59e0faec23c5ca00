"""Compiles RMSNorm with no GPU, in a process where the interpreter is off."""

import torch

from tilewright.planning.matrix import Matrix
from tilewright.planning.targets import TARGETS


def compile_norm(target, block=None):
    """The assembly, for a row of 4,096 with everything that the kernel can take."""
    from tilewright.ops.norm.launch import Normalizer

    matrices = [Matrix(torch.bfloat16, 4096, 4096, 1)] * 5
    code = Normalizer((3, 1, 4096), 8, matrices, TARGETS[target], None, block).program.compiled.asm
    return code.get("ptx") or code["amdgcn"]
