"""`grouped_linear` and its gradients, beside a loop in float64."""

import pytest
import torch
import torch.nn.functional as F
from calls import launching
from codes import coded
from conftest import needs_gpu, seldom
from drawing import Draws, assert_nothing_beside, examples, poisoned
from mixtures import Mixture
from training import assert_all_near, gradients, in_float64, in_poison

import tilewright as tw

F32 = torch.float32


def by_group(x, weight, offsets, bias=None, gate=None, epilogue=None, aux=(), out_dtype=None):
    pieces, start = [], 0
    for group, end in enumerate(offsets.tolist()):
        end = min(max(end, start), len(x))
        y = F.linear(x[start:end], weight[group], None if bias is None else bias[group])
        y = gate(*y.chunk(2, 1)) if gate else y
        whole = (t.expand(len(x), y.shape[1])[start:end] for t in aux)
        pieces.append(epilogue(y, *whole) if epilogue else y)
        start = end
    return F.pad(torch.cat(pieces), (0, 0, 0, len(x) - start))


@pytest.fixture
def way(backend, monkeypatch):
    return Mixture.on(backend, monkeypatch).backend


def arguments_of(way, ends, rows, n, k, dtype=torch.bfloat16):
    shapes = {"x": (rows, k), "weight": (len(ends), n, k), "bias": (len(ends), n)}
    offsets = torch.tensor(ends, dtype=torch.int32, device=way.device)
    return {name: way.integers(*s, dtype=dtype) for name, s in shapes.items()} | {
        "offsets": offsets
    }


def check_exact(way, arguments, out=None):
    expected = by_group(**in_float64(arguments))
    with in_poison():
        y = tw.grouped_linear(**arguments, out=out)
    assert out is None or y is out
    assert torch.equal(y, expected.to(y.dtype))


@pytest.mark.parametrize(
    "ends, rows, n, k",
    [
        ([3, 3, 140, 141], 150, 72, 136),
        ([0, 0], 5, 8, 8),
        ([9], 9, 64, 64),
        ([-4, 7, 2, 10**9], 20, 16, 32),
        seldom([0] * 1000 + [*range(24)], 30, 8, 16),
    ],
    ids=lambda case: str(case)[:20],
)
def test_groups_of_any_size_and_their_gradients(way, ends, rows, n, k):
    arguments, upstream = arguments_of(way, ends, rows, n, k), way.integers(rows, n)
    expected = gradients(by_group, in_float64(arguments), upstream)
    last = max(ends)
    arguments["x"][last:], upstream[last:] = torch.nan, torch.nan
    with in_poison(), launching(way):
        got = gradients(tw.grouped_linear, arguments, upstream)
    assert way.ran == [way.name] * (2 + (way.name == "hopper")) or way.name == "reference"
    for name, t in got.items():
        assert torch.equal(t, expected[name].bfloat16()), name


@needs_gpu
@pytest.mark.parametrize("rows", [700, 3000, 9000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_large_tiles(kernels, monkeypatch, rows, dtype):
    Mixture.on(kernels, monkeypatch)
    arguments = arguments_of(kernels, [rows // 7, rows // 7, rows - 9], rows, 1160, 840, dtype)
    upstream = kernels.integers(rows, 1160)
    expected = gradients(by_group, in_float64(arguments), upstream)
    with in_poison():
        got = gradients(tw.grouped_linear, arguments, upstream)
    assert kernels.ran == [kernels.name] * (2 + (kernels.name == "hopper"))
    assert [name for name, t in got.items() if not torch.equal(t, expected[name].to(dtype))] == []


@pytest.mark.parametrize("rows, n, k", [(0, 8, 8), (5, 0, 8), (5, 8, 0), (11, 7, 13)])
def test_empty_and_odd_sizes(portable, rows, n, k):
    arguments = arguments_of(portable, [2, 9], rows, n, k, F32)
    upstream = portable.integers(rows, n)
    got = gradients(tw.grouped_linear, arguments, upstream)
    assert_all_near(got, gradients(by_group, in_float64(arguments), upstream), 0)


@pytest.mark.parametrize("ends", [[5, 5, 37], seldom([37])], ids=str)
def test_gates_and_epilogues_and_their_gradients(way, ends):
    def called(function):
        return lambda residual, by_row, by_column, **rest: function(
            **rest,
            gate=lambda gate, up: F.silu(gate) * up,
            epilogue=lambda y, residual, a, b: y * a / b + 0.5 * residual,
            aux=(residual, by_row, by_column),
        )

    arguments = arguments_of(way, ends, 40, 48, 64)
    arguments["x"] /= 16
    arguments |= {"residual": way.normal(40, 24), "by_row": way.normal(40, 1, dtype=F32)}
    arguments["by_column"] = way.normal(24, dtype=F32).abs() + 1
    arguments["by_row"][37:], upstream = torch.nan, way.normal(40, 24)
    expected = gradients(called(by_group), in_float64(arguments), upstream)
    with in_poison():
        got = gradients(called(tw.grouped_linear), arguments, upstream)
    assert set(way.ran) == {way.name}
    assert_all_near(got, expected, 2**-8)


@pytest.mark.parametrize(
    "kind, permuted",
    [
        (("int4", (1, 32), torch.uint8), True),
        (("fp8", (16, 32)), False),
        seldom(("mxfp4", (1, 32)), False),
        seldom(("nvfp4", (1, 16)), False),
        seldom(("int8", (1, -1)), False),
    ],
    ids=str,
)
def test_quantized_weights_pass_the_gradient_on(way, kind, permuted):
    arguments, upstream = arguments_of(way, [3, 3, 20], 21, 48, 64), way.integers(21, 48)
    weight = tw.prepack(coded(way, (3, 48, 64), kind))
    if permuted:
        perm = torch.randperm(64, generator=way.generator).to(way.device)
        weight = tw.Quantized.of(weight.parts._replace(perm=perm), weight.dtype)
    arguments["weight"] = weight
    got = gradients(tw.grouped_linear, arguments, upstream)
    assert way.ran[0] == way.name
    expected = gradients(by_group, in_float64(arguments), upstream)
    assert [name for name, t in got.items() if not torch.equal(t, expected[name].bfloat16())] == []


@examples(3)
def test_any_layouts(portable, rng):
    draws = Draws(rng, portable)
    rows, n, k = draws.size(70), draws.size(70), draws.size(70)
    ends = sorted(draws.size(rows, 0) for _ in range(draws.size(4)))
    arguments = arguments_of(portable, ends, rows, n, k, draws.pick(torch.float16, F32))
    arguments = {name: draws.placed(t) for name, t in arguments.items()}
    upstream = draws.placed(portable.integers(rows, n, dtype=arguments["x"].dtype))
    expected = gradients(by_group, in_float64(arguments), upstream)
    for name, t in gradients(tw.grouped_linear, arguments, upstream).items():
        assert torch.equal(t, expected[name].to(t.dtype)), name


def test_out_may_have_any_strides_or_be_an_input(way):
    arguments = arguments_of(way, [7, 19], 21, 32, 32)
    for strides, dtype in (((32, 1), F32), ((1, 24), torch.bfloat16)):
        out = poisoned((21, 32), strides, arguments["x"].to(dtype))
        check_exact(way, arguments, out)
        assert_nothing_beside(out)
    check_exact(way, arguments, arguments["x"])
    assert set(way.ran) == {way.name}


def test_a_row_keeps_its_bits_under_batch_invariance(way):
    x, weight = way.normal(70, 136), way.normal(2, 40, 136)
    with tw.batch_invariant():
        whole, last = (
            tw.grouped_linear(rows, weight, torch.tensor(ends, device=way.device), out_dtype=F32)
            for rows, ends in ((x, [30, 70]), (x[-1:], [0, 1]))
        )
    assert torch.equal(whole[-1:], last)


@needs_gpu
def test_one_graph_serves_all_offsets(kernels, monkeypatch):
    Mixture.on(kernels, monkeypatch)
    arguments, graph = arguments_of(kernels, [1, 2, 3], 300, 72, 136), torch.cuda.CUDAGraph()
    tw.grouped_linear(**arguments)
    with torch.cuda.graph(graph):
        y = tw.grouped_linear(**arguments)
    for ends in ([0, 0, 300], [100, 101, 102]):
        arguments["offsets"].copy_(torch.tensor(ends))
        graph.replay()
        assert torch.equal(y, by_group(**in_float64(arguments)).bfloat16())


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize("portable", ["reference"], indirect=True)
def test_compiled_calls_are_the_eager_ones(portable, weights):
    def layer(x, weight, offsets, bias, residual):
        options = {"gate": "silu", "epilogue": torch.add, "aux": (residual,)}
        return tw.grouped_linear(x, weight, offsets, bias, **options)

    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (9, 11):
        arguments = arguments_of(portable, [2, 2, 8], rows, 16, 32)
        arguments["residual"], upstream = portable.normal(rows, 8), portable.normal(rows, 8)
        if weights:
            arguments["weight"] = tw.quantize(arguments["weight"], weights, block=(1, 32))
        got, expected = (gradients(one, arguments, upstream) for one in (compiled, layer))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    del arguments["residual"]
    out = portable.normal(11, 16)
    torch.compile(tw.grouped_linear, backend="aot_eager", fullgraph=True)(**arguments, out=out)
    assert torch.equal(out, tw.grouped_linear(**arguments))


def test_autocast(portable):
    arguments, upstream = arguments_of(portable, [2, 9], 9, 8, 16, F32), portable.integers(9, 8)
    with torch.autocast(portable.device, torch.bfloat16):
        got = gradients(tw.grouped_linear, arguments, upstream)
    assert [t.dtype for t in got.values()] == [torch.bfloat16, F32, F32, F32]
    assert_all_near(got, gradients(by_group, in_float64(arguments), upstream), 0)


def test_a_plan_needs_no_data():
    x, weight = (torch.empty(s, device="meta").half() for s in ((4096, 512), (8, 1024, 512)))
    offsets = torch.empty(8, dtype=torch.int32, device="meta")
    plans = [tw.plan(tw.grouped_linear, x, weight, offsets, target=t) for t in ("h100", "a100")]
    assert [plan.name.split("_")[:2] for plan in plans] == [
        ["grouped", "hopper"],
        ["grouped", "portable"],
    ]


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"x": torch.ones(5, 4)}, ValueError, r"x is \[5, 4\] and weight is \[2, 6, 8\]: want"),
        ({"x": None}, TypeError, "x must be a dense tensor"),
        ({"weight": torch.ones(2, 6, 8).half()}, TypeError, "weight is torch.float16: want"),
        ({"weight": torch.ones(1025, 6, 8)}, ValueError, "want 1 to 1024 groups"),
        ({"weight": torch.ones(2, 5, 8), "gate": "silu"}, ValueError, "want an even number"),
        ({"offsets": [2, 5]}, TypeError, "offsets must be a dense tensor"),
        ({"offsets": torch.ones(2)}, TypeError, "offsets is torch.float32: want one of int32"),
        ({"offsets": torch.ones(3).int()}, ValueError, r"offsets is \[3\]: want \[2\]"),
        ({"offsets": torch.ones(2, device="meta").int()}, ValueError, "offsets is on meta"),
        ({"bias": torch.ones(6)}, ValueError, r"bias is \[6\]: want \[2, 6\]"),
        ({"aux": (torch.ones(2, 6),), "epilogue": torch.add}, ValueError, r"aux\[0\] is \[2, 6\]"),
        ({"out": torch.ones(5, 5)}, ValueError, r"out is \[5, 5\]: want \[5, 6\]"),
        ({"out": torch.ones(6).expand(5, 6)}, ValueError, "keep its dimensions apart"),
        ({"out": torch.ones(5, 6, requires_grad=True)}, ValueError, "out is given while"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
    ],
)
@pytest.mark.parametrize("portable", ["reference"], indirect=True)
def test_refusals(portable, change, error, words):
    with pytest.raises(error, match=words):
        tw.grouped_linear(**arguments_of(portable, [2, 5], 5, 6, 8, F32) | change)
    assert not portable.ran


def test_a_second_derivative_is_refused(reference_only):
    x = torch.ones(3, 8, requires_grad=True)
    y = tw.grouped_linear(x, torch.ones(1, 8, 8), torch.tensor([3]))
    with pytest.raises(ValueError, match="grouped_linear has no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
