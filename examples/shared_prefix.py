"""A step of decoding in which a whole batch reads its shared prefix once, not once a sequence.

python examples/shared_prefix.py
"""

import argparse

import torch
from torch import Tensor

import tilewright as tw

HEADS, KV_HEADS, HEAD_SIZE, PAGE_SIZE = 32, 8, 128, 16
OWN_PAGES = 4  # of each sequence, after the prefix


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, prefix: Tensor, own: Tensor, lengths: Tensor
) -> Tensor:
    """`prefix` lists the shared pages. `own` and `lengths` describe the keys after those."""
    # To the prefix, the batch is one sequence with many queries, each of which sees all of it.
    shared_out, shared_lse = tw.attention_with_kvcache(
        *(q.transpose(0, 1), k_cache, v_cache),
        block_table=prefix[None],
        cache_seqlens=len(prefix) * PAGE_SIZE,
        return_softmax_lse=True,
    )
    own_out, own_lse = tw.attention_with_kvcache(
        q, k_cache, v_cache, block_table=own, cache_seqlens=lengths, return_softmax_lse=True
    )
    outs, lses = [shared_out.transpose(0, 1), own_out], [shared_lse.transpose(0, 2), own_lse]
    return tw.merge_attention(outs, lses)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--prefix-pages", type=int, default=128)
    args = parser.parse_args()
    if min(args.batch, args.prefix_pages) < 1:
        parser.error("--batch and --prefix-pages must be at least 1")

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        pages = torch.randperm(args.prefix_pages + args.batch * OWN_PAGES)
        caches = torch.randn(2, len(pages), PAGE_SIZE, KV_HEADS, HEAD_SIZE).bfloat16()
        q = torch.randn(args.batch, 1, HEADS, HEAD_SIZE).bfloat16()
        lengths = torch.randint(OWN_PAGES * PAGE_SIZE + 1, (args.batch,))
    prefix, own = pages[: args.prefix_pages], pages[args.prefix_pages :].view(args.batch, -1)
    out = attend(q, caches[0], caches[1], prefix, own, lengths)

    shared = len(prefix) * PAGE_SIZE
    table = torch.cat([prefix.expand(args.batch, -1), own], 1)
    wanted = tw.attention_with_kvcache(
        q, caches[0], caches[1], block_table=table, cache_seqlens=shared + lengths
    ).float()
    print(f"keys read: {shared + lengths.sum()}, in place of {(shared + lengths).sum()}")
    print(f"relative error, beside one call: {(out - wanted).norm() / wanted.norm():.1e}")


if __name__ == "__main__":
    main()
