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
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
import typer

from tilewright.cli.timing import Run
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.launch.launcher import Launcher, kernel_for
from tilewright.ops.gemm.plan.choice import options
from tilewright.ops.gemm.plan.hopper.tilings import Cluster, TileConfig, Tiling
from tilewright.ops.gemm.plan.launches import Launch, Pins, launch_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.tuning import shortlist
from tilewright.planning.matrix import LINE_BYTES, Matrix, QuantLayout, cdiv, round_up
from tilewright.planning.targets import TARGETS
from tilewright.pointwise.activations import GATES, trace_epilogue
from tilewright.pointwise.expression import Epilogue
from tilewright.runtime import counters

H100 = TARGETS["h100"]
BEST = 24
DTYPE = torch.bfloat16
POOL_BYTES = 640 * 2**20
WALKED_BYTES = 120 * 2**20  # of weights by each graph. They start apart, since L2 keeps some 20 MB.
HEAD_START = 10_000  # cycles for each graph, in which the host queues them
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


@cache
def pool(dtype: torch.dtype, role: str) -> torch.Tensor:
    """Random elements, of which all operands in that role are cut."""
    t = torch.empty(POOL_BYTES // dtype.itemsize, dtype=DTYPE, device="cuda")
    if dtype == torch.uint8:
        return torch.randint_like(t, 256, dtype=dtype)
    return t.normal_(std=1 if dtype.is_floating_point else 30).to(dtype)


def raced(runs: dict[Launch, Run], calls: int, rounds: int) -> dict[Launch, float]:
    """Microseconds for each call. Every other one follows a tiny kernel, whose time is left out."""
    tick, graphs = torch.zeros(1, device="cuda").add_(1), {}
    counters._slices.clear()  # Each capture takes one, and those before are gone.
    for name, run in {None: lambda i: None, **runs}.items():
        run(0)
        graphs[name] = torch.cuda.CUDAGraph()
        graphs[name].capture_begin()
        for i in range(calls):
            if i % 2 == 0:
                tick.add_(1)
            run(i)
        graphs[name].capture_end()
    events: dict[Launch | None, list] = {name: [] for name in graphs}
    for _ in range(rounds + 1):  # The first uploads the graphs.
        torch.cuda._sleep(HEAD_START * len(graphs))
        for name in random.sample(list(graphs), len(graphs)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graphs[name].replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    ms = {name: median(a.elapsed_time(b) for a, b in pairs[1:]) for name, pairs in events.items()}
    return {name: 1e3 * (ms[name] - ms[None]) / calls for name in runs}


@cache
def own_stream() -> int:
    """The default one cannot be captured."""
    torch.cuda.set_stream(stream := torch.cuda.Stream())
    return stream.cuda_stream


launcher_of = lru_cache(maxsize=2**16)(partial(Launcher, gpu=0))


def timings(shape: Shape, listed: list[Launch], others: list[Launch]) -> dict[Launch, float]:
    """Of all that are `listed`, and of the `others` that are quickest in a brief trial."""
    problem, stream = shape.problem(), own_stream()
    nbytes = round_up(problem.b.dtype.itemsize * shape.n * problem.b.row_stride, LINE_BYTES)
    calls = min(round_up(cdiv(WALKED_BYTES, nbytes), 2), 32)
    kinds = (problem.a.dtype, problem.b.dtype, DTYPE, DTYPE, torch.float32, torch.float32)
    roles = ("x", "weights", "out", "aux", "scales", "workspace")
    x, weights, out, aux, scales, room = (t.data_ptr() for t in map(pool, kinds, roles))
    extras = [aux] * len(problem.aux) if problem.dense else [scales, None, scales, None]
    counters.counters_for(1, 0, stream)  # No capture can make their arena.

    def timed(tried: list[Launch], calls: int, rounds: int) -> dict[Launch, float]:
        def run(launcher: Launcher, turn: int, i: int) -> None:
            copy = (turn * calls + i) % (POOL_BYTES // nbytes)
            launcher((x, weights + copy * nbytes, out, *extras), (), room, stream)

        runs = {one: partial(run, launcher_of(one), turn) for turn, one in enumerate(tried)}
        return raced(runs, calls, rounds)

    brief: dict[Launch, float] = {}
    for first in range(0, len(others), 256):
        brief |= timed(others[first : first + 256], min(calls, 8), 1)
    return timed(list(dict.fromkeys(listed + sorted(brief, key=brief.get)[:BEST])), calls, 3)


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
