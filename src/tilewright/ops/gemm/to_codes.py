"""A GEMM whose result is quantized: by its own epilogue, unless a second launch is quicker."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import fold
from tilewright.core.operands import check_static_scale
from tilewright.formats.numbers import FORMATS, named_format
from tilewright.formats.quantized import Parts, Quantized, check_block
from tilewright.ops.gemm.checks import result_shape
from tilewright.ops.gemm.launch.launcher import at_hand
from tilewright.ops.gemm.op import Gemm, gemm_of
from tilewright.ops.gemm.operands import check_apart, lined_up
from tilewright.ops.gemm.options import NO_PINS, Codes, Options, options_from
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.launches import Launch, Pins
from tilewright.ops.quantize.op import Quantize, unfilled
from tilewright.planning.matrix import Matrix, power_of_two
from tilewright.planning.plan import Plan
from tilewright.planning.rounding import Rounding

FUSED_FORMATS = ("fp8", "bf8")  # The others mark a NaN in its block's scale, or pack their codes.
LAUNCH_US = 2.5  # that a second one adds, before it moves anything
BLOCKS = (16, 32, 64, 128, 256)  # that a tile can hold whole


class GemmToCodes(Gemm):
    """It is run as a `Gemm` is, with any static scale in place of `out`, and gives `Parts`."""

    def prepare(self, *fields: Any) -> None:
        options: Options = fields[0]
        self.codes = codes = cast(Codes, options.codes)
        super().prepare(*fields)
        self.values, static = self.out, torch.float32 if codes.static else None
        self.encode = Quantize(self.modes, self.values, codes.format, codes.block, True, static)
        fused = self._fused(options.pins)
        self.is_fused = fused is not None
        if fused:
            (self.launch, self.plan), self.out, self.has_pointwise = fused, self.encode.data, True
        else:
            notes = filter(None, (self.plan.note, "quantizing the result is a launch of its own"))
            self.plan = replace(self.plan, note="; ".join(notes))

    def _rounding(self) -> Rounding | None:
        like, static = self.encode.like, self.codes.static
        rows, cols = like.sides
        block = power_of_two(max(cols, BLOCKS[0])) if cols == like.shape[-1] else cols
        # Under `batch_invariant`, every M must have the same kernel.
        in_tiles = rows == 1 and block in BLOCKS and not self.modes.invariant
        if not (all(like.shape) and (static or in_tiles)):
            return None
        return Rounding.of(like.format, 0 if static else block, static, self.target)

    def _fused(self, pins: Pins) -> tuple[Launch, Plan] | None:
        if (rounding := self._rounding()) is None:
            return None
        plain, blocks = self.launch, self.encode.scale.shape[-1]
        scales = Matrix(torch.float32, plain.problem.m * blocks, blocks, 1)
        problem = plain.problem._replace(
            out=cast(Matrix, fold(self.encode.data, self.batch_dims)),
            aux=(*plain.problem.aux, Matrix(torch.float32, 0, 0, 0) if rounding.static else scales),
            rounding=rounding,
        )
        same = pins._replace(pipeline=plain.tiling.family, invariant=self.modes.invariant)
        try:
            launch, plan = choose(problem, self.target, same, at_hand(self.gpu))
        except ValueError:  # No tile holds a block.
            return None
        moved = self.values.span_bytes + self.encode.data.span_bytes
        quicker = launch.us <= plain.us + LAUNCH_US + moved / self.target.bytes_per_us
        fits = launch.problem == problem and launch.workspace_bytes <= self.room_bytes
        return (launch, plan) if fits and (quicker or pins != NO_PINS) else None

    def _static(self, scale: Tensor | None) -> Any:
        return None if scale is None else scale.expand(self.encode.scale.shape).contiguous()

    def reference(self, a: Tensor, b: Tensor, *rest: Any) -> Any:
        bias, aux, scale, *others = rest
        values = super().reference(a, b, bias, aux, self.values.empty(), *others)
        return self.encode.reference(values, self._static(scale))

    def compile(self) -> Callable[..., Any]:
        multiply, like = super().compile(), self.encode.like
        encode: Any = None if self.is_fused else self.encode.compile()

        def apart(a: Any, b: Any, bias: Any, aux: Any, scale: Any, *rest: Any) -> Parts:
            return encode(multiply(a, b, bias, aux, None, *rest), self._static(scale), rest[-1])

        def fused(a: Any, b: Any, bias: Any, aux: Sequence[Any], scale: Any, *rest: Any) -> Parts:
            scales = self.encode.scale.empty() if scale is None else scale
            data = multiply(a, b, bias, (*aux, scales), None, *rest)
            return Parts(data, scales if scale is None else self._static(scale), *like[2:])

        return fused if self.is_fused else apart


def checked_codes(x: Any, weight: Any, out: Any, format: Any, block: Any, scale: Any) -> Codes:
    if format is None:
        name = "out_scale" if block is None else "out_block"
        raise ValueError(f"{name} needs an out_format, such as 'fp8', got None")
    named_format("out_format", format)
    if out is not None:
        raise ValueError(f"out is given with out_format={format!r}: want out=None")
    for name, t in (("x", x), ("weight", weight)):
        if not isinstance(t, Tensor) or t.dim() < 2:
            came = list(t.shape) if isinstance(t, Tensor) else type(t).__name__
            raise ValueError(f"{name} is {came}: with out_format, want two dimensions or more")
    if scale is not None:
        check_static_scale("out_scale", scale, x, format)
    default = (1, -1) if scale is None else (-1, -1)
    return Codes(format, default if block is None else check_block(block), scale is not None)


def multiply_to_codes(options: Options, a: Tensor, b: Tensor, *rest: Any) -> Quantized:
    """As a custom op, or straight to its kernel. The last argument is the result's `dtype`."""
    bias, aux, numbers, input_scale, scale, workspace, dtype = rest
    format, block, _ = cast(Codes, options.codes)
    scale = (
        None if scale is None else cast(Tensor, custom.as_tensor(scale, a)).float().reshape(1, 1)
    )
    if not custom.tracing():
        return Quantized.of(_launch(options, a, b, *rest[:4], scale, workspace), dtype)
    tensors = (a, b, bias, list(aux), list(numbers), custom.as_tensor(input_scale, a), scale)
    data, scales = _custom(*tensors, options.text(), options.out_dtype)
    return Quantized(data, scales, block=block, format=format, dtype=dtype)


def _launch(options: Options, a: Tensor, b: Tensor, *rest: Any) -> Parts:
    bias, aux, numbers, input_scale, scale, workspace = rest
    a, b, input_scales, _ = lined_up(options, a, b, input_scale, None)
    op = gemm_of(GemmToCodes, options, a, b, bias, aux, None, input_scales, workspace)
    if workspace is not None:
        check_apart(workspace, a, b, bias, *aux)
    return op.run(a, b, bias, aux, scale, input_scales, workspace, numbers)


def _real(a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bias, aux, numbers, input_scale, scale, text, out_dtype = rest
    given = (bias, aux, tuple(numbers), input_scale, scale, None)
    parts = _launch(options_from(text, out_dtype), a, b, *given)
    return parts.data, parts.scale if scale is None else parts.scale.clone()


def _fake(a: Tensor, b: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    options = options_from(*rest[-2:])
    format, block, _ = cast(Codes, options.codes)
    values = torch.empty(result_shape(options, a.shape, b.shape), device=a.device)
    return unfilled(values, FORMATS[format], block, True)[:2]


_custom = custom.define(
    "gemm_to_codes",
    "Tensor a, Tensor b, Tensor? bias, Tensor[] aux, float[] numbers, Tensor? input_scale, "
    "Tensor? out_scale, str options, ScalarType? out_dtype",
    "(Tensor, Tensor)",
    _real,
    _fake,
)
