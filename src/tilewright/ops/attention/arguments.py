"""Sorts a call's arguments into tensors and options, and checks the options."""

from math import inf
from numbers import Real
from operator import index
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.attention.plan.problem import Options, Tensors

INTS = (int, torch.SymInt)  # `index` would make `torch.compile` specialize on their values
APPEND_NAMES = Tensors(
    *("q", "k", "v", "k_cache", "v_cache", "rotary_cos", "rotary_sin", "cache_seqlens"),
    *("block_table", "cache_batch_idx", "cu_seqlens", "k_scale", "v_scale", "slot_mapping"),
    *("positions", "cache_leftpad", "alibi_slopes", "sinks", "mask", "cu_seqlens_k"),
)
ATTENTION_NAMES = APPEND_NAMES._replace(starts="cu_seqlens_q")


def names_of(options: Options) -> Tensors:
    """What the caller calls each tensor."""
    return ATTENTION_NAMES if options.attends else APPEND_NAMES


def _integer(argument: str, value: Any, least: int | None = None) -> int:
    if type(value) not in INTS:
        if isinstance(value, (Tensor, bool)) or not hasattr(value, "__index__"):
            raise TypeError(f"{argument} must be an int, got {type(value).__name__}")
        value = index(value)
    if least is not None and value < least:
        raise ValueError(f"{argument} is {value}: want {least} or more")
    return value


def _number(argument: str, value: Any, least: float | None = None) -> float:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{argument} must be a number, got {type(value).__name__}")
    if not -inf < float(value) < inf or (least is not None and value < least):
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
    if type(value) in INTS:
        return None, value
    if not hasattr(value, "__index__"):
        raise TypeError(f"cache_seqlens must be a tensor or an int, got {type(value).__name__}")
    return None, index(value)


def _plain(value: Any) -> Any:
    """What a tensor or an array holds."""
    return value.tolist() if hasattr(value, "tolist") else value


def _side(argument: str, side: Any) -> int:
    if type(side) is int and side >= -1:
        return side
    return -1 if side is None else _integer(argument, _plain(side), -1)


def _window(sides: Any) -> tuple[int, int]:
    sides = sides if type(sides) is tuple else _plain(sides)
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        raise TypeError(f"window_size must be two ints (left, right), got {sides!r}")
    return _side("window_size[0]", sides[0]), _side("window_size[1]", sides[1])


def longest_of(argument: str, value: Any) -> int | None:
    if isinstance(value, Tensor) and value.is_cpu:  # Reading any other would wait for its device.
        value = value.tolist()
    return None if value is None else _integer(argument, value, 0)


def attention_options(
    softmax_scale: Any, window: Any, softcap: Any, splits: Any, wants_lse: Any, longest: Any
) -> tuple[Any, ...]:
    """The first of the fields of `Options` that only attention has."""
    return (
        None if softmax_scale is None else _number("softmax_scale", softmax_scale),
        _window(window),
        0.0 if type(softcap) is float and softcap == 0 else _number("softcap", softcap, 0),
        0 if type(splits) is int and splits == 0 else index(_integer("num_splits", splits, 0)),
        bool(wants_lse),
        None if longest is None else longest_of("max_seqlen_q", longest),
    )


def sorted_out(
    t: Tensors, causal: Any, interleaved: Any, *attention: Any
) -> tuple[Tensors, Options, int | None]:
    """In `t`, lengths and scales may be numbers. The last result is a length that is one."""
    attends = len(attention) > 0
    if t.k_scale is t.v_scale is None and (t.lengths is None or type(t.lengths) is Tensor):
        return t, Options(attends, bool(causal), bool(interleaved), 1.0, 1.0, *attention), None
    lengths, length = _lengths(t.lengths)
    k_scales, k_scale = _scale("k_scale", t.k_scale)
    v_scales, v_scale = _scale("v_scale", t.v_scale)
    options = Options(attends, bool(causal), bool(interleaved), k_scale, v_scale, *attention)
    if lengths is not t.lengths or k_scales is not t.k_scale or v_scales is not t.v_scale:
        t = t._replace(lengths=lengths, k_scale=k_scales, v_scale=v_scales)
    return t, options, length
