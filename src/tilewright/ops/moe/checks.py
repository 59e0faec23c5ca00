"""The arguments of a mixture of experts, and the reasons to refuse them."""

from typing import Any, NamedTuple

import torch

from tilewright.core.layouts import Key, key_of
from tilewright.core.operands import QuantKey, check_dtype, keys_of
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.grouped.checks import INDICES
from tilewright.planning.matrix import MAX_COUNT, MAX_EXPERTS
from tilewright.pointwise.activations import Pointwise
from tilewright.pointwise.expression import Epilogue

Scales = tuple[torch.Tensor | float | None, ...]  # the static ones of both GEMMs' inputs


class Tensors(NamedTuple):
    """A call's tensors, or their keys or layouts. The first five are never None."""

    x: Any
    gate_up: Any
    down: Any
    topk_weights: Any
    topk_ids: Any
    gate_up_bias: Any = None
    down_bias: Any = None
    input_smooth: Any = None
    hidden_smooth: Any = None
    expert_map: Any = None
    out: Any = None


OPTIONAL = Tensors._fields[5:]
INPUTS_SCHEMA = ", ".join(f"Tensor{'?' * (x in OPTIONAL)} {x}" for x in Tensors._fields[:-1])


class Options(NamedTuple):
    activation: Pointwise = "silu"
    gated: bool = True
    input_dtype: str | None = None
    input_scale: torch.Tensor | float | None = None
    hidden_scale: torch.Tensor | float | None = None
    weight_on_input: bool = False
    interleaved: bool = False  # whether gate rows and up rows alternate, as gpt-oss stores them
    summed: bool = True  # If not, the result may be `[T, top_k, H]`, and ids must be in range.
    # For each stack, None or what makes it again, so that it is not kept for the backward pass.
    remakers: tuple[Any, ...] = (None, None)


class MoeKey(NamedTuple):
    tensors: tuple[Key | None, ...]
    quants: tuple[QuantKey | None, QuantKey | None]
    of_x: QuantKey | None
    static: tuple[bool, bool]  # whether each GEMM's input has a static scale
    tf32: bool
    summed: bool
    epilogue: Epilogue  # of the first GEMM
    input_dtype: str | None
    weight_on_input: bool = False
    interleaved: bool = False


def tensor_keys(t: Tensors) -> tuple[tuple[Any, ...], tuple[QuantKey | None, ...], QuantKey | None]:
    """The first three fields of a `MoeKey`."""
    (gate_up, first), (down, second) = keys_of("gate_up", t.gate_up), keys_of("down", t.down)
    for name, weight, quant in (("gate_up", t.gate_up, first), ("down", t.down, second)):
        if quant and quant.transposed and weight.perm is not None:
            raise TypeError(f"{name} is {weight!r}: want no perm but along K")
    (x, of_x), weights = keys_of("x", t.x), key_of("topk_weights", t.topk_weights)
    optional = zip(OPTIONAL, t[5:], strict=True)
    rest = [None if one is None else key_of(name, one) for name, one in optional]
    return (x, gate_up, down, weights, key_of("topk_ids", t.topk_ids), *rest), (first, second), of_x


def _check_types(layouts: Tensors, quants: tuple[QuantKey | None, ...]) -> None:
    x = layouts.x
    for name, layout in layouts._asdict().items():
        if layout is None:
            continue
        if layout.device != x.device:
            raise ValueError(f"{name} is on {layout.device}: want {x.device}, where x is")
        check_dtype(
            name, layout.dtype, INDICES if name in ("topk_ids", "expert_map") else VALUE_DTYPES
        )
    for name, weight, key in zip(("gate_up", "down"), layouts[1:3], quants, strict=True):
        if key is None and weight.dtype != x.dtype:
            raise TypeError(f"{name} is {weight.dtype}: want {x.dtype}, as x is, or a Quantized")


def check(layouts: Tensors, key: MoeKey) -> None:
    num_accs = key.epilogue.num_accs
    _check_types(layouts, key.quants)
    x, gate_up, down, _, ids = (layout.shape for layout in layouts[:5])
    first = "[E, 2I, H]" if num_accs == 2 else "[E, I, H]"
    if (
        len(x) != 2
        or len(down) != 3
        or gate_up != (down[0], num_accs * down[2], x[1])
        or down[1] != x[1]
    ):
        came = f"x is {list(x)}, gate_up is {list(gate_up)} and down is {list(down)}"
        raise ValueError(f"{came}: with gated={num_accs == 2}, want [T, H], {first} and [E, H, I]")
    experts, hidden, inner = down
    if not (hidden and inner and 1 <= experts <= MAX_EXPERTS):
        raise ValueError(f"down is {list(down)}: want 1 to {MAX_EXPERTS} experts, and no size of 0")
    if len(ids) != 2 or ids[0] != x[0] or not 1 <= ids[1] <= MAX_EXPERTS:
        came = f"topk_ids is {list(ids)} and x is {list(x)}"
        raise ValueError(f"{came}: want [{x[0]}, top_k], with a top_k of 1 to {MAX_EXPERTS}")
    if ids[0] * ids[1] > MAX_COUNT:
        raise ValueError(f"topk_ids is {list(ids)}: want at most {MAX_COUNT} elements")
    wanted = {
        "topk_weights": ids,
        "gate_up_bias": (experts, num_accs * inner),
        "down_bias": (experts, hidden),
        "input_smooth": (experts, hidden),
        "hidden_smooth": (experts, inner),
        "out": x,
    }
    for name, shape in wanted.items():
        if (layout := getattr(layouts, name)) and layout.shape != shape:
            raise ValueError(f"{name} is {list(layout.shape)}: want {list(shape)}")
    if layouts.expert_map and len(layouts.expert_map.shape) != 1:
        came = f"expert_map is {list(layouts.expert_map.shape)}"
        raise ValueError(f"{came}: want one dimension, with an entry for each id")
    if layouts.out and layouts.out.may_overlap_itself:
        came = f"out has shape {list(x)} and strides {list(layouts.out.strides)}"
        raise ValueError(f"{came}: want strides that keep its dimensions apart in memory")
