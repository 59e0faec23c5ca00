"""`fused_moe` beside a float64 loop. Operands are small integers, so most results are exact."""

import pytest
import torch
import torch.nn.functional as F
from codes import coded, values_of
from conftest import GPU, needs_gpu
from drawing import guarded
from mixtures import Mixture, by_token

import tilewright as tw
from tilewright.ops.gemm.plan.launches import launch_of, plan_of
from tilewright.ops.gemm.plan.portable.choice import options
from tilewright.ops.gemm.plan.portable.tilings import Config
from tilewright.ops.moe import api as experts
from tilewright.ops.moe import plan as planned
from tilewright.planning.matrix import Tile
from tilewright.planning.schedules import DataParallel


@pytest.fixture
def mixture(backend, monkeypatch):
    return Mixture.on(backend, monkeypatch)


@pytest.mark.parametrize(
    "tokens, count, top_k, hidden, inner",
    [
        (1, 8, 2, 64, 32),
        (2, 70, 2, 136, 72),
        (37, 5, 3, 136, 72),
        (150, 3, 2, 72, 40),
        (9, 1, 1, 64, 8),
    ],
)
def test_sizes(mixture, tokens, count, top_k, hidden, inner):
    mixture.check_exact(mixture.arguments(tokens, count, top_k, hidden, inner))


@needs_gpu
@pytest.mark.parametrize("hidden, top_k", [(1088, 10), (1032, 3), (2048, 8)])
def test_only_spent_rows_are_discarded(kernels, monkeypatch, hidden, top_k):
    """Rows of 1,032 share lines of L2 with their neighbours, and so must stay."""
    mixture = Mixture.on(kernels, monkeypatch)
    arguments = mixture.arguments(400, 12, top_k, hidden, 32)
    arguments["topk_ids"] -= 1
    with guarded():
        mixture.check_exact(arguments)


def test_sizes_that_nothing_divides(portable, monkeypatch):
    mixture = Mixture.on(portable, monkeypatch)
    mixture.check_exact(mixture.arguments(11, 3, 2, 37, 21))


def test_an_experts_tiles_go_in_bands_of_their_own(portable, monkeypatch):
    """In tiles of 16 rows and bands of 3, the experts have 2, 1, 0 and 7 rows of tiles."""
    mixture, counts = Mixture.on(portable, monkeypatch), torch.tensor([17, 3, 0, 100])

    def in_small_bands(product, target, pins, at_hand):
        (option,) = options(
            product._replace(grouping=None), target, DataParallel(), Config(Tile(16, 16, 32))
        )
        launch = launch_of(option._replace(problem=product), target)
        launch = launch._replace(grid=launch.grid._replace(band=3))
        return launch, plan_of(launch, option.schedule, "")

    monkeypatch.setattr(planned, "choose", in_small_bands)
    arguments = mixture.arguments(120, 4, 1, 40, 24)
    arguments["topk_ids"] = torch.repeat_interleave(counts).flip(0)[:, None].to(portable.device)
    mixture.check_exact(arguments)


def test_1024_experts_mostly_idle(mixture):
    arguments = mixture.arguments(40, 1024, 2, 16, 8)
    arguments["topk_ids"] = arguments["topk_ids"] // 100 * 100 + 23
    mixture.check_exact(arguments)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_swiglu_on_real_numbers(mixture, dtype):
    if dtype == torch.float32 and mixture.backend.name == "hopper":
        pytest.skip("float32 runs on the portable kernels")
    normal = mixture.backend.normal
    x, logits = normal(21, 128, dtype=dtype), normal(21, 4)
    weights = [
        normal(4, *shape, dtype=dtype, std=shape[1] ** -0.5) for shape in ((128, 128), (128, 64))
    ]
    arguments = dict(zip(("x", "gate_up", "down"), (x, *weights), strict=True))
    arguments["topk_weights"], arguments["topk_ids"] = tw.route(logits, 2)
    expected = by_token(**arguments, activation=lambda gate, up: F.silu(gate) * up)
    error = (mixture.run(arguments) - expected).norm() / expected.norm()
    assert error < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("tokens", [1, 23])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_out_of_range_or_repeated(mixture, tokens, dtype):
    arguments = mixture.arguments(tokens, 4, 5, 64, 32)
    ids = arguments["topk_ids"] = arguments["topk_ids"].to(dtype)
    ids[0] = torch.tensor([3, -1, 3, 4, torch.iinfo(dtype).min])
    ids[5:7], arguments["topk_weights"][0, 1] = -1, torch.nan
    torch.full((2**16,), torch.nan, device=ids.device)  # Freed at once, for scratch to land on.
    mixture.check_exact(arguments)


@pytest.mark.parametrize("expert", [2, -1])
def test_every_token_on_one_expert_or_on_none(mixture, expert):
    arguments = mixture.arguments(140, 4, 2, 64, 32)
    arguments["topk_ids"].fill_(expert)
    mixture.check_exact(arguments)


def test_no_tokens(mixture):
    assert tw.fused_moe(**mixture.arguments(0, 4, 2, 64, 32)).shape == (0, 64)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("gated", [True, False])
def test_biases_and_smoothing(mixture, tokens, gated):
    integers, arguments = mixture.backend.integers, mixture.arguments(tokens, 4, 2, 64, 40, gated)
    sizes = {
        "gate_up_bias": 40 * (1 + gated),
        "down_bias": 64,
        "input_smooth": 64,
        "hidden_smooth": 40,
    }
    arguments |= {name: integers(4, size, dtype=torch.float32) for name, size in sizes.items()}
    mixture.check_exact(arguments | {"weight_on_input": not gated})


def test_an_expert_map(mixture):
    arguments = mixture.arguments(19, 3, 4, 64, 32)
    arguments["topk_ids"] = mixture.backend.integers(19, 4, dtype=torch.int64) + 3
    table = torch.tensor([-1, 2, -1, 0, 1, 3], device=mixture.backend.device)
    mixture.check_exact(arguments | {"expert_map": table})


@pytest.mark.parametrize("tokens", [1, 19])
def test_slices_and_an_out(mixture, tokens):
    arguments = mixture.arguments(tokens, 4, 2, 64, 32)
    for name, t in arguments.items():
        if isinstance(t, torch.Tensor):
            arguments[name] = F.pad(t, (8, 8), value=torch.nan if t.is_floating_point() else 1)[
                ..., 8:-8
            ]
    room = torch.zeros(tokens, 66, device=mixture.backend.device)
    mixture.check_exact(arguments | {"out": room[:, 1:-1].bfloat16().T.contiguous().T})
    expected = mixture.run(arguments)
    assert torch.equal(mixture.run(arguments | {"out": arguments["x"]}), expected)


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("name", ["down", "down_bias", "topk_weights"])
def test_an_out_that_is_still_to_be_read(mixture, tokens, name):
    arguments = mixture.arguments(tokens, 20, 2, 64, 64)
    arguments["down_bias"] = mixture.backend.integers(20, 64)
    arguments["topk_ids"][:, 0] = 0
    if name == "topk_weights":
        out = F.pad(arguments[name].bfloat16().flatten(), (0, 62 * tokens)).view(tokens, 64)
        arguments[name] = out.view(-1)[: 2 * tokens].view(tokens, 2)
    else:
        out = arguments[name].view(-1, 64)[:tokens]
    expected = by_token(**arguments, rounding=out.dtype).to(out.dtype)
    assert mixture.run(arguments | {"out": out}) is out and torch.equal(out, expected)


def test_transposed_weights(portable, monkeypatch):
    mixture = Mixture.on(portable, monkeypatch)
    arguments = mixture.arguments(19, 4, 2, 64, 32)
    mixture.check_exact(
        arguments | {x: arguments[x].mT.contiguous().mT for x in ("x", "gate_up", "down")}
    )


def test_many_tokens_are_done_in_turns(mixture, monkeypatch):
    monkeypatch.setattr(experts, "MAX_TOKENS", 16)
    arguments = mixture.arguments(40, 4, 2, 64, 32)
    mixture.check_exact(arguments, products=6)


WEIGHTS = {
    "int4": ("int4", (1, 64), torch.uint8),
    "mxfp4": ("mxfp4", (1, 32)),
    "int8": ("int8", (1, -1)),
    "bf8": ("bf8", (16, 32)),
}


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("format", WEIGHTS)
@pytest.mark.one_in(2)
def test_quantized_weights(mixture, format, tokens):
    arguments = mixture.arguments(tokens, 3, 2, 160, 96)
    for name in ("gate_up", "down"):
        arguments[name] = tw.prepack(coded(mixture.backend, arguments[name].shape, WEIGHTS[format]))
    mixture.check_exact(arguments)


@pytest.mark.parametrize(
    "format, block, tokens, extras",
    [
        ("fp8", (128, 128), 1, ()),
        ("fp8", (128, 128), 19, ()),
        ("fp8", (1, -1), 19, ("input_smooth", "hidden_smooth")),
        ("int8", (1, -1), 1, ("input_smooth", "hidden_smooth")),
        ("int8", (1, 64), 19, ("input_scale", "hidden_scale")),
    ],
    ids=str,
)
@pytest.mark.one_in(3)
def test_inputs_are_quantized_on_the_fly(mixture, format, block, tokens, extras):
    if format == "int8" and mixture.backend.name == "hopper":
        pytest.skip("int8 inputs run on the portable kernels")
    arguments = mixture.arguments(tokens, 3, 2, 272, 192) | {"input_dtype": format}
    for name in ("gate_up", "down"):
        arguments[name] = coded(mixture.backend, arguments[name].shape, (format, block))
    # Each block's largest value makes its scale a power of two, so that ties round alike.
    largest = 112 if format == "fp8" else 127
    arguments["x"][:, ::64] = largest / 16
    arguments["activation"] = lambda gate, up: (gate - up).clamp(-largest, largest)
    known = {"input_scale": 0.25, "hidden_scale": torch.tensor(2.0, device=mixture.backend.device)}
    for name, size in (("input_smooth", 272), ("hidden_smooth", 192)):
        known[name] = mixture.backend.integers(3, size).sign() / 2
        known[name][:, ::2] = 2
    arguments |= {name: known[name] for name in extras}
    y, expected = mixture.run(arguments), by_token(**arguments, rounding=torch.bfloat16)
    assert (y - expected).norm() < 2**-8 * expected.norm()


def test_weights_with_a_perm(mixture):
    arguments = mixture.arguments(19, 3, 2, 64, 32)
    for name in ("gate_up", "down"):
        q = coded(mixture.backend, arguments[name].shape, ("int4", (1, 32)))
        perm = torch.randperm(q.shape[2], generator=mixture.backend.generator).to(q.device)
        arguments[name] = tw.Quantized(q.qdata, q.scale, block=q.block, format="int4", perm=perm)
        assert not torch.equal(values_of(arguments[name]), values_of(q))
    mixture.check_exact(arguments | {"input_smooth": mixture.backend.integers(3, 64)})


def test_experts_past_2_to_the_31_elements(kernels, monkeypatch, room_on):
    mixture = Mixture.on(kernels, monkeypatch)
    arguments = mixture.arguments(19, 3, 2, 64, 32)
    room = room_on(kernels.device, torch.bfloat16)
    for name, start in (("gate_up", 0), ("down", 2**13)):
        weight = arguments[name]
        arguments[name] = room.as_strided(weight.shape, (2**30, *weight.stride()[1:]), start).copy_(
            weight
        )
    mixture.check_exact(arguments)


@pytest.mark.parametrize(
    "change, error, words",
    [
        ({"x": (5, 48)}, ValueError, r"x is \[5, 48\], gate_up is \[4, 64, 64\] and down is"),
        ({"down": (3, 64, 32)}, ValueError, r"down is \[3, 64, 32\].*\[E, H, I\]"),
        ({"gated": False, "activation": "silu"}, ValueError, r"gated=False.*\[E, I, H\]"),
        ({"topk_weights": (5, 3)}, ValueError, r"topk_weights is \[5, 3\]: want \[5, 2\]"),
        ({"topk_ids": (5, 2)}, TypeError, "topk_ids is torch.bfloat16: want one of int32"),
        ({"topk_ids": None}, TypeError, "topk_ids must be a dense tensor"),
        ({"gate_up_bias": (4, 32)}, ValueError, r"gate_up_bias is \[4, 32\]: want \[4, 64\]"),
        ({"out": (5, 32)}, ValueError, r"out is \[5, 32\]: want \[5, 64\]"),
        ({"activation": "swish"}, ValueError, "activation must be one of"),
        ({"activation": torch.relu}, (TypeError, ValueError), "activation"),
        ({"input_dtype": "fp8"}, TypeError, "want both Quantized"),
        ({"hidden_scale": 1.0}, ValueError, "hidden_scale needs an input_dtype"),
        ({"down": torch.zeros(4, 64, 32)}, TypeError, "down is torch.float32: want torch.bfloat16"),
        ({"down_bias": torch.zeros(4, 64, device="meta")}, ValueError, "down_bias is on meta"),
        ({"out": torch.zeros(5, 64, requires_grad=True)}, ValueError, "out is given while"),
    ],
)
@pytest.mark.parametrize("portable", ["reference"], indirect=True)
def test_refusals(portable, change, error, words):
    arguments = Mixture(portable).arguments(5, 4, 2, 64, 32)
    change = {k: portable.integers(*v) if isinstance(v, tuple) else v for k, v in change.items()}
    with pytest.raises(error, match=words):
        tw.fused_moe(**arguments | change)
    assert not portable.ran


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_one_graph_serves_every_routing(kernels, monkeypatch, tokens):
    mixture = Mixture.on(kernels, monkeypatch)
    arguments, graph = mixture.arguments(tokens, 16, 2, 136, 72), torch.cuda.CUDAGraph()
    logits = kernels.normal(tokens, 16)
    mixture.run(arguments | {"topk_ids": tw.route(logits, 2)[1]})
    with torch.cuda.graph(graph):
        arguments["topk_ids"] = tw.route(logits, 2)[1]
        y = tw.fused_moe(**arguments)
    for skew in (0, 1, 100):
        logits.copy_(kernels.normal(tokens, 16) + skew * kernels.normal(16))
        graph.replay()
        assert torch.equal(y, by_token(**arguments, rounding=y.dtype).to(y.dtype))


@needs_gpu
@pytest.mark.parametrize("tokens", [2048, 70000])
@pytest.mark.parametrize("format", [None, "fp8"])
def test_scratch_memory(tokens, format):
    x, ids = (
        torch.ones(tokens, 1024, dtype=torch.bfloat16, device="cuda"),
        torch.arange(2 * tokens) % 8,
    )
    weights = [x.new_ones(8, *shape) for shape in ((256, 1024), (1024, 128))]
    options = {"out": torch.empty_like(x), "input_smooth": x[:8], "input_dtype": format}
    weights = [tw.quantize(w, format, block=(128, 128)) if format else w for w in weights]
    routing = (x[:, :2].float(), ids.view(-1, 2).cuda())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tw.fused_moe(x, *weights, *routing, **options)
    allowed = min(tokens, 32768) * 2 * (1024 + 128) * 2 * 1.25
    assert GPU and torch.cuda.max_memory_allocated() - before <= allowed
