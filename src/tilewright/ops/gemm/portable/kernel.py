"""The portable matrix product: partitioner, pipeline, fix-up, epilogue."""

import triton
import triton.language as tl

from tilewright.device.epilogue import Block, Output, Result, addresses, finish, load_aux, store
from tilewright.device.fixup import Fixup, fix_up
from tilewright.device.groups import counted, sources, tile_of
from tilewright.device.partition import Work, item_of, locate, share_of
from tilewright.device.pdl import await_inputs, let_next_start
from tilewright.device.rounding import codes_of, finite_sizes
from tilewright.device.scales import choose_scales
from tilewright.ops.gemm.portable import partials, sides
from tilewright.runtime.triton.interpreter import bound


@triton.jit
def in_blocks(values: tl.tensor, output: Output, block: Block, ROUNDING: tl.constexpr) -> tl.tensor:
    """Their codes. The scales go to the last of the epilogue's tensors."""
    WIDTH: tl.constexpr = ROUNDING.block
    FORMAT: tl.constexpr = ROUNDING.format
    SHAPE: tl.constexpr = (values.shape[0], values.shape[1] // WIDTH, WIDTH)
    sizes = tl.where(block.cols < block.col_end - block.col, finite_sizes(values), 0.0)
    scales, _ = choose_scales(tl.max(sizes.reshape(SHAPE), 2), None, FORMAT)
    cols = (tl.arange(0, SHAPE[1])[None, :], block.row_end, tl.cdiv(block.col_end, WIDTH))
    where = Block(block.batch, block.row, block.col // WIDTH, block.rows, *cols)
    pointers, inside = addresses(output.aux[-1], output.result.aux_strides[-1], where)
    tl.store(pointers, scales, inside)
    return codes_of(values.reshape(SHAPE), scales[:, :, None], ROUNDING).reshape(values.shape)


@triton.jit
def tilewright_portable_gemm(
    operands: tl.tuple,
    out: tl.tensor,
    aux: tl.tuple,
    numbers: tl.tuple,
    workspace: tl.tuple,
    groups: tl.tuple,
    layouts: tl.tuple,
    result: Result,
    work: Work,
    early: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    MAINLOOP: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROUNDING: tl.constexpr,
    HOISTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`groups` are `Groups`, or None. If it `HOISTS`, tiles share their addresses' offsets."""
    if groups is not None:
        await_inputs(DEPENDENT)
        grid, parts = counted(work, groups)
        work = Work(grid, parts, None)
    SHARING: tl.constexpr = workspace[0] is not None
    WAITS: tl.constexpr = DEPENDENT and groups is None
    output = Output(out, aux, numbers, result)
    rows, cols = tl.arange(0, TILE_M)[:, None], tl.arange(0, TILE_N)[None, :]
    share = share_of(work, tl.program_id(0), SHARING)
    for index in tl.range(bound(share.items), disable_licm=not HOISTS):
        item = item_of(work, share, index, SHARING)
        if groups is None:
            batch, row, col = locate(work.grid, item.tile, work.by)
            block = Block(batch, row * TILE_M, col * TILE_N, rows, cols, result.m, result.n)
            a_rows = block.row + rows
        else:
            span, col = tile_of(groups, work.grid, item.tile)
            block = Block(span.expert, span.first, col * TILE_N, rows, cols, span.end, result.n)
            a_rows = sources(groups.tokens, span, block.row + rows)
        acc = (MAINLOOP(operands, layouts, block, a_rows, item, TILE_K, NUM_ACCS, early, WAITS),)
        if WAITS:
            let_next_start(index == share.items - 1)
        complete = True
        if SHARING:
            fixup = Fixup(workspace[0], workspace[1], 0, 1, NUM_ACCS * TILE_M * TILE_N)
            acc, complete = fix_up(
                acc, fixup, work, share, item, None, partials.save, partials.add_saved
            )
        if complete:
            tensors: tl.tuple = ()
            for i in tl.static_range(len(aux) - (ROUNDING is not None and not ROUNDING.static)):
                tensors += (load_aux(output, i, block),)
            exact = sides.for_epilogue(acc[0], layouts, NUM_ACCS)
            sums = [total.to(tl.float32) for total in exact]
            if out.dtype.element_ty == tl.int32:  # It has no epilogue, which would round.
                values = exact[0]
            elif ROUNDING is None:
                values = finish(sums, tensors, output, EPILOGUE)
            elif ROUNDING.static:
                values = codes_of(EPILOGUE(sums, tensors, numbers), tensors[-1], ROUNDING)
            else:
                values = in_blocks(EPILOGUE(sums, tensors, numbers), output, block, ROUNDING)
            store(output, block, values)
