"""Times Hopper tilings on shapes drawn at random, for `fit_cost_model.py`. It needs an H100.

    python tools/sweep.py results.jsonl --seed 1 --shapes 200

Each shape gets the tilings that the model now likes best, and the best few of every kernel and of
every cluster, so that the next fit can also learn what the model wrongly dislikes. With
`--exhaustive`, every legal tiling is first timed briefly, and the quickest join those.
"""

import json
import multiprocessing
import random
import time
from collections.abc import Iterator
from dataclasses import astuple
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import typer

from tilewright.cli.timing import Run, copies_for, race
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.launch.launcher import Launcher, kernel_for
from tilewright.ops.gemm.plan.choice import options
from tilewright.ops.gemm.plan.hopper.tilings import Cluster, TileConfig, Tiling
from tilewright.ops.gemm.plan.launches import Launch, Pins, launch_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.tuning import shortlist
from tilewright.planning.matrix import Matrix, QuantLayout, cdiv
from tilewright.planning.targets import TARGETS
from tilewright.pointwise.activations import GATES, trace_epilogue
from tilewright.pointwise.expression import Epilogue
from tilewright.runtime import counters
from tilewright.runtime.streams import on_stream

H100 = TARGETS["h100"]
BEST = 24
DTYPE = torch.bfloat16
# The input's and the weight's format, and their blocks' rows and length, of which 0 is all of K.
PAIRINGS = {
    "int4": (None, ("int4", 1, 128)),
    "fp8 rows": (("fp8", 1, 0), ("fp8", 1, 0)),
    "fp8 blocks": (("fp8", 1, 128), ("fp8", 128, 128)),
    "int8": (("int8", 1, 0), ("int8", 1, 0)),
    "groupwise w4a8": (("fp8", 1, 0), ("int4", 1, 128)),
    "groupwise inputs": (("fp8", 1, 128), ("int4", 1, 128)),
    "groupwise int8": (("int8", 1, 0), ("int4", 1, 128)),
    "groupwise fp8": (("fp8", 1, 32), ("fp8", 1, 32)),
}
GELU_AND_RESIDUAL, _ = trace_epilogue(
    lambda acc, r: F.gelu(acc, approximate="tanh") + r, [torch.zeros(1)]
)
Family = Literal["dense", "fp8", "int4", "int8", "groupwise"]
Operand = tuple[Matrix, QuantLayout]


class Shape(NamedTuple):
    m: int
    n: int  # rows of the weight
    k: int
    kind: str  # "", "gate", "gelu" with a bias and a residual, or one of PAIRINGS

    def coded(self, rows: int, name: str, block_rows: int, block_k: int) -> Operand:
        format, block_k = FORMATS[name], block_k or self.k
        nibbles, data = format.bits == 4, Matrix(format.storage, 0, self.k * format.bits // 8, 1)
        scale = Matrix(torch.float32, 0, *((1, rows) if nibbles else (self.k // block_k, 1)))
        return data, QuantLayout(format, "k" * nibbles, block_rows, block_k, scale, None, nibbles)

    def problem(self) -> GemmProblem:
        if self.kind in PAIRINGS:
            plain, (of_a, of_b) = self._replace(kind="").problem(), PAIRINGS[self.kind]
            a, a_quant = self.coded(self.m, *of_a) if of_a else (plain.a, None)
            b, b_quant = self.coded(self.n, *of_b)
            return plain._replace(a=a, b=b, quants=(a_quant, b_quant), value_dtype=DTYPE)
        n = self.n // 2 if self.kind == "gate" else self.n
        a, b, out = (Matrix(DTYPE, 0, line, 1) for line in (self.k, self.k, n))
        aux, epilogue = {
            "": ((), Epilogue()),
            "gate": ((), Epilogue(gate=GATES["silu"][0])),
            "gelu": ((Matrix(DTYPE, 0, 0, 1), out), Epilogue(True, None, GELU_AND_RESIDUAL)),
        }[self.kind]
        return GemmProblem(1, self.m, n, self.k, a, b, out, aux, epilogue)


def draw(seed: int, family: Family) -> Iterator[Shape]:
    """Ragged shapes, and shapes like those of language models."""
    rng, kinds = random.Random(seed), [kind for kind in PAIRINGS if kind.startswith(family)]

    def size(low: int, high: int, *steps: int) -> int:
        step = rng.choice(steps)
        return max(round(low * (high / low) ** rng.random() / step), 1) * step

    while True:
        if family == "dense" and rng.random() < 0.42:
            shape = Shape(size(64, 10000, 1, 8, 8), size(96, 10000, 8), size(96, 10000, 8), "")
        else:
            powers = (2 ** rng.randrange(14), 2 ** rng.randrange(6, 13))
            m = rng.choice([size(1, 256, 1), size(64, 8192, 1), *powers])
            n, k = size(768, 32768, 128, 256, 1024), size(512, 16384, 64, 256, 1024)
            shape = Shape(m, n, k, rng.choice(["", "", "", "gate", "gelu"]))
        if family != "dense":
            kind = rng.choice(kinds) if len(kinds) > 1 else kinds[0]
            shape = shape._replace(k=shape.k // 128 * 128, kind=kind)
        if shape.m * shape.n * shape.k < 2.6e11 and shape.n * shape.k < 1.5e8:
            yield shape


def encode(tiling: Tiling) -> list[object]:
    groups, blocks, widths, *rest = astuple(tiling.config)
    return [[groups, blocks, (widths.start, widths.stop, widths.step), *rest], *astuple(tiling)[1:]]


def decode(fields: list) -> Tiling:
    (groups, blocks, widths, *rest), swap_ab, width, cluster, resident = fields
    config = TileConfig(groups, blocks, range(*widths), *rest)
    return Tiling(config, swap_ab, width, Cluster(*cluster), resident)


def launches(shape: Shape, every: bool = False) -> list[Launch]:
    problem = shape.problem()
    found = options(problem, H100, Pins(), True)[0] if every else shortlist(problem, H100, BEST)
    return [launch_of(option, H100) for option in found]


def compile_ahead(launch: Launch) -> None:
    kernel_for(launch, None)


def codes_like(t: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.uint8:
        return torch.randint_like(t, 256, dtype=dtype)
    return (t.normal_() * (1 if dtype.is_floating_point else 30)).to(dtype)


def timings(shape: Shape, listed: list[Launch], others: list[Launch]) -> dict[Launch, float]:
    """Of all that are `listed`, and of the `others` that are quickest in a brief trial."""
    device, problem = torch.device("cuda", 0), shape.problem()
    calls = copies_for(problem.b.dtype.itemsize * shape.n * problem.b.row_stride, device)
    sizes = [(shape.m, shape.k), (calls, shape.n, problem.b.row_stride), (shape.m, problem.n)]
    sizes += [(shape.n,), (shape.m, shape.n)][: len(problem.aux)]
    x, stacked, out, *aux = (torch.randn(size, dtype=DTYPE, device=device) for size in sizes)
    weights = stacked.mul_(shape.k**-0.5).unbind()
    scales = torch.rand(calls, max(shape.m, shape.n), cdiv(shape.k, 32), device=device)
    if problem.quants[1]:
        weights = codes_like(stacked, problem.b.dtype).unbind()
    x = codes_like(x, problem.a.dtype) if problem.quants[0] else x
    extras = [aux if problem.dense else (scales[0], None, one, None) for one in scales]

    def run_of(launch: Launch) -> Run:
        launcher = Launcher(launch, device.index)
        return lambda i: on_stream(
            device.index, launcher, [x, weights[i], out, *extras[i]], (), None
        )

    def timed(tried: list[Launch], calls: int, rounds: int, round_ms: float) -> dict[Launch, float]:
        counters._slices.clear()  # Each capture takes one, and those before are gone.
        order = random.Random(0).sample(tried, len(tried))
        return race({one: run_of(one) for one in order}, calls, device, rounds, round_ms)

    brief: dict[Launch, float] = {}
    for first in range(0, len(others), 256):
        brief |= timed(others[first : first + 256], min(calls, 8), 1, 0)
    finalists = list(dict.fromkeys(listed + sorted(brief, key=brief.get)[:BEST]))
    torch.cuda.empty_cache()  # A capture cannot free the pools of earlier graphs.
    return timed(finalists, calls, 3, 0.2)


def measure(shape: Shape, listed: list[Launch], others: list[Launch]) -> dict[str, object]:
    times = timings(shape, listed, others).items()
    rows = [(encode(one.tiling), one.counters > 0, round(us, 2)) for one, us in times]
    return {"shape": shape, "rows": rows, "timed": len({*listed, *others})}


def main(
    results: Path,
    seed: int = 1,
    shapes: int = 200,
    seconds: float = 600,
    family: Family = "dense",
    exhaustive: bool = False,
) -> None:
    work = {
        shape: (launches(shape), launches(shape, every=True) if exhaustive else [])
        for shape in islice(draw(seed, family), shapes)
    }
    kernels = {
        (shape.kind, one.tiling.config, one.tiling.swap_ab, one.counters > 0): one
        for shape, (listed, others) in work.items()
        for one in listed + others
    }
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_ahead, kernels.values(), chunksize=1)
    deadline = time.monotonic() + seconds
    with results.open("w") as file:
        for shape, tried in work.items():
            if time.monotonic() < deadline:
                print(json.dumps(measure(shape, *tried)), file=file, flush=True)


if __name__ == "__main__":
    typer.run(main)
