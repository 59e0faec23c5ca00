"""`tilewright check`."""

import json
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.cli import bench_attention, bench_linear, bench_moe, report
from tilewright.cli.check_cases import Case, cases
from tilewright.cli.options import best_device
from tilewright.runtime.devices import describe, target_of

PACKAGES = ("tilewright", "torch", "triton")
Step = tuple[str, Callable[[], dict[str, Any]]]


def _gpu() -> torch.device:
    if (device := best_device()).type != "cuda":
        raise ValueError("PyTorch finds no GPU here: want a CUDA or ROCm one to check")
    return device


def _compared(case: Case, device: torch.device) -> dict[str, Any]:
    expected, there = case.call(*case.tensors), [t.to(device) for t in case.tensors]
    first, second = (case.call(*there).cpu() for _ in range(2))
    error = report.error_of(first.double(), expected.double())
    if not error <= case.tolerance:
        raise ArithmeticError(f"it is off by {error:.2g}: want at most {case.tolerance:.2g}")
    if not torch.equal(first, second):
        raise ArithmeticError("a second call gave other bits")
    return {"error": float(f"{error:.2g}")}


def _timings(device: torch.device) -> Iterator[Step]:
    how: Any = (torch.bfloat16, device, False)
    blocks = ("fp8", "fp8", (128, 128))
    for formats in ((None, None, None), ("int4", None, None), blocks):
        kind = formats[0] or "bfloat16"
        layer = bench_linear.Layer(*formats)
        for m in (1, 128, 4096):
            product = (m, 6144, 4096), layer
            yield (
                f"time of linear, {m} tokens, {kind}",
                partial(bench_linear.measure, *product, *how),
            )
    for tokens in (1, 128, 4096):
        experts = (tokens, 2048, 768), bench_moe.Layer(32, 4, None, None, None, True)
        yield f"time of moe, {tokens} tokens", partial(bench_moe.measure, *experts, *how)
    for shape in ((1, 1, 8192), (16, 1, 4096), (1, 4096, 4096)):
        heads = shape, bench_attention.Layer(32, 8, 128, 16, False)
        name = f"time of attention, {shape[0] * shape[1]} tokens"
        yield name, partial(bench_attention.measure, *heads, *how)


def _outcome(name: str, run: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    try:
        row = run()
    except Exception as error:  # On an unknown card, the compiler may raise anything.
        typer.echo(f"{name}: FAILED, {type(error).__name__}: {str(error).strip()[-200:]}")
        return {"name": name, "failure": traceback.format_exc()}
    typer.echo(f"{name}: {row['speedup']:.2f}x PyTorch" if "speedup" in row else f"{name}: right")
    return {"name": name, **row}


def check(
    json_file: Annotated[Path, typer.Option("--json", help="Write the report here.")] = Path(
        "tilewright-check.json"
    ),
    match: Annotated[str, typer.Option(help="Only the cases whose name holds this text.")] = "",
) -> None:
    """Check a card: compare each kind of kernel with the reference, and time it beside PyTorch.

    The report names the card and the packages' versions, and is what to send with a problem.
    """
    device, path = _gpu(), json_file.expanduser()
    report.check_paths(path, None)
    steps: list[Step] = [(case.name, partial(_compared, case, device)) for case in cases()]
    steps = [step for step in (*steps, *_timings(device)) if match in step[0]]
    if not steps:
        raise ValueError(f"--match is {match!r}: want a part of a name, such as 'int4' or 'time'")
    rows: list[dict[str, Any]] = []
    found = {
        "device": describe(device, torch.bfloat16),
        "target": asdict(target_of(device)),
        "versions": {x.name: x.version for x in distributions() if x.name.startswith(PACKAGES)},
        "cases": len(steps),
        "rows": rows,
    }
    for step in steps:  # A fault in a kernel may end the process, so each row is saved at once.
        rows.append(_outcome(*step))
        path.write_text(json.dumps(found, indent=1) + "\n")
    failures = sum("failure" in row for row in rows)
    typer.echo(f"{found['device']}: {failures} of {len(rows)} cases failed. The report is {path}.")
    raise typer.Exit(1 if failures else 0)
