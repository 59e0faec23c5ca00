"""The Hopper attention kernel. A worker is one CTA, which runs items until it meets a stop."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import latent, prompt, rings, warp
from tilewright.ops.attention.hopper.arguments import Facts
from tilewright.ops.attention.hopper.loader import produce
from tilewright.ops.attention.plan.hopper.work import Lists
from tilewright.ops.attention.plan.problem import Tensors


@gluon.jit
def tilewright_hopper_attention(
    maps: gl.tuple, at: Tensors, lists: Lists, facts: Facts, CFG: gl.constexpr
) -> None:
    if ptx.warp_in_group() == 0:
        for i in gl.static_range(len(maps)):
            ptx.prefetch_map(warp.tensor_map_at(i))
    rings.set_up(CFG)
    if CFG.latent:
        gl.warp_specialize(
            [(role, (at, lists, facts, CFG)) for role in (latent.lead, latent.follow, produce)],
            [4, 4],
            CFG.role_registers,
        )
    else:
        GROUPS: gl.constexpr = (0, 2, -1) if CFG.warpgroups == 3 else (0, -1)  # The last loads.
        gl.warp_specialize(
            [
                (prompt.attend, (at, lists, facts, group, CFG))
                if group >= 0
                else (produce, (at, lists, facts, CFG))
                for group in GROUPS
            ],
            [4] * (len(GROUPS) - 1),
            CFG.role_registers,
        )
