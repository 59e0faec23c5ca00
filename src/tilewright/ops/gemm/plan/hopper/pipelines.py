"""Which of the Hopper kernel's pipelines takes a GEMM's operands, if any does."""

import torch

from tilewright.ops.gemm.plan.problem import LONGEST_INT32_SUM, GemmProblem
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, QuantLayout, cdiv

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
FP8_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
DECODED = ("fp8", "bf8", "int8", "int4", "mxfp4", "nvfp4")  # that `hopper/dequant.py` knows


def addressable(matrix: Matrix) -> bool:
    """Whether TMA can read or write it."""
    return matrix.alignment_bytes >= VECTOR_BYTES and matrix.line_stride > 0


def pipeline_of(problem: GemmProblem) -> str:
    """The name of its file in `hopper/`."""
    a, b = problem.quants
    if not (a and b):
        return "mixed" if a or b else "dense"
    shortest, storages = min(a.block_k, b.block_k), {a.format.storage, b.format.storage}
    if storages <= set(FP8_TYPES) and shortest >= min(problem.k, 128):
        return "fp8"
    return (
        "int8"
        if storages == {torch.int8} and problem.k <= min(shortest, LONGEST_INT32_SUM)
        else "groupwise"
    )


def decodes_b(problem: GemmProblem) -> bool:
    """Whether it is `b` that goes through registers, where an operand does."""
    a, b = problem.quants
    return b is not None and (a is None or b.format.bits <= a.format.bits)


def decoded(problem: GemmProblem) -> QuantLayout | None:
    goes_through_registers = pipeline_of(problem) in ("mixed", "groupwise")
    return problem.quants[decodes_b(problem)] if goes_through_registers else None


def code_bits(problem: GemmProblem) -> int:
    quant = decoded(problem)
    return quant.format.bits if quant else 0


def _loadable(problem: GemmProblem, matrix: Matrix, quant: QuantLayout) -> bool:
    """Whether TMA can load the codes, and a unit of K finds its scale by a shift."""
    blocks, k = cdiv(problem.k, quant.block_k), problem.k
    least = 32 if all(problem.quants) else 16
    near = all(x.col_stride * blocks < 2**31 for x in (quant.scale, quant.zero) if x)
    even = blocks == 1 or (quant.block_k >= least and quant.block_k.bit_count() == 1)
    in_words = (
        quant.nibbles != "rows" and quant.global_scale != "k" and k * quant.format.bits % 16 == 0
    )
    return matrix.row_major and addressable(matrix) and near and even and in_words


def _pairs_up(first: QuantLayout, second: QuantLayout) -> bool:
    """Whether 8-bit tensor cores can take both, with the `first` unpacked."""
    if first.zero and first.zero.dtype != torch.uint8:
        return False
    if second.format.storage == torch.int8:
        return first.format.lowest is not None
    return second.format.storage in FP8_TYPES and first.format.storage != torch.int8


def quantized_veto(problem: GemmProblem) -> str:
    pairs = [(x, c) for x, c in zip((problem.a, problem.b), problem.quants, strict=True) if c]
    if unknown := {quant.format.name for _, quant in pairs} - set(DECODED):
        return f"it does not decode {unknown.pop()}"
    if not all(_loadable(problem, *pair) for pair in pairs):
        return (
            "it takes codes in aligned rows along K, in blocks that span K or a power of two of "
            "it from 16 on, or from 32 on if both operands are quantized"
        )
    if any(quant.zero_points and quant.format.name != "int4" for _, quant in pairs):
        return "it takes zero points only for int4"
    quants = [quant for _, quant in pairs][:: -1 if decodes_b(problem) else 1]
    if len(quants) == 2 and not _pairs_up(*quants):
        return (
            "of two quantized operands it takes int8 by int8 or int4, or 8-bit floats by floats "
            "or int4, with any zero points in uint8"
        )
    return ""
