"""One reader for each `quant_method`. Each finds the quantized weights among the tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints.files import CONFIG, Source
from tilewright.checkpoints.readers import autoround, awq, compressed, fp8, gptq, modelopt, mxfp4
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Read, Stored
from tilewright.checkpoints.tensor_files import Shards
from tilewright.models.cuts import WHOLE, Cut

READERS = {
    "gptq": gptq.weights,
    "awq": awq.weights,
    "compressed-tensors": compressed.weights,
    "fp8": fp8.weights,
    "mxfp4": mxfp4.weights,
    "auto-round": autoround.weights,
    "modelopt": modelopt.weights,
}
FIELDS = ("quantization_config", "compression_config")
# With the method that each implies.
SIDE_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}


def take_settings(config: dict[str, Any], source: Source) -> Settings | None:
    """It removes the quantization config from `config`, which then describes a plain model."""
    holders = [one for one in (config, config.get("text_config")) if isinstance(one, dict)]
    found = [(holder.pop(field, None), field) for holder in holders for field in FIELDS]
    given = [Settings(fields, f"{CONFIG}'s {field}") for fields, field in found if fields]
    for file, method in SIDE_FILES.items():
        if fields := source.json(file):
            given.append(Settings({"quant_method": method} | fields, file))
    if not given:
        return None
    # Where both exist, config.json decides, and the file beside it fills in what that leaves out.
    merged = {name: value for one in given[::-1] for name, value in one.fields.items()}
    settings = Settings(merged, " or ".join(dict.fromkeys(one.where for one in given)))
    settings.choice("quant_method", READERS)
    return settings


def _read_finite(read: Read, cut: Cut = WHOLE) -> Tensor:
    t: Any = read(cut=cut)
    for name, part in (("scales", t.scale), ("zero points", t.zero)):
        if part is not None and part.is_floating_point() and not part.float().isfinite().all():
            raise ValueError(f"its {name} hold NaN or infinity: want finite ones")
    if t.parts.format.codes.name == "fp8" and (t.qdata.view(torch.uint8) & 127).max() == 127:
        raise ValueError("its codes hold NaN: want finite ones")
    return t


def all_weights(settings: Settings | None, shards: Shards, aliases: Aliases) -> list[Stored]:
    """The quantized ones, and every other tensor as it is."""
    quantized = []
    if settings is not None:
        found = READERS[settings.choice("quant_method", READERS)](settings, shards, aliases)
        quantized = [one._replace(read=partial(_read_finite, one.read)) for one in found]
    plain = shards.names - {key for one in quantized for key in one.keys}
    return quantized + [Stored(name, partial(shards.read, name)) for name in sorted(plain)]
