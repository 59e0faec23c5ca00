"""Fits the Hopper cost model to the results of `sweep.py`, and rewrites its constants.

python tools/fit_cost_model.py results.jsonl
python tools/fit_cost_model.py fresh.jsonl --no-fit    # only report the model's loss
python tools/fit_cost_model.py fp8.jsonl --only promotion    # only constants with such names
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import typer
from scipy.optimize import least_squares
from sweep import H100, Shape, decode

from tilewright.planning.hopper import constants
from tilewright.planning.hopper.candidates import tabulate
from tilewright.planning.hopper.constants import FITTED, Constants
from tilewright.planning.hopper.cost import Job, estimate, job_of
from tilewright.planning.schedules import DataParallel, StreamK


def concatenate(parts: list[Any], sizes: list[int]) -> Any:
    if isinstance(parts[0], tuple):
        return type(parts[0])(*(concatenate(list(f), sizes) for f in zip(*parts, strict=True)))
    return np.concatenate([np.broadcast_to(*pair) for pair in zip(parts, sizes, strict=True)])


def load(files: list[Path]) -> tuple[Job, np.ndarray, np.ndarray]:
    """All the timed tilings as one job, their times, and the number of each one's shape."""
    jobs, times, owners = [], [], []
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    for number, record in enumerate(records):
        product = Shape(*record["shape"]).product()
        for shares, schedule in ((False, DataParallel()), (True, StreamK())):
            rows = [row for row in record["rows"] if row[1] == shares]
            columns = tabulate(decode(row[0]) for row in rows).columns
            jobs.append(job_of(product, columns, schedule, H100))
            times.append([row[2] for row in rows])
            owners += [number] * len(rows)
    return concatenate(jobs, list(map(len, times))), np.concatenate(times), np.array(owners)


def fitted(job: Job, us: np.ndarray, owners: np.ndarray, only: str) -> Constants:
    """What matters is the order among a shape's fast tilings, so those count most."""
    best = np.array([us[owners == shape].min() for shape in range(owners.max() + 1)])
    weight, start = (best[owners] / us) ** 2.5, np.log(FITTED)

    free = np.array([name.startswith(only) for name in Constants._fields])

    def residuals(logs: np.ndarray) -> np.ndarray:
        error = np.log(estimate(job, Constants(*np.exp(np.where(free, logs, start)))) / us)
        common = np.bincount(owners, error * weight**2) / np.bincount(owners, weight**2)
        return np.concatenate([(error - 0.75 * common[owners]) * weight, 0.03 * (logs - start)])

    highest = np.log([1.9 if name == "stages_held" else np.inf for name in Constants._fields])
    found = least_squares(
        residuals, start, bounds=(-np.inf, highest), loss="soft_l1", f_scale=0.03, max_nfev=40
    )
    return Constants(*np.exp(found.x))


def report(job: Job, us: np.ndarray, owners: np.ndarray, values: Constants) -> None:
    guess = estimate(job, values)
    groups = [owners == shape for shape in range(owners.max() + 1)]
    loss = np.array([us[group][guess[group].argmin()] / us[group].min() for group in groups])
    mean, worst = np.exp(np.log(loss).mean()), loss.max()
    print(
        f"{len(loss)} shapes: the model's pick takes {mean:.3f}x the best time, worst {worst:.2f}x"
    )


def main(results: list[Path], fit: bool = True, only: str = "") -> None:
    data = load(results)
    report(*data, FITTED)
    if fit:
        values, file = fitted(*data, only), Path(constants.__file__)
        report(*data, values)
        text = file.read_text()
        for name, value in values._asdict().items():
            text = re.sub(rf"(?m)^(    {name}: float = )\S+", rf"\g<1>{value:.3g}", text)
        file.write_text(text)


if __name__ == "__main__":
    typer.run(main)
