"""What a saved model consists of: its config, and its tensors under the names that files use."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints import encoding, engines, modelopt
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.files import POINTER
from tilewright.checkpoints.skeleton import EXACT_DTYPE, owner_of
from tilewright.checkpoints.twin import Twin
from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import Inputs, inputs_of
from tilewright.models.progress import tracked


def _is_tied(first: Tensor, second: Tensor) -> bool:
    plain = not isinstance(first, Quantized) and not isinstance(second, Quantized)
    return plain and first.data_ptr() == second.data_ptr()


def _uncompiled(name: str) -> str:
    """`torch.compile` wraps a module, and its state takes the wrapper's name."""
    return name.replace("._orig_mod.", ".")


class Contents:
    """Making one checks that the model can be saved, and writes nothing.

    Args:
        strict: Refuse what transformers or vLLM would not open.
        carried: Further tensors, which are written as they are.
        layout: Whose format holds the quantized weights.
    """

    def __init__(self, model: Any, strict: bool, carried: dict[str, Tensor], layout: str) -> None:
        self.model, self.extra, self.layout = model, dict(carried), layout
        self.side_files: dict[str, dict[str, Any]] = {}  # of JSON, by name
        self.state = {_uncompiled(name): t for name, t in model.state_dict().items()}
        self.config = copy.deepcopy(model.config)
        self.config.architectures, self.config.dtype = [type(model).__name__], model.dtype
        vars(self.config).pop(POINTER, None)
        for name, t in self.state.items():
            if t.is_meta:
                raise ValueError(f"{name} is on the meta device: want a model with its weights")
        modules = {_uncompiled(f"{path}.")[:-1]: m for path, m in model.named_modules()}
        self.caches = {p: m.cache_scales for p, m in modules.items() if "cache_scales" in vars(m)}
        quantized = bool(self.caches) or Quantized in map(type, self.state.values())
        self.twin = Twin(model, self.config, quantized)
        self.twin.check(self.state)
        # Engines name layers either as the model does or as its files do, so all are listed.
        self.schemes: dict[str, encoding.Scheme] = {}  # by stored weight, and by any other name
        self.ignored: set[str] = set()
        self.layers: list[engines.Layer] = []
        if quantized:
            self._describe()
        self._drop_ties()
        if quantized and strict:
            engines.check(self.layers, self.twin.model, layout != "modelopt")

    def _drop_ties(self) -> None:
        """One flag stands for all of them, so if one is broken, every tensor is written."""
        ties = self.twin.model.get_expanded_tied_weights_keys(all_submodels=True)
        if all(_is_tied(self.state[name], self.state[source]) for name, source in ties.items()):
            self.state = {name: t for name, t in self.state.items() if name not in ties}
        else:
            for config in (self.config, self.config.get_text_config()):
                config.tie_word_embeddings = False

    def _found(self, name: str, t: Tensor, turned: bool = True) -> dict[str, Any]:
        return self.twin.on_disk(self.twin.as_held(name, t, turned))

    def _inputs(self, name: str, t: Tensor, keys: list[str]) -> dict[str, Inputs]:
        """For each matrix that is stored. The experts' scales are split up as their weights are."""
        layer, attribute = owner_of(self.model, name)
        if t.dim() == 2:
            return dict.fromkeys(keys, inputs_of(layer))
        format, scales = vars(layer).get("input_dtype"), vars(layer).get("expert_scales", {})
        if attribute not in scales:
            return dict.fromkeys(keys, Inputs(format))
        each = torch.tensor(scales[attribute]).expand(len(t), len(keys) // len(t))[..., None]
        return {key: Inputs(format, float(x)) for key, x in self._found(name, each, False).items()}

    def _names(self, name: str, t: Tensor, keys: list[str]) -> set[str]:
        """Every name of the linear layers that a parameter is stored as."""
        held = [key for key, m in self.twin.as_held(name, t).items() if m.dim() == 2]
        own = {key.removesuffix(".weight") for key in held if key.endswith(".weight")}
        return own | {x for key in keys if key.endswith(".weight") for x in self.twin.aliases(key)}

    def _layer(self, key: str, name: str, weight: Quantized | None = None) -> engines.Layer:
        scaled = weight is not None and weight.global_scale is not None
        scale = float(encoding.global_scale_in(weight)) if scaled else None  # type: ignore[arg-type]
        return engines.Layer(key, name, self.schemes.get(key), self.twin.is_converted(key), scale)

    def _describe_plain(self, name: str, t: Tensor) -> None:
        like = torch.empty_like(t, device="meta")
        found = self._found(name, like)
        self.layers += [self._layer(key, name) for key in found if key.endswith(".weight")]
        if t.dim() in (2, 3):
            self.ignored |= self._names(name, like, [*found])
        if t.dim() == 3 and ".experts." in name:  # vLLM asks after layers that no file has.
            self._ignore_stacks([name, *(key for key, m in found.items() if m.dim() == 3)])

    def _ignore_stacks(self, names: list[str]) -> None:
        stems = {name.rpartition(".experts.")[0] for name in names if ".experts." in name}
        self.ignored |= {f"re:{re.escape(stem)}\\.experts\\." for stem in stems}

    def _describe(self) -> None:
        matrices, names = dict[str, Quantized](), dict[str, set[str]]()
        owners: dict[str, str] = {}
        for name, t in self.state.items():
            if not isinstance(t, Quantized):
                self._describe_plain(name, t)
                continue
            with naming(f"{self.layout} cannot hold {name}", RuntimeError):
                outline = self._found(name, torch.empty(t.shape, device="meta")).items()
                if not all(key.endswith(".weight") and m.dim() == 2 for key, m in outline):
                    raise ValueError("this model's files stack the experts: want a matrix for each")
                found = self._found(name, t)
                for key, inputs in self._inputs(name, t, [*found]).items():
                    self.schemes[key] = encoding.scheme_of(found[key], inputs, t.dim() == 3)
                    self.extra |= encoding.input_tensors_of(key.removesuffix(".weight"), inputs)
            owners |= dict.fromkeys(found, name)
            names[next(iter(found))] = self._names(name, t, [*found])
            matrices |= found
        self.schemes = encoding.harmonized(self.schemes, matrices)
        self.layers += [self._layer(key, name, matrices[key]) for key, name in owners.items()]
        for path, scales in self.caches.items():
            self.extra |= self.twin.on_disk(encoding.cache_tensors_of(path, scales))
        for name, t in self.extra.items():
            if t.dim() == 2 and name.endswith(".weight"):
                self.ignored.add(name.removesuffix(".weight"))
        self._ignore_stacks([name for name, t in self.extra.items() if t.dim() == 3])
        layers = {name: self.schemes[key] for key, own in names.items() for name in sorted(own)}
        if self.layout == "modelopt":
            self._describe_for_modelopt(layers)
        else:
            self._describe_for_transformers(layers)

    def _describe_for_modelopt(self, layers: dict[str, encoding.Scheme]) -> None:
        if self.caches:
            came = "layout is 'modelopt', and the model has scales for its cache"
            raise ValueError(f"{came}: want 'compressed-tensors', which is written with them")
        self.config.quantization_config = described = modelopt.config_of(layers, self.ignored)
        self.side_files[modelopt.SIDE_FILE] = modelopt.side_file_of(described)

    def _describe_for_transformers(self, layers: dict[str, encoding.Scheme]) -> None:
        described = encoding.config_of(layers, self.ignored, self.caches.values())
        self.config.quantization_config = described
        microscaled = any(x.exponents or x.format == "nvfp4" for x in self.schemes.values())
        if self.config.dtype != torch.bfloat16 and microscaled:
            setattr(self.config, EXACT_DTYPE, str(self.config.dtype).removeprefix("torch."))
            self.config.dtype = torch.bfloat16

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Splitting plain experts copies them, so each stack of them waits for its turn."""
        stacks = [(name, t) for name, t in self.state.items() if t.dim() == 3]
        others = self.twin.on_disk({name: t for name, t in self.state.items() if t.dim() != 3})
        others |= self.extra
        steps: list[Any] = [*others, *stacks]
        encode = modelopt.tensors_of if self.layout == "modelopt" else encoding.tensors_of
        for step in tracked(steps, "Saving"):
            found = {step: others.pop(step)} if isinstance(step, str) else self._found(*step)
            for name, t in found.items():
                if isinstance(t, Quantized):
                    yield from encode(name, t, self.schemes[name]).items()
                else:
                    yield name, t
