"""Gives a patched model its stock modules back, with plain weights."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import forget_cache_scales, forget_inputs
from tilewright.models.classes import linear_classes, recast
from tilewright.models.merge import part_projections
from tilewright.models.patch import Model
from tilewright.models.routers import unpatch_routers
from tilewright.nn import MoE
from tilewright.nn.ranks import is_shard


@torch.no_grad()
def _values(weight: Quantized) -> Tensor:
    """One expert at a time, since decoding takes several float32 copies of its input."""
    values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
    for index in range(len(weight)) if weight.dim() > 2 else [...]:
        values[index] = weight[index].dequantize()
    return values


def _dequantize(model: torch.nn.Module) -> None:
    """Quantizing froze each weight. It thaws unless the model has been frozen on purpose."""
    trains = all(p.requires_grad for p in model.parameters() if not isinstance(p, Quantized))
    made: dict[int, Tensor] = {}  # so that ties hold
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if isinstance(weight, Quantized):
                if id(weight) not in made:
                    made[id(weight)] = torch.nn.Parameter(_values(weight), trains)
                setattr(module, name, made[id(weight)])


def _has_quantized_head(model: Any) -> bool:
    return isinstance(getattr(model.get_output_embeddings(), "weight", None), Quantized)


def _untie_head(model: Any) -> None:
    """It no longer equals the embeddings, and whoever reads the config must not tie them again."""
    if len(model._tied_weights_keys or ()) == 1:  # The flag would undo any other tie too.
        if getattr(shared := model.config, "tie_word_embeddings", False):
            own = copy.copy(shared)  # Another model may share it, and be tied still.
            own.tie_word_embeddings = False
            for module in model.modules():
                for name in ("config", "shared_config"):
                    if vars(module).get(name) is shared:
                        setattr(module, name, own)
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)


def _restore_linear_layers(model: torch.nn.Module) -> None:
    stock = {ours: theirs for theirs, ours in linear_classes().items() if theirs is not ours}
    routers = {module.router for module in model.modules() if isinstance(module, MoE)}
    for module in model.modules():
        if isinstance(module, (*stock, MoE)):
            forget_inputs(module)
        forget_cache_scales(module)
        if type(module) in stock and module not in routers:
            recast(module, stock[type(module)])


def unpatch(model: Model) -> Model:
    """Undo `patch`, or what `load` did beyond reading weights, in place.

    Each quantized weight becomes a plain parameter of its dtype with the rounded values. It
    requires a gradient if all plain parameters do. Those stay the same objects, and so do adapters
    and hooks. `tw.nn.MoE` has no stock counterpart, so only its weights change.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if any(type(module) is not MoE and is_shard(module) for module in model.modules()):
        came = f"model is a sharded {type(model).__name__}, and this rank has only its own part"
        raise ValueError(f"{came}: want one that was loaded with group=None")
    untied = []
    if "transformers.modeling_utils" in sys.modules:  # or else no model can hold its layers
        from transformers import PreTrainedModel

        from tilewright.models.attention import unpatch_attention

        unpatch_attention(model)
        owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
        untied = [owner for owner in owners if _has_quantized_head(owner)]
    part_projections(model)
    _dequantize(model)
    _restore_linear_layers(model)
    unpatch_routers(model)
    if "transformers.integrations.moe" in sys.modules:
        from tilewright.models import experts

        experts.unfuse(model)
    for owner in untied:
        _untie_head(owner)
    return model
