"""The peers of `tw.linear`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.cli.peers.entry import Call, Peer
from tilewright.formats.quantized import Quantized

ROWS, GROUPS, BLOCKS = (1, -1), (1, 128), (128, 128)


class Problem(NamedTuple):
    x: Tensor
    weights: Sequence[Tensor]
    codes: Any  # `x` as a `Quantized`, if our product quantizes it
    layers: Sequence[Any]  # the weights as ours has them
    finish: Callable[[Tensor], Tensor] | None  # the pointwise work after the product


Builder = Callable[[Problem, ModuleType], Call]


def _cublas(p: Problem, _: ModuleType) -> Call:
    return lambda i: F.linear(p.x, p.weights[i])


def _scaled_mm(p: Problem, _: ModuleType) -> Call:
    a, scale = p.codes.qdata, p.codes.scale
    if p.layers[0].block == BLOCKS:
        scale = scale.T.contiguous().T
    weights = [(layer.qdata.T, layer.scale.T) for layer in p.layers]
    return lambda i: torch._scaled_mm(a, weights[i][0], scale, weights[i][1], out_dtype=p.x.dtype)


def _deep_gemm(p: Problem, deep_gemm: ModuleType) -> Call:
    # With the scales in any other layout, each call would copy them.
    a = p.codes.qdata, deep_gemm.get_mn_major_tma_aligned_tensor(p.codes.scale)
    weights = [(layer.qdata, layer.scale) for layer in p.layers]
    out = p.x.new_empty(len(p.x), len(p.weights[0]))

    def call(i: int) -> Tensor:
        deep_gemm.fp8_gemm_nt(a, weights[i], out)
        return out

    return call


def _humming(p: Problem, humming: ModuleType) -> Call:
    """It quantizes the weights itself, with zero points if ours have them."""
    scheme = {"dtype": "int4", "group_size": 128, "has_zero_point": p.layers[0].zero is not None}

    def packed(weight: Tensor) -> Any:
        n, k = weight.shape
        layer = humming.HummingLayer(n, k, dict(scheme), torch_dtype=weight.dtype).to(weight.device)
        layer.load_from_unquantized(weight)
        layer.transform()
        return layer

    layers = [packed(weight) for weight in p.weights]
    return lambda i: layers[i](p.x)


def _finished(build: Builder, p: Problem, module: ModuleType) -> Call:
    """The peer's product, and then any pointwise work as one kernel from Inductor."""
    product = build(p, module)
    if p.finish is None:
        return product
    torch.compiler.reset()  # After a few shapes, it would stop compiling the same function.
    finish = torch.compile(p.finish, dynamic=False, fullgraph=True)
    return lambda i: finish(product(i))


def peers_for(p: Problem) -> Iterator[Peer]:
    def peer(name: str, build: Builder, *modules: str) -> Peer:
        return Peer(name, modules, partial(_finished, build, p))

    if p.finish is not None:
        yield peer("inductor", _cublas, "torch")
    if not isinstance(weight := p.layers[0], Quantized) or p.x.dtype == torch.float32:
        return
    formats = weight.format, None if p.codes is None else p.codes.format
    if formats == ("fp8", "fp8") and weight.block in (ROWS, BLOCKS):
        yield peer("scaled_mm", _scaled_mm, "torch")
    if formats == ("fp8", "fp8") and weight.block == BLOCKS and p.x.dtype == torch.bfloat16:
        yield peer("deep_gemm", _deep_gemm, "deep_gemm", "vllm.third_party.deep_gemm")
    if formats == ("int4", None) and weight.block == GROUPS:
        yield peer("humming", _humming, "humming.layer")
