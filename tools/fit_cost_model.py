"""Fits the Hopper cost model to the results of `sweep.py`, and rewrites its constants.

python tools/fit_cost_model.py results.jsonl
python tools/fit_cost_model.py fresh.jsonl --no-fit    # only report the model's loss
python tools/fit_cost_model.py fp8.jsonl --only promotion,late    # names that start so
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.optimize import least_squares
from sweep import H100, Shape, decode

from tilewright.ops.gemm.plan.choice import options
from tilewright.ops.gemm.plan.hopper import constants
from tilewright.ops.gemm.plan.hopper.candidates import tabulate
from tilewright.ops.gemm.plan.hopper.constants import FITTED
from tilewright.ops.gemm.plan.hopper.cost import Job, estimate, job_of
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.planning.schedules import DataParallel, StreamK


def concatenate(parts: list[Any], sizes: list[int]) -> Any:
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(concatenate(list(f), sizes) for f in zip(*parts, strict=True)))
    return np.concatenate([np.broadcast_to(*pair) for pair in zip(parts, sizes, strict=True)])


def records_of(files: list[Path]) -> list[dict[str, Any]]:
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]


def load(files: list[Path]) -> tuple[Job, np.ndarray, np.ndarray]:
    """All the timed tilings as one job, their times, and the number of each one's shape."""
    jobs, times, owners = [], [], []
    for number, record in enumerate(records_of(files)):
        problem = Shape(*record["shape"]).problem()
        for shares, schedule in ((False, DataParallel()), (True, StreamK())):
            rows = [row for row in record["rows"] if row[1] == shares]
            columns = tabulate(decode(row[0]) for row in rows).columns
            jobs.append(job_of(problem, columns, schedule, H100))
            times.append([row[2] for row in rows])
            owners += [number] * len(rows)
    return concatenate(jobs, list(map(len, times))), np.concatenate(times), np.array(owners)


def fitted(
    guess: Callable[[Any], np.ndarray], old: Any, us: np.ndarray, owners: np.ndarray, only: str = ""
) -> Any:
    """What matters is the order among a shape's fast tilings, so those count most."""
    best = np.array([us[owners == shape].min() for shape in range(owners.max() + 1)])
    weight, start = (best[owners] / us) ** 2.5, np.log(old)

    free = np.array([name.startswith(tuple(only.split(","))) for name in old._fields])

    def residuals(logs: np.ndarray) -> np.ndarray:
        error = np.log(guess(old._make(np.exp(np.where(free, logs, start)))) / us)
        common = np.bincount(owners, error * weight**2) / np.bincount(owners, weight**2)
        return np.concatenate([(error - 0.75 * common[owners]) * weight, 0.03 * (logs - start)])

    highest = np.log([1.9 if name == "stages_held" else np.inf for name in old._fields])
    found = least_squares(
        residuals, start, bounds=(-np.inf, highest), loss="soft_l1", f_scale=0.03, max_nfev=40
    )
    return old._make(np.exp(found.x))


def rewrite(file: Path, values: Any) -> None:
    text = file.read_text()
    for name, value in values._asdict().items():
        text = re.sub(rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{value:.3g}", text)
    file.write_text(text)


def report(name: str, guess: np.ndarray, us: np.ndarray, owners: np.ndarray) -> None:
    groups = [owners == shape for shape in range(owners.max() + 1)]
    loss = np.array([us[group][guess[group].argmin()] / us[group].min() for group in groups])
    mean, most = np.exp(np.log(loss).mean()), np.quantile(loss, 0.95)
    losses = f"{mean:.3f}x the best time, 95% within {most:.2f}x, worst {loss.max():.2f}x"
    print(f"{len(loss)} shapes: {name} pick takes {losses}")


def planned(files: list[Path]) -> np.ndarray:
    """What the planner expects of each timed tiling, in the order of `load`."""
    guesses = []
    for record in records_of(files):
        found, _ = options(Shape(*record["shape"]).problem(), H100, Pins(), every=True)
        us = {(x.tiling, isinstance(x.schedule, StreamK)): x.us for x in found}
        rows = sorted(record["rows"], key=lambda row: row[1])
        guesses += [us.get((decode(row[0]), row[1]), np.inf) for row in rows]
    return np.array(guesses)


def main(results: list[Path], fit: bool = True, only: str = "") -> None:
    job, *timed = load(results)
    report("the formula's", estimate(job).total, *timed)
    if not fit:
        report("the planner's", planned(results), *timed)
    else:
        values = fitted(lambda tried: estimate(job, tried).total, FITTED, *timed, only)
        report("the new formula's", estimate(job, values).total, *timed)
        rewrite(Path(constants.__file__), values)


if __name__ == "__main__":
    typer.run(main)
