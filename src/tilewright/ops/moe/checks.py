"""The arguments of a mixture of experts, and the reasons to refuse them."""

from typing import Any, NamedTuple

import torch

from tilewright.core.layouts import Layout, key_of
from tilewright.core.operands import QuantKey, check_dtype, input_block, keys_of, uses_tf32
from tilewright.formats.numbers import FORMATS, Format
from tilewright.formats.quantized import VALUE_DTYPES, Block, Quantized
from tilewright.planning.matrix import MAX_COUNT, MAX_EXPERTS
from tilewright.pointwise.expression import Epilogue

INDICES = (torch.int32, torch.int64)
Scales = tuple[torch.Tensor | float | None, ...]  # the static ones of both products' inputs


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


class Recipe(NamedTuple):
    """What a call does, apart from its tensors."""

    epilogue: Epilogue
    input_dtype: str | None
    weight_on_input: bool
    interleaved: bool
    invariant: bool


class Request(NamedTuple):
    """All that decides what a call launches. Equal requests are prepared once."""

    keys: Tensors
    coded: tuple[QuantKey | None, QuantKey | None]
    epilogue: Epilogue  # of the first product
    format: Format | None  # that the inputs of both products are quantized to
    blocks: tuple[Block | None, ...]  # likewise, for each
    weight_on_input: bool
    interleaved: bool  # whether gate rows and up rows alternate
    invariant: bool
    tf32: bool

    @property
    def layouts(self) -> Tensors:
        return Tensors(*(key and Layout(tuple(key[0]), *key[1:]) for key in self.keys))


def request_of(t: Tensors, recipe: Recipe, scales: Scales) -> Request:
    keys = []
    for place, (name, tensor) in enumerate(zip(t._fields, t, strict=True)):
        keys.append(None if tensor is None and place >= 5 else key_of(name, tensor))
        if isinstance(tensor, Quantized) and (
            place not in (1, 2) or (tensor.transposed and tensor.perm is not None)
        ):
            raise TypeError(
                f"{name} is {tensor!r}: only gate_up and down may be, with no perm but along K"
            )
    format = FORMATS[recipe.input_dtype] if recipe.input_dtype else None
    blocks = tuple(map(input_block, t[1:3], scales)) if format else (None, None)
    coded = (keys_of("gate_up", t.gate_up)[1], keys_of("down", t.down)[1])
    tf32 = uses_tf32(t.x.dtype)
    return Request(Tensors(*keys), coded, recipe.epilogue, format, blocks, *recipe[2:], tf32)


def _check_types(layouts: Tensors, coded: tuple[QuantKey | None, ...]) -> None:
    x = layouts.x
    for name, layout in layouts._asdict().items():
        if layout is None:
            continue
        if layout.device != x.device:
            raise ValueError(f"{name} is on {layout.device}: want {x.device}, where x is")
        check_dtype(
            name, layout.dtype, INDICES if name in ("topk_ids", "expert_map") else VALUE_DTYPES
        )
    for name, weight, key in zip(("gate_up", "down"), layouts[1:3], coded, strict=True):
        if key is None and weight.dtype != x.dtype:
            raise TypeError(f"{name} is {weight.dtype}: want {x.dtype}, as x is, or a Quantized")


def check(request: Request) -> None:
    layouts, num_accs = request.layouts, request.epilogue.num_accs
    _check_types(layouts, request.coded)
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
