"""The files that hold a checkpoint's contents."""

import json
from collections.abc import Iterator

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tilewright.checkpoints.contents import Contents
from tilewright.checkpoints.files import CONFIG, GENERATION, INDEX, WEIGHTS
from tilewright.checkpoints.staging import Stage

SHARD_BYTES = 2 * 10**9


def _shards(contents: Contents) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for name, t in contents.tensors():
        if shard and size + t.nbytes > SHARD_BYTES:
            yield shard
            shard.clear()
            size = 0
        # A copy, since safetensors refuses views of one tensor.
        shard[name] = torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t)
        size += t.nbytes
    yield shard


def write(contents: Contents, stage: Stage) -> None:
    folder = stage.new
    held, size = list[list[str]](), 0
    for shard in _shards(contents):
        try:
            save_file(shard, folder / str(len(held)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"the weights could not be written: {error}") from error
        held.append(list(shard))
        size += sum(t.nbytes for t in shard.values())
    contents.config.to_json_file(folder / CONFIG)
    for file, fields in contents.side_files.items():
        (folder / file).write_text(json.dumps(fields, indent=2))
    if contents.model.can_generate():
        contents.model.generation_config.to_json_file(folder / GENERATION)
    places, count = dict[str, str](), len(held)
    for number, names in enumerate(held):
        file = WEIGHTS if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / str(number)).rename(folder / file).chmod((folder / CONFIG).stat().st_mode)
        places |= dict.fromkeys(names, file)
    if count > 1 or stage.crowded:
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
