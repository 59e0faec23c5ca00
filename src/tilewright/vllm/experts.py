"""Layers of experts, and their router. vLLM runs them within an op of its own, untraced."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.utils import replace_parameter

from tilewright.core.op import plan
from tilewright.formats.quantized import Quantized
from tilewright.ops.moe import api as experts
from tilewright.ops.quantize.api import prepack
from tilewright.ops.route.api import MAX_EXPERTS, route
from tilewright.vllm import stacks
from tilewright.vllm.warmup import rehearsed
from tilewright.vllm.weights import Stored, Verdict, store

# Other subclasses of vLLM's have kernels of their own, or add to what a layer does.
RUNNERS = ("MoERunner", "TransformersMoERunner")
LAYERS = ("RoutedExperts", "TransformersRoutedExperts", "GptOssRoutedExperts")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")
INPUT_SCALES = ("w13_input_scale", "w2_input_scale")


def _swiglu_of_gpt_oss(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


def _options(layer: Any) -> experts.Options:
    name, early = layer.activation.value, layer.apply_router_weight_on_input
    numbers = (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
    if name == "swigluoai" and all(
        x in (None, y) for x, y in zip(numbers, (7, 1.702, 1), strict=True)
    ):
        return experts.Options(_swiglu_of_gpt_oss, weight_on_input=early, interleaved=True)
    if name.removesuffix("_no_mul") not in ACTIVATIONS or numbers != (None,) * 3:
        raise ValueError(f"its activation is {name}{'' if numbers == (None,) * 3 else ', clamped'}")
    return experts.Options(
        name.removesuffix("_no_mul"), layer.activation.is_gated, weight_on_input=early
    )


def _check_fast(weights: list[Tensor], top_k: int, options: experts.Options) -> None:
    """Raises a `ValueError` unless both products have Hopper kernels."""
    x = torch.empty(256, weights[1].shape[1], dtype=weights[1].dtype, device=weights[1].device)
    routing = (x.new_empty(256, top_k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    how = {"gated": options.gated, "input_dtype": options.input_dtype, "target": "h100"}
    found = plan(experts.fused_moe, x, *weights, *routing, **how)  # type: ignore[arg-type]
    if found.pipeline != "hopper" or "is portable" in found.note:
        raise ValueError("the Hopper kernels do not take its sizes, dtype or blocks")


@rehearsed(by_token=3)
def _run(x: Tensor, weights: Tensor, ids: Tensor, *rest: Any) -> Tensor:
    gate_up, down, gate_up_bias, down_bias, expert_map, options = rest
    tensors = (x, gate_up, down, weights, ids, gate_up_bias, down_bias, None, None, expert_map)
    return experts.run(experts.Tensors(*tensors), options)


@rehearsed(by_token=2)
def _route(
    logits: Tensor, padding: Tensor | None, top_k: int, scoring: str, renormalize: bool
) -> Any:
    return route(logits, top_k, scoring=scoring, renormalize=renormalize, padding=padding)


class Router(FusedTopKRouter):
    def _compute_routing(self, hidden_states: Tensor, logits: Tensor, *_: Any, **__: Any) -> Any:
        padding = get_moe_padding_mask(len(logits))
        return _route(logits, padding, self.top_k, self.scoring_func, self.renormalize)


class Method:
    """Goes in front of vLLM's method, and leaves to it a layer that we cannot run."""

    tilewright_options: experts.Options | None = None  # set once the layer is ours
    tilewright_stored: list[Stored] | None = None  # unless its weights are plain

    def _take(self, layer: Any, read: Callable[[], list[stacks.Stack]]) -> bool:
        try:
            found, options = read(), _options(layer)
            weights = [prepack(weight) for _, weight in found]
            kind = str(weights[0].dtype).removeprefix("torch.")
            kind = weights[0].format if isinstance(weights[0], Quantized) else kind
            options = options._replace(input_dtype="fp8" if kind == "fp8" else None)
            _check_fast(weights, layer.top_k, options)
        except (ValueError, TypeError) as obstacle:
            layer.tilewright = Verdict(type(self).__name__, str(obstacle))
            return False
        if isinstance(weights[0], Quantized):
            pairs: Any = zip(found, weights, strict=True)
            self.tilewright_stored = [store(layer, names, weight) for (names, _), weight in pairs]
        for name in INPUT_SCALES:
            if (scales := getattr(layer, name, None)) is not None:
                replace_parameter(layer, name, scales.max())
        stacks.drop_absent_biases(self, layer)
        self.tilewright_options, layer.tilewright = options, Verdict(kind)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        read = stacks.READERS.get(type(self).__name__)
        if not (read and self._take(layer, lambda: read(self, layer))):
            super().process_weights_after_loading(layer)  # type: ignore[misc]

    def _setup_kernel(self, layer: Any, *tensors: Any, **others: Any) -> None:
        """Where vLLM hands on the weights that it has itself quantized to fp8."""
        online = type(self).__name__ in stacks.ONLINE
        if not (online and self._take(layer, lambda: stacks.fp8(self, layer, *tensors[:4]))):
            super()._setup_kernel(layer, *tensors, **others)  # type: ignore[misc]

    def _unless_ours(self, name: str) -> bool:
        return self.tilewright_options is None and getattr(super(), name)

    is_monolithic = property(lambda self: self._unless_ours("is_monolithic"))
    skip_forward_padding = property(lambda self: self._unless_ours("skip_forward_padding"))
    has_unpadded_output = property(lambda self: self._unless_ours("has_unpadded_output"))

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        if self.tilewright_options is None:
            return super().get_fused_moe_quant_config(layer)  # type: ignore[misc]

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *rest: Any,
        **named: Any,
    ) -> Tensor:
        if (options := self.tilewright_options) is None:
            return super().apply(layer, x, topk_weights, topk_ids, *rest, **named)  # type: ignore[misc]
        if self.tilewright_stored:
            weights: Any = [stored.weight(layer, x.dtype) for stored in self.tilewright_stored]
        else:
            weights = (layer.w13_weight, layer.w2_weight)
        if options.input_dtype:
            first, second = (getattr(layer, name, None) for name in INPUT_SCALES)
            options = options._replace(input_scale=first, hidden_scale=second)
        biases = (getattr(layer, name, None) for name in stacks.BIASES)
        return _run(x, topk_weights, topk_ids, *weights, *biases, layer.expert_map, options)


@cache
def _in_front_of(stock: Any) -> type:
    """It keeps the name, by which vLLM's loaders tell methods apart."""
    return type(stock)(stock.__name__, (Method, stock), {})


def _obstacle(runner: Any, config: VllmConfig) -> str:
    layer, parallel = runner.routed_experts, runner.moe_config.moe_parallel_config
    if type(runner).__name__ not in RUNNERS or type(layer).__name__ not in LAYERS:
        return "the model has kernels of its own"
    if type(layer.quant_method).__name__ not in (*stacks.READERS, *stacks.ONLINE):
        return "no kernel for it"
    if max(parallel.dp_size, parallel.pcp_size, parallel.sp_size) > 1 or parallel.enable_eplb:
        return "tokens or experts move between ranks"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts lie among them"
    return "LoRA is enabled" if config.lora_config else ""


def adopt(runner: Any, config: VllmConfig) -> None:
    """For a layer that has yet to load."""
    layer, router = runner.routed_experts, runner.router
    method = layer.quant_method
    if obstacle := _obstacle(runner, config):
        layer.tilewright = Verdict(type(method).__name__, obstacle)
    elif not isinstance(method, Method):
        ours: Method = object.__new__(_in_front_of(method.__class__))
        vars(ours).update(vars(method))
        layer.quant_method = ours
        if type(router) is FusedTopKRouter and router.global_num_experts <= MAX_EXPERTS:
            router.__class__ = Router
