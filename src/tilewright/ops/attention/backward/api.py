"""`attention` where a gradient is wanted: its way into autograd, and its custom ops."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import Key, bare_key, check_dense
from tilewright.core.modes import mode
from tilewright.ops.attention.arguments import ATTENTION_NAMES
from tilewright.ops.attention.backward.op import Backward
from tilewright.ops.attention.op import Attention
from tilewright.ops.attention.plan.problem import MAX_HEAD_SIZE, Options, Tensors
from tilewright.planning.matrix import VECTOR_BYTES

# A call is these tensors, of which the first four have gradients, and then these options.
TENSORS = ("q", "k", "v", "sinks", "slopes", "starts", "key_starts")
OPTIONS = (
    "bool causal, float? softmax_scale, SymInt left, SymInt right, float softcap, "
    "SymInt? max_queries, SymInt? max_keys"
)


def wants_gradient(t: Tensors) -> bool:
    for x in (t.q, t.k, t.v, t.sinks, t.slopes):  # A generator would cost a microsecond.
        if isinstance(x, Tensor) and x.requires_grad:
            return True
    return False


def differentiable(t: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp."""
    for name, x in zip(ATTENTION_NAMES, t, strict=True):
        if x is not None or name == "q":
            check_dense(name, x)
    if t.slopes is not None and t.slopes.requires_grad:
        came = "alibi_slopes requires grad, and attention has no gradient for it"
        raise ValueError(f"{came}: want a detached tensor")
    for name, x in (("k", t.k), ("v", t.v)):
        if x.dim() and x.shape[-1] > MAX_HEAD_SIZE:
            came = f"{name} has heads of size {x.shape[-1]}, and a tensor requires grad"
            raise ValueError(f"{came}: want at most {MAX_HEAD_SIZE}, or torch.no_grad()")
    return (_custom_forward if custom.tracing() else _Differentiable.apply)(
        *(getattr(t, name) for name in TENSORS),
        *(options.causal, options.softmax_scale, *options.window, options.softcap),
        *(options.max_queries, options.max_keys),
    )


def _unpacked(call: tuple[Any, ...]) -> tuple[Tensors, tuple[Key | None, ...], Options]:
    t = Tensors(**dict(zip(TENSORS, call, strict=False)))
    causal, scale, left, right, softcap, *longest = call[len(TENSORS) :]
    options = Options(
        True, causal, False, 1.0, 1.0, scale, (left, right), softcap, 0, True, *longest
    )
    return t, tuple(x if x is None else bare_key(x) for x in t), options


def _forward(*call: Any) -> tuple[Tensor, Tensor]:
    t, keys, options = _unpacked(call)
    op = Attention.of(mode.now, keys, options, False)
    return op.run(t, op.length_of(None))


def _backward(
    dout: Tensor, dlse: Tensor | None, out: Tensor, lse: Tensor, *call: Any
) -> tuple[Tensor, ...]:
    """The gradients of `q`, `k` and `v`, and the deltas."""
    dout, out, lse = dout.contiguous(), out.contiguous(), lse.contiguous()
    dlse = None if dlse is None else dlse.contiguous()
    if out.data_ptr() % VECTOR_BYTES:  # It was aligned, but a hook on saved tensors may move it.
        out = out.clone()
    t, keys, options = _unpacked(call)
    upstream = (None if x is None else bare_key(x) for x in (dout, dlse))
    op = Backward.of(mode.now, keys, options, *upstream)
    t = t._replace(k=None, v=None, k_cache=t.k, v_cache=t.v, out=out, lse=lse)
    grads = op.run(t, dout, dlse)
    return grads.q, grads.k, grads.v, grads.deltas


def _of_sinks(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    """A sink is a logit whose value is zero."""
    terms = ((sinks.float()[:, None] - lse).exp() * deltas).where(lse != -torch.inf, 0)
    return -terms.sum((0, 2) if lse.dim() == 3 else 1).to(sinks.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[: len(TENSORS)])
    ctx.options = inputs[len(TENSORS) :][: len(OPTIONS.split(","))]


def _gradients(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Any, ...]:
    (out, lse, *tensors), needs = ctx.saved_tensors, ctx.needs_input_grad
    dout = torch.zeros_like(out) if dout is None else dout
    # Under `create_graph`, the custom op leaves its refusal in the graph.
    run = _custom_backward if custom.tracing() or torch.is_grad_enabled() else _backward
    dq, dk, dv, deltas = run(dout, dlse, out, lse, *tensors, *ctx.options)
    dsinks = _of_sinks(tensors[3], lse, deltas) if needs[3] else None
    return dq, dk, dv, dsinks, *custom.no_gradients(needs[4:])


def _refuse(ctx: Any, *grads: Tensor) -> None:
    came = "a gradient of tw.attention is being differentiated, and it has no second derivative"
    raise ValueError(f"{came}: want its gradients detached")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*call)
        _save(ctx, call, results)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        return _gradients(ctx, *grads)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *outer, queries, heads, _ = q.shape
    lse = q.new_empty((*outer, heads, queries), dtype=torch.float32)
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    lse, q, k, v = arguments[3:7]
    return tuple(x.new_empty(x.shape) for x in (q, k, v, lse))


_CALL = ", ".join([*(f"Tensor{'?' * (x not in 'qkv')} {x}" for x in TENSORS), OPTIONS])
_custom_forward = custom.define(
    "attention", _CALL, "(Tensor, Tensor)", _forward, _fake_forward, (_save, _gradients)
)
_custom_backward = custom.define(
    "attention_backward",
    f"Tensor dout, Tensor? dlse, Tensor out, Tensor lse, {_CALL}",
    "(Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    (None, _refuse),
)
