"""transformers' default cache, which copies itself for each token, appended to in place instead."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.attention.calls import append_kv
from tilewright.planning.attention.problem import MAX_HEAD_SIZE
from tilewright.planning.product import round_up

STEP = 256  # positions by which the room grows


def _can_append(k: Tensor, v: Tensor, held: list[Tensor]) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return (
        k.dtype in VALUE_DTYPES
        and k.shape[:-1] == v.shape[:-1]
        and all(t.dim() == 4 and t.numel() and t.shape[3] <= MAX_HEAD_SIZE for t in (k, v))
        and all(t.dtype == k.dtype and t.shape[:2] == k.shape[:2] for t in (v, *held))
    )


class AppendingLayer(DynamicLayer):
    """`keys` and `values` are views of tensors with room to spare.

    Nothing in a view is ever overwritten. Once the layer is cropped or reordered, or a shallow
    copy of it has appended, its tensors are no longer the room's views, and it takes a new room.
    """

    keys: Any
    values: Any
    room: dict[str, Any]

    def _has_room(self, length: int) -> bool:
        if not hasattr(self, "room"):
            return False
        (keys, values), whole = self.room["views"], self.room["whole"][0]
        writable = whole.is_inference() == torch.is_inference_mode_enabled()
        return keys is self.keys and values is self.values and length <= whole.shape[2] and writable

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        past = self.get_seq_length()
        held = [self.keys, self.values] if past else []
        if not _can_append(k, v, held):
            self.__dict__.pop("room", None)
            return DynamicLayer.update(self, k, v, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        length = past + k.shape[2]
        if not self._has_room(length):
            size = round_up(length, STEP)
            self.room = {"whole": [t.new_empty(*t.shape[:2], size, t.shape[3]) for t in (k, v)]}
            for whole, old in zip(self.room["whole"], held, strict=False):
                whole[:, :, :past] = old
        k_cache, v_cache, k, v = (t.transpose(1, 2) for t in (*self.room["whole"], k, v))
        append_kv(k_cache, v_cache, k, v, past)
        self.keys, self.values = self.room["views"] = [t[:, :, :length] for t in self.room["whole"]]
        return self.keys, self.values


def _recast(module: Any, kwargs: dict[str, Any], old: type, new: type) -> None:
    if torch.compiler.is_compiling():
        return
    for cache in kwargs.values():
        if type(cache) is DynamicCache and not cache.offloading:
            for layer in cache.layers[module.layer_idx : module.layer_idx + 1]:
                if type(layer) is old:
                    layer.__class__ = new


def _enter(module: Any, args: object, kwargs: dict[str, Any]) -> None:
    _recast(module, kwargs, DynamicLayer, AppendingLayer)


def _leave(module: Any, args: object, kwargs: dict[str, Any], result: object) -> None:
    _recast(module, kwargs, AppendingLayer, DynamicLayer)


def append_in_place(attention: torch.nn.Module) -> None:
    """Outside a call the cache's layer is stock again, since some code checks its type."""
    if isinstance(getattr(attention, "layer_idx", None), int):
        attention.register_forward_pre_hook(_enter, with_kwargs=True)
        attention.register_forward_hook(_leave, with_kwargs=True, always_call=True)
