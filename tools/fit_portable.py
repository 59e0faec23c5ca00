"""Times the portable family's options on shapes drawn at random, and fits its cost model to them.

python tools/fit_portable.py sweep results.jsonl --seed 1 --shapes 40    # of each kind, on an H100
python tools/fit_portable.py fit results.jsonl
python tools/fit_portable.py fit fresh.jsonl --no-write    # only report the model's loss
"""

import json
import multiprocessing
from dataclasses import astuple
from itertools import islice
from pathlib import Path

import numpy as np
import typer
from fit_cost_model import concatenate, fitted, records_of, report, rewrite
from scipy.optimize import Bounds, minimize
from sweep import H100, POOL_BYTES, Shape, compile_ahead, draw, timings

from tilewright.ops.gemm.plan.launches import Launch, launch_of
from tilewright.ops.gemm.plan.portable import cost
from tilewright.ops.gemm.plan.portable.choice import SCHEDULES, options
from tilewright.ops.gemm.plan.portable.tilings import Tiling, configs_for
from tilewright.planning.matrix import Tile

DOUBT = 1.7  # Options that the model puts further behind its best are not timed.
TIE = 0.02  # An option whose estimate is longer by this part counts as picked 1/e as often.
app = typer.Typer()


def launches(shape: Shape) -> dict[Launch, int]:
    """Those of a free choice's tiles, with the number of each one's schedule."""
    problem = shape.problem()
    configs = configs_for(problem, H100)
    found = [x for config in configs for x in options(problem, H100, None, config, every=True)]
    near = [option for option in found if option.us < DOUBT * min(x.us for x in found)]
    tried = {launch_of(x._replace(us=0), H100): SCHEDULES.index(x.schedule) for x in reversed(near)}
    return {one: number for one, number in tried.items() if one.workspace_bytes <= POOL_BYTES}


def measure(shape: Shape, tried: dict[Launch, int]) -> str:
    times = timings(shape, list(tried), []).items()
    rows = [(astuple(one.tiling), tried[one], round(us, 2)) for one, us in times]
    return json.dumps({"shape": shape, "rows": rows})


@app.command()
def sweep(results: Path, seed: int = 1, shapes: int = 40) -> None:
    drawn = (islice(draw(seed, family), shapes) for family in ("dense", "fp8", "int4"))
    work = {shape: launches(shape) for family in drawn for shape in family}
    kernels = {(x.kind, one.tiling, one.counters > 0): one for x in work for one in work[x]}
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_ahead, kernels.values(), chunksize=1)
    results.write_text("".join(measure(*pair) + "\n" for pair in work.items()))


def load(files: list[Path]) -> tuple[cost.Job, np.ndarray, np.ndarray]:
    """All the timed options as one job, their times, and the number of each one's shape."""
    jobs, times, owners = [], [], []
    for number, record in enumerate(records_of(files)):
        problem = Shape(*record["shape"]).problem()
        for (tile, *rest), schedule, us in record["rows"]:
            tiling = Tiling(Tile(*tile), *rest)
            jobs.append(cost.job_of(problem, [tiling], SCHEDULES[schedule], H100))
            times.append(us)
            owners.append(number)
    return concatenate(jobs, [1] * len(jobs)), np.array(times), np.array(owners)


def polished(job: cost.Job, near: cost.Constants, us: np.ndarray, of: np.ndarray) -> cost.Constants:
    """Gives up some of the estimates' accuracy for better picks. Each time is `of` a shape."""
    best = np.array([us[of == shape].min() for shape in range(of.max() + 1)])[of]
    lost, start = np.log(us / best), np.log(near)

    def regret(logs: np.ndarray) -> float:
        guess = cost.estimate(job, near._make(np.exp(logs)))
        odds = (best / guess) ** (1 / TIE)
        each = lost + 3 * lost**2 + 0.1 * np.log(guess / us) ** 2
        return (odds / np.bincount(of, odds)[of]) @ each + 0.3 * np.sum((logs - start) ** 2)

    return near._make(np.exp(minimize(regret, start, bounds=Bounds(start - 2, start + 2)).x))


@app.command()
def fit(results: list[Path], write: bool = True) -> None:
    job, *timed = load(results)
    report("the model's", cost.estimate(job), *timed)
    if write:
        values = fitted(lambda tried: cost.estimate(job, tried), cost.FITTED, *timed)
        values = polished(job, values, *timed)
        report("the new model's", cost.estimate(job, values), *timed)
        rewrite(Path(cost.__file__), values)


if __name__ == "__main__":
    app()
