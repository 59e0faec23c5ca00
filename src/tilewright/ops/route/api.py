"""`route`."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import bare_key, check_dense
from tilewright.core.modes import mode
from tilewright.core.operands import check_count, check_dtype
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.route.op import Route, RouteGradient
from tilewright.ops.route.plan import MAX_GROUPS
from tilewright.planning.matrix import MAX_COUNT, MAX_EXPERTS

SCORINGS = ("softmax", "sigmoid")


def _check(logits: Tensor, bias: Tensor | None, top_k: int, groups: int, top_groups: int) -> None:
    for name, t in (("logits", logits), ("bias", logits if bias is None else bias)):
        check_dense(name, t)
        check_dtype(name, t.dtype, VALUE_DTYPES)
    if logits.dim() != 2 or not 1 <= logits.shape[1] <= MAX_EXPERTS:
        came = f"logits is {list(logits.shape)}"
        raise ValueError(f"{came}: want [tokens, experts], with 1 to {MAX_EXPERTS} experts")
    tokens, experts = logits.shape
    if tokens > MAX_COUNT:
        raise ValueError(f"logits has {tokens} tokens: want at most {MAX_COUNT}")
    if bias is not None and (bias.shape != (experts,) or bias.device != logits.device):
        came = f"bias is {list(bias.shape)} on {bias.device}"
        raise ValueError(f"{came}: want [{experts}] on {logits.device}, as the logits are")
    check_count("groups", groups, MAX_GROUPS)
    if experts % groups:
        raise ValueError(f"groups is {groups}: want a divisor of the {experts} experts")
    check_count("top_groups", top_groups, groups, "groups")
    check_count("top_k", top_k, experts // groups * top_groups, "experts to choose from")


def _check_padding(padding: Tensor, logits: Tensor) -> None:
    check_dense("padding", padding)
    check_dtype("padding", padding.dtype, (torch.bool,))
    if padding.shape != logits.shape[:1] or padding.device != logits.device:
        came = f"padding is {list(padding.shape)} on {padding.device}"
        raise ValueError(f"{came}: want [{len(logits)}] on {logits.device}, one for each token")


def route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    padding: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` best experts, best first: float32 weights and int32 ids, `[T, top_k]`.

    The ids are distinct and valid whatever the logits. A tie goes to the lower id, and NaN is last.
    The weights have a gradient for the logits.

    Args:
        logits: `[T, experts]`.
        scoring: "softmax" or "sigmoid", which turns logits into scores.
        renormalize: Divide the chosen scores by their sum.
        bias: `[experts]`, added to the scores for choosing only.
        groups: The experts form so many groups, and only the `top_groups` best are chosen from.
            A group scores the sum of its best two with a `bias`, and otherwise its best.
        scale: Multiplies the weights.
        padding: `[T]`, true for each row that only fills the batch up. Its ids are -1 instead, so
            `fused_moe` reads no expert for it.
    """
    _check(logits, bias, top_k, groups, top_groups)
    if scoring not in SCORINGS:
        raise ValueError(f"scoring must be 'softmax' or 'sigmoid', got {scoring!r}")
    if not isinstance(scale, Real):
        raise TypeError(f"scale must be a number, got {scale!r}")
    if padding is not None:
        _check_padding(padding, logits)
    how = (top_k, scoring == "sigmoid", bool(renormalize), groups, top_groups)
    if custom.tracing() or (logits.requires_grad and torch.is_grad_enabled()):
        return _custom(logits, None if bias is None else bias.detach(), padding, float(scale), *how)
    return _real(logits, bias, padding, float(scale), *how)


def _real(logits: Tensor, bias: Any, padding: Any, scale: float, *how: Any) -> Any:
    bias = None if bias is None else bias.contiguous()  # The kernel indexes it in 32 bits.
    padding = None if padding is None else padding.contiguous()
    key = (bare_key(logits), None if bias is None else bare_key(bias), padding is not None)
    return Route.of(mode.now, *key, *how).run(logits, bias, padding, scale)


def _fake(logits: Tensor, bias: Any, padding: Any, scale: float, top_k: int, *_: Any) -> Any:
    shape = (logits.shape[0], top_k)
    return tuple(logits.new_empty(shape, dtype=dtype) for dtype in (torch.float32, torch.int32))


def _real_gradient(logits: Tensor, ids: Tensor, grad: Tensor, scale: float, *how: bool) -> Tensor:
    op = RouteGradient.of(mode.now, bare_key(logits), ids.shape[1], *how)
    return op.run(logits, ids.contiguous(), grad.contiguous(), scale)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """The ids are copied, since callers go on to map or mask them in place."""
    logits, _, _, scale, _, sigmoid, renormalize, *_ = inputs
    ctx.how = (scale, sigmoid, renormalize)
    ctx.save_for_backward(logits, output[1].clone())


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    custom.refuse_second_derivative("route")
    of_logits = _custom_gradient(*ctx.saved_tensors, grad, *ctx.how)
    return of_logits, *custom.no_gradients(ctx.needs_input_grad[1:])


_custom_gradient = custom.define(
    "route_gradient",
    "Tensor logits, Tensor ids, Tensor grad, float scale, bool sigmoid, bool renormalize",
    "Tensor",
    _real_gradient,
    lambda logits, *_: logits.new_empty(logits.shape),
)
_custom = custom.define(
    "route",
    "Tensor logits, Tensor? bias, Tensor? padding, float scale, int top_k, bool sigmoid, "
    "bool renormalize, int groups, int top_groups",
    "(Tensor, Tensor)",
    _real,
    _fake,
    (_save, _backward),
)
