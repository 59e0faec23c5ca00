"""The arguments of a grouped product, and the reasons to refuse them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilewright.core.layouts import Key, Layout
from tilewright.core.operands import QuantKey, check_dtype
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.gemm.checks import AUX_DTYPES
from tilewright.planning.matrix import MAX_COUNT, MAX_EXPERTS
from tilewright.pointwise.expression import Epilogue

INDICES = (torch.int32, torch.int64)


class Options(NamedTuple):
    epilogue: Epilogue = Epilogue()
    out_dtype: torch.dtype | None = None
    clears: bool = True  # the rows past the last group, which otherwise hold anything


class GroupedKey(NamedTuple):
    options: Options
    x: Key
    weight: Key
    quants: tuple[QuantKey | None, QuantKey | None]
    offsets: Key
    bias: Key | None
    aux: tuple[Key, ...]
    out: Key | None
    gathered: int | None  # the number of rows, if a list says which row of `x` each of them is
    tf32: bool


def result_shape(epilogue: Epilogue, x: Sequence[int], weight: Sequence[int]) -> tuple[int, int]:
    """The sizes may be symbols."""
    if len(x) != 2 or len(weight) != 3 or x[1] != weight[2]:
        raise ValueError(f"x is {list(x)} and weight is {list(weight)}: want [T, K] and [E, N, K]")
    if weight[1] % epilogue.num_accs:
        came = f"weight has {weight[1]} rows for each group"
        raise ValueError(f"{came}: with a gate, want an even number, gate rows first")
    return x[0], weight[1] // epilogue.num_accs


def _check_types(key: GroupedKey) -> None:
    _, _, dtype, device, _ = key.x
    floats = [(name, getattr(key, name), VALUE_DTYPES) for name in ("x", "weight", "bias", "out")]
    aux = [(f"aux[{i}]", one, AUX_DTYPES) for i, one in enumerate(key.aux)]
    for name, given, allowed in (*floats, *aux, ("offsets", key.offsets, INDICES)):
        if layout := Layout.of(given):
            if layout.device != device:
                raise ValueError(f"{name} is on {layout.device}: want {device}, where x is")
            check_dtype(name, layout.dtype, allowed)
    if not key.quants[1] and key.weight[2] != dtype:
        raise TypeError(f"weight is {key.weight[2]}: want {dtype}, as x is, or a Quantized")
    if wanted := key.options.out_dtype:
        check_dtype("out_dtype", wanted, VALUE_DTYPES)
        if key.out and key.out[2] != wanted:
            raise TypeError(f"out is {key.out[2]}: want out_dtype, which is {wanted}")


def check(key: GroupedKey) -> Layout:
    """The result as the kernels write it, if the call can run."""
    _check_types(key)
    x, weight, out = (Layout.of(one) for one in (key.x, key.weight, key.out))
    rows, cols = result_shape(key.options.epilogue, x.shape, weight.shape)
    shape = (rows if key.gathered is None else key.gathered, cols)
    if not 1 <= weight.shape[0] <= MAX_EXPERTS:
        raise ValueError(f"weight is {list(weight.shape)}: want 1 to {MAX_EXPERTS} groups")
    if rows > MAX_COUNT:
        raise ValueError(f"x has {rows} rows: want at most {MAX_COUNT}")
    for name, wanted in (("offsets", weight.shape[:1]), ("bias", weight.shape[:2]), ("out", shape)):
        if (given := getattr(key, name)) and given[0] != wanted:
            raise ValueError(f"{name} is {list(given[0])}: want {list(wanted)}")
    for i, (sizes, *_) in enumerate(key.aux):
        pairs = zip(reversed(sizes), reversed(shape), strict=False)
        if len(sizes) > 2 or any(size not in (1, whole) for size, whole in pairs):
            came = f"aux[{i}] is {list(sizes)}"
            raise ValueError(f"{came}: want a shape that broadcasts to the result's {list(shape)}")
    if out and out.may_overlap_itself:
        came = f"out has shape {list(shape)} and strides {list(out.strides)}"
        raise ValueError(f"{came}: want strides that keep its dimensions apart in memory")
    return Layout.contiguous(shape, key.options.out_dtype or (out or x).dtype, x.device)
