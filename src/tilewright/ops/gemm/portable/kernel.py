"""The portable matrix product: partitioner, pipeline, hand-over, epilogue."""

import triton
import triton.language as tl

from tilewright.device.epilogue import Block, Output, Result, finish, load_aux, store
from tilewright.device.fixup import Meeting, hand_over
from tilewright.device.groups import counted, sources, tile_of
from tilewright.device.partition import Work, locate, piece_of, share_of
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import bound


@triton.jit
def save_partial(sums: tl.tuple, slot: tl.tensor, offsets: tl.tensor) -> None:
    for i in tl.static_range(len(sums)):
        tl.store(slot + i * offsets.numel + offsets, sums[i].to(tl.float32, bitcast=True))


@triton.jit
def add_partial(sums: tl.tuple, slot: tl.tensor, offsets: tl.tensor) -> tuple[tl.tensor, ...]:
    added: tl.tuple = ()
    for i in tl.static_range(len(sums)):
        # Another SM wrote this, so the load must bypass L1.
        saved = tl.load(slot + i * offsets.numel + offsets, cache_modifier=".cg")
        added += (sums[i] + saved.to(sums[i].dtype, bitcast=True),)
    return added


@triton.jit
def tilewright_portable_product(
    operands: tl.tuple,
    out: tl.tensor,
    aux: tl.tuple,
    numbers: tl.tuple,
    workspace: tl.tuple,
    groups: tl.tuple,
    layouts: tl.tuple,
    result: Result,
    work: Work,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SUMS: tl.constexpr,
    PIPELINE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`groups` are `Groups`, or None."""
    await_inputs(DEPENDENT)
    if groups is not None:
        work = counted(work, groups)
    SHARING: tl.constexpr = workspace[0] is not None
    output = Output(out, aux, numbers, result)
    rows, cols = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_N)[None, :]
    share = share_of(work, tl.program_id(0), SHARING)
    for index in range(bound(share.pieces)):
        piece = piece_of(work, share, index, SHARING)
        if groups is None:
            batch, row, col = locate(work.grid, piece.tile)
            block = Block(batch, row * TILE_M, col * TILE_N, rows, cols, result.m, result.n)
            a_rows = block.row + rows
        else:
            span, col = tile_of(groups, work.grid, piece.tile)
            block = Block(span.expert, span.first, col * TILE_N, rows, cols, span.end, result.n)
            a_rows = sources(groups.tokens, span, block.row + rows)
        sums = PIPELINE(operands, layouts, block, a_rows, piece, TILE_K, SUMS)
        complete = True
        if SHARING:
            meeting = Meeting(workspace[0], workspace[1], 0, 1, SUMS * TILE_M * TILE_N)
            offsets = rows * TILE_N + cols
            sums, complete = hand_over(
                sums, meeting, work, share, piece, offsets, save_partial, add_partial
            )
        if complete:
            tensors: tl.tuple = ()
            for i in tl.static_range(len(aux)):
                tensors += (load_aux(output, i, block),)
            if out.dtype.element_ty == tl.int32:  # It has no epilogue, which would round.
                values = sums[0]
            else:
                values = finish([total.to(tl.float32) for total in sums], tensors, output, EPILOGUE)
            store(output, block, values)
