"""A GEMM's gradients. Their own GEMMs run on the same kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.core.modes import within
from tilewright.core.operands import unpermuted
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.options import Options
from tilewright.pointwise.expression import Epilogue


@within(invariant=False, static_weights=False)
def gradients(
    multiply: Callable[..., Tensor],
    options: Options,
    numbers: tuple[float, ...],
    input_scale: Tensor | float | None,
    tensors: Sequence[Any],
    wanted: Sequence[bool],
    grad: Tensor,
) -> list[Any]:
    """Those of `tensors`, which are `a`, `b`, the bias and each aux.

    The sums are made again if the epilogue needs them. Quantizing the input counts as the identity.
    """
    (a, b, *pointwise), epilogue = tensors, options.epilogue
    if epilogue.gate or epilogue.function:
        bare = Options(options.linear, out_dtype=torch.float32, input_dtype=options.input_dtype)
        sums = multiply(bare, a, b, input_scale=input_scale)
        grad, *grads = _of_epilogue(epilogue, numbers, [sums, *pointwise], wanted[2:], grad)
    else:
        grads = [grad.sum_to_size(pointwise[0].shape) if wanted[2] else None]
    gemm = partial(multiply, Options(linear=False))
    grad = grad.to(b.dtype if isinstance(a, Quantized) else a.dtype)
    grad_a = _of_a(gemm, grad, b if options.linear else b.mT, a) if wanted[0] else None
    grad_b = _of_b(gemm, grad, a, b, options.linear) if wanted[1] else None
    return [grad_a, grad_b, *grads]


def _of_a(gemm: Callable[..., Tensor], grad: Tensor, weight: Tensor, a: Tensor) -> Tensor:
    if isinstance(weight, Quantized) and weight.perm is not None:
        return _of_a(gemm, grad, unpermuted(weight), a)[..., weight.perm.argsort()]
    return gemm(torch.atleast_2d(grad), weight).sum_to_size(a.shape)


def _of_b(gemm: Callable[..., Tensor], grad: Tensor, a: Tensor, b: Tensor, linear: bool) -> Tensor:
    if b.dim() == 2 and not isinstance(a, Quantized):  # Then the batch is only more rows.
        grad, a = (torch.atleast_2d(t).flatten(0, -2) for t in (grad, a))
    return (gemm(grad.mT, a) if linear else gemm(a.mT, grad)).sum_to_size(b.shape)


def _of_epilogue(
    epilogue: Epilogue,
    numbers: tuple[float, ...],
    tensors: list[Any],
    wanted: Sequence[bool],
    grad: Tensor,
) -> list[Any]:
    """The gradients of the sums, the bias and each aux."""
    again, wanted = torch.is_grad_enabled(), (True, *wanted)  # A second derivative may follow.

    def start(t: Tensor, wants: bool) -> Tensor:
        return t.view_as(t) if again and t.requires_grad else t.detach().requires_grad_(wants)

    with torch.enable_grad():
        pairs = zip(tensors, wanted, strict=True)
        starts: list[Any] = [None if t is None else start(t, wants) for t, wants in pairs]
        sums, bias, *aux = starts
        halves = () if bias is None else bias.tensor_split(2) if epilogue.gate else (bias,)
        value = epilogue.evaluate(
            sums.tensor_split(epilogue.num_accs, -1), [*halves, *aux], numbers
        )
    asked = [t for t, wants in zip(starts, wanted, strict=True) if wants]
    found = iter(
        torch.autograd.grad(value, asked, grad.float(), create_graph=again, materialize_grads=True)
        if value.requires_grad
        else map(torch.zeros_like, asked)
    )
    return [next(found) if wants else None for wants in wanted]
