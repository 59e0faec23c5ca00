"""Linear layers and the head. vLLM's own method still creates, loads and shards their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.kernels.linear.mixed_precision.MPLinearKernel import MPLinearKernel
from vllm.model_executor.kernels.linear.mxfp4.base import MxFp4LinearKernel
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from tilewright.core.op import plan
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.api import linear
from tilewright.ops.quantize.api import prepack
from tilewright.vllm import ops
from tilewright.vllm.weights import Names, Stored, Verdict, checked, from_words, store

# vLLM's methods and schemes that leave a layer's product to one kernel, with its attribute.
KERNELS = {
    "Fp8LinearMethod": "fp8_linear",
    "Fp8PerTensorOnlineLinearMethod": "fp8_linear",
    "Fp8PtpcOnlineLinearMethod": "fp8_linear",
    "Fp8PerBlockOnlineLinearMethod": "fp8_linear",
    "AutoGPTQLinearMethod": "kernel",
    "AutoAWQMarlinLinearMethod": "kernel",
    "CompressedTensorsW8A8Fp8": "fp8_linear",
    "CompressedTensorsW8A16Fp8": "linear_kernel",
    "CompressedTensorsWNA16": "kernel",
    "CompressedTensorsW4A4Mxfp4": "kernel",
}
PLAIN = ("", (1, -1), False, False)  # what `ops.linear` is told of a weight that is not quantized


def is_ours(layer: nn.Module) -> bool:
    verdict = getattr(layer, "tilewright", None)
    return verdict is not None and not verdict.obstacle


def _check_fast(weight: Tensor, fp8_input: bool = False) -> None:
    """Raises a `ValueError` unless the Hopper kernels read it in place. Others lose to vLLM's."""
    x = torch.empty(16, weight.shape[1], dtype=weight.dtype, device=weight.device)
    input_dtype = "fp8" if fp8_input else None
    found = plan(linear, x, weight, input_dtype=input_dtype, target="h100")
    if found.pipeline != "hopper" or found.note:
        raise ValueError(found.note or "its rows are not aligned to 16 bytes")


def _linear(x: Tensor, *arguments: Any) -> Tensor:
    run: Any = ops.LINEAR if torch.compiler.is_compiling() else ops.linear
    y = run(x.reshape(-1, x.shape[-1]), None, None, *arguments, None, x.dtype)
    return y.view(*x.shape[:-1], y.shape[1])


class _Plain:
    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _linear(x, layer.weight, None, None, bias, None, *PLAIN)


class PlainLinear(_Plain, UnquantizedLinearMethod):
    pass


class PlainHead(_Plain, UnquantizedEmbeddingMethod):
    pass


METHODS = {UnquantizedLinearMethod: PlainLinear, UnquantizedEmbeddingMethod: PlainHead}


def adopt_plain(layer: Any) -> None:
    """If it is a loaded layer with a plain weight."""
    if not (method := METHODS.get(type(getattr(layer, "quant_method", None)))):
        return
    kind = str(layer.weight.dtype).removeprefix("torch.")
    try:
        if isinstance(layer, GateLinear) and layer.out_dtype not in (None, layer.weight.dtype):
            raise ValueError("a router with logits in float32")
        if layer.weight.dim() != 2:
            raise ValueError("the model has reshaped its weight")
        _check_fast(layer.weight.detach())
    except (ValueError, TypeError) as obstacle:
        layer.tilewright = Verdict(kind, str(obstacle))
    else:
        layer.quant_method, layer.tilewright = method(), Verdict(kind)


class Kernel:
    """Stands in for the kernel that vLLM chose, and leaves to it a layer that we cannot run."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.fp8_input, self.static = stock, False, False
        self.stored: Stored | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stock"), name)

    def take(self, layer: Any) -> Stored:
        """Lays the weight out for us. If it raises, it has changed nothing."""
        raise NotImplementedError

    def leave(self, layer: Any) -> None:
        self.stock.process_weights_after_loading(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        try:
            self.stored = self.take(layer)
        except (ValueError, TypeError) as obstacle:
            layer.tilewright = Verdict(type(self.stock).__name__, str(obstacle))
            self.leave(layer)
        else:
            layer.tilewright = Verdict(self.stored.format)
            layer.requires_unquantized_input = True

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if (stored := self.stored) is None:
            return self.stock.apply_weights(layer, x, bias)
        static_scale = layer.input_scale.view(1, 1) if self.static else None
        how = (stored.format, stored.block, stored.shuffled, self.fp8_input)
        return _linear(x, *stored.tensors(layer), bias, static_scale, *how)


class Fp8Kernel(Kernel):
    """The weights stay as they are, so a model that reads them finds what it expects."""

    def take(self, layer: Any) -> Stored:
        config = self.stock.config
        inputs = self.stock.executed_activation_key(config.activation_quant_key)
        if getattr(layer, "input_scale_ub", None) is not None or getattr(layer, "is_bmm", False):
            raise ValueError("it is no plain product")
        if layer.weight.dtype != FORMATS["fp8"].storage:
            raise ValueError(f"its codes are {layer.weight.dtype}")
        inverse = getattr(layer, "weight_scale_inv", None) is not None
        names = Names("weight", "weight_scale_inv" if inverse else "weight_scale")
        block = config.weight_quant_key.scale.group_shape
        if min(block) > 1:
            stored = Stored(names, "fp8", (block[0], block[1]))
        else:
            rows = -1 if getattr(layer, names.scale).numel() == 1 else 1
            stored = Stored(names, "fp8", (rows, -1), transposed=True)
        _check_fast(checked(stored.weight(layer, config.input_dtype)), inputs is not None)
        self.fp8_input, self.static = inputs is not None, bool(inputs and inputs.scale.static)
        return stored


class IntegerKernel(Kernel):
    w_zp_name = None  # Or GPTQ's method would delete its unused zero points, and no reload work.

    def leave(self, layer: Any) -> None:
        if not self.stock.config.zero_points and hasattr(layer, "qzeros"):
            del layer.qzeros
        super().leave(layer)

    def take(self, layer: Any) -> Stored:
        stock, config = self.stock, self.stock.config
        kind, names = config.weight_type, Names(stock.w_q_name, stock.w_s_name, stock.w_zp_name)
        if not kind.is_integer() or kind.bias != (
            0 if config.zero_points else 1 << kind.size_bits - 1
        ):
            raise ValueError(f"its codes are {kind}")

        def by_output(name: Any) -> Tensor:
            parameter = getattr(layer, name)
            return parameter.data if parameter.output_dim == 0 else parameter.data.mT

        zero = by_output(names.zero) if config.zero_points else None
        parts = (by_output(names.data), by_output(names.scale), zero)
        weight = prepack(from_words(*parts, kind.size_bits, config.act_type))
        if weight.shape != config.partition_weight_shape[::-1]:
            raise ValueError("its rows are not whole words")
        _check_fast(weight)
        return store(layer, names, weight)


class Mxfp4Kernel(Kernel):
    def take(self, layer: Any) -> Stored:
        stored = Stored(Names("weight", "weight_scale"), "mxfp4", (1, 32))
        _check_fast(weight := prepack(checked(stored.weight(layer, layer.params_dtype))))
        return store(layer, stored.names, weight)


def adopt_quantized(layer: Any) -> None:
    """If it is a layer of a kind that we know, which has yet to load."""
    holder = layer.quant_method
    if type(holder).__name__ == "CompressedTensorsLinearMethod":
        holder = layer.scheme
    name = KERNELS.get(type(holder).__name__, "")
    stock = getattr(holder, name, None)
    if stock is None or isinstance(stock, Kernel):
        return
    kind: type[Kernel] = Fp8Kernel
    if isinstance(stock, (MPLinearKernel, MxFp4LinearKernel)):
        kind = IntegerKernel if isinstance(stock, MPLinearKernel) else Mxfp4Kernel
    setattr(holder, name, kind(stock))
