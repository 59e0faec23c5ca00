"""`tilewright quantize`."""

import re
import shutil
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.checkpoints.load import read_model
from tilewright.cli.options import Activations, DType
from tilewright.formats.numbers import named_format

SAVED_FORMATS = ("int4", "int8", "fp8", "mxfp4")
# What a tokenizer is made of, and the terms that come with the weights.
COMPANIONS = (
    *("tokenizer*", "*.model", "*.tiktoken", "vocab.*", "merges.txt", "chat_template.*"),
    *("special_tokens_map.json", "added_tokens.json", "LICENSE*", "NOTICE*"),
)


def _block(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:(-1|\d+)[x,])?(-1|\d+)", text.strip().lower())):
        raise ValueError(f"--block must be a group's size or ROWSxCOLS, as 128x128, got {text!r}")
    return int(match[1] or 1), int(match[2])


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="A name on Hugging Face, or a folder.")
    ],
    folder: Annotated[Path, typer.Argument(help="Where the quantized checkpoint goes.")],
    weights: Annotated[str, typer.Option(help="int4, int8, fp8 or mxfp4.")] = "int8",
    activations: Activations = None,
    block: Annotated[
        str | None, typer.Option(help="What shares a scale: a group's size, or ROWSxCOLS.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="A module to leave unquantized, beside lm_head.")
    ] = None,
    dtype: Annotated[DType | None, typer.Option(help="By default the checkpoint's.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
) -> None:
    """Round a model's weights, and write it with its tokenizer in compressed-tensors' format."""
    from tilewright.checkpoints.files import Source
    from tilewright.checkpoints.staging import staged
    from tilewright.checkpoints.writing import Writer

    named_format("--weights", weights, SAVED_FORMATS)
    options: dict[str, Any] = {"weights": weights, "activations": activations}
    options |= {"block": block and _block(block), "skip": ("lm_head", "embed_out", *(skip or ()))}
    source = Source(model)
    if folder.exists() and folder.samefile(source.folder):
        raise ValueError(f"folder is {folder}, the model's own: want another, to keep its weights")
    with staged(folder) as stage:
        # Stock transformers reads int4 experts only without zero points.
        wanted = dtype.torch if dtype else None
        network = read_model(model, device, wanted, options, symmetric_experts=True)
        Writer(network).write(stage)
        for path in source.matching(*COMPANIONS):
            shutil.copyfile(path, stage / path.name)
        size = sum(path.stat().st_size for path in stage.iterdir())
    typer.echo(f"wrote {folder}: {weights}, {size / 1e6:,.1f} MB")
