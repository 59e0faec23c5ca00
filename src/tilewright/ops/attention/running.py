"""Runs a call on a KV cache: straight away, or as one of three custom ops."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.modes import mode
from tilewright.ops.attention.arguments import Request, keys_of
from tilewright.ops.attention.op import prepare
from tilewright.ops.attention.plan.problem import Options, Tensors

INPUTS = Tensors._fields.index("out")
OPTIONS = (
    "SymInt? length, bool attends, bool causal, bool interleaved, float k_factor, float v_factor, "
    "float? softmax_scale, int[2] window, float softcap, int splits, bool wants_lse, "
    "SymInt? max_queries, bool invariant"
)


def run(request: Request) -> tuple[Tensor | None, Tensor | None]:
    """The result or the rotated queries, and the log-sum-exp."""
    if not custom.tracing():
        return _launch(*request)
    t, options, length = request
    ops, writes = torch.ops.tilewright, t.k is not None and t.k_cache is not None
    op = ops.append_kv if not options.attends else ops.append_and_attend if writes else ops.attend
    out, lse = op(*t[:INPUTS], length, *options)
    return out if _has_out(t, options) else None, lse if options.wants_lse else None


def _launch(
    t: Tensors, options: Options, length: int | None
) -> tuple[Tensor | None, Tensor | None]:
    return prepare(keys_of(t), options, length is not None, mode.static_weights)(t, length)


def _has_out(t: Tensors, options: Options) -> bool:
    return t.q is not None and (options.attends or t.cos is not None)


def _request(arguments: tuple[Any, ...]) -> Request:
    options = Options(*arguments[INPUTS + 1 :])
    options = options._replace(window=(options.window[0], options.window[1]))
    return Request(Tensors(*arguments[:INPUTS]), options, arguments[INPUTS])


def _tensors(t: Tensors, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, ...]:
    """An op's results cannot be None, so an absent one is empty."""
    like = next(x for x in t if x is not None)
    return tuple(like.new_empty(0) if x is None else x for x in (out, lse))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    request = _request(arguments)
    return _tensors(request.tensors, *_launch(*request))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    (t, options, _), out, lse = _request(arguments), None, None
    if _has_out(t, options):
        values = next(x for x in (t.v, t.v_cache, t.q) if x is not None) if options.attends else t.q
        out = t.q.new_empty((*t.q.shape[:-1], values.shape[-1]))
    if options.wants_lse:
        *outer, queries, heads, _ = t.q.shape
        lse = t.q.new_empty((*outer, heads, queries), dtype=torch.float32)
    return _tensors(t, out, lse)


def _define(name: str, **types: str) -> None:
    tensors = ", ".join(f"{types.get(x, 'Tensor?')} {x}" for x in Tensors._fields[:INPUTS])
    custom.define(name, f"{tensors}, {OPTIONS}", "(Tensor, Tensor)", _real, _fake)


_define("append_kv", k_cache="Tensor(a!)", v_cache="Tensor(b!)")
_define("append_and_attend", k_cache="Tensor(a!)", v_cache="Tensor(b!)")
_define("attend")
