"""A call's launches as a `Plan`."""

from dataclasses import replace
from typing import Any

from tilewright.ops.attention.plan import tilings
from tilewright.ops.attention.plan.hopper.work import Persistent
from tilewright.ops.attention.plan.launches import Append, Decode, Launches, append_of
from tilewright.ops.attention.plan.problem import Problem, width_of
from tilewright.planning.matrix import Tile
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, StreamK
from tilewright.planning.targets import Target

THREADS_PER_SM = 1024  # that every card holds


def _name_of(problem: Problem, family: str, kind: str, tile: Tile) -> str:
    dtype = str(problem.dtype).removeprefix("torch.")
    words = (family, kind, dtype, problem.format and problem.format.name, tile)
    return "_".join(str(word) for word in words if word)


def _hopper_plan(problem: Problem, launch: Persistent, target: Target) -> Plan:
    cfg = launch.config
    tile = Tile(cfg.rows, cfg.keys, cfg.depth)
    return Plan(
        name=_name_of(problem, "hopper", "latent" if cfg.latent else "prompt", tile),
        pipeline="hopper",
        schedule=StreamK(launch.workers) if launch.shares else DataParallel(True),
        tile=tile,
        grid=launch.workers,
        threads=128 * (cfg.warpgroups + 1),
        max_workers=target.sms,
        smem_bytes=cfg.smem_bytes,
        workspace_bytes=4 * sum(launch.words),
        note="",
        work=(),
    )


def _portable_plan(problem: Problem, append: Append | None, last: Any, target: Target) -> Plan:
    width = tilings.key_width(problem)
    if last is None:
        last = append or append_of(problem, target)
        kind, tile = "append", Tile(last.heads, last.tiling.kv_heads, width)
        warps, grid = last.tiling.warps, append.grid if append else 0
        per_sm = min(THREADS_PER_SM // (warps * target.warp_size), 16)
        smem_bytes = last.heads * width_of(max(problem.key_size, problem.value_size)) * 4
    else:
        tiling = last.tiling
        kind = "decode" if isinstance(last, Decode) else "prompt"
        tile = Tile(tiling.rows, tiling.keys, width)
        warps, grid, per_sm = tiling.warps, last.grid, tiling.per_sm
        smem_bytes = tilings.smem_bytes(tiling, problem, target)
    return Plan(
        name=_name_of(problem, "portable", kind, tile),
        pipeline="portable",
        schedule=StreamK(grid) if kind == "decode" else DataParallel(),
        tile=tile,
        grid=grid,
        threads=warps * target.warp_size,
        max_workers=per_sm * target.sms,
        smem_bytes=smem_bytes,
        workspace_bytes=0,
        note="",
        work=(),
    )


def plan_of(problem: Problem, launches: Launches, target: Target) -> Plan:
    """It describes the last of them. Its tile is `(query rows, keys, head width)`."""
    append, decode, prefill = launches
    if isinstance(prefill, Persistent):
        plan = _hopper_plan(problem, prefill, target)
    else:
        plan = _portable_plan(problem, append, prefill or decode, target)
    apart = append and (prefill or decode)
    return replace(
        plan,
        workspace_bytes=max(plan.workspace_bytes, 4 * decode.workspace_floats if decode else 0),
        note="the append is a launch of its own, before this one" if apart else "",
    )
