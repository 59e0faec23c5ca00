"""How one warp brings its rows of a block of keys or values into a stage.

TMA takes a page at a time. But it cannot leave out the rows past a sequence's end, which may hold
NaN, nor serve small pages. Then eight threads copy each line to where TMA would have put it, and
fill the rows that are not to be read with zeros. Codes wait in a buffer until they are converted.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import rings, warp
from tilewright.ops.attention.hopper.arguments import Facts, Source
from tilewright.ops.attention.hopper.warp import filled
from tilewright.ops.attention.plan.hopper.work import Item
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.jit
def _keys_of(first: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """Those that this lane looks up. Each eight lanes have the rows that they will copy."""
    ROWS: gl.constexpr = SIDE.lane_rows
    own = first + (warp.lane() & 7) * 4 + (warp.lane() >> 3)
    return [own + row for row in ROWS]


@gluon.jit
def _page_of(at: Tensors, facts: Facts, item: Item, key: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    if at.table is None:
        return item.page
    else:
        own = at.table + item.sequence.to(gl.int64) * facts.strides.table[0]
        own += (key.to(gl.uint32) // CFG.page_rows).to(gl.int64) * facts.strides.table[1]
        return gl.load(own, (key >= item.begin) & (key < item.stop), 0)


@gluon.jit
def pages_of(
    at: Tensors, facts: Facts, item: Item, first: gl.tensor, SIDE: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """For the warp's rows from the key `first` on."""
    return [_page_of(at, facts, item, key, CFG) for key in _keys_of(first, SIDE)]


@gluon.jit
def offsets_of(
    facts: Facts,
    source: Source,
    item: Item,
    first: gl.tensor,
    pages: gl.tuple,
    SIDE: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """In units, or -1. A bad page is only kept in bounds here: the schedule spoils the result."""
    keys = _keys_of(first, SIDE)
    offsets: gl.tuple = ()
    for i in gl.static_range(len(keys)):
        page = gl.minimum(gl.maximum(pages[i], 0), facts.pages - 1).to(gl.int32)
        row = keys[i]
        if CFG.page_rows > 0:
            row = (row.to(gl.uint32) % CFG.page_rows).to(gl.int32)
        offset = page * source.page + row * source.row + item.kv_head * source.head
        offsets += (gl.where((keys[i] >= item.begin) & (keys[i] < item.stop), offset, -1),)
    return offsets


@gluon.jit
def _box_at(offsets: gl.tuple, ROW: gl.constexpr) -> gl.tuple:
    """The last side of a cache's tensor map is any offset."""
    return 0, 0, 0, 0, warp.from_lane(offsets[ROW // 32], ROW % 32 // 4, 32)


@gluon.jit
def _place_of(turn: gl.tensor, part: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    return rings.stage_at(SIDE.ring, turn) + part * (SIDE.rows * SIDE.slabs * 128)


@gluon.jit
def _swizzled(vector: gl.tensor, line: gl.tensor) -> gl.tensor:
    return line * 128 + ((vector ^ line) << 4)


@gluon.jit
def _gather(
    cache: gl.tensor, source: Source, offsets: gl.tuple, places: gl.tuple, SIDE: gl.constexpr
) -> None:
    """`places` are where the lane's vector goes in the first four rows, and in the next four."""
    COPY: gl.constexpr = "cp.async.cg.shared.global [$0 + #], [$1 + #], 16, $2;"
    ROWS: gl.constexpr = SIDE.rows
    LINES: gl.constexpr = SIDE.lines
    own = (warp.lane() & 7) * 16
    start = cache.to(gl.int64) + own
    for row in gl.static_range(0, ROWS, 4):
        offset = warp.from_lane(offsets[row // 32], row % 32 // 4, 8)
        units, unit = gl.maximum(offset, 0).to(gl.uint32), source.unit_bytes.to(gl.uint32)
        address = start + units.to(gl.int64) * unit.to(gl.int64)
        for line in gl.static_range(LINES):
            nbytes = gl.where((offset >= 0) & (own < SIDE.row_bytes - line * 128), 16, 0)
            inline_asm(
                filled(COPY, (row // 8 * LINES + line) * 1024, line * 128),
                "r,l,r",
                [places[row // 4 % 2], address, nbytes],
            )


@gluon.jit
def _publish(turn: gl.tensor, SIDE: gl.constexpr) -> None:
    """For rows that threads have written. The fence is slow, so it is here and not in each step."""
    warp.show_to_wgmma()
    warp.sync()
    rings.arrive(rings.full_at(SIDE.ring, turn), True)


@gluon.jit
def load(
    cache: gl.tensor,
    facts: Facts,
    source: Source,
    offsets: gl.tuple,
    whole: gl.tensor,
    turn: gl.tensor,
    part: gl.tensor,
    SIDE: gl.constexpr,
) -> None:
    """For a cache of 16 bits. `whole` says that all the warp's rows are to be read."""
    ROWS: gl.constexpr = SIDE.rows
    BOX_ROWS: gl.constexpr = SIDE.box_rows
    into, full = _place_of(turn, part, SIDE), rings.full_at(SIDE.ring, turn)
    tensor_map = warp.tensor_map_at(SIDE.ring.number - 1)
    if BOX_ROWS > 0 and whole:
        rings.await_empty(SIDE.ring, turn)
        ptx.barrier_expect(full, SIDE.rows * SIDE.row_bytes, ptx.elected())
        for row in gl.static_range(0, ROWS, BOX_ROWS):
            box, place = _box_at(offsets, row), into + row * SIDE.row_bytes
            ptx.tma_load(tensor_map, box, place, full, 0, facts.evict_first)
    else:
        vector, line = warp.lane() & 7, warp.lane() >> 3
        places = (into + _swizzled(vector, line), into + _swizzled(vector, line + 4))
        rings.await_empty(SIDE.ring, turn)
        _gather(cache, source, offsets, places, SIDE)
        inline_asm("cp.async.wait_all;", "~{memory}")
        _publish(turn, SIDE)


@gluon.jit
def _codes_at(turn: gl.tensor, part: gl.tensor, byte: gl.tensor, SIDE: gl.constexpr) -> gl.tensor:
    """In the lane's first row. Odd rows have their halves swapped, for the sake of the banks."""
    buffer = ptx.special("global_smem") + SIDE.ring.end + (part * 2 + (turn & 1)) * SIDE.raw_bytes
    line = warp.lane() >> 3
    return buffer + line * 128 + (byte ^ (line & 1) * 64)


@gluon.jit
def fetch_codes(
    cache: gl.tensor,
    source: Source,
    offsets: gl.tuple,
    turn: gl.tensor,
    part: gl.tensor,
    SIDE: gl.constexpr,
) -> None:
    place = _codes_at(turn, part, (warp.lane() & 7) * 16, SIDE)
    _gather(cache, source, offsets, (place, place + 4 * 128), SIDE)
    inline_asm("cp.async.commit_group;")


@gluon.constexpr_function
def _conversion(codes: str, dtype: str) -> str:
    """From a word of four codes. Float16 holds every code, and so does bfloat16."""
    lines = ["{ .reg .b16 a, b; .reg .f32 x, y;"]
    if codes == "e4m3":
        lines += ["mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;"]
    else:
        lines += ["prmt.b32 $0, $2, 0, 0x1404; prmt.b32 $1, $2, 0, 0x3424;"]
    for word in ("$0", "$1") if dtype == "bf16" else ():
        lines += [f"mov.b32 {{a, b}}, {word}; cvt.f32.f16 x, a; cvt.f32.f16 y, b;"]
        lines += [f"cvt.rn.bf16x2.f32 {word}, y, x;"]
    return "\n".join([*lines, "}"])


@gluon.jit
def _converted(codes: gl.tuple, SIDE: gl.constexpr) -> gl.tuple:
    TEXT: gl.constexpr = _conversion(SIDE.codes, SIDE.dtype)
    halves = [inline_asm(TEXT, "=&r,=&r,r", [x], codes.type.types, is_pure=True) for x in codes]
    return halves[0] + halves[1]


@gluon.jit
def convert(turn: gl.tensor, part: gl.tensor, PENDING: gl.constexpr, SIDE: gl.constexpr) -> None:
    """Fills a stage from the codes of its `turn`, with `PENDING` later fetches on their way."""
    FOURS: gl.constexpr = 2 * SIDE.slabs  # of lines in eight rows
    vector, line = warp.lane() & 7, warp.lane() >> 3
    sources = [_codes_at(turn, part, half * 64 + vector * 8, SIDE) for half in (0, 1)]
    places = [_place_of(turn, part, SIDE) + _swizzled(vector, line + down) for down in (0, 4)]
    rings.await_empty(SIDE.ring, turn)
    inline_asm(filled("cp.async.wait_group #;", PENDING), "~{memory}")
    warp.sync()  # A lane reads what others have copied.
    for eight in range(SIDE.rows // 8):
        for first in gl.static_range(0, FOURS, 4):
            loaded: gl.tuple = ()
            for i in gl.static_range(first, min(first + 4, FOURS)):
                at = sources[i // 2 % 2] + (eight * SIDE.lines + i // 4) * 1024 + i % 2 * 512
                loaded += (warp.load_words(at, 2),)
            for i in gl.static_range(first, first + len(loaded)):
                at = places[i % 2] + (eight * SIDE.slabs + i // 2) * 1024
                warp.store_words(at, _converted(loaded[i - first], SIDE))
    _publish(turn, SIDE)
