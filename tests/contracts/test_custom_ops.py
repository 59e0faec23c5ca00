"""The operations under `torch.compile`, and as PyTorch's `opcheck` wants them."""

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU, assert_rounded, exact
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright as tw

DEVICE = "cuda" if GPU else "cpu"
FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.randn(shape, generator=generator) / 2).to(DEVICE, dtype)


def counting(*shape, below):
    return (torch.arange(torch.Size(shape).numel(), device=DEVICE) * 7 % below).view(shape).int()


def coded(format, *shape, block=(1, 32), **options):
    return tw.prepack(tw.quantize(normal(*shape), format, block=block, **options))


def permuted():
    weight, perm = coded("int4", 48, 64), counting(64, below=64)
    return tw.Quantized(weight.qdata, weight.scale, block=(1, 32), format="int4", perm=perm)


def invariant_linear(x, weight):
    with tw.batch_invariant():
        return tw.linear(x, weight)


def autocast_linear(x, weight):
    with torch.autocast(DEVICE, torch.float16):
        return tw.linear(x, weight)


def experts(x, logits, gate_up, down, out=None, **options):
    routed = tw.route(logits, 2, scoring="sigmoid", scale=1.5)
    return tw.fused_moe(x, gate_up, down, *routed, out=out, **options)


def routed(m):
    return normal(m, 64), normal(m, 4)


def cached(m, dtype=torch.bfloat16):
    """q, the caches, k and v, the rotary tables, and lengths."""
    caches = (normal(m, 12, 2, 16 + i).to(dtype)[..., :16].clone() for i in (0, 1))
    new = (normal(m, 1, 2, 16), normal(m, 1, 2, 32)[..., 16:])
    tables = (normal(12, 8).cos(), normal(12, 8).sin())
    return normal(m, 1, 4, 16), *caches, *new, *tables, counting(m, below=11)


def append(q, k_cache, v_cache, k, v, cos, sin, lengths):
    return tw.append_kv(k_cache, v_cache, k, v, lengths, q=q, rotary_cos=cos, rotary_sin=sin)


def attend_packed(q, starts):
    options = {"cu_seqlens_q": starts, "max_seqlen_q": len(q), "return_softmax_lse": True}
    return tw.attention_with_kvcache(q, None, None, q, q[..., :8], causal=True, **options)


def attend_in_parts(q, k, q_starts, k_starts):
    options = {"cu_seqlens_q": q_starts, "cu_seqlens_k": k_starts, "return_softmax_lse": True}
    parts = [tw.attention(q, x, x, max_seqlen_k=len(x), **options) for x in (k, -k)]
    return tw.merge_attention([part[0] for part in parts], [part[1] for part in parts])


def latent_drafts(q, cache, k, lengths, mask):
    given = (q, cache, cache[..., :256], k, k[..., :256])
    return tw.attention_with_kvcache(*given, cache_seqlens=lengths, mask=mask)


def quantize_and_multiply(x, weight):
    codes = tw.quantize(x, "int8", block=(1, -1), symmetric=False)
    return tw.linear(codes, tw.prepack(tw.quantize(weight, "int4", block=(1, 32)))), codes.scale


# Each is a function, and its arguments for m rows.
CASES = {
    "linear": (tw.linear, lambda m: (normal(2, m, 64), normal(48, 64), normal(48))),
    "gemm": (
        lambda a, b: tw.gemm(a, b, out_dtype=torch.float32, schedule=tw.SplitK(2)),
        lambda m: (normal(m, 64), normal(3, 64, 48)),
    ),
    "int8": (tw.gemm, lambda m: (counting(m, 64, below=9).char(), counting(64, 8, below=5).char())),
    "functions": (
        lambda x, w, b, r: tw.linear(
            x, w, b, gate=lambda g, u: F.silu(g) * u, epilogue=lambda h, r: 0.5 * h + r, aux=(r,)
        ),
        lambda m: (normal(m, 64), normal(48, 64), normal(48), normal(m, 24)),
    ),
    "accumulate": (
        lambda x, w, out: tw.linear(x, w, epilogue="gelu", out=out[:, :48], accumulate=True),
        lambda m: (normal(m, 64), normal(48, 64), normal(m, 56)),
    ),
    "int4": (tw.linear, lambda m: (normal(m, 64), coded("int4", 48, 64, symmetric=False))),
    "F.linear": (
        lambda x, w: F.linear(x, w),
        lambda m: (normal(2, m, 64), coded("mxfp4", 48, 64)),
    ),
    "perm": (tw.linear, lambda m: (normal(m, 64), permuted())),
    "input_dtype": (
        lambda x, w: tw.linear(x, w, input_dtype="fp8", input_scale=0.01, epilogue="silu"),
        lambda m: (normal(m, 64), coded("fp8", 48, 64, block=(1, -1))),
    ),
    "invariant": (invariant_linear, lambda m: (normal(m, 64), normal(48, 64))),
    "autocast": (autocast_linear, lambda m: (normal(m, 64).float(), normal(48, 64).float())),
    "quantize": (quantize_and_multiply, lambda m: (normal(m, 64), normal(48, 64))),
    "static scale": (
        lambda x, scale: tw.quantize(x, "fp8", block=(-1, -1), scale=scale),
        lambda m: (normal(m, 64), normal(1, 1).abs().float()),
    ),
    "experts": (
        lambda *given: experts(*given, activation=lambda g, u: g.clamp(max=0.7) * u),
        lambda m: (*routed(m), normal(4, 64, 64), normal(4, 64, 32), normal(m, 64)),
    ),
    "quantized experts": (
        lambda *given: experts(*given, input_dtype="int8", hidden_scale=0.1),
        lambda m: (*routed(m), coded("int4", 4, 64, 64), coded("int8", 4, 64, 32)),
    ),
    "grouped": (
        lambda x, w, b, ends: tw.grouped_linear(x, w, ends, b, gate="silu"),
        lambda m: (normal(m, 64), normal(3, 48, 64), normal(3, 48), counting(3, below=5)),
    ),
    "append": (append, cached),
    "append alone": (
        lambda _, *given: tw.append_kv(*given[:4], given[-1], k_scale=0.5),
        lambda m: cached(m, FP8),
    ),
    "decode": (
        lambda *given: tw.attention_with_kvcache(*given, softmax_scale=0.3, window_size=(5, 0)),
        cached,
    ),
    "read only": (
        lambda q, k, v: tw.attention_with_kvcache(q, k, v, cache_seqlens=len(q)),
        lambda m: cached(m)[:3],
    ),
    "packed": (
        attend_packed,
        lambda m: (normal(m, 2, 16), torch.tensor([0, 2, m], device=DEVICE).int()),
    ),
    "in parts": (
        attend_in_parts,
        lambda m: (
            *(normal(m, 2, 16), normal(m + 9, 1, 16)),
            *torch.tensor([[0, 2, m], [0, 8, m + 9]], device=DEVICE),
        ),
    ),
    "latent drafts": (
        latent_drafts,
        lambda m: (
            *(normal(m, 2, 4, 320), normal(m, 12, 1, 320), normal(m, 2, 1, 320)),
            *(counting(m, below=10), normal(m, 2, 2) > 0),
        ),
    ),
}
DIFFERENTIABLE = ("linear", "gemm", "functions", "int4", "perm", "input_dtype", "autocast")


@pytest.fixture(autouse=True)
def afresh(request):
    torch.compiler.reset()
    if not GPU and "portable" not in request.fixturenames:
        request.getfixturevalue("reference_only")


def assert_same(got, expected):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, tw.Quantized):
            ours, theirs = ours.dequantize(), theirs.dequantize()
        if ours is not None:
            assert ours.dtype == theirs.dtype and torch.equal(ours.float(), theirs.float())


def trainable(arguments):
    return [t if isinstance(t, tw.Quantized) else t.requires_grad_() for t in arguments]


class Calls(TorchDispatchMode):
    """Our ops that are called, each with a copy of its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "tilewright" and op is not torch.ops.tilewright.prepack.default:
            self.seen.append((op, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(3)
def test_one_graph_serves_every_size(name):
    function, arguments = CASES[name]
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    counts = set()
    for m in (5, 7, 11):
        ours, theirs = arguments(m), arguments(m)
        assert_same((compiled(*ours), ours), (function(*theirs), theirs))
        counts.add(backend.frame_count)
    assert len(counts) == 1


@pytest.mark.parametrize("name", CASES)
def test_opcheck(name):
    function, arguments = CASES[name]
    given = arguments(5)
    with Calls() as calls:
        function(*given)
    assert calls.seen or name == "F.linear"
    for op, args in calls.seen:
        tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if name != "append alone":  # That test cannot compare fp8 tensors.
            tests.append("test_schema")
        if name in DIFFERENTIABLE and op is torch.ops.tilewright.gemm.default:
            args[0].requires_grad_()
        torch.library.opcheck(op, args, test_utils=tests)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_compiled_gradients_are_the_eager_ones(name):
    function, arguments = CASES[name]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    ours, theirs = trainable(arguments(5)), trainable(arguments(5))
    for y in (compiled(*ours), function(*theirs)):
        y.backward(normal(*y.shape, dtype=y.dtype))
    assert ours[0].grad.any()
    assert_same([t.grad for t in ours], [t.grad for t in theirs])


@pytest.mark.skipif(not GPU, reason="on a CPU, Inductor needs a C++ compiler and a minute")
def test_inductor_takes_them_all_under_inference_mode():
    def run(everything):
        return [CASES[name][0](*given) for name, given in everything.items()]

    with torch.inference_mode():
        ours, theirs = ({name: case[1](5) for name, case in CASES.items()} for _ in range(2))
        assert_same((torch.compile(run, fullgraph=True)(ours), ours), (run(theirs), theirs))


def test_a_compiled_call_runs_the_kernel(portable):
    def block(x, weight, r):
        return portable_linear(x * 2, weight, epilogue=lambda h, r: h + r, aux=(r,))

    def portable_linear(*args, **options):
        return tw.linear(*args, pipeline="portable", **options)

    x, weight, r = portable.integers(9, 40), portable.integers(24, 40), portable.integers(9, 24)
    y = torch.compile(block, backend="aot_eager", fullgraph=True)(x, weight, r)
    assert portable.ran == [portable.name]
    assert_rounded(y, exact(x * 2, weight) + r)


def test_a_number_in_an_epilogue_may_change():
    def scaled(x, weight, by):
        return tw.linear(x, weight, epilogue=lambda h: h * by)

    compiled = torch.compile(scaled, backend="aot_eager", fullgraph=True)
    for by in (2.0, 0.5, 4.0):
        given = (normal(5, 64), normal(48, 64), by)
        assert_same(compiled(*given), scaled(*given))


def test_the_cache_of_graphs_tells_quantized_tensors_apart():
    def keys():
        plain = tw.quantize(normal(64, 64), "int4", block=(1, 32))
        others = [coded("mxfp4", 64, 64), coded("int4", 64, 64, symmetric=False), permuted()]
        tensors = [plain, plain.T, plain[:32], plain.half(), tw.prepack(plain), *others]
        return [t._stable_hash_for_caching() for t in tensors]

    assert keys() == keys() and len(set(keys())) == 8


def test_a_graph_follows_the_batch_invariance_around_it():
    graphs = []
    compiled = torch.compile(
        tw.linear, backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True
    )
    compiled(normal(5, 64), normal(48, 64))
    with tw.batch_invariant():
        compiled(normal(5, 64), normal(48, 64))
    assert ["[True, False]" in code for code in graphs] == [False, True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.linear(x, x[:, :8]), r"want \[..., K\] and \[N, K\]"),
        (lambda x: tw.linear(x, x, x[0, :3]), "bias is"),
        (lambda x: tw.linear(x, x, epilogue=lambda h: h.softmax(1)), "softmax"),
        (lambda x: tw.route(x, 65), "top_k is 65"),
        (lambda x: tw.attention_with_kvcache(x[None, None], None, None), "want keys"),
    ],
)
def test_a_compiled_call_says_why_it_cannot_run(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        torch.compile(call, backend="aot_eager")(normal(5, 64))
