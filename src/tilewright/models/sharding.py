"""Which part of a transformers model a rank holds, and how its layers then work together."""

import logging
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.models import experts
from tilewright.models.cuts import Cut
from tilewright.nn.exchanges import Gather, Sum, refuse_gradient
from tilewright.nn.ranks import Ranks

# The styles of transformers' plans. Its "columns" are a layer's outputs, so the weight's rows.
COLUMN, GATHERED = "colwise", "colwise_gather_output"
ROW, SPLIT = "rowwise", "rowwise_split_input"
STYLES = (COLUMN, GATHERED, ROW, SPLIT)
UNCUT = ("replicated_with_grad_allreduce", "mla_kv_a_proj")  # They differ only in training.
KV = ("k_proj", "v_proj")


def _planned(model: Any) -> dict[str, dict[str, str]]:
    """For each block, such as a layer's attention, the styles of its members."""
    decoder = model.get_decoder()
    plan = getattr(decoder.config, "base_model_tp_plan", None) or {}
    prefix = next(path for path, module in model.named_modules() if module is decoder)
    blocks: dict[str, dict[str, str]] = {}
    for name, _ in (*decoder.named_modules(), *decoder.named_parameters()):
        style = plan.get(re.sub(r"\b\d+\b", "*", name))
        if style is not None and style not in UNCUT and "." in name:
            block, _, member = f"{prefix}.{name}".lstrip(".").rpartition(".")
            blocks.setdefault(block, {})[member] = style
    return blocks


def _is_understood(block: Any, styles: dict[str, str]) -> bool:
    """Outputs that stay on their rank need one layer that sums them up again."""
    plain = all(type(getattr(block, name)) is torch.nn.Linear for name in styles)
    found = list(styles.values())
    return plain and {*found} <= {*STYLES} and found.count(ROW) == (COLUMN in found)


def _head_size(block: Any) -> int | None:
    """Of what attention yields. None if the block is no attention."""
    sizes = (getattr(block, name, None) for name in ("v_head_dim", "head_dim", "head_size"))
    return next(filter(None, sizes), None)


def _sum_of_experts(
    layer: Any,
    forward: Callable[..., Tensor],
    first: int,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    """The ids of other ranks' experts fall out of range, and so add nothing."""
    refuse_gradient(hidden_states, top_k_weights, *layer.parameters())
    return layer.ranks.sum(forward(layer, hidden_states, top_k_index - first, top_k_weights))


def _generate_alike(model: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks draw the first one's random numbers. The others then get their own back."""
    device, ranks = model.device, model.ranks
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] * on_gpu, enabled=ranks.rank > 0):
        torch.set_rng_state(ranks.of_first(torch.get_rng_state()))
        if on_gpu:
            torch.cuda.set_rng_state(ranks.of_first(torch.cuda.get_rng_state(device)), device)
        return type(model).generate(model, *args, **kwargs)


class Sharding:
    """It is made from a model with no weights yet, and refuses sizes that do not divide."""

    def __init__(self, model: Any, ranks: Ranks) -> None:
        self.model, self.ranks = model, ranks
        self.cuts: dict[str, Cut] = {}  # by parameter
        self.styles: dict[str, str] = {}  # by linear layer
        self.first_experts: dict[str, int] = {}  # by layer of experts
        for path, layer in experts.fusable_layers(model).items():
            self._cut_experts(path, layer)
        for path, styles in _planned(model).items():
            styles = {k: v for k, v in styles.items() if f"{path}.{k}" not in self.first_experts}
            if path not in self.first_experts and _is_understood(model.get_submodule(path), styles):
                self._cut_block(path, styles)
        if not self.cuts:
            came = f"group is given, and {type(model).__name__} has nothing to shard"
            raise ValueError(f"{came}: want experts, or linear layers in a base_model_tp_plan")
        self._cut_head()
        self._report_whole()

    def _cut(self, path: str, things: str, dim: int, size: int, copies: int = 1) -> Cut:
        """Each run of `copies` ranks holds the same part."""
        each = len(self.ranks.share(path, size * copies, things))
        start = self.ranks.rank // copies * each
        return Cut(dim, start, start + each, size)

    def _cut_experts(self, path: str, layer: Any) -> None:
        cut = self._cut(path, "experts", 0, len(layer.down_proj))
        for name, _ in layer.named_parameters(path, recurse=False):
            self.cuts[name] = cut
        self.first_experts[path] = cut.start

    def _cut_block(self, path: str, styles: dict[str, str]) -> None:
        block, copies = self.model.get_submodule(path), 1
        for name, style in styles.items():
            if style == ROW and (size := _head_size(block)):
                copies = self._cut_heads(path, block, getattr(block, name).in_features // size)
        for name, style in styles.items():
            self._cut_linear(f"{path}.{name}", style, copies if name in KV else 1)
        for name, t in block.named_parameters() if ROW in styles.values() else ():
            if name in ("q_norm.weight", "k_norm.weight") and t.dim() == 2:  # a row for each head
                cut = self._cut(path, "heads", 0, len(t), copies if name[0] == "k" else 1)
                self.cuts[f"{path}.{name}"] = cut

    def _cut_heads(self, path: str, block: Any, heads: int) -> int:
        """Returns how many ranks hold each KV head, which is several if there are too few."""
        own = self.ranks.share(path, heads, "heads")
        kv_heads = heads // getattr(block, "num_key_value_groups", 1)
        if self.ranks.count % kv_heads:
            self.ranks.share(path, kv_heads, "KV heads")
            return 1
        block.num_key_value_groups = len(own)
        return self.ranks.count // kv_heads

    def _cut_linear(self, path: str, style: str, copies: int = 1) -> None:
        layer, dim = self.model.get_submodule(path), int(style in (ROW, SPLIT))
        cut = self._cut(path, ("outputs", "inputs")[dim], dim, layer.weight.shape[dim], copies)
        self.styles[path] = style
        for name in ("weight", "bias") if dim == 0 else ("weight",):
            self.cuts[f"{path}.{name}"] = cut

    def _cut_head(self) -> None:
        """A head stays whole if it is the embedding too, or if its size does not divide."""
        head, tied = self.model.get_output_embeddings(), self.model.all_tied_weights_keys
        if type(head) is torch.nn.Linear and head.out_features % self.ranks.count == 0:
            path = next(path for path, module in self.model.named_modules() if module is head)
            if f"{path}.weight" not in (*tied, *tied.values()):
                self._cut_linear(path, GATHERED)

    def _report_whole(self) -> None:
        sizes = {name: t.numel() for name, t in self.model.named_parameters()}
        whole = sum(size for name, size in sizes.items() if name not in self.cuts)
        percent = 100 * whole // sum(sizes.values())
        logging.getLogger("tilewright").log(
            logging.WARNING if percent > 50 and self.ranks.rank == 0 else logging.INFO,
            "tw.load does not shard %d%% of this model's parameters, so every rank holds those",
            percent,
        )

    def connect(self, columns: dict[str, Tensor]) -> None:
        """Once the weights are in. `columns` are those of `Sum`, by parameter."""
        model, ranks = self.model, self.ranks
        for path, style in self.styles.items():
            layer = model.get_submodule(path)
            layer.ranks, (layer.out_features, layer.in_features) = ranks, layer.weight.shape
            if style == GATHERED:
                layer.exchange = Gather(ranks)
            elif style != COLUMN:
                layer.exchange = Sum(ranks, style == SPLIT, columns.get(f"{path}.weight"))
        fusable = experts.fusable_layers(model)
        for path, first in self.first_experts.items():
            layer = model.get_submodule(path)
            # Whichever implementation the config names later, only ours skips those ids.
            own = experts.forward if path in fusable else type(layer).forward
            layer.ranks, layer.forward = ranks, partial(_sum_of_experts, layer, own, first)
        model.ranks, model.generate = ranks, partial(_generate_alike, model)
        model.requires_grad_(False)
