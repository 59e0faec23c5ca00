"""`save`."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from tilewright.nn.ranks import is_sharded

LAYOUTS = ("compressed-tensors", "modelopt")


def check_layout(argument: str, layout: object) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"{argument} must be {' or '.join(map(repr, LAYOUTS))}, got {layout!r}")


def save(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    strict: bool = True,
    layout: str = "compressed-tensors",
) -> None:
    """Write a transformers model as a checkpoint, in compressed-tensors' format if it is quantized.

    What cannot be saved is refused by name, before anything is written. At every moment `folder`
    holds the checkpoint that was there, or the new one, and other files there are left alone.

    Args:
        strict: Refuse what stock transformers or vLLM would not open. `load` opens it either way.
        layout: "modelopt" writes NVFP4 or MXFP8 as ModelOpt does, for vLLM and not transformers.
    """
    from transformers import PreTrainedModel

    from tilewright.checkpoints.contents import Contents
    from tilewright.checkpoints.staging import staged, target_folder
    from tilewright.checkpoints.writing import write

    model = getattr(model, "_orig_mod", model)  # inside `torch.compile`'s wrapper
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"folder must be a string or a path, got {type(folder).__name__}")
    if not isinstance(strict, bool):
        raise TypeError(f"strict must be True or False, got {strict!r}")
    check_layout("layout", layout)
    if is_sharded(model):
        came = f"model is a sharded {type(model).__name__}, and this rank has only its own part"
        raise ValueError(f"{came}: want one that was loaded with group=None")
    if getattr(model.config, "quantization_config", None):
        came = "model was quantized by transformers or another library"
        raise ValueError(f"{came}: want its own save_pretrained, or one from tw.load")
    target, contents = target_folder(folder), Contents(model, strict, {}, layout)
    _check_nothing_is_lost(model, contents.twin.mapping, target)
    with staged(target) as stage:
        write(contents, stage)


def _check_nothing_is_lost(model: Any, mapping: Any, folder: Path) -> None:
    """The model's own checkpoint may hold what was never loaded, such as a vision tower."""
    from tilewright.checkpoints import files, readers, spare
    from tilewright.checkpoints.tensor_files import Shards

    origin = getattr(model, "source_folder", model.name_or_path)
    if not (
        os.path.isdir(origin) and (folder / files.CONFIG).is_file() and folder.samefile(origin)
    ):
        return
    with ExitStack() as opened:
        try:
            source = files.Source(folder)
            settings = readers.take_settings(source.json(files.CONFIG), source)
            shards = Shards(source, torch.device("cpu"), opened)
            stored = readers.all_weights(settings, shards, mapping.aliases)
        except (ValueError, FileNotFoundError):  # It is damaged, or pickled and so left alone.
            return
        unused = spare.foreign(mapping.places(stored)[1])
    pruned = set(spare.surplus(mapping, unused))
    lost = [one.name for one in unused if one.name not in pruned]
    if lost := lost + [one.unread for one in stored if one.unread in shards.names]:
        came = f"folder is the model's own, and has {len(lost)} tensors that were not loaded"
        raise ValueError(f"{came}, such as {lost[0]}: want another folder, to keep them")
