"""`Quantized`, a tensor whose value is `(codes - zero) * scale`."""

from collections.abc import Callable, Sequence
from math import inf
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS, Format, decode, named_format, shuffle, unshuffle

VALUE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
WIDE_FLOATS = (*VALUE_DTYPES, torch.float64)
SCALE_DTYPES = (*WIDE_FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)
ZERO_DTYPES = (*WIDE_FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
Block = tuple[int, int]


class Parts(NamedTuple):
    """The stored tensors, in the orientation in which nibbles and `perm` run along the columns."""

    data: Tensor
    scale: Tensor
    extra: Tensor | None  # the zero points or the global scales, since no format has both
    perm: Tensor | None
    block: Block
    format: Format
    borrowed: bool = False  # whether a slice's scales also serve what was cut off
    shuffled: bool = False  # whether `data` has been through `shuffle`

    @property
    def zero(self) -> Tensor | None:
        return None if self.format.has_global_scale else self.extra

    @property
    def global_scale(self) -> Tensor | None:
        """One for each matrix, or where matrices were joined, for each row of blocks."""
        return self.extra if self.format.has_global_scale else None

    @property
    def full_scale(self) -> Tensor:
        """Each block's in float32, times any global scale."""
        scale = self.scale.float()
        return scale if self.global_scale is None else scale * self.global_scale

    @property
    def shape(self) -> tuple[int, ...]:
        *outer, last = self.data.shape
        return (*outer, last * 8 // self.format.bits)

    @property
    def sides(self) -> Block:
        return block_sides(self.block, self.shape)

    def ordered(self, shuffled: bool) -> "Parts":
        """With the nibbles in that order. Only then is the data copied."""
        if shuffled == self.shuffled:
            return self
        return self._replace(
            data=(shuffle if shuffled else unshuffle)(self.data), shuffled=shuffled
        )

    def each(self, function: Callable[[Tensor], Tensor]) -> "Parts":
        """With `function` applied to the data, the scales and the extra."""
        extra = None if self.extra is None else function(self.extra)
        return self._replace(data=function(self.data), scale=function(self.scale), extra=extra)


def check_block(block: Any) -> Block:
    if not isinstance(block, Sequence) or [type(side) for side in block] != [int, int]:
        raise TypeError(f"block must be two ints (rows, cols), got {block!r}")
    if any(side < 1 and side != -1 for side in block):
        raise ValueError(f"block must have positive sides, or -1 for a whole one, got {block!r}")
    return block[0], block[1]


def block_sides(block: Block, shape: Sequence[int]) -> Block:
    """The block's real rows and columns in a tensor of this shape."""
    rows, cols = (
        max(size if side == -1 else min(side, size), 1)
        for side, size in zip(block, shape[-2:], strict=True)
    )
    return rows, cols


def scale_shape(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    pairs = zip(block, shape[-2:], strict=True)
    return (*shape[:-2], *(1 if side == -1 else -(-size // side) for side, size in pairs))


def spread(blocks: Tensor, sides: Block, shape: Sequence[int]) -> Tensor:
    """Each block's number in float32, so that it broadcasts to the block's elements."""
    values = blocks.float()
    for dim in (-2, -1):
        if values.shape[dim] > 1 and sides[dim] > 1:
            values = values.repeat_interleave(sides[dim], dim).narrow(dim, 0, shape[dim])
    return values


def check_blocks(
    argument: str, t: object, dtypes: Sequence[torch.dtype], shape: Sequence[int], like: Tensor
) -> None:
    """`t` holds a number for each block."""
    if not isinstance(t, Tensor) or t.dtype not in dtypes:
        came = t.dtype if isinstance(t, Tensor) else type(t).__name__
        raise TypeError(f"{argument} is {came}: want a tensor of {', '.join(map(str, dtypes))}")
    if t.shape != shape:
        raise ValueError(f"{argument} is {list(t.shape)}: want {list(shape)}, one for each block")
    if t.device != like.device:
        raise ValueError(f"{argument} is on {t.device}: want {like.device}, where the data is")


def global_scales(given: Any, format: Format, batch: Sequence[int], like: Tensor) -> Tensor:
    """`[*batch, 1, 1]`, from one number for all matrices or one for each."""
    shape = (*batch, 1, 1)
    if not format.has_global_scale:
        raise ValueError(f"global_scale is given with {format.name!r}: want it only with 'nvfp4'")
    if isinstance(given, Real):
        if not 0 < float(given) < inf:
            raise ValueError(f"global_scale must be positive and finite, got {given}")
        return torch.full(shape, float(given), dtype=torch.float32, device=like.device)
    if isinstance(given, Tensor) and given.shape != shape:
        if given.shape != tuple(batch) and given.numel() != 1:
            came = f"global_scale is {list(given.shape)}"
            raise ValueError(f"{came}: want one element, or {list(shape)}, one for each matrix")
        given = given.reshape(shape) if given.numel() != 1 else given.reshape(()).repeat(shape)
    check_blocks("global_scale", given, (torch.float32,), shape, like)
    return given


def _checked(
    data: Tensor, scale: Any, zero: Any, global_scale: Any, perm: Any, block: Any, name: Any
) -> Parts:
    if not isinstance(data, Tensor) or data.dim() < 2:
        came = list(data.shape) if isinstance(data, Tensor) else type(data).__name__
        raise ValueError(f"data is {came}: want a tensor of at least two dimensions")
    fitting = tuple(f.name for f in FORMATS.values() if f.storage == data.dtype)
    if not fitting:
        wanted = "float8_e4m3fn, float8_e5m2, int8, or uint8 for a 4-bit format"
        raise TypeError(f"data is {data.dtype}: want {wanted}")
    name = fitting[0] if name is None and data.dtype != torch.uint8 else name
    format = named_format(f"format, for data of {data.dtype},", name, fitting)
    parts = Parts(data, scale, zero, perm, check_block(block), format)
    dtypes = (format.scale_dtype,) if format.has_global_scale else SCALE_DTYPES
    check_blocks("scale", scale, dtypes, scale_shape(parts.block, parts.shape), data)
    if zero is not None:
        if format.has_global_scale:
            raise ValueError(f"zero is given with {name!r}, which has no zero points: want None")
        check_blocks("zero", zero, ZERO_DTYPES, scale.shape, data)
    if format.has_global_scale or global_scale is not None:
        rows = (*scale.shape[:-1], 1)
        if format.has_global_scale and getattr(global_scale, "shape", None) == rows:
            check_blocks("global_scale", global_scale, (torch.float32,), rows, data)
        else:
            global_scale = global_scales(global_scale, format, rows[:-2], data)
        parts = parts._replace(extra=global_scale)
    if perm is not None:
        check_blocks("perm", perm, (torch.int32, torch.int64), parts.shape[-1:], data)
        if not torch.equal(perm.sort().values.long(), torch.arange(len(perm), device=perm.device)):
            raise ValueError(f"perm repeats or skips a column: want each of 0 to {len(perm) - 1}")
    return parts


class Quantized(Tensor):
    """A tensor stored as codes, with a scale and maybe a zero point for each block of them.

    Its `shape` and `dtype` are those of the value. It can be a parameter, and `F.linear` takes it.

    Args:
        data: The codes. Those of 4 bits are uint8 `[..., R, C / 2]`, even columns in low nibbles.
        scale: `[..., ceil(R / rows), ceil(C / cols)]`, in any float dtype.
        block: The `(rows, cols)` that share a scale; -1 is a whole dimension.
        format: "fp8", "bf8", "int8", "int4", "mxfp4", "nvfp4" or "mxfp8". For the first three,
            the dtype of `data` tells.
        zero: Like `scale`, integer or float. For int4 it is 8 by default, and otherwise 0.
        perm: Stored column `j` is the value's column `perm[j]`.
        global_scale: For nvfp4, whose `scale` is e4m3: a float32 for each matrix, which multiplies.
    """

    parts: Parts
    transposed: bool  # whether the value is the transpose of what `parts` holds
    memo: Any = None  # what products have worked out about its layout; it is not saved
    handlers: ClassVar[dict[Any, Callable[..., Any]]] = {}  # by ATen operation

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor | None = None,
        *,
        block: Block | None = None,
        format: str | None = None,
        zero: Tensor | None = None,
        perm: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
        global_scale: Tensor | float | None = None,
        requires_grad: bool = False,
    ) -> "Quantized":
        if isinstance(data, Quantized) and scale is None:  # as accelerate remakes a parameter
            return torch.nn.Parameter(data, requires_grad)  # type: ignore[return-value]
        made = cls.of(_checked(data, scale, zero, global_scale, perm, block, format), dtype)
        return made.requires_grad_() if requires_grad else made  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass  # `__new__` has done it all

    @classmethod
    def of(cls, parts: Parts, dtype: torch.dtype, transposed: bool = False) -> "Quantized":
        """From parts that are known to fit together."""
        if dtype not in VALUE_DTYPES:
            raise TypeError(f"dtype is {dtype}: want float16, bfloat16 or float32")
        shape = parts.shape
        if transposed:
            shape = (*shape[:-2], shape[-1], shape[-2])
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=parts.data.device)
        made.parts, made.transposed = parts, transposed
        return made

    def _oriented(self, t: Tensor) -> Tensor:
        return t.mT if self.transposed else t

    @property
    def qdata(self) -> Tensor:
        """The codes in their public order. Those of a prepacked tensor may be a copy."""
        return self._oriented(self.parts.ordered(False).data)

    @property
    def scale(self) -> Tensor:
        return self._oriented(self.parts.scale)

    @property
    def zero(self) -> Tensor | None:
        return None if self.parts.zero is None else self._oriented(self.parts.zero)

    @property
    def global_scale(self) -> Tensor | None:
        """`[..., 1, 1]`. Matrices that `cat` has joined keep their own, as one for each row."""
        held = self.parts.global_scale
        return None if held is None else self._oriented(held)

    @property
    def perm(self) -> Tensor | None:
        return self.parts.perm

    @property
    def block(self) -> Block:
        return self.parts.block[::-1] if self.transposed else self.parts.block

    @property
    def format(self) -> str:
        return self.parts.format.name

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The value as a plain tensor, worked out in float32 and rounded once."""
        data, scale, _, perm, _, format, *_ = parts = self.parts.ordered(False)
        zero = parts.zero
        offset = format.zero if zero is None else spread(zero, parts.sides, parts.shape)
        values = (decode(data, format) - offset) * spread(scale, parts.sides, parts.shape)
        if parts.global_scale is not None:
            values = values * spread(parts.global_scale, parts.sides, parts.shape)
        if perm is not None:
            values = values[..., perm.argsort()]
        return self._oriented(values.to(dtype or self.dtype))

    def __repr__(self) -> str:  # type: ignore[override]
        about = f"{self.format}, block={self.block}, dtype={self.dtype}, device='{self.device}'"
        return f"Quantized({list(self.shape)}, {about})"

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, value: Tensor) -> None:
        """PyTorch's own would swap the shape, dtype and device, and keep the old codes."""
        if not isinstance(value, Quantized):
            came = f"the data of {self!r} was set to a plain tensor"
            raise ValueError(f"{came}: want a Quantized, or for a model, tw.unpatch(model) first")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.parts, self.transposed, self.memo = value.parts, value.transposed, None

    def share_memory_(self) -> "Quantized":
        """It has no storage of its own, and PyTorch's would crash on that."""
        for name in self.__tensor_flatten__()[0]:
            getattr(self, name).share_memory_()
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _restored, (tuple(self.shape), self.dtype, self.requires_grad, self.__getstate__())

    def __getstate__(self) -> dict[str, Any]:
        """What `prepack` has done is private, and is not saved."""
        state = {name: value for name, value in self.__dict__.items() if name != "memo"}
        return state | {"parts": self.parts.ordered(False)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Kernels trust the parts to fit together, and a file may be damaged."""
        self.__dict__.update(state)
        data, scale, _, _, block, format, *_ = saved = self.parts
        parts = _checked(data, scale, saved.zero, saved.global_scale, None, block, format.name)
        self.parts = saved._replace(extra=parts.extra)
        shape = Quantized.of(parts, self.dtype, self.transposed).shape
        if shape != self.shape:
            raise ValueError(f"the saved codes are {list(shape)}: want {list(self.shape)}")

    # `torch.compile` tells tensors apart by identity, so these are never fresh views.
    _codes = property(lambda self: self.parts.data)
    _scale = property(lambda self: self.parts.scale)
    _extra = property(lambda self: self.parts.extra)

    # With these two, `Module.to` and `Parameter` treat it as a container of tensors.
    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        """By their public names where it can: of a graph's own tensors, only these can be read."""
        parts = self.parts
        names = _names(parts.format, self.transposed or parts.shuffled)
        present = [name for name, t in zip(names, parts[:4], strict=True) if t is not None]
        return present, (parts.block, self.format, parts.shuffled, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], about: tuple[Any, ...], size: object, stride: object
    ) -> "Quantized":
        block, format, shuffled, dtype, transposed = about
        data, scale, extra, perm = _names(FORMATS[format], transposed or shuffled)
        stored = (tensors[data], tensors[scale], tensors.get(extra), tensors.get(perm))
        parts = Parts(*stored, block, FORMATS[format], shuffled=shuffled)
        return Quantized.of(parts, dtype, transposed)

    def _stable_hash_for_caching(self) -> str:
        """For the cache of compiled graphs. PyTorch's default fails on dynamic shapes."""
        names, about = self.__tensor_flatten__()
        stored = [getattr(self, name) for name in names]
        layouts = [(t.shape, t.stride(), t.storage_offset(), t.dtype, t.device) for t in stored]
        return repr((names, about, layouts, self.requires_grad, self.is_inference()))

    # Without a Python `__torch_function__`, reading `.shape` costs what it does on any tensor.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        handler = cls.handlers.get(func.overloadpacket)
        if handler is not None and func.is_view:  # A view has a version counter if its base does.
            with torch.inference_mode(args[0].is_inference()):
                return handler(*args, **(kwargs or {}))
        if handler is not None:
            return handler(*args, **(kwargs or {}))
        # Under inference mode, operations such as `.T` and `linear` arrive whole.
        result = func.decompose(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise ValueError(
                f"{func.overloadpacket} takes no Quantized tensor: dequantize() it first"
            )
        return result


def _names(format: Format, private: bool) -> tuple[str, ...]:
    """Of the attributes that hold the tensors of `Parts`."""
    if private:
        return "_codes", "_scale", "_extra", "perm"
    return "qdata", "scale", "global_scale" if format.has_global_scale else "zero", "perm"


def _restored(
    shape: Sequence[int], dtype: torch.dtype, requires_grad: bool, state: dict[str, Any]
) -> Quantized:
    """Saved files name this function. The device is wherever `map_location` has put the codes."""
    device = state["parts"].data.device
    made = Tensor._make_wrapper_subclass(Quantized, shape, dtype=dtype, device=device)
    made.__setstate__(state)
    return made.requires_grad_(requires_grad)  # type: ignore[return-value]


torch.serialization.add_safe_globals([Quantized, Parts, Format, _restored])
