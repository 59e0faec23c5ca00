"""Reads part of a tensor from a safetensors file. That package would read all of it first."""

import json
import math
from io import FileIO

import torch
from torch import Tensor

from tilewright.models.cuts import Cut

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


class Ranges:
    """Of a file whose header safetensors has checked."""

    def __init__(self, file: FileIO) -> None:
        self.file = file
        length = int.from_bytes(self._bytes(0, 8), "little")
        self.header, self.start = json.loads(self._bytes(8, length)), 8 + length

    def _bytes(self, offset: int, count: int) -> bytearray:
        self._fill(memoryview(content := bytearray(count)), offset)
        return content

    def _fill(self, target: memoryview, offset: int) -> None:
        self.file.seek(offset)
        while target:
            if not (count := self.file.readinto(target)):
                raise ValueError(f"{self.file.name} ends early")
            target = target[count:]

    def read(self, name: str, cut: Cut) -> Tensor | None:
        """One run of bytes for each index before `cut.dim`. None for a dtype that no weight has."""
        entry = self.header[name]
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            return None
        shape, first = entry["shape"], self.start + entry["data_offsets"][0]
        step = math.prod(shape[cut.dim + 1 :]) * dtype.itemsize
        runs = torch.empty(math.prod(shape[: cut.dim]), cut.length * step, dtype=torch.uint8)
        for index, run in enumerate(runs.numpy()):
            self._fill(run.data, first + (index * cut.size + cut.start) * step)
        return runs.view(dtype).view(cut.shape(shape))
