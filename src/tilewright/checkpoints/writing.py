"""A model's tensors under the names that its checkpoints use, and the files that hold them."""

import copy
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from tilewright.checkpoints import encoding
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.files import CONFIG, GENERATION, INDEX, WEIGHTS
from tilewright.checkpoints.progress import tracked
from tilewright.checkpoints.skeleton import owner_of
from tilewright.formats.quantized import Quantized

SHARD_BYTES = 2 * 10**9


def _is_tied(first: Tensor, second: Tensor) -> bool:
    plain = not isinstance(first, Quantized) and not isinstance(second, Quantized)
    return plain and first.data_ptr() == second.data_ptr()


class Writer:
    """Making one checks that the model can be saved, and writes nothing."""

    def __init__(self, model: Any) -> None:
        self.model, self.state = model, model.state_dict()
        self.config = copy.deepcopy(model.config)
        self.config.architectures, self.config.dtype = [type(model).__name__], model.dtype
        # Engines name layers either as the model does or as its files do, so both are listed.
        self.ignored = {name for name, t in self.state.items() if not isinstance(t, Quantized)}
        self.ignored = {name for name in self.ignored if self.state[name].dim() == 2}
        for name, t in self.state.items():
            if t.is_meta:
                raise ValueError(f"{name} is on the meta device: want a model with its weights")
        for name, source in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            if _is_tied(self.state[name], self.state[source]):
                del self.state[name]
            else:
                self.config.tie_word_embeddings = False
        self.schemes: dict[str, encoding.Scheme] = {}
        self._describe()
        self._warn_of_experts()

    def _describe(self) -> None:
        matrices: dict[str, Quantized] = {}
        for name, t in self.state.items():
            if not isinstance(t, Quantized):
                if t.dim() in (2, 3):
                    self.ignored |= {*self._on_disk({name: torch.empty_like(t, device="meta")})}
                continue
            with naming(f"compressed-tensors cannot hold {name}"):
                activations = getattr(owner_of(self.model, name)[0], "input_dtype", None)
                found = self._on_disk({name: t})
                if not all(key.endswith(".weight") and m.dim() == 2 for key, m in found.items()):
                    raise ValueError("this model's files stack the experts: want a matrix for each")
                found |= {name: t} if t.dim() == 2 else {}
                schemes = {key: encoding.scheme_of(m, activations) for key, m in found.items()}
            matrices |= found
            self.schemes |= schemes
        self.schemes = encoding.harmonized(self.schemes, matrices)
        if self.schemes:
            layers = {key.removesuffix(".weight"): one for key, one in self.schemes.items()}
            ignored = [
                key.removesuffix(".weight") for key in self.ignored if key.endswith(".weight")
            ]
            self.config.quantization_config = encoding.config_of(layers, ignored)

    def _warn_of_experts(self) -> None:
        """The files are valid, but transformers joins experts by code that reads fewer schemes."""
        joined = {name for name in (*self.schemes, *self.ignored) if ".experts." in name}
        packed = any(scheme.format != "fp8" for scheme in self.schemes.values())
        for name in sorted(joined - self.state.keys()):
            if not self.schemes[name].suits_stock_experts if name in self.schemes else packed:
                came = f"stock transformers will not open experts such as {name}"
                wanted = "int4 with no zero points, int8 with plain inputs, fp8 by rows, or mxfp4"
                return warnings.warn(f"{came}: it wants {wanted}", stacklevel=4)

    def _on_disk(self, tensors: dict[str, Any]) -> dict[str, Any]:
        return revert_weight_conversion(self.model, tensors)

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Splitting plain experts copies them, so each stack of them waits for its turn."""
        stacks = [{name: t} for name, t in self.state.items() if t.dim() == 3]
        others = self._on_disk({name: t for name, t in self.state.items() if t.dim() != 3})
        steps: list[Any] = [*others, *stacks]
        for step in tracked(steps, "Saving"):
            found = {step: others.pop(step)} if isinstance(step, str) else self._on_disk(step)
            for name, t in found.items():
                if isinstance(t, Quantized):
                    yield from encoding.tensors_of(name, t, self.schemes[name]).items()
                else:
                    yield name, t

    def _shards(self) -> Iterator[dict[str, Tensor]]:
        shard, size = dict[str, Tensor](), 0
        for name, t in self._tensors():
            if shard and size + t.nbytes > SHARD_BYTES:
                yield shard
                shard.clear()
                size = 0
            # A copy, since safetensors refuses views of one tensor.
            shard[name] = torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t)
            size += t.nbytes
        yield shard

    def write(self, folder: Path) -> None:
        contents, size = list[list[str]](), 0
        for shard in self._shards():
            try:
                save_file(shard, folder / str(len(contents)), {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"the weights could not be written: {error}") from error
            contents.append(list(shard))
            size += sum(t.nbytes for t in shard.values())
        self.config.to_json_file(folder / CONFIG)
        if self.model.can_generate():
            self.model.generation_config.to_json_file(folder / GENERATION)
        places, count = dict[str, str](), len(contents)
        for number, names in enumerate(contents):
            file = WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            (folder / str(number)).rename(folder / file).chmod((folder / CONFIG).stat().st_mode)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": size}, "weight_map": places}
            (folder / INDEX).write_text(json.dumps(index, indent=2))
