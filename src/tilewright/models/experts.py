"""transformers' expert layers on `fused_moe`, as one of its experts implementations."""

import copy
import weakref
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from tilewright.formats.quantized import VALUE_DTYPES, Quantized
from tilewright.models import gates
from tilewright.models.calibration import forget_inputs
from tilewright.ops.moe.api import Options, Tensors, run
from tilewright.planning.matrix import MAX_EXPERTS

NAME = "tilewright"

_live = weakref.WeakSet[Any]()  # the layers that were fused, in any model


class Fused(NamedTuple):
    """Marks a patched layer. Unpickling one imports this file, and so registers `NAME`."""

    activation: str | None  # if it has a name
    stock: str | None  # the implementation that the layer had


def weight_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def _has_hook(module: torch.nn.Module) -> bool:
    marks = ("config", "has_gate", "has_bias", "is_transposed", "is_concatenated")
    wrapped = hasattr(type(module).forward, "__wrapped__")
    return wrapped and all(hasattr(module, mark) for mark in marks)


def _obstacle(layer: Any) -> str | None:
    own = dict(layer.named_parameters(recurse=False))
    weights: list[Any] = [own.get(name) for name in weight_names(layer)]
    if getattr(layer, "has_post_expert_norm", False):
        return "a norm follows each expert"
    if not all(
        type(w) in (torch.nn.Parameter, Quantized) and w.dtype in VALUE_DTYPES and w.dim() == 3
        for w in weights
    ):
        return "its weights are sharded, or in a dtype or format that the kernels lack"
    if not all(w.numel() and len(w) <= MAX_EXPERTS for w in weights):
        return f"it is empty, or has more than {MAX_EXPERTS} experts"
    try:
        gates.name_of(layer)
    except (AttributeError, TypeError, ValueError):  # It did something that stand-ins cannot.
        return "its activation is not pointwise"
    return None


def fusable_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {name: m for name, m in model.named_modules() if _has_hook(m) and not _obstacle(m)}


def unfusable_layers(model: torch.nn.Module) -> dict[str, str]:
    """Each with the reason."""
    return {
        name: why for name, m in model.named_modules() if _has_hook(m) and (why := _obstacle(m))
    }


def _lay_along_k(layer: Any) -> None:
    """Only the strides change, and each parameter stays the same object."""
    for name in weight_names(layer) if layer.is_transposed else ():
        if not isinstance(weight := getattr(layer, name), Quantized):
            weight.data = weight.data.mT.contiguous().mT


def _stock_implementation(layer: Any) -> str | None:
    name = layer.config._experts_implementation
    return name if name != NAME else layer.fused.stock if hasattr(layer, "fused") else None


def _set_apart(layer: Any, implementation: str | None) -> None:
    """Gives it a config of its own, and remembers the one that it shared."""
    vars(layer).setdefault("shared_config", layer.config)
    layer.config = copy.copy(layer.config)
    layer.config._experts_implementation_internal = implementation


def fuse(model: torch.nn.Module, layers: Collection[Any]) -> None:
    """The implementation is a setting of the config, so a layer that must differ gets its own."""
    for layer in layers:
        _lay_along_k(layer)
        layer.fused = Fused(gates.name_of(layer), _stock_implementation(layer))
        _live.add(layer)
    modules: list[Any] = list(model.modules())
    for module in modules:
        if _has_hook(module) and module not in layers:
            _set_apart(module, module.config._experts_implementation)
    for module in modules:
        if isinstance(module, PreTrainedModel) and any(x.config is module.config for x in layers):
            module.set_experts_implementation(NAME)
    for layer in layers:
        if layer.config._experts_implementation != NAME:  # It came without its model.
            _set_apart(layer, NAME)


def _restack(model: torch.nn.Module) -> None:
    """Experts that `load` left as linear layers, unless they still have adapters to merge."""
    modules: dict[str, Any] = dict(model.named_modules())
    for path, module in modules.items():
        stock = vars(module).get("replaced")
        if not path or not isinstance(stock, torch.nn.Module) or not _has_hook(stock):
            continue
        if any(type(layer) is not torch.nn.Linear for each in module.each for layer in each):
            continue
        for name, part in zip(weight_names(stock), (slice(-1), slice(-1, None)), strict=True):
            whole = torch.stack([torch.cat([x.weight for x in e[part]]) for e in module.each])
            trains = module.each[0][-1].weight.requires_grad
            setattr(stock, name, torch.nn.Parameter(whole.detach(), trains))
        model.set_submodule(path, stock.train(module.training))


def unfuse(model: torch.nn.Module) -> None:
    """Undoes `fuse`, once the weights are plain."""
    _restack(model)
    modules: list[Any] = list(model.modules())
    stock = {module: _stock_implementation(module) for module in modules if _has_hook(module)}
    for layer in stock:
        layer.config = vars(layer).pop("shared_config", layer.config)
        forget_inputs(layer)
        if vars(layer).pop("fused", None) and layer.is_transposed:
            for weight in (getattr(layer, name) for name in weight_names(layer)):
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.contiguous()
    models: list[Any] = [m for m in modules if isinstance(m, PreTrainedModel)]
    for owner in [m for m in models if m.config._experts_implementation == NAME]:
        if names := [stock[layer] for layer in stock if layer.config is owner.config]:
            for other in [x for x in _live if x.config is owner.config and hasattr(x, "fused")]:
                _set_apart(other, NAME)  # Its model shares the config, and stays patched.
            owner.set_experts_implementation(names[0])
    for layer, name in stock.items():
        if layer.config._experts_implementation == NAME:  # The rest of its model stays patched.
            _set_apart(layer, name)


def _folded(codes: Tensor, steps: Sequence[Any], transposed: bool) -> Tensor:
    for step in steps:
        codes = step(codes)
    return codes.mT if transposed else codes


def _remakers(layer: Any) -> tuple[Any, ...]:
    """peft adds its adapters to a decoded copy of quantized experts, which backward makes anew."""
    found = (getattr(layer.parametrizations, name, None) for name in weight_names(layer))
    return tuple(
        partial(_folded, steps.original, [*steps], layer.is_transposed)
        if steps and isinstance(getattr(steps, "original", None), Quantized)
        else None
        for steps in found
    )


def forward(
    layer: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    summed: bool = True,
) -> Tensor:
    """`summed` is as in `Options`."""
    if not hasattr(layer, "fused"):  # Its model only shares a config with a patched one.
        return type(layer).forward.__wrapped__(layer, hidden_states, top_k_index, top_k_weights)
    names = weight_names(layer)
    first, second = (getattr(layer, name) for name in names)
    weights = (first.mT, second.mT) if layer.is_transposed else (first, second)
    biases = [getattr(layer, f"{name}_bias") for name in names if layer.has_bias]
    tensors = Tensors(hidden_states, *weights, top_k_weights, top_k_index, *biases)
    # Inputs are rounded for both or for none.
    own = vars(layer) if type(first) is type(second) is Quantized else {}
    options = Options(
        layer.fused.activation or gates.function_of(layer),
        layer.has_gate,
        own.get("input_dtype"),
        own.get("input_scale"),
        own.get("hidden_scale"),
        interleaved=layer.has_gate and not layer.is_concatenated,
        summed=summed,
        remakers=_remakers(layer) if "parametrizations" in layer._modules else (None, None),
    )
    return run(tensors, options).to(hidden_states.dtype)


ExpertsInterface.register(NAME, forward)
