"""`load`."""

import inspect
import os
from contextlib import ExitStack
from typing import Any

import torch

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.recipes import recipes_of
from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.models.patch import patch
from tilewright.nn.ranks import Ranks

QUANTIZING = ("weights", "activations", "block", "skip")  # the options of `patch` that decide it


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    **options: Any,
) -> Any:
    """A causal language model of transformers, patched, from a plain or a quantized checkpoint.

    It reads GPTQ, AWQ, compressed-tensors, FP8 and MXFP4. Quantized weights stay so, and those that
    `weights` asks for are quantized as they are read. No code from the checkpoint runs.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder, with safetensors files.
        device: By default the GPU, if there is one.
        dtype: That of activations and plain weights. By default the checkpoint's.
        group: A process group to shard experts and linear layers over, for inference. All its
            ranks make this call, and each reads and holds its own part.
        options: Those of `patch`. `activations` alone applies to weights that come quantized.
    """
    return read_model(
        name_or_folder, device, dtype, options, ranks=None if group is None else Ranks(group)
    )


def _usable(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    with naming(f"device is {device!r}", RuntimeError):
        device = torch.device(device)
    gpus = torch.cuda.device_count()
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= gpus):
        raise ValueError(f"device is '{device}': want the CPU, or one of the {gpus} GPUs here")
    return device


def read_model(
    name: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    symmetric_experts: bool = False,
    ranks: Ranks | None = None,
) -> Any:
    """`symmetric_experts` gives int4 experts no zero points."""
    from tilewright.checkpoints import files, filling, places, readers, skeleton
    from tilewright.models.sharding import Sharding

    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"name_or_folder must be a string or a path, got {type(name).__name__}")
    if dtype is not None and dtype not in VALUE_DTYPES:
        raise TypeError(f"dtype is {dtype!r}: want torch.float16, torch.bfloat16 or torch.float32")
    inspect.signature(patch).bind(None, **options)
    device, activations = _usable(device), options.get("activations")
    if activations is not None:
        named_format("activations", activations, INPUT_FORMATS)
    quantizing = {key: options[key] for key in QUANTIZING if key in options}
    if options.get("weights") is None:
        quantizing.pop("activations", None)
    patch(torch.nn.Module(), **quantizing)  # It checks them before anything is downloaded.

    source = files.Source(name)
    fields = source.json(files.CONFIG)
    reader = readers.take_reader(fields, source)
    config = skeleton.config_of(fields, source)
    with ExitStack() as opened, torch.no_grad():
        shards = files.Shards(source.weight_files(), device, opened)
        stored = readers.all_weights(reader, shards)
        dtype = dtype or (config.dtype if config.dtype in VALUE_DTYPES else shards.float_dtype())
        recipes = {}
        if options.get("weights") is not None:
            recipes = recipes_of(skeleton.on_meta(config, dtype), quantizing, symmetric_experts)
        elif activations is not None and not any(one.keys for one in stored):
            came = f"weights is None and {source.name} is not quantized"
            raise ValueError(f"{came}: activations need a format in weights")
        model = skeleton.empty_model(config, dtype, source, device)
        placed, spare = places.places_of(model, stored)
        sharding = None if ranks is None else Sharding(model, ranks)
        filler = filling.Filler(model, recipes, activations, sharding)
        filler.fill(placed)
        places.report_spare(model, spare)
    if sharding is not None:
        sharding.connect(filler.columns)
    return patch(model, **{key: options[key] for key in options if key not in QUANTIZING})
