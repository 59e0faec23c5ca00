"""The files of a checkpoint, in a folder or on the hub."""

import json
import os
from collections.abc import Sequence
from contextlib import ExitStack
from io import FileIO
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.ranges import Ranges
from tilewright.models.cuts import WHOLE, Cut

CONFIG, GENERATION = "config.json", "generation_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Source:
    """From the hub, the small files come at once, and the weights when they are asked for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, self.folder = os.fspath(name), Path(name).expanduser()
        self.is_remote = not self.folder.is_dir()
        if self.folder.is_file():
            raise ValueError(f"name_or_folder is the file {self.name}: want a checkpoint's folder")
        self._fetch("*.json")
        if not (self.folder / CONFIG).is_file():
            raise FileNotFoundError(f"{self.name} has no {CONFIG}: want a transformers checkpoint")

    def _fetch(self, *patterns: str) -> None:
        if not self.is_remote:
            return
        try:
            found = snapshot_download(self.name, allow_patterns=[*patterns], ignore_patterns="*/*")
        except (HFValidationError, OSError) as error:
            came = f"{self.name} is no folder, and did not come from the hub"
            raise FileNotFoundError(f"{came}: {error}") from error
        self.folder = Path(found)

    def matching(self, *patterns: str) -> list[Path]:
        self._fetch(*patterns)
        return sorted({path for p in patterns for path in self.folder.glob(p) if path.is_file()})

    def json(self, file: str) -> dict[str, Any]:
        """It is empty if there is no such file."""
        if not (path := self.folder / file).is_file():
            return {}
        with naming(f"{path} is damaged"):
            if not isinstance(content := json.loads(path.read_bytes()), dict):
                raise ValueError(f"it holds {content!r:.40}: want a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        """An index lists them. Without one there is a single file, which AutoGPTQ names freely."""
        names = self._indexed() if (self.folder / INDEX).is_file() else [WEIGHTS]
        self._fetch(*names)
        if names == [WEIGHTS] and not (self.folder / WEIGHTS).is_file():
            names = [path.name for path in self.matching("*.safetensors")]
            if len(names) != 1:
                came = f"{self.name} has {', '.join(names) or 'no safetensors file'}"
                wanted = f"{WEIGHTS} or {INDEX}, since pickled weights are never read"
                raise FileNotFoundError(f"{came}: want {wanted}")
        for name in names:
            if not (self.folder / name).is_file():
                raise FileNotFoundError(f"{self.name} has no {name}, which {INDEX} lists")
        return [self.folder / name for name in names]

    def _indexed(self) -> list[str]:
        places = self.json(INDEX).get("weight_map")
        names = list(places.values()) if isinstance(places, dict) else []
        if not names or not all(isinstance(n, str) and n == Path(n).name for n in names):
            came = f"weight_map in {self.folder / INDEX} is {places!r:.60}"
            raise ValueError(f"{came}: want the name of a file beside it for each tensor")
        return sorted(set(names))


class Shards:
    """Every tensor by name. Files are read and not mapped, so only what is in use takes memory."""

    def __init__(self, paths: Sequence[Path], device: torch.device, opened: ExitStack) -> None:
        self.device, self._files = device, dict[str, Any]()
        self._ranges: dict[str, Ranges] = {}
        for path in paths:
            with naming(f"{path} is damaged", SafetensorError):
                file = opened.enter_context(safe_open(path, "pt", backend="pread"))
            self._files |= dict.fromkeys(file.keys(), file)
            self._ranges |= dict.fromkeys(file.keys(), Ranges(opened.enter_context(FileIO(path))))
        self.names = self._files.keys()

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
