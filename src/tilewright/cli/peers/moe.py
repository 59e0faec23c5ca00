"""The peers of `tw.fused_moe`. Each sorts the tokens by expert in every call, as ours does."""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.cli.peers.entry import Call, Peer
from tilewright.formats.quantized import Quantized


class Problem(NamedTuple):
    x: Tensor
    experts: Sequence[tuple[Any, Any]]  # copies of `gate_up` and `down`, which calls take in turn
    input_dtype: str | None
    logits: Sequence[Tensor]  # for each call
    routings: Sequence[tuple[Tensor, Tensor]]  # the weights and ids that those give
    from_logits: bool  # whether our time includes the routing


def _vllm(p: Problem, moe: ModuleType) -> Call:
    def bound(gate_up: Tensor, down: Tensor) -> Any:
        if not (isinstance(gate_up, Quantized) and isinstance(down, Quantized)):
            return partial(moe.fused_experts, p.x, gate_up, down)
        config = moe.config.fp8_w8a8_moe_quant_config(
            gate_up.scale, down.scale, block_shape=list(down.block)
        )
        return partial(moe.fused_experts, p.x, gate_up.qdata, down.qdata, quant_config=config)

    layers = [bound(*copy) for copy in p.experts]
    return lambda i: layers[i % len(layers)](*p.routings[i])


def _triton_kernels(p: Problem, package: ModuleType) -> Call:
    """Written for the release that came with Triton 3.5, which is also the one in vLLM."""
    sys.modules.setdefault("triton_kernels", package)  # vLLM's copy imports itself by this name.
    ogs, routing, swiglu = (
        import_module(f"triton_kernels.{name}") for name in ("matmul_ogs", "routing", "swiglu")
    )
    # Its SwiGLU is `silu(even) * (odd + 1)` of a product's columns, so a bias takes the 1 away.
    specs = ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit"))
    activation = ogs.FusedActivation(specs, (1.0, None), 2)
    layers = [
        (torch.stack(gate_up.chunk(2, 1), 2).view_as(gate_up).mT, down.mT)
        for gate_up, down in p.experts
    ]
    experts, _, inner = p.experts[0][1].shape
    bias = torch.tensor([0.0, -1.0], device=p.x.device).repeat(experts, inner)

    def call(i: int) -> Tensor:
        (first, second), ids = layers[i % len(layers)], p.routings[i][1]
        chosen = None if p.from_logits else ids
        tiles, gather, scatter = routing.routing(p.logits[i], ids.shape[1], expt_indx=chosen)
        hidden = ogs.matmul_ogs(p.x, first, bias, tiles, gather, fused_activation=activation)
        return ogs.matmul_ogs(hidden, second, None, tiles, None, scatter, gammas=tiles.gate_scal)

    return call


def peers_for(p: Problem) -> Iterator[Peer]:
    down = p.experts[0][1]
    plain = not isinstance(down, Quantized)
    if plain or (down.format, p.input_dtype, down.block) == ("fp8", "fp8", (128, 128)):
        yield Peer("vllm", ("vllm.model_executor.layers.fused_moe",), partial(_vllm, p))
    if plain:
        modules = ("triton_kernels", "vllm.third_party.triton_kernels")
        yield Peer("triton_kernels", modules, partial(_triton_kernels, p))
