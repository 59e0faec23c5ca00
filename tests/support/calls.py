"""One call of each operation, with every tensor that it takes, for tests that hold for them all."""

from contextlib import contextmanager
from unittest import mock

import torch
from codes import coded, values_of

import tilewright as tw
from tilewright.ops.gemm.launch.launcher import Launcher
from tilewright.runtime.triton.program import Program

F32 = torch.float32


@contextmanager
def launching(backend, expected=True):
    """Proves that a kernel ran, or on the reference's backend, that none did."""
    with (
        mock.patch.object(Program, "launch", autospec=True, side_effect=Program.launch) as one,
        mock.patch.object(
            Launcher, "__call__", autospec=True, side_effect=Launcher.__call__
        ) as two,
    ):
        yield
    assert (one.called or two.called) == (expected and backend.name != "reference")


def indices(backend, *values):
    return torch.tensor(values, dtype=torch.int32, device=backend.device)


def gemm(backend):
    shapes = {"a": (3, 5, 300), "b": (3, 300, 6), "bias": (6,), "aux": (3, 5, 6), "out": (3, 5, 6)}
    return (
        lambda aux, **rest: tw.gemm(aux=(aux,), **rest),
        {name: backend.integers(*shape) for name, shape in shapes.items()}
        | {"epilogue": torch.add, "accumulate": True, "schedule": tw.SplitK(2)},
    )


def quantized_gemm(backend):
    a = coded(backend, (3, 5, 96), ("int8", (1, 32), torch.int8))
    return tw.gemm, {
        "a": a,
        "b": coded(backend, (3, 96, 6), ("int4", (24, 2), F32)),
        "out_dtype": F32,
    }


def linear(backend):
    x, weight = backend.integers(5, 96, dtype=F32), coded(backend, (16, 96), ("mxfp4", (1, 32)))
    return tw.linear, {"x": x, "weight": weight, "bias": backend.integers(16), "gate": "relu"}


def linear_of_8_bits(backend):
    x, weight = backend.normal(5, 96, dtype=F32), coded(backend, (6, 96), ("int8", (1, -1)))
    return tw.linear, {"x": x, "weight": weight, "input_dtype": "int8", "input_scale": 0.0301}


def quantize(backend):
    t = backend.normal(3, 5, 24)
    return tw.quantize, {"t": t, "format": "int4", "block": (2, 8), "symmetric": False}


def static_quantize(backend):
    t, scale = backend.normal(3, 5, 24), backend.normal(3, 5, 3, dtype=F32).abs() + 0.1
    return tw.quantize, {"t": t, "format": "mxfp4", "block": (1, 8), "scale": scale}


def prepack(backend):
    return tw.prepack, {"weight": coded(backend, (3, 5, 96), ("int4", (1, 32), torch.uint8))}


def route(backend):
    logits, bias = backend.normal(5, 12), backend.normal(12, std=0.1)
    return tw.route, {"logits": logits, "top_k": 3, "bias": bias, "groups": 4, "top_groups": 2}


def fused_moe(backend):
    shapes = {"x": (4, 32), "gate_up": (3, 32, 32), "down": (3, 32, 16), "topk_weights": (4, 3)}
    shapes |= {"gate_up_bias": (3, 32), "down_bias": (3, 32), "out": (4, 32)}
    shapes |= {"input_smooth": (3, 32), "hidden_smooth": (3, 16)}
    given = {name: backend.integers(*shape).sign() for name, shape in shapes.items()}
    ids = indices(backend, [0, 1, 2], [3, 2, -1], [1, 4, 0], [2, 0, 3])
    given |= {"topk_ids": ids, "expert_map": indices(backend, 1, -1, 0, 2)}
    return tw.fused_moe, given | {"activation": "relu"}


def quantized_moe(backend):
    _, given = fused_moe(backend)
    for name in ("gate_up", "down"):
        given[name] = coded(backend, given[name].shape, ("int8", (1, -1)))
    scales = {"input_scale": torch.full((1,), 0.25, device=backend.device), "hidden_scale": 2.0}
    return tw.fused_moe, given | scales | {"input_dtype": "int8", "weight_on_input": True}


def grouped_linear(backend):
    shapes = {"x": (6, 32), "weight": (3, 16, 32), "bias": (3, 16), "aux": (6, 8), "out": (6, 8)}
    return (
        lambda aux, **rest: tw.grouped_linear(aux=(aux,), **rest),
        {name: backend.integers(*shape) for name, shape in shapes.items()}
        | {"offsets": indices(backend, 2, 2, 5), "gate": "relu", "epilogue": torch.add},
    )


def _cached(backend, *tokens):
    shapes = {"k_cache": (9, 4, 3, 16), "v_cache": (9, 4, 3, 16), "q": (*tokens, 6, 16)}
    shapes |= {"k": (*tokens, 3, 16), "v": (*tokens, 3, 16)}
    shapes |= {"rotary_cos": (12, 4), "rotary_sin": (12, 4)}
    return {name: backend.integers(*shape, dtype=F32) / 4 for name, shape in shapes.items()}


def append_kv(backend):
    slots, positions = indices(backend, 35, -1, 2, 17), indices(backend, 11, 0, 3, 4)
    given = _cached(backend, 4) | {"slot_mapping": slots, "positions": positions}
    given |= {name: given[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    return tw.append_kv, given | {"k_scale": backend.normal(3).abs() + 1, "v_scale": 0.1297}


def decode(backend):
    table = indices(backend, [0, 3, 6], [7, 4, 1], [2, 5, 8])
    given = _cached(backend, 3, 3) | {"block_table": table, "return_softmax_lse": True}
    given |= {
        "cache_seqlens": indices(backend, 1, 5, 9),
        "cache_leftpad": indices(backend, 0, 2, 1),
    }
    given |= {"alibi_slopes": backend.normal(3, 6, std=0.1), "sinks": backend.normal(6)}
    return tw.attention_with_kvcache, given | {"causal": True, "rotary_interleaved": False}


def prompt(backend):
    given = _cached(backend, 6) | {"cu_seqlens_q": indices(backend, 0, 3, 4, 6), "num_splits": 1}
    given |= {"cache_seqlens": indices(backend, 1, 2, 2)}
    given |= {name: given[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    given |= {"k_scale": 0.1297, "v_scale": backend.normal(3).abs() + 1}
    given["mask"] = backend.normal(3, 3, 3) > -0.5
    return tw.attention_with_kvcache, given | {"cache_batch_idx": indices(backend, 4, 0, 8)}


def attention(backend):
    shapes = {"q": (4, 2, 16), "k": (7, 1, 16), "v": (7, 1, 8), "sinks": (2,)}
    given = {name: backend.integers(*shape, dtype=F32) / 4 for name, shape in shapes.items()}
    given |= {"cu_seqlens_q": indices(backend, 0, 1, 4), "cu_seqlens_k": indices(backend, 0, 5, 7)}
    return tw.attention, given | {"causal": True, "return_softmax_lse": True}


def merge_attention(backend):
    outs, lses = backend.normal(3, 3, 5, 4, 8, dtype=F32), backend.normal(3, 3, 4, 5, dtype=F32)
    return tw.merge_attention, {"outs": outs, "lses": lses}


CALLS = [
    *(gemm, quantized_gemm, linear, linear_of_8_bits, quantize, static_quantize, prepack),
    *(route, fused_moe, quantized_moe, append_kv, decode, prompt, attention, merge_attention),
    grouped_linear,
]


def changed(given, change):
    """With `change` applied to each tensor, and to each part of a `Quantized`."""

    def one(t):
        if isinstance(t, tw.Quantized):
            return tw.Quantized.of(t.parts.each(change), t.dtype, t.transposed)
        return change(t) if torch.is_tensor(t) else t

    return {name: one(t) for name, t in given.items()}


def outcome(backend, op, given):
    """The results, and then the caches."""
    with launching(backend, op is not tw.prepack):
        results = op(**given)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *(t for name, t in given.items() if name.endswith("_cache"))]


def assert_same(got, expected):
    """But for the order of float32 sums, which a layout may change."""
    assert [t.dtype for t in got] == [t.dtype for t in expected]
    for one, other in zip(got, expected, strict=True):
        torch.testing.assert_close(values_of(one), values_of(other), rtol=1e-5, atol=1e-5)
