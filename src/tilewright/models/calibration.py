"""The static scales that a checkpoint was calibrated with, for layers' inputs and the KV cache."""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS, decode, encode

CACHE_ARGUMENTS = ("cache", "past_key_values", "layer_past")
# All that says how a layer's inputs are quantized.
INPUT_FIELDS = ("input_dtype", "input_scale", "hidden_scale", "expert_scales", "shifted_inputs")


class Inputs(NamedTuple):
    """How a product's input is quantized. Without a `scale`, each call finds its own."""

    format: str | None = None
    scale: float | None = None
    zero: int = 0


def _round_shifted(layer: Any, args: tuple[Tensor]) -> Tensor:
    (x,), (_, scale, zero) = args, layer.shifted_inputs
    return torch.fake_quantize_per_tensor_affine(x.float(), scale, zero, -128, 127).to(x.dtype)


def set_inputs(layer: Any, inputs: Inputs) -> None:
    """Of a linear layer. The kernels' static scales have no zero point, so a hook rounds by one."""
    layer.input_dtype = None if inputs.zero else inputs.format
    if inputs.zero:
        layer.shifted_inputs = inputs
        layer.rounding_hook = layer.register_forward_pre_hook(_round_shifted)
    elif inputs.scale is not None:
        layer.input_scale = inputs.scale


def inputs_of(layer: Any) -> Inputs:
    own = vars(layer)
    return own.get("shifted_inputs") or Inputs(own.get("input_dtype"), own.get("input_scale"))


def set_expert_scales(layer: Any, name: str, scales: list[list[float]]) -> None:
    """`scales` are by expert and projection. One product has one, so it takes the greatest."""
    vars(layer).setdefault("expert_scales", {})[name] = scales
    setattr(
        layer, "hidden_scale" if name.startswith("down") else "input_scale", max(map(max, scales))
    )


def forget_inputs(layer: Any) -> None:
    for field in INPUT_FIELDS:
        vars(layer).pop(field, None)
    _remove_hook(layer)


def _remove_hook(module: Any) -> None:
    if hook := vars(module).pop("rounding_hook", None):
        hook.remove()


class CacheScales(NamedTuple):
    """Each has one element, or one for each KV head. They stay float32 in any model."""

    format: str
    k: Tensor
    v: Tensor

    def rounded(self, t: Tensor, scale: Tensor) -> Tensor:
        """`t` is `[batch, heads, tokens, D]`. Gradients go straight through."""
        format, scale, plain = FORMATS[self.format], scale.to(t.device)[:, None, None], t.detach()
        values = (decode(encode(plain.float() / scale, format), format) * scale).to(t.dtype)
        return values + (t - plain) if t.requires_grad else values


class RoundingCache:
    """Stands for a cache of any kind, or for none, and rounds what is put into it."""

    def __init__(self, cache: Any, scales: CacheScales) -> None:
        self.cache, self.scales = cache, scales

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        k, v = self.scales.rounded(k, self.scales.k), self.scales.rounded(v, self.scales.v)
        return (k, v) if self.cache is None else self.cache.update(k, v, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["cache"], name)


def _wrap_cache(argument: str, attention: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = next((name for name in CACHE_ARGUMENTS if name in kwargs), argument)
    return args, kwargs | {name: RoundingCache(kwargs.get(name), attention.cache_scales)}


def set_cache_scales(attention: Any, scales: CacheScales) -> None:
    taken = inspect.signature(attention.forward).parameters
    if (argument := next((name for name in CACHE_ARGUMENTS if name in taken), None)) is None:
        raise ValueError(f"they are on a {type(attention).__name__}: want a layer with a cache")
    attention.cache_scales, hook = scales, partial(_wrap_cache, argument)
    attention.rounding_hook = attention.register_forward_pre_hook(hook, with_kwargs=True)


def forget_cache_scales(module: Any) -> None:
    if vars(module).pop("cache_scales", None):
        _remove_hook(module)
