"""The backward pass's Hopper kernel. A worker is one CTA, which draws items until none is left."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.backward.hopper.items import Facts
from tilewright.ops.attention.backward.hopper.loader import produce, tensor_map_at
from tilewright.ops.attention.backward.hopper.sums import consume
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.hopper import rings


@gluon.jit
def tilewright_hopper_attention_backward(
    maps: gl.tuple,
    lse: gl.tensor,
    grads: Gradients,
    queue: gl.tuple,
    facts: Facts,
    CFG: gl.constexpr,
) -> None:
    if ptx.warp_in_group() == 0:
        for i in gl.static_range(len(maps)):
            ptx.prefetch_map(tensor_map_at(i))
    rings.set_up(CFG)
    gl.warp_specialize(
        [(consume, (lse, grads, facts, CFG)), (produce, (grads, queue, facts, CFG))], [4], [40]
    )
