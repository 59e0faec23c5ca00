"""The gradients of `fused_moe`, beside PyTorch's own of a loop in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from calls import launching
from codes import coded
from conftest import GPU, Backend, needs_gpu, seldom
from drawing import Draws, examples
from mixtures import Mixture
from torch.utils.checkpoint import checkpoint
from training import assert_all_near, gradients, in_float64, in_poison

import tilewright as tw
from tilewright.ops.moe.api import Options, Tensors, run
from tilewright.ops.moe.derivatives import derived
from tilewright.pointwise.expression import OPERATIONS
from tilewright.pointwise.recorder import trace

F32, BF16 = torch.float32, torch.bfloat16
# A gradient goes through up to five roundings, each of at most half of `eps`.
BOUNDS = {F32: 2e-6, BF16: 2**-7, torch.float16: 2**-10}
TRAINED = ["x", "gate_up", "down", "topk_weights", "gate_up_bias", "down_bias"]
on_reference = pytest.mark.parametrize("portable", ["reference"], indirect=True)


def swiglu(gate, up):
    return F.silu(gate) * up


def by_expert(x, gate_up, down, topk_weights, topk_ids, activation=swiglu, **extras):
    def of(name, default):
        return extras[name][e] if name in extras else default

    table = extras["expert_map"].tolist() if "expert_map" in extras else range(len(down))
    total = x.new_zeros(x.shape)
    for chosen, e in enumerate(table):
        if 0 <= e < len(down):
            tokens, slots = (topk_ids == chosen).nonzero(as_tuple=True)
            weights = topk_weights[tokens, slots, None]
            before, after = (weights, 1) if extras.get("weight_on_input") else (1, weights)
            sums = x[tokens] * of("input_smooth", 1) * before @ gate_up[e].T + of("gate_up_bias", 0)
            halves = sums.chunk(1 + extras.get("gated", True), 1)
            halves = (sums[:, ::2], sums[:, 1::2]) if extras.get("interleaved") else halves
            y = activation(*halves) * of("hidden_smooth", 1) @ down[e].T + of("down_bias", 0)
            total = total.index_add(0, tokens, y * after)
    return total


def arguments_of(way, tokens, count, top_k, hidden, inner, dtype=BF16, gated=True, biased=True):
    """The last expert has no token, and some pairs have no expert."""
    normal, rows = partial(way.normal, dtype=dtype), inner * (1 + gated)
    ids = torch.randint(-1, count - 1, (tokens, top_k), generator=way.generator)
    biases = {"gate_up_bias": normal(count, rows, std=0.3), "down_bias": normal(count, hidden)}
    return (biases if biased else {}) | {
        "x": normal(tokens, hidden),
        "gate_up": normal(count, rows, hidden, std=hidden**-0.5),
        "down": normal(count, hidden, inner, std=inner**-0.5),
        "topk_weights": way.normal(tokens, top_k, dtype=F32),
        "topk_ids": ids.to(way.device),
    }


def check(way, arguments, names=None, function=tw.fused_moe, bound=None):
    upstream, dtype = way.normal(*arguments["x"].shape), arguments["x"].dtype
    with in_poison(), launching(way):
        got = gradients(function, arguments, upstream, names)
    assert set(way.ran) == {way.name}
    expected = gradients(by_expert, in_float64(arguments), upstream, [*got][1:])
    assert all(t.dtype == arguments.get(name, arguments["x"]).dtype for name, t in got.items())
    assert_all_near(got, expected, bound or BOUNDS[dtype])
    return got


@pytest.fixture
def way(backend, monkeypatch):
    return Mixture.on(backend, monkeypatch).backend


@pytest.mark.parametrize(
    "sizes", [(37, 4, 3, 72, 40), seldom((1, 3, 8, 64, 32)), seldom((150, 3, 2, 136, 264))], ids=str
)
def test_all_six_gradients(way, sizes):
    got = check(way, arguments_of(way, *sizes))
    assert way.name == "reference" or len(way.ran) == (6 if way.name == "hopper" else 4)
    assert not any(got[name][-1].any() for name in TRAINED if name not in ("x", "topk_weights"))


@needs_gpu
@pytest.mark.parametrize(
    "sizes, dtype",
    [
        ((1000, 16, 4, 1032, 328), BF16),
        ((4096, 128, 8, 512, 256), BF16),
        ((6000, 4, 2, 520, 392), torch.float16),
        ((40000, 3, 1, 64, 64), BF16),
    ],
    ids=str,
)
def test_large_layers_repeat_their_bits(kernels, monkeypatch, sizes, dtype):
    Mixture.on(kernels, monkeypatch)
    arguments, state = arguments_of(kernels, *sizes, dtype), kernels.generator.get_state()
    first = check(kernels, arguments)
    kernels.generator.set_state(state)
    torch.testing.assert_close(check(kernels, arguments), first, rtol=0, atol=0)


def test_float32_in_sizes_that_nothing_divides(portable):
    check(portable, arguments_of(portable, 90, 3, 3, 19, 11, F32))


def test_alternating_gate_rows_with_clamps(portable):
    def activation(gate, up):
        gate = gate.clamp(max=1.0)
        return (up.clamp(-1.0, 1.0) + 1) * gate * torch.sigmoid(1.702 * gate)

    def fused(activation, interleaved, **tensors):
        return run(Tensors(**tensors), Options(activation, interleaved=interleaved))

    arguments = arguments_of(portable, 9, 3, 2, 24, 40, F32)
    check(portable, arguments | {"activation": activation, "interleaved": True}, None, fused)


def test_no_gate_and_no_bias(portable):
    arguments = arguments_of(portable, 9, 3, 2, 24, 40, F32, gated=False, biased=False)
    check(portable, arguments | {"activation": F.gelu, "gated": False})


@pytest.mark.parametrize(
    "on_input, smooths", [(True, True), seldom(True, False), seldom(False, True)]
)
def test_factors_on_the_inputs(portable, on_input, smooths):
    arguments = arguments_of(portable, 9, 3, 2, 24, 16, F32) | {"weight_on_input": on_input}
    if smooths:
        arguments |= {
            "input_smooth": portable.normal(3, 24),
            "hidden_smooth": portable.normal(3, 16),
        }
    check(portable, arguments, TRAINED)


def test_the_ranks_of_an_expert_map_add_up_to_the_whole(portable):
    whole, upstream = arguments_of(portable, 9, 4, 2, 24, 16, F32), portable.normal(9, 24)
    expected, parts = gradients(by_expert, in_float64(whole), upstream), []
    stacks = [name for name in TRAINED if name not in ("x", "topk_weights")]
    for rank, table in enumerate(([0, 1, -1, -1], [-1, -1, 0, 1])):
        own = {name: whole[name].chunk(2)[rank] for name in stacks}
        own["expert_map"] = torch.tensor(table, device=portable.device)
        with in_poison():
            parts.append(gradients(tw.fused_moe, whole | own, upstream))
    join = {name: torch.cat if name in stacks else sum for name in expected}
    got = {name: join[name]([part[name] for part in parts]) for name in expected}
    assert_all_near(got, expected, BOUNDS[F32])


def test_a_token_with_no_expert_may_hold_nan(portable):
    arguments = arguments_of(portable, 5, 3, 2, 24, 16, F32)
    arguments["topk_ids"][0] = -1
    arguments["x"][0] = arguments["topk_weights"][0] = torch.nan
    got = check(portable, arguments)
    assert not got["x"][0].any() and not got["topk_weights"][0].any()


@pytest.mark.parametrize("name", TRAINED)
@on_reference
def test_each_may_train_alone(portable, name):
    check(portable, arguments_of(portable, 9, 3, 2, 24, 16, F32), [name])


def with_codes(way, arguments, kind, permuted=False):
    for name in ("gate_up", "down"):
        weight = tw.prepack(tw.quantize(arguments[name], kind[0], block=kind[1]))
        if permuted:
            perm = torch.randperm(weight.shape[2], generator=way.generator).to(way.device)
            weight = tw.Quantized.of(weight.parts._replace(perm=perm), weight.dtype)
        arguments[name] = weight
    return arguments


@pytest.mark.parametrize(
    "kind, permuted",
    [
        (("int4", (1, 32)), True),
        seldom(("mxfp4", (1, 32)), False),
        seldom(("nvfp4", (1, 16)), False),
        seldom(("fp8", (128, 128)), False),
    ],
    ids=str,
)
def test_quantized_experts_are_never_decoded_into_memory(way, monkeypatch, kind, permuted):
    arguments = with_codes(way, arguments_of(way, 9, 3, 2, 64, 32), kind, permuted)
    upstream = way.normal(9, 64)
    if way.name != "reference":
        monkeypatch.delattr(tw.Quantized, "dequantize")
    got = gradients(tw.fused_moe, arguments, upstream)
    assert way.ran[:2] == [way.name] * 2
    assert_all_near(got, gradients(by_expert, in_float64(arguments), upstream, [*got][1:]), 2**-7)


@pytest.mark.parametrize(
    "kind, options",
    [
        (("int8", (1, -1)), {"input_dtype": "int8", "hidden_scale": 0.08}),
        seldom(("fp8", (128, 128)), {"input_dtype": "fp8"}),
        seldom(("int8", (1, -1)), {"input_dtype": "int8", "weight_on_input": True}),
    ],
    ids=str,
)
def test_gradients_pass_straight_through_quantized_inputs(way, kind, options):
    arguments = with_codes(way, arguments_of(way, 9, 3, 2, 128, 128), kind) | options
    upstream = way.normal(9, 128)
    got = gradients(tw.fused_moe, arguments, upstream)
    assert way.ran[:2] == [way.name] * 2
    expected = gradients(by_expert, in_float64(arguments), upstream, [*got][1:])
    assert_all_near(got, expected, 2**-4)  # Each input is off by up to that much.
    inferred = tw.fused_moe(**arguments)
    assert (got["y"] - inferred).norm() < (got["y"] - expected["y"]).norm()


@on_reference
def test_a_quantized_input_trains_the_experts(portable):
    arguments = arguments_of(portable, 9, 3, 2, 32, 16, F32)
    check(portable, arguments | {"x": coded(portable, (9, 32), ("int8", (1, -1))).float()})


@examples(2)
def test_any_layouts(portable, rng):
    draws = Draws(rng, portable)
    sizes = (draws.size(20, 4), 3, draws.size(3), draws.size(40, 8), draws.size(40, 8))
    arguments = arguments_of(portable, *sizes, F32)
    check(portable, {name: draws.placed(t) for name, t in arguments.items()})


def test_no_tokens_give_zeros(portable):
    arguments = arguments_of(portable, 0, 3, 2, 8, 8)
    with in_poison():
        got = gradients(tw.fused_moe, arguments, portable.normal(0, 8))
    assert all(got[name].shape == arguments[name].shape and not got[name].any() for name in TRAINED)


def test_only_the_pre_activations_and_the_order_are_kept_beside_the_arguments(portable):
    arguments, kept = arguments_of(portable, 9, 3, 2, 24, 16), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        gradients(tw.fused_moe, arguments, portable.normal(9, 24))
    given = {t.data_ptr() for t in arguments.values()}
    sizes = [t.untyped_storage().nbytes() for t in kept if t.data_ptr() not in given]
    assert sizes == [9 * 2 * 32 * 2, *[9 * 2 * 4] * 4, 3 * 4]


def routed_layer(x, logits, **experts):
    weights, ids = tw.route(logits, 2)
    return tw.fused_moe(x, topk_weights=weights, topk_ids=ids, **experts)


def routed_arguments(way, tokens, dtype=BF16):
    arguments = arguments_of(way, tokens, 3, 2, 64, 32, dtype)
    del arguments["topk_weights"], arguments["topk_ids"]
    return arguments | {"logits": way.normal(tokens, 3)}, way.normal(tokens, 64)


@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_compiled_layer_gives_the_eager_bits(reference_only, weights):
    """On the GPU's kernels, if there is one."""
    backend = Backend("any", "cuda" if GPU else "cpu")
    torch.compiler.reset()
    layer = partial(routed_layer, activation=lambda gate, up: gate.clamp(max=0.7) * up)
    compiler = "inductor" if GPU else "aot_eager"
    compiled = torch.compile(layer, backend=compiler, fullgraph=True, dynamic=True)
    for tokens in (5, 7):
        arguments, upstream = routed_arguments(backend, tokens)
        arguments = with_codes(backend, arguments, (weights, (1, 32))) if weights else arguments
        got, expected = (gradients(one, arguments, upstream) for one in (compiled, layer))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@on_reference
def test_checkpointing_changes_no_gradient(portable, reentrant):
    arguments, upstream = routed_arguments(portable, 9)
    expected = gradients(routed_layer, arguments, upstream)
    leaves = [t.requires_grad_() for t in arguments.values()]

    def layer(*tensors):
        return routed_layer(**dict(zip(arguments, tensors, strict=True)))

    checkpoint(layer, *leaves, use_reentrant=reentrant).backward(upstream)
    assert all(torch.equal(t.grad, expected[name]) for name, t in arguments.items())


def test_autocast(way):
    def layer(**arguments):
        with torch.autocast(way.device, BF16):
            y = tw.fused_moe(**arguments)
        assert y.dtype == BF16
        return y.float()

    arguments = arguments_of(way, 9, 3, 2, 24, 16)
    widened = {name: arguments[name].float() for name in TRAINED}
    check(way, arguments | widened, None, layer, BOUNDS[BF16])


@needs_gpu
def test_one_graph_trains_with_every_routing(kernels, monkeypatch):
    Mixture.on(kernels, monkeypatch)
    (arguments, upstream), graph = routed_arguments(kernels, 300), torch.cuda.CUDAGraph()
    gradients(routed_layer, arguments, upstream)
    with torch.cuda.graph(graph):
        got = gradients(routed_layer, arguments, upstream)
    for skew in (0, 100):
        arguments["logits"].copy_(kernels.normal(300, 3) + skew * kernels.normal(3))
        graph.replay()
        expected = gradients(routed_layer, arguments, upstream)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@on_reference
def test_refusals(portable):
    arguments = arguments_of(portable, 5, 3, 2, 8, 8)
    x = arguments["x"].requires_grad_()
    with pytest.raises(ValueError, match="create_graph is True, and fused_moe has no second"):
        torch.autograd.grad(tw.fused_moe(**arguments).sum(), x, create_graph=True)
    with pytest.raises(ValueError, match="hidden_smooth requires grad, and smoothing has no"):
        tw.fused_moe(**arguments, hidden_smooth=torch.ones(3, 8, requires_grad=True))
    with pytest.raises(ValueError, match=r"down_bias is \[3, 4\]: want \[3, 8\]"):
        tw.fused_moe(**arguments | {"down_bias": torch.ones(3, 4)})


FUNCTIONS = {
    "sums": lambda g, u: (g + u) * (g - u) / (u.abs() + 1) - g,
    "powers": lambda g, u: (g.abs() + 0.5) ** u + g.relu() ** 1.5 + g.relu().sqrt() - g.floor(),
    "choices": lambda g, u: g.maximum(u) + g.minimum(2 * u) + torch.where(g <= u, -g, u * (g == 1)),
    "logs": lambda g, u: (g * g + 1).log() + u.abs().log1p() + (u * u + 1).rsqrt() + g.expm1(),
    "waves": lambda g, u: g.sin() * u.cos() + g.erf() * u.tanh() + u.sigmoid() + g.exp() * (g < u),
    "units": lambda g, u: F.silu(g) + F.gelu(u) + F.gelu(g, approximate="tanh"),
    "large": lambda g, u: F.mish(g * 100) / 100 + F.elu(u * 100) / 100,
    "rounded": lambda g, u: g.half().type_as(g) + 2 * g.bfloat16().type_as(g),
}


def test_those_functions_use_every_operation():
    traced = (trace("f", f, (False, False))[0] for f in FUNCTIONS.values())
    assert {name for one in traced for name, _ in one.steps} == {*OPERATIONS, "number"}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_derivatives_are_those_of_pytorch(portable, name):
    """The one expert takes the two columns of a token as its gate and its up."""
    x = portable.normal(64, 2, dtype=F32)
    x[0] = 0.5  # a tie
    arguments = {"x": x, "topk_ids": x.new_zeros(64, 1).int(), "topk_weights": x.new_ones(64, 1)}
    arguments |= {"gate_up": torch.eye(2).to(x)[None], "down": x.new_ones(1, 2, 1)}
    arguments["activation"], upstream = FUNCTIONS[name], x.new_ones(64, 2)
    got = gradients(tw.fused_moe, arguments, upstream, ["x"])["x"]
    expected = gradients(by_expert, in_float64(arguments), upstream, ["x"])["x"]
    torch.testing.assert_close(got.double(), expected, rtol=2e-5, atol=2e-5)


def test_a_clamp_passes_the_gradient_at_its_limit():
    expression, numbers = trace("f", lambda x: x.clamp(-7, 7), (False,))
    _, (slope,), constants = derived(expression)
    found = slope.evaluate([torch.tensor([-8.0, -7, 0, 7, 8])], numbers + constants)
    assert found.tolist() == [0, 1, 1, 1, 0]
