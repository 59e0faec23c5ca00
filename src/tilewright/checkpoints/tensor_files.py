"""The tensors in a checkpoint's safetensors files."""

from contextlib import ExitStack
from io import FileIO
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.files import CONFIG, INDEX, Source
from tilewright.checkpoints.ranges import Ranges
from tilewright.models.cuts import WHOLE, Cut


class Shards:
    """Every tensor by name. Files are read and not mapped, so only what is in use takes memory."""

    def __init__(self, source: Source, device: torch.device, opened: ExitStack) -> None:
        self.device, self._files = device, dict[str, Any]()
        self._ranges: dict[str, Ranges] = {}
        paths, index = source.weight_files()
        for file_name, path in paths.items():
            with naming(f"{path} is damaged", SafetensorError):
                file = opened.enter_context(safe_open(path, "pt", backend="pread"))
            ranges = Ranges(opened.enter_context(FileIO(path)))
            for name in file.offset_keys():
                if name in self._files and name not in index:
                    came = f"{name} is in {file_name} and in another file"
                    raise ValueError(f"{came}: want {INDEX} to say which one counts")
                if name not in self._files or index[name] == file_name:
                    self._files[name], self._ranges[name] = file, ranges
        self.names = self._files.keys()
        source.check_unchanged()

    def stems(self, suffix: str) -> list[str]:
        """The names that end so, without that end."""
        return [name.removesuffix(suffix) for name in self.names if name.endswith(suffix)]

    def float_dtype(self) -> torch.dtype:
        """That of the first tensor of 16-bit floats, or else float32."""
        halves = {"F16": torch.float16, "BF16": torch.bfloat16}
        stored = (file.get_slice(name).get_dtype() for name, file in self._files.items())
        return next((halves[name] for name in stored if name in halves), torch.float32)

    def shape(self, name: str) -> list[int]:
        """It is empty if there is no such tensor."""
        return self._files[name].get_slice(name).get_shape() if name in self.names else []

    def read(self, name: str, *dtypes: torch.dtype, cut: Cut = WHOLE) -> Tensor:
        """If `dtypes` are given, it must have one of them."""
        if name not in self.names:
            raise ValueError(f"the checkpoint has no {name}")
        if not cut.is_whole and (shape := self.shape(name))[cut.dim : cut.dim + 1] != [cut.size]:
            wanted = f"{cut.size} in dimension {cut.dim}, as {CONFIG} has it"
            raise ValueError(f"{name} is {shape}: want {wanted}")
        with naming(f"{name} is damaged", SafetensorError):
            t = None if cut.is_whole else self._ranges[name].read(name, cut)
            t = cut.of(self._files[name].get_tensor(name)) if t is None else t
        if dtypes and t.dtype not in dtypes:
            raise ValueError(f"{name} is {t.dtype}: want {' or '.join(map(str, dtypes))}")
        return t.to(self.device)

    def matrix(self, name: str, *dtypes: torch.dtype, cut: Cut = WHOLE) -> Tensor:
        if (t := self.read(name, *dtypes, cut=cut)).dim() != 2 or not t.numel():
            raise ValueError(f"{name} is {list(t.shape)}: want two dimensions, neither of them 0")
        return t
