"""Corrects the cost model's estimates for its favourite tilings, with a few small neural networks.

The formula finds the few dozen good tilings among thousands, but often misorders those. The
networks have learnt its errors on just such lists, for random shapes, and are shown no others.
`tools/fit_ranking.py` writes their weights, and must run again whenever the formula changes.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.ops.gemm.plan.hopper.cost import Job, Times
from tilewright.ops.gemm.plan.hopper.pipelines import code_bits, pipeline_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import Array

WEIGHTS = Path(__file__).with_suffix(".json")
FAVOURITES = 24
DOUBT = 1.3  # The formula is seldom further off, and no correction is larger.


def knows(problem: GemmProblem) -> bool:
    """Whether it is of a kind that `tools/sweep.py` times."""
    layers = problem.batch == 1 and problem.a.row_major and problem.b.row_major
    int4 = not problem.quants[0] and code_bits(problem) == 4
    pipeline = pipeline_of(problem)  # To the formula, int8 is 16 bits with half the K.
    return layers and (int4 if pipeline == "mixed" else pipeline != "groupwise")


def _favourites(job: Job, us: Array) -> Array:
    """The best few, and the best of each kernel and of each cluster."""
    near = np.flatnonzero(us < DOUBT * us.min(initial=np.inf))
    order, t = near[np.argsort(us[near], kind="stable")], job.tilings
    config = (t.warpgroups, t.blocks, t.pingpong, t.k, t.widest, t.smem_scales)
    kernel = (*config, t.swap_ab, t.resident, t.per_sm)
    chosen = [order[:FAVOURITES]]
    for kind in (kernel, (t.along_m, t.along_n, t.along_k)):
        digits = [column[order].astype(int) for column in kind]
        names = np.ravel_multi_index(digits, [digit.max(initial=0) + 1 for digit in digits])
        chosen.append(order[np.unique(names, return_index=True)[1]])
    return np.unique(np.concatenate(chosen))


def _filled(size: Array, unit: Array) -> Array:
    return size / (np.ceil(size / unit) * unit)


def _only(rows: Array, record: Any) -> Any:
    if isinstance(record, tuple):
        return type(record)(*(_only(rows, field) for field in record))
    return record[rows] if record.ndim else record


def features(job: Job, times: Times) -> Array:
    """What the networks are told about each tiling."""
    t, mma_m, mma_n, waves = job.tilings, job.mma_m, job.mma_n, job.waves
    cluster = (t.along_m, t.along_n, t.along_k, t.along_m * t.along_n * t.along_k)
    sizes = (
        *(times.total, t.rows, t.width, t.widest, t.k, *cluster, t.stages, waves.rounds),
        *(mma_m.tiles, mma_n.tiles, mma_m.size, mma_n.size, job.k, 1 + job.instructions),
    )
    fractions = (
        *(part / times.total for part in times[1:]),
        job.tiles / (waves.rounds * job.max_workers),
        waves.busy / job.max_workers,
        _filled(mma_m.size, t.rows * t.along_m),
        _filled(mma_n.size, t.width * t.along_n),
        _filled(job.k, t.k * t.along_k),
        _filled(t.width, t.chunk),
    )
    kinds = (
        *(
            t.swap_ab,
            t.warpgroups,
            t.blocks,
            t.pingpong,
            t.direct,
            t.promotes,
            t.code_bits > 0,
            t.jumps,
            t.smem_scales,
        ),
        *(
            t.resident,
            job.doubled,
            waves.sharers > 0,
            mma_m.odd_sector,
            mma_m.odd_line,
            job.odd_output,
        ),
        *(job.num_accs, job.step_scales > 0, job.scales_values > 0),
        *(_filled(t.width, np.array(unit)) < 1 for unit in (16, 32)),
    )
    table = np.empty((len(times.total), len(sizes + fractions + kinds)))
    for i, column in enumerate(sizes + fractions + kinds):
        table[:, i] = column
    table[:, : len(sizes)] = np.log(table[:, : len(sizes)])
    return table


@cache
def _networks() -> tuple[Array, list[Array]]:
    """Each feature's range in training, and the layers: a matrix for each, with its bias last."""
    saved = json.loads(WEIGHTS.read_text())
    return np.array(saved["limits"]), [np.array(layer) for layer in saved["layers"]]


def refined(job: Job, times: Times) -> Array:
    """The other tilings get the favourites' largest correction, so that they stay behind."""
    rows, ((low, high), (*hidden, last)) = _favourites(job, times.total), _networks()
    x = (features(_only(rows, job), _only(rows, times)).clip(low, high) - low) / (high - low)
    for layer in hidden:
        x = np.maximum(x @ layer[:, :-1] + layer[:, -1:], 0)
    factors = DOUBT ** np.tanh(x @ last[:, :-1] + last[:, -1:]).mean((0, 2))
    us = times.total * factors.max(initial=1)
    us[rows] = times.total[rows] * factors
    return us
