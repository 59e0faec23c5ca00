"""`tilewright quantize`."""

import re
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.load import checked
from tilewright.checkpoints.save import check_layout
from tilewright.cli import fidelity
from tilewright.cli.options import Activations, DType, Revision
from tilewright.formats.numbers import named_format
from tilewright.models.calibrating.batches import call

SAVED_FORMATS = ("int4", "int8", "fp8", "mxfp4", "nvfp4", "mxfp8")


def _block(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:(-1|\d+)[x,])?(-1|\d+)", text.strip().lower())):
        raise ValueError(f"--block must be a group's size or ROWSxCOLS, as 128x128, got {text!r}")
    return int(match[1] or 1), int(match[2])


def _text(file: Path) -> str:
    with naming(f"--calibration is {file}, which is no UTF-8 text"):
        text = file.expanduser().read_text("utf-8-sig")
    if not text.strip():
        raise ValueError(f"--calibration is {file}, which is empty: want some thousands of words")
    return text


def quantize(
    model: Annotated[
        str, typer.Argument(metavar="NAME_OR_FOLDER", help="A name on Hugging Face, or a folder.")
    ],
    folder: Annotated[Path, typer.Argument(help="Where the quantized checkpoint goes.")],
    weights: Annotated[str, typer.Option(help=", ".join(SAVED_FORMATS))] = "int8",
    activations: Activations = None,
    block: Annotated[
        str | None, typer.Option(help="What shares a scale: a group's size, or ROWSxCOLS.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(help="A module to leave unquantized, beside the head.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A text to fit the weights and the inputs' scales to."),
    ] = None,
    layout: Annotated[
        str, typer.Option(help="compressed-tensors, or for nvfp4 and mxfp8 also modelopt.")
    ] = "compressed-tensors",
    dtype: Annotated[DType | None, typer.Option(help="By default the checkpoint's.")] = None,
    device: Annotated[str | None, typer.Option(help="By default the GPU, if there is one.")] = None,
    revision: Revision = None,
    strict: Annotated[
        bool, typer.Option(help="Refuse what stock transformers or vLLM would not open.")
    ] = True,
) -> None:
    """Round a model's weights, write it with its tokenizer, and say how far it has moved."""
    from tilewright.checkpoints.companions import copy_companions
    from tilewright.checkpoints.contents import Contents
    from tilewright.checkpoints.files import Source
    from tilewright.checkpoints.reading import plain_logits, read_model
    from tilewright.checkpoints.staging import staged, target_folder
    from tilewright.checkpoints.writing import write

    named_format("--weights", weights, SAVED_FORMATS)
    check_layout("--layout", layout)
    options: dict[str, Any] = {"weights": weights, "activations": activations}
    options |= {"block": block and _block(block), "skip": ("lm_head", *(skip or ()))}
    options["calibration"] = None if calibration is None else [_text(calibration)]
    wanted = dtype.torch if dtype else None
    where, target = checked(device, wanted, options), target_folder(folder)
    source = Source(model, revision)
    linked = (path.resolve().parent for path in source.weight_files()[0].values())
    if target.exists() and any(map(target.samefile, (source.home, *linked))):
        raise ValueError(f"folder is {folder}, the model's own: want another, to keep its weights")
    network, carried = read_model(source, where, wanted, options, for_saving=True)
    contents = Contents(network, strict, carried, layout)
    if not contents.schemes:
        raise ValueError(f"{model} has no layer to quantize: want linear layers that --skip leaves")
    with staged(target) as stage:
        copy_companions(source, target, stage)
        write(contents, stage)
        size = sum(path.stat().st_size for path in stage.new.rglob("*"))
    typer.echo(f"wrote {folder}: {weights}, {size / 1e6:,.1f} MB")
    try:
        ids = fidelity.sample_ids(source, network)
    except ValueError as error:
        typer.echo(f"not compared with its source: {' '.join(str(error).split())}")
        return
    with torch.no_grad():
        logits = call(network, ids).logits
    del network, carried, contents  # The source takes their place.
    typer.echo(fidelity.distance(logits, plain_logits(source, where, wanted, options, ids)))
