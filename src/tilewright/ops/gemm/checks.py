"""A GEMM's arguments, and the reasons to refuse them."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

from tilewright.core.layouts import Key, Layout
from tilewright.core.operands import QuantKey, check_dtype
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.gemm.options import Options
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.pointwise.expression import Epilogue

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
NAMES = (("a", "b"), ("x", "weight"))  # of the operands of `gemm` and of `linear`
AUX_DTYPES = (*VALUE_DTYPES, torch.float64, *INTEGERS)


class GemmKey(NamedTuple):
    options: Options
    a: Key
    b: Key
    quants: tuple[QuantKey | None, QuantKey | None]
    bias: Key | None
    aux: tuple[Key, ...]
    out: Key | None
    tf32: bool
    input_scales: Key | None  # the static ones, if `a` is to be quantized with such
    workspace: Key | None

    @property
    def epilogue(self) -> Epilogue:
        return self.options.epilogue

    @property
    def dtype(self) -> torch.dtype:
        """That of the plain operand, or else of the first."""
        return self.b[2] if self.quants[0] and not self.quants[1] else self.a[2]

    @property
    def names(self) -> tuple[str, str]:
        return NAMES[self.options.linear]

    def tensors(self) -> Iterator[tuple[str, Layout]]:
        named = [*zip(self.names, (self.a, self.b), strict=True), ("bias", self.bias)]
        named += [*((f"aux[{i}]", key) for i, key in enumerate(self.aux)), ("out", self.out)]
        return ((name, Layout.of(key)) for name, key in named if key)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))[::-1]
    fit = all(x == y or x == 1 or y == 1 for x, y in pairs)
    return tuple(y if x == 1 else x for x, y in pairs) if fit else None


def result_shape(options: Options, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    """The sizes may be symbols."""
    if not options.linear:
        batch = _broadcast(a[:-2], b[:-2])
        if min(len(a), len(b)) < 2 or a[-1] != b[-2] or batch is None:
            wanted = "[..., M, K] and [..., K, N], with batches that broadcast"
            raise ValueError(f"a is {list(a)} and b is {list(b)}: want {wanted}")
        return (*batch, a[-2], b[-1])
    if not a or len(b) != 2 or a[-1] != b[1]:
        raise ValueError(f"x is {list(a)} and weight is {list(b)}: want [..., K] and [N, K]")
    if b[0] % options.epilogue.num_accs:
        raise ValueError(
            f"weight has {b[0]} rows: with a gate, want an even number, gate rows first"
        )
    return (*a[:-1], b[0] // options.epilogue.num_accs)


def check(key: GemmKey) -> Layout:
    """The result's layout, if the call can run."""
    tensors = dict(key.tensors())
    a_name, b_name = key.names
    a, out_dtype = tensors[a_name], key.options.out_dtype
    shape = result_shape(key.options, a.shape, tensors[b_name].shape)
    integer = key.a[2] == key.b[2] == torch.int8
    operands, results = (
        ((torch.int8,), (*VALUE_DTYPES, torch.int32)) if integer else (VALUE_DTYPES, VALUE_DTYPES)
    )
    allowed = {a_name: operands, b_name: operands, "bias": VALUE_DTYPES, "out": results}
    for name, tensor in tensors.items():
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device}: want {a.device}, where {a_name} is")
        check_dtype(name, tensor.dtype, allowed.get(name, AUX_DTYPES))
        if name == "bias" and key.epilogue.gate:
            if tensor.shape != (2 * shape[-1],):
                raise ValueError(
                    f"bias is {list(tensor.shape)}: with a gate, want [{2 * shape[-1]}]"
                )
        elif name.startswith(("bias", "aux")) and _broadcast(tensor.shape, shape) != shape:
            came = f"{name} is {list(tensor.shape)}"
            raise ValueError(f"{came}: want a shape that broadcasts to the result's {list(shape)}")
    if tensors[b_name].dtype != a.dtype and not any(key.quants):
        raise TypeError(f"{b_name} is {tensors[b_name].dtype}: want {a.dtype}, as {a_name} is")
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, results)
    out = tensors.get("out")
    dtype = out_dtype or (out.dtype if out else torch.int32 if integer else key.dtype)
    if dtype == torch.int32 and key.epilogue != Epilogue():
        wanted = "a float out_dtype for a bias, a gate, an epilogue or accumulate"
        raise TypeError(f"the result is torch.int32: want {wanted}")
    if out is None:
        if key.epilogue.accumulate:
            raise ValueError("accumulate=True needs an out to add to, got out=None")
        return Layout.contiguous(shape, dtype, a.device)
    if out.shape != shape:
        raise ValueError(f"out is {list(out.shape)}: want the result's shape, {list(shape)}")
    if out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}: want out_dtype, which is {out_dtype}")
    if out.may_overlap_itself:
        came = f"out has shape {list(shape)} and strides {list(out.strides)}"
        raise ValueError(f"{came}: want strides that keep its dimensions apart in memory")
    return out


def check_input(x: Layout) -> None:
    if x.dtype not in VALUE_DTYPES:
        raise TypeError(f"x is {x.dtype}: with input_dtype, want float16, bfloat16 or float32")
    if not x.shape:
        raise ValueError("x is []: want [..., K]")


def check_workspace(workspace: Layout, needed_bytes: int, device: torch.device) -> None:
    if workspace.dtype != torch.uint8:
        raise TypeError(f"workspace must be a uint8 tensor, got {workspace.dtype}")
    if workspace.device != device:
        came = f"workspace is on {workspace.device}"
        raise ValueError(f"{came}: want {device}, where the operands are")
    if not workspace.is_contiguous or workspace.offset_bytes % VECTOR_BYTES:
        came = f"strides {list(workspace.strides)} at offset {workspace.offset_bytes}"
        raise ValueError(f"workspace has {came}: want it contiguous and aligned to 16 bytes")
    if workspace.span_bytes < needed_bytes:
        came = f"workspace has {workspace.span_bytes} bytes"
        raise ValueError(f"{came}: want {needed_bytes}, as tw.plan(...).workspace_bytes says")
