"""Makes `save_pretrained` refuse what it cannot hold, before it has overwritten anything.

It is the class's method that is wrapped, since a model does not learn that a part of it is patched.
"""

import inspect
from functools import wraps
from typing import Any

from transformers import PreTrainedModel

from tilewright.formats.quantized import Quantized
from tilewright.nn.ranks import is_sharded

_stock = PreTrainedModel.save_pretrained


def _check(model: Any, state: dict[str, Any] | None) -> None:
    if getattr(model, "_hf_peft_config_loaded", False):  # It writes the adapters alone.
        return
    for name, t in state.items() if state else model.named_parameters():
        if isinstance(t, Quantized):
            came = f"{name} is {t.format}, which save_pretrained cannot hold"
            raise ValueError(f"{came}: want tw.save(model, folder), or tw.unpatch(model) first")
    if state is None and is_sharded(model):
        came = f"model is a sharded {type(model).__name__}, and this rank has only its own part"
        raise ValueError(f"{came}: want one that was loaded with group=None")


@wraps(_stock)
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(_stock).bind(model, *args, **kwargs).arguments
    _check(model, given.get("state_dict"))
    return _stock(model, *args, **kwargs)


PreTrainedModel.save_pretrained = _save_pretrained  # type: ignore[assignment, method-assign]
