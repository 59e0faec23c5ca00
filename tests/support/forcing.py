"""Forces one Hopper kernel on the planner."""

import random

import pytest
from conftest import plan_anew

import tilewright as tw
from tilewright.ops.gemm.plan.hopper import candidates, choice

SIZES = [(1, 8, 8), (13, 200, 520), (200, 328, 1096), (1000, 1448, 328), (2601, 2008, 200)]


@pytest.fixture
def force(monkeypatch):
    """Makes the planner pick among the given kernel's tilings at random, and notes its picks."""
    rng, picks = random.Random(0), []

    def only(kernel, width=None):
        def searches(product, schedule, tile):
            use = "any" if schedule is None else "shared"
            table = candidates.candidates((kernel,), candidates.Layouts.of(product), use, None)
            words = product.k // (1 + all(product.quants))
            legal = [t for t in table.tilings if words > t.config.k * (t.cluster.k - 1)]
            legal = [t for t in legal if width in (None, t.width)]
            if not legal:
                pytest.skip("this kernel has no tiling for these scales")
            picks.append(rng.choice(legal))
            return [(schedule or tw.DataParallel(True), candidates.tabulate(picks[-1:]))]

        monkeypatch.setattr(choice, "searches", searches)
        plan_anew(monkeypatch)
        return picks

    return only


def name_of(kernel):
    config, swap_ab = kernel
    configs = (*candidates.TILE_CONFIGS, *candidates.FP8_CONFIGS)
    return f"{configs.index(config)}{'swapped' * swap_ab}"


def draws(sizes=SIZES):
    return [size for size in sizes for _ in range(12)]
