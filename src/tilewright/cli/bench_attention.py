"""`tilewright bench attention`."""

from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from tilewright.cli import report
from tilewright.cli.options import DType, best_device, three_sizes
from tilewright.cli.timing import copies_for, race
from tilewright.ops.attention.calls import attention_with_kvcache
from tilewright.ops.plan import plan
from tilewright.planning.product import cdiv
from tilewright.runtime.devices import describe, target_of

DECODING = [(1, 1, 1024), (1, 1, 8192), (1, 1, 65536), (16, 1, 4096), (256, 1, 1024)]
GPU_SHAPES = [*DECODING, (8, 512, 512), (1, 4096, 4096)]
CPU_SHAPES = [(1, 1, 512), (4, 1, 256), (1, 128, 128)]


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # 0 for a contiguous cache


def _paged(cache: Tensor, table: Tensor, page_size: int) -> Tensor:
    padded = F.pad(cache, (0, 0, 0, 0, 0, -cache.shape[1] % page_size))
    pages = padded.view(-1, page_size, *cache.shape[2:])
    return pages[table.flatten().argsort()]


def _stock(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    causal = q.shape[1] == k.shape[1]
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, enable_gqa=True
    ).transpose(1, 2)


def measure(
    shape: tuple[int, int, int], layer: Layer, dtype: torch.dtype, device: torch.device
) -> dict[str, Any]:
    batch, queries, keys = shape
    cache_bytes = 2 * batch * keys * layer.kv_heads * layer.head_size * dtype.itemsize
    calls = copies_for(cache_bytes, device)
    q = torch.randn(batch, queries, layer.heads, layer.head_size, dtype=dtype, device=device)
    plain = torch.randn(
        calls, 2, batch, keys, layer.kv_heads, layer.head_size, dtype=dtype, device=device
    )
    flat: list[tuple[Tensor, Tensor]] = [(k, v) for k, v in plain]
    caches = flat
    lengths = torch.full((batch,), keys, dtype=torch.int32, device=device)
    options: dict[str, Any] = {"cache_seqlens": lengths, "causal": True}
    if page_size := layer.page_size:
        table = torch.randperm(batch * cdiv(keys, page_size), device=device).int().view(batch, -1)
        caches = [(_paged(k, table, page_size), _paged(v, table, page_size)) for k, v in flat]
        options["block_table"] = table
    mask = None
    if 1 < queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    ours = attention_with_kvcache(q, *caches[0], **options)[:1]
    exact = _stock(q[:1].float(), flat[0][0][:1].float(), flat[0][1][:1].float(), mask)
    runs = {
        "pytorch": lambda i: _stock(q, flat[i][0], flat[i][1], mask),
        "tilewright": lambda i: attention_with_kvcache(q, *caches[i], **options),
    }
    us = race(runs, calls, device)
    flops = 4 * batch * layer.heads * layer.head_size * queries * (keys - (queries - 1) / 2)
    return report.row_of("x".join(map(str, shape)), us, ours, exact) | {
        "gb_per_s": round(cache_bytes / us["tilewright"] / 1e3, 2),
        "tflops": round(flops / us["tilewright"] / 1e6, 2),
        "plan": plan(attention_with_kvcache, q, *caches[0], **options).name,
    }


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BxQxK]...", help="Sequences, and the queries and keys of each."),
    ] = None,
    dtype: DType = DType.bfloat16,
    heads: Annotated[int, typer.Option(min=1)] = 32,
    kv_heads: Annotated[int, typer.Option(min=1)] = 8,
    head_size: Annotated[int, typer.Option(min=1)] = 128,
    page_size: Annotated[int, typer.Option(min=0, help="0 for a contiguous cache.")] = 16,
    json_file: report.JsonFile = None,
    plot: report.Plot = None,
) -> None:
    """Time causal attention over a KV cache beside PyTorch's, which gets a contiguous one."""
    device, layer = best_device(), Layer(heads, kv_heads, head_size, page_size)
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    for _, queries, keys in sizes:
        if queries > keys:
            raise ValueError(
                f"a shape has {queries} queries and {keys} keys: want no more queries than keys"
            )
    words = describe(device, dtype.torch)
    if device.type == "cuda":
        words = f"{target_of(device).name} ({dtype}, the portable kernels)"
    report.run(
        report.Subject(
            "B x Q x K", {"gb_per_s": "GB/s", "tflops": "TFLOP/s"}, words, layer._asdict()
        ),
        lambda shape: measure(shape, layer, dtype.torch, device),
        sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES),
        json_file,
        plot,
    )
