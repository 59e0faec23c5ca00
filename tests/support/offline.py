"""Compiles with no GPU. It runs in a process of its own, where the interpreter is off."""

import re
import subprocess
import tempfile
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import offline_norm
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.core.op import op_of
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.launch.launcher import kernel_for
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.hopper import gemv_choice
from tilewright.ops.gemm.plan.hopper.candidates import Layouts, candidates
from tilewright.ops.gemm.plan.launches import Option, Pins, launch_of
from tilewright.ops.gemm.plan.portable.tilings import Config, tiling_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Matrix, QuantLayout, Tile
from tilewright.planning.schedules import DataParallel, SplitK, StreamK
from tilewright.planning.targets import TARGETS
from tilewright.pointwise.activations import GATES, trace_epilogue
from tilewright.pointwise.expression import Epilogue

# With some that have no name of their own, as the driver would describe them.
CARDS = TARGETS | {
    "sm_103": replace(TARGETS["b200"], arch=103),
    "sm_110": replace(TARGETS["b200"], arch=110),
    "gfx90a": replace(TARGETS["mi300x"], arch="gfx90a"),
    "gfx1100": replace(TARGETS["mi300x"], arch="gfx1100"),
}


def _innermost_amd_loop(code):
    """A loop's blocks may lie anywhere, but comments give each one's header and depth."""
    loops = defaultdict(str)
    for block in re.split(r"^(?=\.LBB|; %bb\.)", code, flags=re.MULTILINE):
        if inside := re.search(r"in Loop: Header=(\w+) Depth=(\d)", block):
            loops[inside[2], inside[1]] += block
        elif header := re.search(r"^\.L(\w+):.*Loop Header: Depth=(\d)", block, re.DOTALL):
            loops[header[2], header[1]] += block
    return loops[max(loop for loop, text in loops.items() if "v_mfma" in text)]


class Compiled(NamedTuple):
    smem_bytes: int
    planned_smem_bytes: int
    spilled_bytes: int
    code: str

    def main_loop(self):
        """The instructions of the innermost loop with a product, in the machine code."""
        if "v_mfma" in self.code:
            return _innermost_amd_loop(self.code)
        lines = [(int(at, 16), x) for at, x in re.findall(r"/\*(\w{4,5})\*/\s+(.*?);", self.code)]
        jumps = [(x[1], at) for at, text in lines if (x := re.search(r"BRA.*0x(\w+)", text))]
        loops = ([x for at, x in lines if int(to, 16) <= at <= end] for to, end in jumps)
        return min((text for text in map("\n".join, loops) if "MMA" in text), key=len)


def fp8_product(plain, block_rows, block_k):
    data, scale = plain.a._replace(dtype=torch.float8_e4m3fn), Matrix(torch.float32, 0, 8, 1)
    quants = (
        QuantLayout(FORMATS["fp8"], "", rows, block_k, scale, None) for rows in (1, block_rows)
    )
    return plain._replace(a=data, b=data, quants=tuple(quants), value_dtype=torch.bfloat16)


def int4_product(plain):
    quant = QuantLayout(
        FORMATS["int4"], "k", 1, 128, Matrix(torch.float32, 0, 1, plain.n), None, True
    )
    data = Matrix(torch.uint8, 0, plain.k // 2, 1)
    return plain._replace(b=data, quants=(None, quant), value_dtype=torch.bfloat16)


def product_of(kind, dtype=torch.bfloat16, m=1000):
    n, k = 1032, 1024
    a, b, out = (Matrix(dtype, 0, line, 1) for line in (k, k, n))
    plain = GemmProblem(1, m, n, k, a, b, out)
    if kind == "int4":
        return int4_product(plain)
    if kind == "fp8 gated":
        return fp8_product(plain, 1, k)._replace(epilogue=Epilogue(gate=GATES["silu"][0]))
    if kind.startswith("fp8"):
        return fp8_product(plain, *{"fp8 rows": (1, k), "fp8 blocks": (128, 128)}[kind])
    function, _ = trace_epilogue(lambda acc, r: F.gelu(acc) * 0.5 + r, [torch.zeros(1)])
    bias = Matrix(torch.float32, 0, 0, 1)
    return {
        "plain": plain,
        "static weights": plain._replace(static_weights=True),
        "gated": plain._replace(aux=(bias, bias), epilogue=Epilogue(True, GATES["silu"][0])),
        "residual": plain._replace(aux=(bias, out), epilogue=Epilogue(True, None, function)),
        "transposed": GemmProblem(2, m, n, k, *[Matrix(dtype, 2**31, 1, 2048)] * 3),
    }[kind]


def dump_of(compiled, *flags):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *flags, cubin.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compile_launch(launch, sass=False):
    compiled = kernel_for(launch, None).compiled
    sizes = (compiled.metadata.shared, launch.tiling.smem_bytes)
    if launch.target.backend == "hip":
        code = compiled.asm["amdgcn"]
        return Compiled(
            *sizes, int(re.search(r"private_segment_fixed_size: *(\d+)", code)[1]), code
        )
    dump = dump_of(compiled, "-res-usage", *["-sass"] * (sass or launch.tiling.family == "hopper"))
    return Compiled(*sizes, int(re.search(r"STACK:(\d+)", dump)[1]), dump + compiled.asm["ptx"])


def compile_hopper(kernel, kind, shares, smem_scales=False):
    problem = product_of(kind)
    table = candidates((kernel,), Layouts.of(problem), "whole", None)
    tiling = [x for x in table.tilings if x.config.smem_scales == smem_scales][-1]
    schedule = SplitK(2) if shares else DataParallel()
    return compile_launch(launch_of(Option(0, problem, tiling, schedule), TARGETS["h100"]))


def compile_portable(target, tile, kind, dtype, shares, tf32=False):
    """None if the tile is not legal there."""
    problem, target = product_of(kind, dtype)._replace(tf32=tf32), CARDS[target]
    tile = Tile(tile.m, tile.n // problem.epilogue.num_accs, tile.k * 2 // dtype.itemsize)
    tiling = tiling_of(Config(tile), problem, target)
    schedule = SplitK(2) if shares else DataParallel()
    return tiling and compile_launch(launch_of(Option(0, problem, tiling, schedule), target))


def compiled_op(function, *args, target, **options):
    op = op_of(function, *args, target=target, **options)
    op.compile()
    return op


def compile_format(target, format):
    """Quantizing, and the product with a plain and with a quantized input."""
    x, target = torch.ones(1, 200, 256, dtype=torch.bfloat16), TARGETS[target]
    weight = tw.quantize(x[0], format, block=(1, 128))
    compiled_op(tw.quantize, x, format, block=(1, 128), target=target)
    inputs = (x, tw.quantize(x, "int8" if format == "int8" else "fp8", block=(1, 128)))
    plans = (tw.plan(tw.linear, t, weight, target=target.name, pipeline="portable") for t in inputs)
    return [compile_launch(plan.work._launch) for plan in plans]


def compile_planned(target, m, inputs, weights, block, pipeline=None, packs=True, **options):
    """What the planner picks for `m` rows by a large weight."""
    x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (m, 6144))
    if weights:
        weight = tw.quantize(weight, weights, block=block)
        weight = tw.prepack(weight) if packs else weight
    if inputs:
        x = tw.quantize(x, inputs, block=(1, -1 if weights == "int4" else block[1]))
    plan = tw.plan(tw.linear, x, weight, target=target, pipeline=pipeline, **options)
    return compile_launch(plan.work._launch, sass=True)


def compile_shared(target, gate):
    """Stream-K on the portable family's largest tile."""
    tile = (128, 128 if gate else 256, 64)
    return compile_planned(target, 1024, *[None] * 3, gate=gate, tile=tile, schedule=StreamK())


def compile_gated(target, m, weights, gate):
    """A portable tile with the same number of sums, with a gate or without."""
    tile = (min(m, 128), (128 if weights else 256) // (2 if gate else 1), 128 if weights else 64)
    options = {"gate": gate, "tile": tile, "schedule": DataParallel()}
    return compile_planned(target, m, None, weights, (1, 128), **options)


def compile_experts(target, tokens, format, gemvs=False):
    """Routing and every kernel of `fused_moe`. It gives the two products."""
    x, ids = torch.ones(tokens, 1024, dtype=torch.bfloat16), torch.zeros(tokens, 4).int()
    weights = [x.new_ones(8, *shape) for shape in ((1024, 1024), (1024, 512))]
    if format:
        block = (128 if format == "fp8" else 1, 128)
        weights = [tw.prepack(tw.quantize(w, format, block=block)) for w in weights]
    options = {"input_dtype": "fp8" if format == "fp8" else None, "target": TARGETS[target]}
    as_gemv = gemv_choice.tiling_of if gemvs else lambda *problem: None
    with mock.patch.object(gemv_choice, "tiling_of", as_gemv):
        op = compiled_op(tw.fused_moe, x, *weights, ids.float(), ids, **options)
    logits, groups = torch.ones(tokens, 256), {"scoring": "sigmoid", "groups": 8, "top_groups": 4}
    compiled_op(tw.route, logits, 8, bias=logits[0], **groups, target=op.target)
    return [compile_launch(launch) for launch, _ in op.layer.chosen]


def mover_of(target, hidden, format=None, **options):
    """With the quantizers. Its GEMMs are not compiled."""
    x, ids = torch.ones(16, hidden, dtype=torch.bfloat16), torch.zeros(16, 8).int()
    weights = [x.new_ones(64, *shape) for shape in ((32, hidden), (hidden, 16))]
    weights = [tw.quantize(w, format, block=(1, -1)) if format else w for w in weights]
    with mock.patch("tilewright.ops.moe.op.Launcher"):
        given = (x, *weights, ids.float(), ids)
        return compiled_op(tw.fused_moe, *given, input_dtype=format, **options, target=target).mover


def compile_movers():
    """The machine code of the small kernels that read whole rows, for an H100."""
    x, target = torch.ones(1, 16, 4096, dtype=torch.bfloat16), TARGETS["h100"]
    mover = mover_of(target, 4096, weight_on_input=True)
    quantize = compiled_op(tw.quantize, x, "fp8", block=(1, -1), target=replace(target, sms=1))
    programs = {
        "combine": mover.combine,
        "spread": mover.spread,
        "quantize": quantize.kernel.program,
        "norm": offline_norm.program_of("h100", 8, total=False),
        "norm to fp8": offline_norm.program_of("h100", 1, block=(1, 128)),
    }
    return {name: dump_of(program.compiled, "-sass") for name, program in programs.items()}


def count_kernels(target, n, k):
    """How many kernels M from 1 to 8,192 asks for, with a stand-in for the compiler."""
    from tilewright.runtime.triton import compiler

    matrices = [Matrix(torch.bfloat16, 0, line, 1) for line in (k, k, n)]
    with mock.patch.dict(compiler._compiled, clear=True), mock.patch("triton.compile") as stub:
        stub.return_value.metadata.shared = 0
        for m in [*range(1, 130), *range(130, 8193, 29)]:
            kernel_for(choose(GemmProblem(1, m, n, k, *matrices), TARGETS[target], Pins())[0], None)
        return stub.call_count


def compile_smoothing(target):
    """The kernels that multiply each pair's input by its factors, and that quantize it too."""
    for format in (None, "int8"):
        mover_of(TARGETS[target], 256, format, input_smooth=torch.ones(64, 256).bfloat16())
