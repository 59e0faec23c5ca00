"""A product's arguments, and the reasons to refuse them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.layouts import Key, Layout
from tilewright.ops.operands import CodedKey
from tilewright.planning.choice import PIPELINES, Pins
from tilewright.planning.product import VECTOR_BYTES, Tile
from tilewright.planning.schedules import Schedule
from tilewright.pointwise.expression import Epilogue

INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
AUX_DTYPES = (*VALUE_DTYPES, torch.float64, *INTEGERS)
NO_PINS = Pins()


class Request(NamedTuple):
    """All that decides what a call launches. Equal requests are prepared once."""

    linear: bool  # whether `b` is a weight `[N, K]`, rather than `[..., K, N]`
    a: Key
    b: Key
    bias: Key | None
    aux: tuple[Key, ...]
    out: Key | None
    out_dtype: torch.dtype | None
    epilogue: Epilogue
    pins: Pins
    tf32: bool
    coded: tuple[CodedKey | None, CodedKey | None] = (None, None)

    @property
    def dtype(self) -> torch.dtype:
        """That of the plain operand, or else of the first."""
        return self.b[2] if self.coded[0] and not self.coded[1] else self.a[2]

    @property
    def names(self) -> tuple[str, str]:
        return ("x", "weight") if self.linear else ("a", "b")

    def tensors(self) -> Iterator[tuple[str, Layout]]:
        named = [*zip(self.names, (self.a, self.b), strict=True), ("bias", self.bias)]
        named += [*((f"aux[{i}]", key) for i, key in enumerate(self.aux)), ("out", self.out)]
        return ((name, Layout(tuple(key[0]), *key[1:])) for name, key in named if key)


def pins_of(schedule: Any, tile: Any, pipeline: Any) -> Pins:
    if schedule is None and tile is None and pipeline is None:
        return NO_PINS
    if not isinstance(schedule, Schedule | None):
        wanted = "tw.StreamK(), tw.SplitK(splits), tw.DataParallel() or None"
        raise TypeError(f"schedule must be {wanted}, got {schedule!r}")
    if pipeline is not None and pipeline not in PIPELINES:
        raise ValueError(f"pipeline must be 'portable', 'hopper' or None, got {pipeline!r}")
    if tile is not None:
        if not isinstance(tile, Sequence) or [type(side) for side in tile] != [int] * 3:
            raise TypeError(f"tile must be three ints (M, N, K), got {tile!r}")
        tile = Tile(*tile)
    return Pins(schedule, tile, pipeline)


def check_dtype(argument: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        wanted = ", ".join(str(one).removeprefix("torch.") for one in allowed)
        raise TypeError(f"{argument} is {dtype}: want one of {wanted}")


def _broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    sizes = [set(column) - {1} or {1} for column in zip(*padded, strict=True)]
    return tuple(min(size) for size in sizes) if all(len(size) == 1 for size in sizes) else None


def _result_shape(request: Request) -> tuple[int, ...]:
    a, b = tuple(request.a[0]), tuple(request.b[0])
    came = f"{request.names[0]} is {list(a)} and {request.names[1]} is {list(b)}"
    if not request.linear:
        batch = _broadcast(a[:-2], b[:-2])
        if min(len(a), len(b)) < 2 or a[-1] != b[-2] or batch is None:
            raise ValueError(
                f"{came}: want [..., M, K] and [..., K, N], with batches that broadcast"
            )
        return (*batch, a[-2], b[-1])
    if not a or len(b) != 2 or a[-1] != b[1]:
        raise ValueError(f"{came}: want [..., K] and [N, K]")
    if b[0] % request.epilogue.sums:
        raise ValueError(
            f"weight has {b[0]} rows: with a gate, want an even number, gate rows first"
        )
    return (*a[:-1], b[0] // request.epilogue.sums)


def check(request: Request) -> Layout:
    """The result's layout, if the request can run."""
    tensors = dict(request.tensors())
    a_name, b_name = request.names
    a, shape = tensors[a_name], _result_shape(request)
    integer = request.a[2] == request.b[2] == torch.int8
    operands, results = (
        ((torch.int8,), (*VALUE_DTYPES, torch.int32)) if integer else (VALUE_DTYPES, VALUE_DTYPES)
    )
    allowed = {a_name: operands, b_name: operands, "bias": VALUE_DTYPES, "out": results}
    for name, tensor in tensors.items():
        if tensor.device != a.device:
            raise ValueError(f"{name} is on {tensor.device}: want {a.device}, where {a_name} is")
        check_dtype(name, tensor.dtype, allowed.get(name, AUX_DTYPES))
        if name == "bias" and request.epilogue.gate:
            if tensor.shape != (2 * shape[-1],):
                raise ValueError(
                    f"bias is {list(tensor.shape)}: with a gate, want [{2 * shape[-1]}]"
                )
        elif name.startswith(("bias", "aux")) and _broadcast(tensor.shape, shape) != shape:
            came = f"{name} is {list(tensor.shape)}"
            raise ValueError(f"{came}: want a shape that broadcasts to the result's {list(shape)}")
    if tensors[b_name].dtype != a.dtype and not any(request.coded):
        raise TypeError(f"{b_name} is {tensors[b_name].dtype}: want {a.dtype}, as {a_name} is")
    if request.out_dtype is not None:
        check_dtype("out_dtype", request.out_dtype, results)
    out = tensors.get("out")
    dtype = request.out_dtype or (out.dtype if out else torch.int32 if integer else request.dtype)
    if dtype == torch.int32 and request.epilogue != Epilogue():
        wanted = "a float out_dtype for a bias, a gate, an epilogue or accumulate"
        raise TypeError(f"the result is torch.int32: want {wanted}")
    if out is None:
        if request.epilogue.accumulate:
            raise ValueError("accumulate=True needs an out to add to, got out=None")
        return Layout.contiguous(shape, dtype, a.device)
    if out.shape != shape:
        raise ValueError(f"out is {list(out.shape)}: want the result's shape, {list(shape)}")
    if request.out_dtype not in (None, out.dtype):
        raise TypeError(f"out is {out.dtype}: want out_dtype, which is {request.out_dtype}")
    if out.may_overlap_itself:
        came = f"out has shape {list(shape)} and strides {list(out.strides)}"
        raise ValueError(f"{came}: want strides that keep its dimensions apart in memory")
    return out


def check_workspace(workspace: Tensor, needed_bytes: int, device: torch.device) -> None:
    if not isinstance(workspace, Tensor) or workspace.dtype != torch.uint8:
        came = str(workspace.dtype) if isinstance(workspace, Tensor) else type(workspace).__name__
        raise TypeError(f"workspace must be a uint8 tensor, got {came}")
    if workspace.device != device:
        raise ValueError(
            f"workspace is on {workspace.device}: want {device}, where the operands are"
        )
    if not workspace.is_contiguous() or workspace.data_ptr() % VECTOR_BYTES:
        came = f"strides {list(workspace.stride())} at offset {workspace.storage_offset()}"
        raise ValueError(f"workspace has {came}: want it contiguous and aligned to 16 bytes")
    if workspace.numel() < needed_bytes:
        came = f"workspace has {workspace.numel()} bytes"
        raise ValueError(f"{came}: want {needed_bytes}, as tw.plan(...).workspace_bytes says")
