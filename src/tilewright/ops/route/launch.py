"""Launches the routing kernels."""

from typing import Any

import torch
import triton.language as tl

from tilewright.device.arguments import FLOATS, INTEGERS, unaligned, unhinted
from tilewright.ops.route.plan import Routing
from tilewright.ops.route.portable import tilewright_route, tilewright_route_gradient
from tilewright.planning.matrix import Matrix, cdiv
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer
from tilewright.runtime.triton.program import Program


def router(inputs: tuple[Any, ...], routing: Routing, target: Target, gpu: int | None) -> Program:
    logits, bias, padded, tokens = inputs
    padding = Pointer(torch.bool, aligned=False) if padded else None
    stand_ins = (unaligned(logits), unaligned(bias), padding, FLOATS, INTEGERS, 0.0)
    kept = (tokens, unhinted(logits), unhinted(bias).col, tl.constexpr(routing))
    grid = cdiv(tokens, routing.tokens_each)
    return Program(tilewright_route, stand_ins, kept, grid, target, gpu, num_warps=1)


def gradient(
    logits: Matrix, tokens: int, routing: Routing, target: Target, gpu: int | None
) -> Program:
    ids, grad = (Pointer(dtype, aligned=False) for dtype in (torch.int32, torch.float32))
    stand_ins = (unaligned(logits), ids, grad, Pointer(logits.dtype), 0.0)
    kept, grid = (
        (tokens, unhinted(logits), tl.constexpr(routing)),
        cdiv(tokens, routing.tokens_each),
    )
    return Program(tilewright_route_gradient, stand_ins, kept, grid, target, gpu, num_warps=1)
