"""transformers' default cache, which copies itself for each token, appended to in place instead."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.cache_utils import DynamicCache, DynamicLayer

from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.models.calibration import RoundingCache
from tilewright.models.latent import MAX_RANK, is_deferred
from tilewright.ops.attention.api import MAX_HEAD_SIZE, append_kv

LEAST_SPARE = 16  # positions

_rooms = WeakIdKeyDictionary()  # for a layer's keys: the two whole tensors, and its values


def _can_append(k: Tensor, v: Tensor, held: list[Tensor], widest: int) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    return (
        k.dtype in VALUE_DTYPES
        and k.shape[:-1] == v.shape[:-1]
        and all(t.dim() == 4 and t.numel() and t.shape[3] <= widest for t in (k, v))
        and all(t.dtype == k.dtype and t.shape[:2] == k.shape[:2] for t in (v, *held))
    )


class AppendingLayer(DynamicLayer):
    """`keys` and `values` are views of tensors with room to spare.

    Nothing in a view is ever overwritten. Once the layer is cropped or reordered, or a shallow
    copy of it has appended, its keys have no room, and it takes a new one.
    """

    keys: Any
    values: Any
    widest = MAX_HEAD_SIZE

    def _new_room(self, k: Tensor, v: Tensor, size: int) -> list[Tensor]:
        return [t.new_empty(*t.shape[:2], size, t.shape[3]) for t in (k, v)]

    def _take_room(self, length: int) -> list[Tensor] | None:
        room, values = _rooms.pop(self.keys, (None, None))
        if values is not self.values or length > room[0].shape[2]:
            return None
        return room if room[0].is_inference() == torch.is_inference_mode_enabled() else None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        k, v, past = key_states, value_states, self.get_seq_length()
        held = [self.keys, self.values] if past else []
        if not _can_append(k, v, held, self.widest):
            return DynamicLayer.update(self, k, v, *args, **kwargs)
        if not self.is_initialized:
            self.lazy_initialization(k, v)
        length = past + k.shape[2]
        if (room := self._take_room(length)) is None:
            # Many a cache is filled once and dropped, so the first call spares nothing.
            size = length + max(length // 8, LEAST_SPARE) * (past > 0)
            room = self._new_room(k, v, size)
            for whole, old in zip(room, held, strict=False):
                whole[:, :, :past] = old
        k_cache, v_cache, k, v = (t.transpose(1, 2) for t in (*room, k, v))
        append_kv(k_cache, v_cache, k, v, past)
        self.keys, self.values = (whole[:, :, :length] for whole in room)
        _rooms[self.keys] = (room, self.values)
        return self.keys, self.values


class LatentLayer(AppendingLayer):
    """Each token's compressed and rotary channels lie side by side, to be read as one key."""

    widest = MAX_RANK

    def _new_room(self, k: Tensor, v: Tensor, size: int) -> list[Tensor]:
        widths = [k.shape[3], v.shape[3]]
        return list(k.new_empty(*k.shape[:2], size, sum(widths)).split(widths, 3))


def _recast(module: Any, kwargs: dict[str, Any], entering: bool) -> None:
    if torch.compiler.is_compiling():
        return
    ours = LatentLayer if is_deferred(module) else AppendingLayer
    old, new = (DynamicLayer, ours) if entering else (ours, DynamicLayer)
    for given in kwargs.values():
        cache = given.cache if type(given) is RoundingCache else given
        if type(cache) is DynamicCache and not cache.offloading:
            for layer in cache.layers[module.layer_idx : module.layer_idx + 1]:
                if type(layer) is old:
                    layer.__class__ = new


def _enter(module: Any, args: object, kwargs: dict[str, Any]) -> None:
    _recast(module, kwargs, entering=True)


def _leave(module: Any, args: object, kwargs: dict[str, Any], result: object) -> None:
    _recast(module, kwargs, entering=False)


def append_in_place(attention: torch.nn.Module) -> None:
    """Outside a call the cache's layer is stock again, since some code checks its type."""
    if isinstance(getattr(attention, "layer_idx", None), int):
        vars(attention)["cache_hooks"] = (
            attention.register_forward_pre_hook(_enter, with_kwargs=True),
            attention.register_forward_hook(_leave, with_kwargs=True, always_call=True),
        )


def append_as_stock(attention: torch.nn.Module) -> None:
    """Undoes `append_in_place`."""
    for handle in vars(attention).pop("cache_hooks", ()):
        handle.remove()
