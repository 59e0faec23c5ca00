"""What a `Quantized` can do without decoding: move, transpose, and cut or join at block borders."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.formats.numbers import SHUFFLE
from tilewright.formats.quantized import Parts, Quantized

aten = torch.ops.aten


def handles(*operations: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        Quantized.handlers.update(dict.fromkeys(operations, handler))
        return handler

    return register


def _like(t: Quantized, parts: Parts) -> Quantized:
    return Quantized.of(parts, t.dtype, t.transposed)


def _stored_dim(t: Quantized, dim: int) -> int:
    """Counted from the end."""
    dim = range(-t.dim(), 0)[dim]
    return -3 - dim if t.transposed and dim >= -2 else dim


@handles(aten.detach, aten.alias)
def _alias(t: Quantized) -> Quantized:
    return _like(t, t.parts)


@handles(aten._to_copy, aten.clone)
def _copy(
    t: Quantized,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    non_blocking: bool = False,
    **_: Any,
) -> Quantized:
    def moved(part: Tensor) -> Tensor:
        return part.to(device or t.device, non_blocking=non_blocking, copy=True)

    parts = t.parts.each(moved)
    parts = parts._replace(perm=None if t.perm is None else moved(t.perm), borrowed=False)
    return Quantized.of(parts, dtype or t.dtype, t.transposed)


@handles(aten.empty_like)
def _empty_like(
    t: Quantized, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: Any
) -> Quantized:
    """For `Module.to_empty`. Any codes mean something, but a `perm` has to be valid."""
    device = device or t.device
    parts = t.parts.each(lambda part: torch.empty_like(part, device=device))
    perm = None if t.perm is None else torch.arange(len(t.perm), device=device).to(t.perm.dtype)
    return Quantized.of(parts._replace(perm=perm, borrowed=False), dtype or t.dtype, t.transposed)


@handles(aten.permute)
def _permute(t: Quantized, dims: Sequence[int]) -> Quantized:
    *batch, rows, cols = (range(t.dim())[dim] for dim in dims)
    if min(rows, cols) != len(batch):
        raise ValueError(f"dims is {list(dims)}: a Quantized must keep its last two at the end")
    parts = t.parts.each(lambda part: part.permute(*batch, -2, -1))
    return Quantized.of(parts, t.dtype, t.transposed != (rows > cols))


@handles(aten.transpose, aten.t)
def _transpose(t: Quantized, first: int = 0, second: int = 1) -> Quantized:
    dims = list(range(t.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(t, dims)


def _rebatched(operation: Any) -> Callable[[Quantized, Sequence[int]], Quantized]:
    def handler(t: Quantized, size: Sequence[int] | torch.dtype, **_: Any) -> Quantized:
        if isinstance(size, torch.dtype):
            raise TypeError(f"view got {size}: want a shape, or view its codes, `qdata`")
        shape = operation(torch.empty(t.shape, device="meta"), size).shape
        if shape[-2:] != t.shape[-2:]:
            raise ValueError(
                f"the shape is {list(shape)}: a Quantized must keep its last two sizes"
            )
        return _like(t, t.parts.each(lambda part: operation(part, (*shape[:-2], *part.shape[-2:]))))

    return handler


handles(aten.view, aten.reshape)(_rebatched(torch.reshape))
handles(aten.expand)(_rebatched(Tensor.expand))


@handles(aten.select)
def _select(t: Quantized, dim: int, index: int) -> Quantized:
    dim = _stored_dim(t, dim)
    if dim >= -2:
        raise ValueError("an index drops one of a Quantized's last two dimensions: use a slice")
    return _like(t, t.parts.each(lambda part: part.select(dim, index)))


@handles(aten.squeeze)
def _squeeze(t: Quantized, *dims: Any) -> Quantized:
    return _rebatched(torch.reshape)(t, torch.empty(t.shape, device="meta").squeeze(*dims).shape)


@handles(aten.slice)
def _slice(
    t: Quantized, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Quantized:
    parts, dim = t.parts, _stored_dim(t, dim)
    size = parts.shape[dim]
    cut = range(size)[start:end:step]
    if dim < -2 or len(cut) == size:
        return _like(t, parts.each(lambda part: aten.slice(part, dim, start, end, step)))
    side, per_byte = parts.block[dim], 8 // parts.format.bits if dim == -1 else 1
    start, end = cut.start, cut.start + len(cut)
    if step != 1 or start % max(side, 1) or start % per_byte or end % per_byte:
        raise ValueError(
            f"a slice {start}:{cut.stop}:{step} of a Quantized must have step 1, start at a block "
            f"border (the block is {t.block}) and keep whole bytes"
        )
    if dim == -1 and parts.perm is not None:
        raise ValueError("a Quantized with a perm cannot be sliced along its permuted dimension")
    if dim == -1 and parts.shuffled and (start % SHUFFLE or end % SHUFFLE):
        parts = parts.ordered(False)._replace(
            borrowed=True
        )  # It is a copy, so writes would be lost.
    data = parts.data.narrow(dim, start // per_byte, len(cut) // per_byte)
    shared = parts.global_scale is not None and parts.global_scale.shape[dim] == 1
    if side != -1:
        parts = parts.each(lambda part: aten.slice(part, dim, start // side, -(-end // side)))
    borrowed = parts.borrowed or shared or side == -1 or (end < size and end % side > 0)
    extra = t.parts.extra if shared else parts.extra
    return _like(t, parts._replace(data=data, extra=extra, borrowed=borrowed))


@handles(aten.split, aten.split_with_sizes)
def _split(t: Quantized, sizes: int | Sequence[int], dim: int = 0) -> list[Quantized]:
    pieces, start = [], 0
    for piece in torch.empty(t.shape[dim], device="meta").split(sizes):
        pieces.append(_slice(t, dim, start, start := start + len(piece)))
    return pieces


def _check_alike(operation: str, tensors: Sequence[Tensor]) -> None:
    def kind(t: Tensor) -> str:
        if not isinstance(t, Quantized):
            return "a plain tensor"
        zero = None if t.zero is None else t.zero.dtype
        how = ", transposed" * t.transposed + ", with a perm" * (t.perm is not None)
        name = t.parts.format.codes.name
        return f"{name} in blocks of {t.block} (scale {t.scale.dtype}, zero {zero}{how})"

    kinds = list(dict.fromkeys(map(kind, tensors)))
    if len(kinds) > 1:
        raise ValueError(f"{operation} got {' and '.join(kinds)}: want them quantized alike")


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.is_meta or bool((first == second).all())


def _joined_global_scales(all_parts: Sequence[Any], dim: int) -> Tensor:
    """No value changes, so each row keeps the one that it has."""
    held = [parts.global_scale for parts in all_parts]
    if dim == -1:
        if not all(_agree(held[0], one) for one in held):
            raise ValueError("cat got differing global scales: want equal ones, or a join of rows")
        return held[0].clone()
    if dim == -2 or any(one.shape[-2] != 1 for one in held):
        held = [parts.global_scale.expand(*parts.scale.shape[:-1], 1) for parts in all_parts]
    return torch.cat(held, dim)


@handles(aten.cat)
def _cat(tensors: Sequence[Quantized], dim: int = 0) -> Quantized:
    _check_alike("cat", tensors)
    first, dim = tensors[0], _stored_dim(tensors[0], dim)
    shuffled = all(t.parts.shuffled for t in tensors)
    all_parts, block = [t.parts.ordered(shuffled) for t in tensors], list(first.parts.block)
    if first.perm is not None and (
        dim == -1 or not all(torch.equal(first.perm, t.perm) for t in tensors)  # type: ignore[arg-type]
    ):
        raise ValueError("cat got tensors with a perm: want the same one, and another dimension")
    if dim >= -2:
        sizes = [parts.shape[dim] for parts in all_parts]
        whole = block[dim] == -1  # Then each tensor becomes one block.
        block[dim] = sizes[0] if whole else block[dim]
        if any(size % block[dim] for size in sizes[:-1]) or (whole and max(sizes) > sizes[0]):
            raise ValueError(f"cat got sizes {sizes}: want joins at the borders of {first.block}")

    def joined(name: str) -> Any:
        found = [getattr(parts, name) for parts in all_parts]
        return None if found[0] is None else torch.cat(found, dim)

    extra = joined("zero") if first.global_scale is None else _joined_global_scales(all_parts, dim)
    stored = (joined("data"), joined("scale"), extra, first.perm)
    return _like(first, Parts(*stored, (block[0], block[1]), first.parts.format, False, shuffled))


@handles(aten.copy_)
def _copy_into(to: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(to, Quantized):
        return to.copy_(source.dequantize(), non_blocking)
    _check_alike("copy_", [to, source])
    assert isinstance(source, Quantized)
    if to.shape != source.shape:
        raise ValueError(f"copy_ got a source of {list(source.shape)}: want {list(to.shape)}")
    if to.parts.borrowed:
        wanted = f"cut at the borders of {to.block}, and if it is prepacked, of {SHUFFLE} columns"
        raise ValueError(
            f"copy_ got a slice that shares scales with the rest of its tensor: want one that is "
            f"{wanted if to.global_scale is None else 'whole, or one of those that cat joined'}"
        )
    parts, room = source.parts.ordered(to.parts.shuffled), to.parts.global_scale
    if room is not None and parts.extra is not None and parts.extra.shape[-2] > room.shape[-2]:
        if not _agree(parts.extra, first := parts.extra[..., :1, :]):
            raise ValueError("copy_ got rows with differing global scales: want one for a matrix")
        parts = parts._replace(extra=first)
    for old, new in zip(to.parts[:4], parts[:4], strict=True):
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            old.copy_(new, non_blocking)
    return to


@handles(aten.add_, aten.sub_)
def _refuse_update(to: Tensor, *_: Any, **__: Any) -> NoReturn:
    """Merging an adapter comes here. Rounding the sum to the same codes would lose most of it."""
    if not isinstance(to, Quantized):
        raise ValueError("add_ and sub_ take no Quantized tensor: dequantize() it first")
    raise ValueError(
        f"{to!r} cannot be updated in place: want a plain tensor. To merge adapters into a "
        f"model's weights, or to train them, call tw.unpatch(model) first"
    )


@handles(aten.baddbmm)
def _baddbmm(*operands: Tensor, **factors: Any) -> Tensor:
    """The exception that decodes. With it peft adds an adapter to a stack of experts."""
    plain = (t.dequantize() if isinstance(t, Quantized) else t for t in operands)
    return aten.baddbmm(*plain, **factors)
