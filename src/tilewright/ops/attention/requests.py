"""Sorts a call's arguments into tensors and options, and checks the options."""

from math import isfinite
from numbers import Real
from operator import index
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.ops.layouts import Key, key_of
from tilewright.planning.attention.problem import Options, Tensors

APPEND_NAMES = Tensors(
    *("q", "k", "v", "k_cache", "v_cache", "rotary_cos", "rotary_sin", "cache_seqlens"),
    *("block_table", "cache_batch_idx", "cu_seqlens", "k_scale", "v_scale", "slot_mapping"),
    *("positions", "cache_leftpad", "alibi_slopes", "sinks"),
)
ATTENTION_NAMES = APPEND_NAMES._replace(starts="cu_seqlens_q")


class Request(NamedTuple):
    tensors: Tensors
    options: Options
    length: int | None  # `cache_seqlens`, if it is one number


def names_of(options: Options) -> Tensors:
    """What the caller calls each tensor."""
    return ATTENTION_NAMES if options.attends else APPEND_NAMES


def _integer(argument: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, (Tensor, bool)) or not hasattr(value, "__index__"):
        raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
    if least is not None and value < least:
        raise ValueError(f"{argument} is {value}: want {least} or more")
    return index(value)


def _number(argument: str, value: Any, least: float | None = None) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not isfinite(value) or (least is not None and value < least):
        wanted = "" if least is None else f", {least:g} or more"
        raise ValueError(f"{argument} is {value}: want a finite number{wanted}")
    return float(value)


def _scale(argument: str, value: Any) -> tuple[Tensor | None, float]:
    if value is None or isinstance(value, Tensor):
        return value, 1.0
    return None, _number(argument, value, 1e-18)


def _lengths(value: Any) -> tuple[Tensor | None, int | None]:
    if value is None or isinstance(value, Tensor):
        return value, None
    if not hasattr(value, "__index__"):
        raise TypeError(f"cache_seqlens must be a tensor or an int, got {type(value).__name__}")
    return None, index(value)


def _window(sides: Any) -> tuple[int, int]:
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size must be two ints (left, right), got {sides!r}")
    return _integer("window_size[0]", sides[0], -1), _integer("window_size[1]", sides[1], -1)


def _request(given: dict[str, Any], names: Tensors, *options: Any) -> Request:
    lengths, length = _lengths(given["cache_seqlens"])
    k_scales, k_scale = _scale("k_scale", given["k_scale"])
    v_scales, v_scale = _scale("v_scale", given["v_scale"])
    given.update(cache_seqlens=lengths, k_scale=k_scales, v_scale=v_scales)
    flags = (names is ATTENTION_NAMES, bool(given["causal"]), bool(given["rotary_interleaved"]))
    return Request(
        Tensors._make(map(given.get, names)), Options(*flags, k_scale, v_scale, *options), length
    )


def append_request(**given: Any) -> Request:
    return _request(given, APPEND_NAMES)


def attention_request(**given: Any) -> Request:
    scale, longest = given["softmax_scale"], given["max_seqlen_q"]
    return _request(
        given,
        ATTENTION_NAMES,
        None if scale is None else _number("softmax_scale", scale),
        _window(given["window_size"]),
        _number("softcap", given["softcap"], 0),
        _integer("num_splits", given["num_splits"], 0),
        bool(given["return_softmax_lse"]),
        None if longest is None else _integer("max_seqlen_q", longest, 0),
    )


def keys_of(request: Request) -> tuple[Key | None, ...]:
    keys: list[Key | None] = []
    tracking = torch.is_grad_enabled()
    for name, tensor in zip(names_of(request.options), request.tensors, strict=True):
        if tensor is None:
            keys.append(None)
            continue
        if type(tensor) is Quantized:
            raise TypeError(f"{name} must be a plain tensor, got Quantized")
        keys.append(key_of(name, tensor))
        if tracking and tensor.requires_grad:
            wanted = "torch.no_grad(), or a detached tensor"
            raise ValueError(
                f"{name} requires grad, and this operation has no gradient: want {wanted}"
            )
    return tuple(keys)
