"""`load`."""

import inspect
import os
from typing import Any

import torch

from tilewright.checkpoints.errors import naming
from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.models.calibrating.batches import IDS, UNSHARDED, listed
from tilewright.models.patch import patch
from tilewright.nn.ranks import Ranks


def load(
    name_or_folder: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    **options: Any,
) -> Any:
    """A causal language model of transformers, patched, from a plain or a quantized checkpoint.

    It reads GPTQ, AWQ, AutoRound, compressed-tensors, FP8, ModelOpt and MXFP4. Quantized
    weights stay so, and those that `weights` asks for are quantized as they are read. No code from
    the checkpoint runs.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder, with safetensors files.
        device: By default the GPU, if there is one.
        dtype: That of activations and plain weights. By default the checkpoint's.
        revision: A branch, tag or commit on the hub.
        group: A process group to shard experts and linear layers over, for inference. All its
            ranks make this call, and each reads and holds its own part.
        options: Those of `patch`. `activations` alone applies to weights that come quantized.
            `calibration` may also hold texts, and with it only one block is plain at a time.
    """
    from tilewright.checkpoints.files import Source
    from tilewright.checkpoints.reading import read_model

    if not isinstance(name_or_folder, str | os.PathLike):
        came = type(name_or_folder).__name__
        raise TypeError(f"name_or_folder must be a string or a path, got {came}")
    if not isinstance(revision, str | None):
        raise TypeError(f"revision must be a string, got {type(revision).__name__}")
    if options.get("calibration") is not None:
        if group is not None:
            raise ValueError(f"calibration is given with a group: want the model {UNSHARDED}")
        options["calibration"] = listed(options["calibration"], f"texts, or of {IDS}")
    device, ranks = checked(device, dtype, options), None if group is None else Ranks(group)
    return read_model(Source(name_or_folder, revision), device, dtype, options, ranks).model


def _usable(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    with naming(f"device is {device!r}", RuntimeError):
        device = torch.device(device)
    gpus = torch.cuda.device_count()
    if device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= gpus):
        raise ValueError(f"device is '{device}': want the CPU, or one of the {gpus} GPUs here")
    return device


def checked(
    device: torch.device | str | int | None, dtype: torch.dtype | None, options: dict[str, Any]
) -> torch.device:
    """The device, if all arguments are good. This comes before anything is downloaded."""
    if dtype is not None and dtype not in VALUE_DTYPES:
        raise TypeError(f"dtype is {dtype!r}: want torch.float16, torch.bfloat16 or torch.float32")
    inspect.signature(patch).bind(None, **options)
    if (activations := options.get("activations")) is not None:
        named_format("activations", activations, INPUT_FORMATS)
    alone: dict[str, Any] = {"activations": None} if options.get("weights") is None else {}
    patch(torch.nn.Module(), **options | (alone or {"calibration": None}))
    return _usable(device)
