"""The calls of `tilewright check`. Each runs on the card, and on the CPU's reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS
from tilewright.models.patch import DEFAULT_BLOCKS
from tilewright.ops.attention.api import attention, attention_with_kvcache
from tilewright.ops.gemm.api import linear
from tilewright.ops.moe.api import fused_moe
from tilewright.ops.quantize.api import prepack, quantize
from tilewright.ops.route.api import route
from tilewright.planning.schedules import StreamK

ROUNDED = 2**-7  # Both sides round to bfloat16, and experts and attention do so on the way too.
REQUANTIZED = 2**-5  # The same can move a hidden value to the next fp8 code.


class Case(NamedTuple):
    name: str
    call: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]  # on the CPU
    tolerance: float = ROUNDED  # relative, over the whole result


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape).bfloat16()


def _weight(*shape: int, format: str | None = None, rows: int = 1) -> Tensor:
    plain = _normal(*shape) * shape[-1] ** -0.5
    if format is None:
        return plain
    block = (rows, 128) if rows > 1 else DEFAULT_BLOCKS[format]
    return prepack(quantize(plain, format, block=block))


def _gradients(call: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    leaves = [t.detach().requires_grad_() for t in tensors]
    gradients = torch.autograd.grad(call(*leaves).float().square().sum(), leaves)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _products(m: int) -> Iterator[Case]:
    x, weight = _normal(m, 1024), _weight(768, 1024)
    yield Case("bfloat16", linear, (x, weight))
    yield Case("float16, gated", partial(linear, gate="silu"), (x.half(), weight.half()))
    yield Case("float32", linear, (x.float(), weight.float()), 2**-18)
    yield Case("Stream-K", partial(linear, schedule=StreamK(7)), (x, weight))
    for format in FORMATS:
        yield Case(f"{format} weights", linear, (x, _weight(768, 1024, format=format)))
    for inputs, format, rows in (("fp8", "fp8", 128), ("int8", "int8", 1), ("fp8", "int4", 1)):
        tensors = (x, _weight(768, 1024, format=format, rows=rows))
        yield Case(f"{inputs} by {format}", partial(linear, input_dtype=inputs), tensors)


def _layer(x: Tensor, gate_up: Tensor, down: Tensor, logits: Tensor, **options: Any) -> Tensor:
    return fused_moe(x, gate_up, down, *route(logits, 2), **options)


def _experts(tokens: int) -> Iterator[Case]:
    def tensors(format: str | None, rows: int = 1) -> tuple[Tensor, ...]:
        stacks = (_weight(8, 512, k, format=format, rows=rows) for k in (512, 256))
        return _normal(tokens, 512), *stacks, torch.randn(tokens, 8)

    yield Case("bfloat16", _layer, tensors(None))
    yield Case("int4 weights", _layer, tensors("int4"))
    yield Case("fp8 by fp8", partial(_layer, input_dtype="fp8"), tensors("fp8", 128), REQUANTIZED)
    yield Case("gradients", partial(_gradients, _layer), tensors(None), 2 * ROUNDED)


def _paged(q: Tensor, k_cache: Tensor, v_cache: Tensor, table: Tensor, *new: Any) -> Tensor:
    options: Any = {"block_table": table, "cache_seqlens": 700, "causal": True}
    return attention_with_kvcache(q, k_cache.clone(), v_cache.clone(), *new, **options)


def _latent(q: Tensor, cache: Tensor) -> Tensor:
    return attention_with_kvcache(q, cache, cache[..., :512], causal=True)


def _attention(queries: int) -> Iterator[Case]:
    q, k, v = (_normal(2, queries, heads, 128) for heads in (8, 2, 2))
    caches, table = _normal(2, 128, 16, 2, 128), torch.randperm(128).int().view(2, 64)
    yield Case("pages", _paged, (q, *caches, table, k, v))
    yield Case("fp8 pages", _paged, (q, *caches.to(torch.float8_e4m3fn), table, k, v))
    yield Case("latent", _latent, (_normal(2, queries, 16, 576), _normal(2, 700, 1, 576)))
    both_ways = partial(_gradients, partial(attention, causal=True))
    yield Case("gradients", both_ways, (q, *_normal(2, 2, 300, 2, 128)), 2 * ROUNDED)


def cases() -> Iterator[Case]:
    torch.manual_seed(0)
    for subject, draw in (("linear", _products), ("moe", _experts), ("attention", _attention)):
        for tokens in (3, 300):
            for case in draw(tokens):
                yield case._replace(name=f"{subject}, {tokens} tokens, {case.name}")
