"""Tiles that several workers share."""

import pytest
import torch
from conftest import exact, plan_anew
from drawing import Draws, examples
from hypothesis import note

import tilewright as tw
from tilewright.ops.gemm.plan import choice, launches
from tilewright.planning.schedules import Grid, partition

SCHEDULES = [
    tw.DataParallel(),
    tw.DataParallel(persistent=True),
    tw.SplitK(2),
    tw.SplitK(5),
    tw.SplitK(1000),
    tw.StreamK(),
    *(tw.StreamK(workers, persistent) for workers in (1, 4, 7, 23) for persistent in (True, False)),
]
TILE = (64, 64, 64)


@examples(300, compiles=False)
def test_any_schedule_shares_each_step_out_once_and_evenly(rng):
    draws = Draws(rng)
    batch, (m, n, k) = draws.size(3), (draws.size(1500) for _ in "mnk")
    a, b = (torch.empty(batch, *shape, device="meta").half() for shape in ((m, k), (k, n)))
    schedule, target = draws.schedule(200), draws.pick("h100", "a100", "mi300x")
    plan = tw.plan(tw.gemm, a, b, schedule=schedule, tile=draws.pick(None, TILE), target=target)
    note(f"{batch} of {m}x{n}x{k} by {schedule}: {plan}")
    tiles_m, tiles_n, steps = (
        -(-size // side) for size, side in zip((m, n, k), plan.tile, strict=True)
    )
    work, tiles = list(plan.work), batch * tiles_m * tiles_n
    done = [t * steps + step for own in work for t, begin, end in own for step in range(begin, end)]
    assert sorted(done) == list(range(tiles * steps))
    assert all(0 <= begin < end <= steps for own in work for _, begin, end in own)
    loads = [sum(end - begin for _, begin, end in own) for own in work]
    shares = any(end - begin < steps for own in work for _, begin, end in own)
    if shares and isinstance(schedule, tw.StreamK) and not schedule.persistent:
        sharers = schedule.workers or plan.max_workers
        assert set(loads[:-sharers]) <= {steps}
        loads = loads[-sharers:]
    assert min(loads) > 0 and max(loads) - min(loads) <= (1 if shares else steps)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
@pytest.mark.parametrize("k", [8, 200, 1032])  # under one step, ragged, several turns of the ring
@pytest.mark.one_in(3)
def test_shared_tiles_get_their_epilogue_once(kernels, schedule, k):
    x, weight, bias = kernels.integers(130, k), kernels.integers(136, k), kernels.integers(136)
    out = kernels.integers(130, 136, dtype=torch.float32)
    expected = (exact(x, weight) + bias).relu() + out
    options = {"out": out, "accumulate": True, "schedule": schedule, "tile": TILE}
    assert torch.equal(kernels.linear(x, weight, bias, epilogue="relu", **options), expected)


@pytest.mark.parametrize("schedule", [tw.SplitK(3), tw.StreamK(5)], ids=str)
def test_gates_and_batches_are_shared_too(kernels, schedule):
    x, weight = kernels.integers(20, 328), kernels.integers(144, 328)
    gate, up = exact(x, weight).chunk(2, -1)
    y = kernels.linear(x, weight, gate="relu", out_dtype=torch.float32, schedule=schedule)
    assert torch.equal(y, gate.relu() * up)
    a, b = kernels.integers(3, 20, 328), kernels.integers(3, 72, 328)
    assert torch.equal(kernels.gemm(a, b.mT, schedule=schedule), exact(a, b).bfloat16())


@pytest.mark.parametrize("rows, workers", [(1, 132), (3, 132), (5, 130), (7, 126), (8, 128)])
@pytest.mark.parametrize("cols", [11, 40])
def test_tiles_with_the_same_weights_keep_in_step(rows, cols, workers):
    grid = Grid(1, rows, cols, 64, band=rows)
    parts = partition(tw.StreamK(), grid, 132)
    assert parts.workers == workers
    starts = {}
    for worker in range(workers):
        clock = 0
        for tile, begin, end in parts.items(grid, worker):
            starts.setdefault((tile % cols, begin, end), []).append(clock)
            clock += end - begin
    assert all(clocks == clocks[:1] * rows for clocks in starts.values())
    assert sum(end - begin for _, begin, end in starts) == cols * 64


@pytest.mark.parametrize("schedule", [tw.StreamK(6), tw.StreamK(21, persistent=False)], ids=str)
def test_teams_share_their_tiles_as_one_would(kernels, monkeypatch, schedule):
    """Only the planner's own Stream-K has them, since a pinned one is row-major."""
    monkeypatch.setattr(choice, "launch_of", lambda *given, row_major: in_one_band(*given))

    def in_one_band(option, target):
        launch = launches.launch_of(option, target)
        grid = launch.grid._replace(band=launch.grid.tiles_m)
        return launch._replace(grid=grid, partition=partition(schedule, grid, 0))

    plan_anew(monkeypatch)
    x, weight, bias = kernels.integers(130, 328), kernels.integers(264, 328), kernels.integers(264)
    options = {"schedule": schedule, "tile": TILE}
    plan = tw.plan(tw.linear, x, weight, bias, pipeline=kernels.name, **options)
    assert plan.work._launch.partition.teams == 3
    expected = (exact(x, weight) + bias).bfloat16()
    assert torch.equal(kernels.linear(x, weight, bias, **options), expected)


def test_partials_are_not_rounded(kernels):
    x, weight = torch.zeros(2, 1, 256, dtype=torch.bfloat16, device=kernels.device)
    x[0, :3], x[0, 128:130] = x.new_tensor([2048, 952, 1]), x.new_tensor([-2048, -952])
    y = kernels.linear(x, weight + 1, schedule=tw.SplitK(2), tile=TILE)
    assert y.item() == 1


def test_each_call_sums_its_own_partials(kernels):
    weight, options = kernels.integers(72, 640), {"schedule": tw.StreamK(7), "tile": TILE}
    for _ in range(4):
        x = kernels.integers(40, 640)
        assert torch.equal(kernels.linear(x, weight, **options), exact(x, weight).bfloat16())


def test_the_same_call_gives_the_same_bits(kernels):
    x, weight = kernels.normal(40, 1024), kernels.normal(72, 1024)
    options = {"schedule": tw.StreamK(13), "tile": TILE, "out_dtype": torch.float32}
    first = kernels.linear(x, weight, **options)
    for _ in range(200 if kernels.device == "cuda" else 2):
        assert torch.equal(kernels.linear(x, weight, **options), first)


def test_a_workspace_may_hold_anything(kernels):
    x, weight = kernels.integers(100, 640), kernels.integers(72, 640)
    options = {"schedule": tw.StreamK(7), "tile": TILE}
    size = tw.plan(tw.linear, x, weight, pipeline=kernels.name, **options).workspace_bytes
    room = torch.full((size + 64,), 255, dtype=torch.uint8, device=kernels.device)
    y = kernels.linear(x, weight, workspace=room[:size], **options)
    assert torch.equal(y, exact(x, weight).bfloat16())
    assert (room[:size] != 255).any() and (room[size:] == 255).all()
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes: want {size}"):
        kernels.linear(x, weight, workspace=room[: size - 1], **options)


def test_a_reciprocal_divides_every_count_exactly():
    from tilewright.device.partition import reciprocal

    edges = [2**bits + step for bits in range(1, 31) for step in (-1, 0, 1)]
    for divisor in [*range(1, 300), *edges, 2**31 - 1]:
        factor, shift = reciprocal(divisor)
        last = (2**31 - 1) // divisor * divisor
        assert -(2**31) <= factor < 0
        for count in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert 2 * count * (factor + 2**32) >> 32 + shift == count // divisor
