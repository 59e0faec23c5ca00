"""What the kernel knows of a call, and of the item at hand."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.backward.plan.hopper import TILING, Item
from tilewright.ops.attention.hopper import rings

HELD, BLOCK = gl.constexpr(TILING.held), gl.constexpr(TILING.block)


class Facts(NamedTuple):
    items: gl.tensor  # how many are listed
    tokens: gl.tensor  # and heads, of the launch's gradients
    heads: gl.tensor
    query_tokens: gl.tensor  # likewise, of the LSE
    query_heads: gl.tensor
    scale: gl.tensor
    before: gl.tensor  # how far a held row reaches among the streamed tokens
    after: gl.tensor


@gluon.jit
def item_at(turn: gl.tensor, CFG: gl.constexpr) -> Item:
    return Item(*rings.words_at(CFG.item_ring, turn))


@gluon.jit
def take_item(turn: gl.tensor, CFG: gl.constexpr) -> Item:
    rings.await_full(CFG.item_ring, turn)
    return uniform(item_at(turn, CFG))


@gluon.jit
def uniform(item: Item) -> Item:
    return Item(*[ptx.uniform(field) for field in item])


@gluon.jit
def first_number(facts: Facts, item: Item, head: gl.tensor) -> gl.tensor:
    """Where a query head starts in the LSE, the shifts and the deltas."""
    return (item.batch.to(gl.int64) * facts.query_heads + head) * facts.query_tokens
