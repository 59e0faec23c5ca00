"""`save`."""

import os
from pathlib import Path

import torch

from tilewright.nn.ranks import is_sharded


def save(model: torch.nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write a transformers model as a checkpoint, in compressed-tensors' format if it is quantized.

    A weight that the format cannot hold is refused by name. A checkpoint that is already in
    `folder` stays until the new one is whole, and other files there are left alone.
    """
    from transformers import PreTrainedModel

    from tilewright.checkpoints.staging import staged
    from tilewright.checkpoints.writing import Writer

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a string or a path, got {type(folder).__name__}")
    if is_sharded(model):
        came = f"model is a sharded {type(model).__name__}, and this rank has only its own part"
        raise ValueError(f"{came}: want one that was loaded with group=None")
    writer = Writer(model)
    with staged(Path(folder).expanduser()) as stage:
        writer.write(stage)
