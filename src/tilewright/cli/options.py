"""Options that several commands take."""

import re
from enum import StrEnum
from typing import Annotated

import torch
import typer

Weights = Annotated[
    str | None, typer.Option(help="Quantize the weights: int4, int8, fp8, bf8 or mxfp4.")
]
Activations = Annotated[
    str | None, typer.Option(help="With --weights, the inputs too: fp8 or int8.")
]


class DType(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"

    @property
    def torch(self) -> torch.dtype:
        return getattr(torch, self.value)


def three_sizes(argument: str, text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"(\d+)[x,](\d+)[x,](\d+)", text.strip().lower())
    m, n, k = map(int, match.groups()) if match else (0, 0, 0)
    if not (m and n and k):
        raise ValueError(f"{argument} must be three positive sizes, as in 128x256x64, got {text!r}")
    return m, n, k


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
