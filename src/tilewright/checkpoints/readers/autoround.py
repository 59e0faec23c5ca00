"""AutoRound's own format: GPTQ's or AWQ's tensors, with fields that `extra_config` overrides."""

import re
from collections.abc import Iterator, Sequence

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.readers import awq, gptq
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored
from tilewright.checkpoints.tensor_files import Shards

PACKINGS = {"auto_round:auto_gptq": gptq.stored, "auto_round:auto_awq": awq.stored}


def _for_layer(settings: Settings, names: Sequence[str]) -> Settings:
    """An override's key is the layer's name, or else a pattern for a part of it."""
    overrides, where = settings.get("extra_config", dict, {}), f"{settings.where}.extra_config"
    with naming(where, re.error):
        key = next((name for name in names if name in overrides), None) or next(
            (key for key in overrides if any(re.search(key, name) for name in names)), None
        )
    if key is None:
        return settings
    where = f"{where}[{key!r}]"
    return Settings(settings.fields | Settings(overrides[key], where).fields, where)


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    stored = PACKINGS[settings.choice("packing_format backend", PACKINGS)]
    settings.choice("data_type", ("int",), "int")
    settings.forbid("rotation_config", "hadamard_config")
    for layer in shards.stems(".qweight"):
        yield stored(_for_layer(settings, aliases(layer)), shards, layer)
