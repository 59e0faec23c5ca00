"""The gradients of `tw.attention`, beside those that autograd takes of it in float64."""

import math
import random

import pytest
import torch
from attention_gradients import CAUSAL, Case, Scene, assert_same_bits
from conftest import GPU, KERNELS, needs_gpu, seldom
from kvcache import BF16, F16, F32
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright.ops.attention.backward.plan import tilings

DEVICE = "cuda" if GPU else "cpu"
only_kernels = pytest.mark.parametrize("portable", KERNELS[:1], indirect=True)
EVERYTHING = ("sinks", "alibi", "lse")
SMALL = Case(20, 20, extras=("sinks", "lse"), dtype=BF16, batch=2)
PACKED = Case([40, 0, 5, 3], [70, 9, 2, 0], extras=EVERYTHING)
CASES = {
    "causal": Case(70, 70, batch=2),
    "more keys": Case(33, 97, {"softmax_scale": -0.3}, (1, 1), (24, 8), extras=("lse",)),
    "more queries": Case(75, 9, CAUSAL | {"softcap": 1.5}, (3, 1), extras=("lse",)),
    "window": Case(130, 160, {"window_size": (70, 5)}, (1, 1), extras=EVERYTHING),
    "narrow window": Case(40, 100, CAUSAL | {"window_size": (3, 0)}, (2, 2), dtype=F16),
    "packed": PACKED,
    "packed groups": Case([9, 66], [9, 66], CAUSAL, (6, 2), dtype=F16),
    "192 by 128": Case(130, 130, CAUSAL, (1, 1), (192, 128), BF16),
    "one query": Case(1, 40, CAUSAL, (4, 2), dtype=BF16, extras=("sinks",)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_gradients_agree_with_float64(portable, name):
    scene = Scene(portable, CASES[name])
    scene.check(scene.gradients())


def test_wide_heads_take_a_launch_for_each_sum(portable):
    scene = Scene(portable, Case([35, 3], [35, 3], CAUSAL, (2, 1), (256, 250), BF16))
    scene.check(scene.gradients(launches=3))


@only_kernels
@pytest.mark.parametrize("splits", [1, 2, 6])
def test_programs_may_share_a_kv_head(portable, monkeypatch, splits):
    monkeypatch.setattr(tilings, "splits_of", lambda *_: splits)
    scene = Scene(portable, Case(5, 5, CAUSAL, (12, 2), dtype=BF16, extras=("alibi",)))
    scene.check(scene.gradients())


def drawn(seed):
    rng = random.Random(seed)
    counts = [[rng.choice((0, 1, 31, 32, 65, 100)) for _ in range(3)] for _ in "qk"]
    queries, keys = counts if rng.random() < 0.5 else (one[0] + 1 for one in counts)
    window = tuple(rng.choice((-1, -1, 0, 7, 32, 64)) for _ in "lr")
    options = {"causal": rng.random() < 0.5, "window_size": window, "softcap": rng.choice((0, 2))}
    heads, sizes = rng.choice([(1, 1), (4, 2), (7, 1)]), rng.choice([(8, 40), (80, 80), (64, 64)])
    extras = tuple(rng.sample(EVERYTHING, rng.randrange(4)))
    return Case(queries, keys, options, heads, sizes, rng.choice((F32, F32, BF16)), extras, 2)


@pytest.mark.parametrize("seed", [seldom(seed) for seed in range(40)])
def test_any_call(portable, seed):
    scene = Scene(portable, drawn(seed))
    scene.check(scene.gradients(launches=2 * all(t.numel() for t in scene.leaves)))


@needs_gpu
@only_kernels
@pytest.mark.parametrize(
    "case",
    [
        Case(1000, 1000, CAUSAL, (32, 8), (128, 128), BF16, batch=3),
        Case(2048, 2048, {"window_size": (127, 0)}, (16, 2), (64, 64), BF16, ("sinks",)),
        Case([700, 1, 1300], [900, 64, 1300], CAUSAL, (14, 2), (128, 128), F16, ("lse",)),
        Case(600, 1111, {"softcap": 5.0}, (4, 4), (192, 128), BF16, ("alibi",), 2),
    ],
    ids=["llama", "gpt-oss", "packed", "latent"],
)
def test_long_sequences_agree_and_repeat_their_bits(portable, case):
    scene = Scene(portable, case)
    scene.check(first := scene.gradients())
    for _ in range(5):
        assert_same_bits(scene.gradients(), first)


@pytest.mark.parametrize("queries, keys", [(0, 5), (5, 0)])
def test_no_queries_or_no_keys_give_zeros(portable, queries, keys):
    scene = Scene(portable, Case(queries, keys, extras=("sinks", "lse")))
    scene.check(scene.gradients(launches=0))


def test_any_strides_give_the_gradients_of_compact_copies(portable):
    scene = Scene(portable, Case(9, 9, batch=2))
    arena = torch.full((9, 2, 3, 19), math.nan, device=portable.device)
    q, k, v = scene.leaves
    scene.leaves = [
        arena[:, :, 1:, 1:17].transpose(0, 1).copy_(q),
        k.transpose(1, 3).contiguous().transpose(1, 3),
        v[:1].expand(2, -1, -1, -1),
    ]
    scene.dout = scene.dout[:1, :1, :1, :1].expand(scene.dout.shape)
    scene.check(scene.gradients())


@only_kernels
def test_a_token_times_its_stride_may_pass_32_bits(portable, room_on):
    scene, room = Scene(portable, Case(5, 5, dtype=BF16)), room_on(portable.device, BF16)
    scene.leaves = [
        room.as_strided(t.shape, (0, 2**30, 16, 1), 64 * i).copy_(t)
        for i, t in enumerate(scene.leaves)
    ]
    scene.check(scene.gradients())


def test_what_no_query_sees_reaches_no_gradient(portable):
    """Keys before every window, and the gradient of an LSE that is minus infinity."""
    scene = Scene(portable, Case([3, 4], [9, 2], {"window_size": (2, 0)}, extras=("lse",)))
    expected = scene.gradients()
    scene.leaves[1][2:6] = scene.leaves[2][2:6] = scene.dlse[:, 5:7] = math.nan
    assert_same_bits(scene.gradients(), expected)


@only_kernels
@pytest.mark.parametrize("name, starts", [("q", [2, 99, 5]), ("k", [-1, 4, 2**40])])
def test_bad_starts_spoil_every_gradient(portable, name, starts):
    scene = Scene(portable, Case([3, 4], [9, 2], extras=("sinks",)))
    scene.options[f"cu_seqlens_{name}"] = torch.tensor(starts, device=portable.device)
    assert all(grad.isnan().all() for grad in scene.gradients())


def test_one_tensor_may_train_alone_through_the_lse_alone(portable):
    scene = Scene(portable, Case(9, 9, extras=("sinks", "lse")))
    scene.dout.zero_()
    for place, wanted in list(enumerate(scene.expected()))[1::2]:
        leaves = [t.detach().requires_grad_(i == place) for i, t in enumerate(scene.leaves)]
        scene.attend(*leaves)[1].backward(scene.dlse)
        torch.testing.assert_close(leaves[place].grad.double(), wanted, rtol=1e-5, atol=1e-5)


def test_autocast_and_checkpointing_change_no_bit(portable):
    scene = Scene(portable, SMALL._replace(queries=5, keys=5, batch=1, dtype=F32))
    expected = scene.gradients()
    with torch.autocast(portable.device, BF16):
        assert_same_bits(scene.gradients(), expected)
    for reentrant in (False, True):
        leaves = [t.detach().requires_grad_() for t in scene.leaves]
        results = checkpoint(scene.attend, *leaves, use_reentrant=reentrant)
        torch.autograd.backward(results, (scene.dout, scene.dlse))
        assert_same_bits([t.grad for t in leaves], expected)


@pytest.mark.parametrize("extras", [("sinks", "lse"), ()], ids=["lse", "result"])
@pytest.mark.one_in(2)
def test_one_graph_gives_the_eager_gradients_at_every_size(portable, extras):
    def attend(q, k, v, sinks=None):
        options = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": len(q)}
        results = tw.attention(
            q, k, v, sinks=sinks, return_softmax_lse=True, causal=True, **options
        )
        return results[: 1 + bool(extras)]

    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if portable.device == "cuda" else "aot_eager")
    compiled = torch.compile(attend, backend=backend, fullgraph=True, dynamic=True)
    frames = set()
    for counts in ([3, 4], [2, 7]):
        scene = Scene(portable, Case(counts, counts, extras=extras))
        starts = scene.options["cu_seqlens_q"]
        scene.check(got := scene.gradients(compiled))
        assert_same_bits(got[:3], scene.gradients(attend)[:3])
        frames.add(backend.frame_count)
    assert len(frames) == 1


def test_the_custom_ops_pass_opcheck(reference_only):
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "tilewright":
                seen.append((op, [t.detach() if torch.is_tensor(t) else t for t in args]))
            return op(*args, **(kwargs or {}))

    seen, q = [], torch.randn(2, 5, 2, 16, device=DEVICE, requires_grad=True)
    with Calls():
        tw.attention(q, q[:, :, :1], q[:, :, 1:, :8], window_size=(2, 1)).sum().backward()
    assert [op.__name__ for op, _ in seen] == ["attention.default", "attention_backward.default"]
    seen[0][1][0].requires_grad_()
    for op, args in seen:
        torch.library.opcheck(op, args)


def test_a_second_derivative_is_refused_by_name(portable):
    q = portable.normal(1, 3, 1, 16).requires_grad_()
    (first,) = torch.autograd.grad(tw.attention(q, q, q).sum(), q, create_graph=True)
    assert torch.equal(first, torch.autograd.grad(tw.attention(q, q, q).sum(), q)[0])
    with pytest.raises(ValueError, match=r"tw\.attention .* has no second derivative"):
        (first.sum() + q.sum()).backward()


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, "alibi_slopes requires grad"),
        ({"v": torch.ones(2, 5, 2, 264)}, "v has heads of size 264, and a tensor requires grad"),
        ({"v": torch.ones(2, 4, 2, 8)}, r"v is \[2, 4, 2, 8\]: want \[2, 5, 2, D of V\]"),
        ({"q": None}, "q must be a dense tensor"),
        ({"sinks": [0.0, 0.0]}, "sinks must be a dense tensor, got list"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.attention(**dict.fromkeys("qkv", torch.ones(2, 5, 2, 8, requires_grad=True)) | changes)
