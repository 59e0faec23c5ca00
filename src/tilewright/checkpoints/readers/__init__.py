"""One reader for each `quant_method`. Each finds the quantized weights among the tensors."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from tilewright.checkpoints.files import CONFIG, Shards, Source
from tilewright.checkpoints.readers import awq, compressed, fp8, gptq, mxfp4
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Stored

Reader = Callable[[Shards], Iterable[Stored]]

READERS = {
    "gptq": gptq.weights,
    "awq": awq.weights,
    "compressed-tensors": compressed.weights,
    "fp8": fp8.weights,
    "mxfp4": mxfp4.weights,
}
FIELDS = ("quantization_config", "compression_config")
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}  # and what each implies


def take_reader(config: dict[str, Any], source: Source) -> Reader:
    """It removes the quantization config from `config`, which then describes a plain model."""
    holders = [one for one in (config, config.get("text_config")) if isinstance(one, dict)]
    found = [(holder.pop(field, None), field) for holder in holders for field in FIELDS]
    given = [Settings(fields, f"{CONFIG}'s {field}") for fields, field in found if fields]
    for file, method in SIDE_FILES.items():
        if fields := source.json(file):
            given.append(Settings({"quant_method": method} | fields, file))
    if not given:
        return lambda shards: ()
    # Where both exist, config.json decides, and the file beside it fills in what that leaves out.
    merged = {name: value for one in given[::-1] for name, value in one.fields.items()}
    settings = Settings(merged, " or ".join(dict.fromkeys(one.where for one in given)))
    return partial(READERS[settings.choice("quant_method", READERS)], settings)


def all_weights(reader: Reader, shards: Shards) -> list[Stored]:
    """The quantized ones, and every other tensor as it is."""
    quantized = list(reader(shards))
    plain = shards.names - {key for one in quantized for key in one.keys}
    return quantized + [Stored(name, partial(shards.read, name)) for name in sorted(plain)]
