"""Greedy decoding of a Llama model over a paged KV cache. Ragged prompts are packed, not padded.

python examples/paged_decoding.py
"""

import argparse
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor

import tilewright as tw

PAGE_SIZE = 16
PROMPTS = [
    "Water boils at",
    "The three largest planets of the solar system, from the largest to the smallest, are",
    "Once upon a time, there was a",
]


class PagedCache:
    """All sequences draw on one pool, and take a page only when they reach it."""

    def __init__(self, model: Any, sequences: int, longest: int) -> None:
        config, device, width = model.config, model.device, -(-longest // PAGE_SIZE)
        shape = (sequences * width, PAGE_SIZE, config.num_key_value_heads, config.head_dim)
        self.layers = torch.empty(
            config.num_hidden_layers, 2, *shape, dtype=model.dtype, device=device
        )
        self.free = list(range(sequences * width))
        self.table = torch.full((sequences, width), -1, dtype=torch.int32)
        self.lengths = torch.zeros(sequences, dtype=torch.int32)
        tables = model.model.rotary_emb(self.layers, torch.arange(longest, device=device)[None])
        self.rotary = [t[0, :, : config.head_dim // 2] for t in tables]  # Each repeats its half.

    def extend(self, counts: list[int]) -> dict[str, Tensor]:
        """Makes room for so many more tokens of each sequence, and says where they go."""
        starts = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        before, self.lengths = self.lengths, self.lengths + starts.diff()
        for pages, length in zip(self.table, self.lengths.tolist(), strict=True):
            for index in range(-(-length // PAGE_SIZE)):
                if pages[index] < 0:
                    pages[index] = self.free.pop()
        places = {"cache_seqlens": before, "block_table": self.table, "cu_seqlens_q": starts}
        return {name: t.to(self.layers.device) for name, t in places.items()}


def step(model: Any, cache: PagedCache, tokens: list[list[int]]) -> Tensor:
    """Takes each sequence's new tokens, and gives the logits after the last of them."""
    counts = [len(row) for row in tokens]
    places = cache.extend(counts)
    x = model.model.embed_tokens(torch.tensor([t for row in tokens for t in row]).to(model.device))
    for layer, (k_cache, v_cache) in zip(model.model.layers, cache.layers, strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        q, k, v = (
            project(normed).unflatten(-1, (-1, attention.head_dim))
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        # One call rotates q and k, appends k and v to their pages, and attends.
        heads = tw.attention_with_kvcache(
            *(q, k_cache, v_cache, k, v, *cache.rotary),
            **places,
            max_seqlen_q=max(counts),
            causal=True,
            rotary_interleaved=False,
        )
        x = x + attention.o_proj(heads.flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    return model.lm_head(model.model.norm(x[places["cu_seqlens_q"][1:] - 1]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--new-tokens", type=int, default=16)
    args = parser.parse_args()
    if args.new_tokens < 1:
        parser.error(f"--new-tokens is {args.new_tokens}: want at least 1")

    model = tw.load(args.model, dtype=None if torch.cuda.is_available() else torch.float32)
    if model.config.model_type != "llama":
        parser.error(f"--model is a {model.config.model_type} model: want a llama one")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    rows = new = tokenizer(PROMPTS).input_ids
    cache = PagedCache(model, len(rows), max(map(len, rows)) + args.new_tokens)
    for _ in range(args.new_tokens):
        logits = step(model, cache, new)
        new = logits.argmax(-1, keepdim=True).tolist()
        rows = [row + token for row, token in zip(rows, new, strict=True)]

    for row, pages in zip(rows, cache.table, strict=True):
        print(f"pages {pages[pages >= 0].tolist()}: {tokenizer.decode(row)!r}")

    stock = tw.unpatch(model)  # It reads each whole sequence alone, with no cache of ours.
    alone = [stock(torch.tensor([row[:-1]], device=model.device)).logits[0, -1] for row in rows]
    wanted = torch.stack(alone).float()
    error = (logits - wanted).norm() / wanted.norm()
    print(f"relative error of the last logits, beside transformers: {error:.1e}")


if __name__ == "__main__":
    main()
