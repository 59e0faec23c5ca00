"""The data that a model is calibrated on."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tilewright.nn.ranks import is_sharded

IDS = "token ids, each an integer tensor [B, S]"
UNSHARDED = "calibrated and saved with group=None, and that checkpoint loaded with the group"


def listed(calibration: Any, wanted: str = IDS) -> list[Any]:
    """A generator can be read only once. A lone tensor is one batch."""
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is {calibration!r:.40}: want an iterable of {wanted}")
    items = [calibration] if isinstance(calibration, Tensor) else list(calibration)
    if not items:
        raise ValueError(f"calibration is empty: want {wanted}")
    return items


def _check_ids(name: str, ids: Tensor, model: Any) -> None:
    from tilewright.models.generation import context_of  # It brings the decoder with it.

    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} is {ids.dtype} {list(ids.shape)}: want {IDS}")
    count = model.get_input_embeddings().weight.shape[0]
    if len(strays := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(f"{name} has token {int(strays[0])}: want 0 to {count - 1}")
    rotates = getattr(model.config.get_text_config(), "rope_parameters", None)
    if not rotates and (context := context_of(model.config)) and ids.shape[1] > context:
        raise ValueError(f"{name} has rows of {ids.shape[1]} tokens: want at most {context}")


def takes_ids(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "input_ids"


def checked_batches(calibration: Any, model: Any) -> list[Tensor]:
    """A module that is no language model of transformers may take any tensors."""
    if is_sharded(model):
        raise ValueError(f"calibration is given, and the model is sharded: want it {UNSHARDED}")
    batches = listed(calibration)
    for number, batch in enumerate(batches):
        if not isinstance(batch, Tensor):
            raise TypeError(f"calibration[{number}] is a {type(batch).__name__}: want {IDS}")
        if takes_ids(model):
            _check_ids(f"calibration[{number}]", batch, model)
    if not (batches := [batch for batch in batches if batch.numel()]):
        raise ValueError("calibration has no tokens: want some thousands")
    return batches


def call(model: Any, batch: Tensor) -> Any:
    if not takes_ids(model):
        return model(batch)
    weight = model.get_input_embeddings().weight
    return model(input_ids=batch if weight.is_meta else batch.to(weight.device), use_cache=False)
