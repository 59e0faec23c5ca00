"""The layers whose weights `patch` does not quantize."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from tilewright.models.routers import GATES

HEADS = ("lm_head", "embed_out")  # Either stands for the output head, whatever a model calls it.
# By the class that holds them, layers whose weights the model itself rescales in place.
RESCALED = {"RwkvSelfAttention": "output", "RwkvFeedForward": "value"}


def _is_under(path: str, names: Collection[str]) -> bool:
    return any(f".{name}." in f".{path}." for name in names)


def _heads(modules: dict[str, Any]) -> list[str]:
    """Of the model, and of any inside it."""
    asked = (getattr(type(m), "get_output_embeddings", lambda _: None)(m) for m in modules.values())
    heads = {head for head in asked if isinstance(head, torch.nn.Module)}
    return [path for path, m in modules.items() if m in heads or _is_under(path, HEADS[:1])]


def skipped(model: torch.nn.Module, skip: Sequence[str], head: bool) -> Callable[[str], bool]:
    """Whether the layer at a path stays plain. The arguments are those of `patch`."""
    names, modules = [skip] if isinstance(skip, str) else list(skip), dict(model.named_modules())
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"skip must hold the names of modules, got {name!r}")
        if (
            name not in HEADS
            and len(modules) > 1
            and not any(_is_under(p, [name]) for p in modules)
        ):
            logging.getLogger("tilewright.skip").warning(
                "skip has %r, which names no module of this %s", name, type(model).__name__
            )
    # peft's layers hold what is to be trained under names such as "lora_A".
    adapters = {x for m in modules.values() for x in getattr(type(m), "adapter_layer_names", ())}
    heads = {path for head in _heads(modules) for path in (head, f"{head}.base_layer")}

    kinds = {path: type(module).__name__ for path, module in modules.items()}
    rescaled = {f"{path}.{RESCALED[kind]}" for path, kind in kinds.items() if kind in RESCALED}

    def stays(path: str) -> bool:
        if path in rescaled or _is_under(path, (*GATES, *adapters)):
            return True
        return bool(names) and not head if path in heads else _is_under(path, names)

    return stays


def plain_experts(model: torch.nn.Module, known: Collection[str]) -> Iterator[tuple[str, str]]:
    """With the reason, those that hold experts in a way that `patch` does not know."""
    for path, module in model.named_modules():
        kind, own = type(module).__name__, module.parameters(recurse=False)
        holds = "expert" in f"{path} {kind}".lower() and any(weight.dim() > 1 for weight in own)
        if holds and path not in known and "Norm" not in kind:
            yield path, f"a {kind} does not use transformers' experts interface, so stays plain"
