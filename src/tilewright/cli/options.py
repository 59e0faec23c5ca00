"""Options that several commands take."""

import re
from enum import StrEnum
from typing import Annotated

import torch
import typer

from tilewright.formats.numbers import FORMATS
from tilewright.planning.matrix import MAX_COUNT

Weights = Annotated[str | None, typer.Option(help=f"Quantize the weights: {', '.join(FORMATS)}.")]
Activations = Annotated[
    str | None, typer.Option(help="With --weights, the inputs too: fp8 or int8.")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on Hugging Face.")]
Blocks = Annotated[
    str | None,
    typer.Option(metavar="RxC", help="With --weights, those that share a scale, as in 128x128."),
]


class DType(StrEnum):
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"

    @property
    def torch(self) -> torch.dtype:
        return getattr(torch, self.value)


def check_size(argument: str, size: int) -> None:
    """PyTorch could not so much as describe the operands of some larger ones."""
    if size > MAX_COUNT:
        raise ValueError(f"{argument} has a size of {size}: want at most {MAX_COUNT}")


def three_sizes(argument: str, text: str) -> tuple[int, int, int]:
    match = re.fullmatch(r"(\d+)[x,](\d+)[x,](\d+)", text.strip().lower())
    m, n, k = map(int, match.groups()) if match else (0, 0, 0)
    if not (m and n and k):
        raise ValueError(f"{argument} must be three positive sizes, as in 128x256x64, got {text!r}")
    check_size(argument, max(m, n, k))
    return m, n, k


def block_of(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(-1|[1-9]\d*)[x,](-1|[1-9]\d*)", text.strip().lower())
    if not match:
        wanted = "two positive sizes, as in 128x128, or -1 for a whole side"
        raise ValueError(f"--block must be {wanted}, got {text!r}")
    return int(match[1]), int(match[2])


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
