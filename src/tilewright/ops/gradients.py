"""The product's gradients. Their own products run on the same kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.prepared import Prepared


class Differentiable(torch.autograd.Function):
    """Forward is the fused kernel. Backward makes the sums again if the epilogue needs them."""

    @staticmethod
    def forward(
        ctx: Any,
        call: Prepared,
        gemm: Callable[..., Tensor],
        numbers: tuple[float, ...],
        workspace: Tensor | None,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        *aux: Tensor,
    ) -> Tensor:
        ctx.call, ctx.gemm, ctx.numbers = call, gemm, numbers
        ctx.save_for_backward(a, b, bias, *aux)
        return call(a, b, bias, aux, None, numbers, workspace)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, *pointwise = ctx.saved_tensors
        wants_a, wants_b, *wanted = ctx.needs_input_grad[4:]
        linear, epilogue, gemm = ctx.call.linear, ctx.call.epilogue, ctx.gemm
        left, right = a, b.mT if linear else b
        if linear:
            left = a.reshape(a.shape[:-1].numel(), a.shape[-1])
        with torch.autocast(grad.device.type, enabled=False):
            if epilogue.gate or epilogue.function:
                sums = gemm(left, right, out_dtype=torch.float32).view(
                    *grad.shape[:-1], right.shape[-1]
                )
                grad, *grads = _through_epilogue(ctx, sums, pointwise, wanted, grad)
            else:
                grads = [grad.sum_to_size(pointwise[0].shape) if wanted[0] else None]
            grad = grad.to(a.dtype)
            if linear:
                grad = grad.reshape(left.shape[0], right.shape[1])
                grad_a = gemm(grad, b).view(a.shape) if wants_a else None
                grad_b = gemm(grad.mT, left) if wants_b else None
            else:
                grad_a = gemm(grad, b.mT).sum_to_size(a.shape) if wants_a else None
                grad_b = gemm(a.mT, grad).sum_to_size(b.shape) if wants_b else None
        return None, None, None, None, grad_a, grad_b, *grads


def _through_epilogue(
    ctx: Any, sums: Tensor, tensors: list[Any], wanted: list[bool], grad: Tensor
) -> list[Any]:
    """The gradients of the sums, the bias and each aux."""
    epilogue = ctx.call.epilogue
    leaves = [
        None if t is None else t.detach().requires_grad_(wants)
        for t, wants in zip([sums, *tensors], [True, *wanted], strict=True)
    ]
    total, bias, *aux = leaves
    assert total is not None
    with torch.enable_grad():
        halves = () if bias is None else bias.tensor_split(2) if epilogue.gate else (bias,)
        value = epilogue.evaluate(
            total.tensor_split(epilogue.sums, -1), [*halves, *aux], ctx.numbers
        )
    if value.requires_grad:
        value.backward(grad.float())
    return [torch.zeros_like(sums) if total.grad is None else total.grad] + [
        None if leaf is None else leaf.grad for leaf in leaves[1:]
    ]
