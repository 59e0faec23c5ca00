"""`tilewright bench attention`."""

from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from tilewright.cli import report
from tilewright.cli.options import DType, best_device, three_sizes
from tilewright.cli.peers.attention import Problem, peers_for
from tilewright.cli.peers.entry import WithPeers, admitted
from tilewright.cli.timing import copies_for, race
from tilewright.core.op import plan
from tilewright.ops.attention.api import attention_with_kvcache
from tilewright.planning.matrix import cdiv
from tilewright.runtime.devices import describe

DECODING = [(1, 1, 1024), (1, 1, 8192), (1, 1, 65536), (16, 1, 4096), (256, 1, 1024)]
GPU_SHAPES = [*DECODING, (8, 512, 512), (1, 4096, 4096)]
CPU_SHAPES = [(1, 1, 512), (4, 1, 256), (1, 128, 128)]


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # 0 for a contiguous cache
    append: bool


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


def _appending(k: Tensor, v: Tensor, queries: int, lengths: Tensor) -> dict[str, Any]:
    """Options that write the last keys again. Angles of zero cost the same, and change nothing."""
    angles = k.new_zeros(k.shape[1], k.shape[3] // 2)
    return {
        "k": k[:, -queries:].clone(),
        "v": v[:, -queries:].clone(),
        "cache_seqlens": lengths - queries,
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "rotary_interleaved": False,
    }


def measure(
    shape: tuple[int, int, int],
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    with_peers: bool,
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
    if layer.append:
        options |= _appending(*flat[0], queries, lengths)
    mask = None
    if 1 < queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril(keys - queries)
    ours = attention_with_kvcache(q, *caches[0], **options)
    exact = _stock(q[:1].float(), flat[0][0][:1].float(), flat[0][1][:1].float(), mask)
    runs = {
        "pytorch": lambda i: _stock(q, flat[i][0], flat[i][1], mask),
        "tilewright": lambda i: attention_with_kvcache(q, *caches[i], **options),
    }
    label = "x".join(map(str, shape))
    problem = Problem(q, caches, keys, lengths, options.get("block_table"), runs["pytorch"])
    peers = admitted(peers_for(problem), label, calls, ours, exact) if with_peers else {}
    us = race({**peers, **runs}, calls, device)
    flops = 4 * batch * layer.heads * layer.head_size * queries * (keys - (queries - 1) / 2)
    return report.row_of(label, us, ours, exact) | {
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
    append: Annotated[
        bool, typer.Option(help="Ours also rotates, and appends the last Q keys and values.")
    ] = False,
    with_peers: WithPeers = True,
    json_file: report.JsonFile = None,
    plot: report.Plot = None,
) -> None:
    """Time causal attention over a KV cache beside PyTorch's, which gets a contiguous one.

    The peers are FlashAttention-3, and for whole prompts PyTorch's cuDNN and FlashAttention-2.
    """
    device, layer = best_device(), Layer(heads, kv_heads, head_size, page_size, append)
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    for _, queries, keys in sizes:
        if queries > keys:
            raise ValueError(
                f"a shape has {queries} queries and {keys} keys: want no more queries than keys"
            )
    words = describe(device, dtype.torch)
    report.run(
        report.Subject(
            "B x Q x K", {"gb_per_s": "GB/s", "tflops": "TFLOP/s"}, words, layer._asdict()
        ),
        lambda shape: measure(shape, layer, dtype.torch, device, with_peers),
        sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES),
        json_file,
        plot,
    )
