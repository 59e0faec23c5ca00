"""`tilewright quantize`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from tilewright.checkpoints.load import checked
from tilewright.cli.options import Activations, DType, Revision
from tilewright.formats.numbers import named_format

SAVED_FORMATS = ("int4", "int8", "fp8", "mxfp4")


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
        list[str] | None, typer.Option(help="A module to leave unquantized, beside the head.")
    ] = None,
    dtype: Annotated[DType | None, typer.Option(help="By default the checkpoint's.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
    revision: Revision = None,
    strict: Annotated[
        bool, typer.Option(help="Refuse what stock transformers or vLLM would not open.")
    ] = True,
) -> None:
    """Round a model's weights, and write it with its tokenizer in compressed-tensors' format."""
    from tilewright.checkpoints.companions import copy_companions
    from tilewright.checkpoints.contents import Contents
    from tilewright.checkpoints.files import Source
    from tilewright.checkpoints.reading import read_model
    from tilewright.checkpoints.staging import staged, target_folder
    from tilewright.checkpoints.writing import write

    named_format("--weights", weights, SAVED_FORMATS)
    options: dict[str, Any] = {"weights": weights, "activations": activations}
    options |= {"block": block and _block(block), "skip": ("lm_head", *(skip or ()))}
    wanted = dtype.torch if dtype else None
    where, target = checked(device, wanted, options), target_folder(folder)
    source = Source(model, revision)
    linked = (path.resolve().parent for path in source.weight_files()[0].values())
    if target.exists() and any(map(target.samefile, (source.home, *linked))):
        raise ValueError(f"folder is {folder}, the model's own: want another, to keep its weights")
    network, carried = read_model(source, where, wanted, options, for_saving=True)
    contents = Contents(network, strict, carried)
    if not contents.schemes:
        raise ValueError(f"{model} has no layer to quantize: want linear layers that --skip leaves")
    with staged(target) as stage:
        copy_companions(source, target, stage)
        write(contents, stage)
        size = sum(path.stat().st_size for path in stage.new.rglob("*"))
    typer.echo(f"wrote {folder}: {weights}, {size / 1e6:,.1f} MB")
