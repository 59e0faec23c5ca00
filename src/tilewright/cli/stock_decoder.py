"""The peer of `bench model`: transformers' own modules, compiled, on its static cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, StaticCache
from transformers.masking_utils import create_causal_mask

from tilewright.models.replay import Replay


def _whole(model: Any, tokens: Tensor, cache: Any) -> Tensor:
    # In order, since the cache's keyword differs between releases.
    return model(tokens, None, None, cache).logits[:, -1]


def _before(body: Any, tokens: Tensor, cache: Any) -> tuple[Tensor, Any, Tensor, Any]:
    hidden = body.embed_tokens(tokens)
    positions = torch.zeros_like(tokens) + cache.get_seq_length()
    mask = create_causal_mask(body.config, hidden, None, cache, positions)
    return hidden, mask, positions, body.rotary_emb(hidden, positions)


def _layer(
    layer: Any, hidden: Tensor, mask: Any, positions: Tensor, cache: Any, rotary: Any
) -> Any:
    return layer(hidden, mask, positions, cache, True, rotary)


def _after(model: Any, hidden: Tensor) -> Tensor:
    return model.lm_head(model.model.norm(hidden))[:, -1]


class StockDecoder:
    """It has the methods of our `Decoder`, and replays a CUDA graph in the same way.

    Unless `words` has "whole", one layer is compiled and serves them all, which is many times
    quicker to compile and costs at most one unfused add a layer.
    """

    def __init__(self, model: Any, batch: int, capacity: int, words: set[str]) -> None:
        self.model, self.words = model, words
        self.cache, self.replay = StaticCache(model.config, capacity), Replay(model.device)
        self.tokens = torch.zeros(batch, 1, dtype=torch.int64, device=model.device)
        self.compiled = [self._compile(part) for part in (_whole, _before, _layer, _after)]

    def _compile(self, function: Any) -> Any:
        if self.model.device.type != "cuda":
            return function
        # With tuning, Inductor also turns products of one row into reductions that it can fuse.
        options: Any = {"coordinate_descent_tuning": "tuned" in self.words}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def _choose(self, attention: str, experts: str) -> None:
        self.model.set_attn_implementation(attention)
        if hasattr(self.model.config, "num_experts_per_tok"):
            self.model.set_experts_implementation(experts)

    @torch.no_grad()
    def start(self, ids: Tensor) -> Tensor:
        self._choose("sdpa", "grouped_mm")
        logits = _whole(self.model, ids, self.cache)
        experts = "grouped_mm" if "grouped" in self.words else "batched_mm"
        self._choose("eager" if "eager" in self.words else "sdpa", experts)
        return logits

    @contextmanager
    def _all_first(self) -> Iterator[None]:
        """A layer's number is compiled in, so each is layer 0 of a cache of its own."""
        layers = self.model.model.layers
        for layer in layers:
            layer.self_attn.layer_idx = 0
        try:
            yield
        finally:
            for number, layer in enumerate(layers):
                layer.self_attn.layer_idx = number

    def _step(self) -> Tensor:
        whole, before, through, after = self.compiled
        if "whole" in self.words:
            return whole(self.model, self.tokens, self.cache)
        hidden, mask, positions, rotary = before(self.model.model, self.tokens, self.cache)
        with self._all_first():
            for layer, held in zip(self.model.model.layers, self.cache.layers, strict=True):
                hidden = through(layer, hidden, mask, positions, Cache(layers=[held]), rotary)
        return after(self.model, hidden)

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        self.tokens.copy_(tokens[:, None])
        return self.replay(self._step)
