"""What is worth timing for a GEMM, and the name under which the winner is kept."""

from collections import Counter

from tilewright.ops.gemm.plan.choice import options
from tilewright.ops.gemm.plan.hopper.candidates import tabulate
from tilewright.ops.gemm.plan.hopper.cost import among_others_us, job_of
from tilewright.ops.gemm.plan.hopper.ranking import DOUBT
from tilewright.ops.gemm.plan.hopper.tilings import Tiling
from tilewright.ops.gemm.plan.launches import Option, Pins
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Matrix, QuantLayout
from tilewright.planning.targets import Target


def _operand(matrix: Matrix, quant: QuantLayout | None) -> str:
    kind = f"{quant.format.name}[{quant.block_rows}x{quant.block_k}]" if quant else matrix.dtype
    marks = {"+zero": quant and quant.zero, ".T": not matrix.row_major}
    return str(kind).removeprefix("torch.") + "".join(mark for mark, on in marks.items() if on)


def key_of(problem: GemmProblem) -> str:
    """Tuning files hold it. GEMMs that differ only in a bias or an activation share one."""
    sizes = (problem.batch, problem.m, problem.n * problem.epilogue.num_accs, problem.k)
    a, b = map(_operand, (problem.a, problem.b), problem.quants)
    marks = {
        " gate": problem.epilogue.gate,
        " residual": any(x.varies_both_ways for x in problem.aux),
        " tf32": problem.tf32,
    }
    words = "".join(mark for mark, on in marks.items() if on)
    return f"{'x'.join(map(str, sizes[problem.batch == 1 :]))} {a} by {b}{words}"


def shortlist(problem: GemmProblem, target: Target, best: int, of_each: int = 2) -> list[Option]:
    """The `best` by the cost model, its own pick first, and a few of each kernel and cluster."""
    own = min(options(problem, target, Pins())[0], key=lambda option: option.us)
    # Among `every` option are portable ones that a free choice never takes.
    ranked = sorted(options(problem, target, Pins(), every=True)[0], key=lambda x: (x != own, x.us))
    seen: Counter[object] = Counter()
    chosen = ranked[:best]
    for rank, option in enumerate(ranked):
        t = option.tiling
        if isinstance(t, Tiling) and option.us < DOUBT * ranked[0].us:
            kinds = [(t.config, t.swap_ab, t.resident, option.schedule), t.cluster]
            seen.update(kinds)
            if rank >= best and any(seen[kind] <= of_each for kind in kinds):
                chosen.append(option)
    return chosen


def handicap_us(option: Option, target: Target) -> float:
    """What to add to its time in a race, where it follows only itself."""
    if not isinstance(option.tiling, Tiling):
        return 0
    columns = tabulate([option.tiling]).columns
    return among_others_us(job_of(option.problem, columns, option.schedule, target)).item()
