"""Launches the routing kernel."""

from typing import Any

import torch
import triton.language as tl

from tilewright.device.arguments import FLOATS, INTEGERS, unaligned, unhinted
from tilewright.ops.route.plan import Routing
from tilewright.ops.route.portable import tilewright_route
from tilewright.planning.matrix import cdiv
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
