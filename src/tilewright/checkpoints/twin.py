"""The empty model that a saved config would give, and the names that its tensors have on disk."""

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from tilewright.checkpoints import skeleton
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.mapping import STACKS, Mapping
from tilewright.models.classes import is_transposed


class Twin:
    def __init__(self, model: Any, config: Any, quantized: bool) -> None:
        with (
            naming("model cannot be made from its config", *skeleton.BAD_FIELD),
            torch.device("meta"),
        ):
            self.model = type(model)._from_config(copy.deepcopy(config))
        self.quantized = quantized
        # transformers would work this table out again for each call, from all the modules.
        if (table := getattr(model, "_weight_conversions", None)) is None:
            table = get_model_conversion_mapping(self.model, add_legacy=False)
            table = [entry for entry in table if not isinstance(entry, PrefixChange)]
        self.model._weight_conversions = table

    def check(self, state: dict[str, Tensor]) -> None:
        """What is saved has to fill the model that it will be loaded into."""
        for name, wanted in self.model.state_dict().items():
            if name in state and state[name].shape != wanted.shape:
                came = f"{name} is {list(state[name].shape)}"
                raise ValueError(f"{came}: want {list(wanted.shape)}, as the model's config has it")
            if name not in state:
                path = name.rpartition(".")[0]
                inside = [key for key in state if key.startswith(f"{path}.")]
                came = f"model has no {name}" + "".join(f", but {key}" for key in inside[:1])
                if any(".each." in key for key in inside):
                    wanted = "experts of one format, not in act-order, or tw.unpatch(model) first"
                else:
                    wanted = "its stock modules, so merge or unload any adapter first"
                raise ValueError(f"{came}: want {wanted}")

    def _is_unstacked(self, name: str) -> bool:
        """In a quantized model, transformers makes some stacks of experts into linear layers."""
        path, _, attribute = name.rpartition(".")
        if not self.quantized or attribute not in STACKS:
            return False
        entry: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(self._layer(path)).__name__, {})
        return "compressed-tensors" in entry.get("quantization_methods", ())

    def _layer(self, path: str) -> Any:
        return self.model.get_submodule(path)

    def as_held(self, name: str, t: Tensor, turned: bool = True) -> dict[str, Tensor]:
        """As transformers will hold it. Unless it is `turned`, a stack comes as `[E, N, K]`."""
        if not self._is_unstacked(name):
            return {name: t}
        path, _, attribute = name.rpartition(".")
        parts, t = STACKS[attribute], t.mT if turned and is_transposed(self._layer(path)) else t
        return {
            f"{path}.{number}.{part}_proj.weight": piece
            for number in range(len(t))
            for part, piece in zip(parts, t[number].chunk(len(parts)), strict=True)
        }

    def on_disk(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return revert_weight_conversion(self.model, tensors)

    @cached_property
    def mapping(self) -> Mapping:
        return Mapping(self.model)

    def is_converted(self, stored: str) -> bool:
        """Whether transformers has to stack, join or cut it."""
        return self.mapping.renamed(stored, converts=True)[1] is not None

    @cached_property
    def _causal(self) -> Mapping | None:
        """`AutoModelForCausalLM` may make only the text's part of it, under other names."""
        config = self.model.config
        if config.get_text_config() is config or skeleton.model_class(config) is None:
            return None
        return Mapping(skeleton.on_meta(config, torch.float32))

    def aliases(self, stored: str) -> list[str]:
        """The names that programs may know a stored layer by, apart from this model's."""
        layer = stored.removesuffix(".weight")
        return self._causal.aliases(layer) if self._causal else [layer]
