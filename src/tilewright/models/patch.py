"""Moves a model's linear, expert and attention layers onto our kernels."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch

from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import Block, check_block
from tilewright.models.calibrating.batches import checked_batches
from tilewright.models.classes import linear_classes, recast
from tilewright.models.merge import merge_projections
from tilewright.models.routers import patch_routers
from tilewright.models.skipping import plain_experts, skipped
from tilewright.models.weights import Job, Recipe, weights_in, with_global_scales

Model = TypeVar("Model", bound=torch.nn.Module)

DEFAULT_BLOCKS = {
    "int4": (1, 128),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
    "mxfp8": (1, 32),
    "int8": (1, -1),
    "fp8": (1, -1),
    "bf8": (1, -1),
}


def _report(left: Iterable[tuple[str, str]]) -> None:
    """One line for all the modules that share a reason, and a name but for its numbers."""
    groups: dict[tuple[str, str], list[str]] = {}
    for path, reason in left:
        groups.setdefault((re.sub(r"\b\d+\b", "*", path), reason), []).append(path)
    for (pattern, reason), paths in groups.items():
        modules = f"{pattern} ({len(paths)} of them)" if paths[1:] else paths[0] or "the model"
        logging.getLogger("tilewright").warning("tw.patch left %s as it was: %s", modules, reason)


def patch(
    model: Model,
    *,
    weights: str | None = None,
    activations: str | None = None,
    block: Block | None = None,
    skip: Sequence[str] = ("lm_head",),
    merge: bool = False,
    head: bool = False,
    calibration: Iterable[torch.Tensor] | None = None,
) -> Model:
    """Run the linear layers, experts and attention of `model` on our kernels, in place.

    Names, hooks and unquantized parameters stay. The "tilewright" logger warns of each layer that
    is left as it was, with the reason.

    Args:
        weights: The format to quantize weights to. "int4" gets zero points, and the 4-bit formats
            search each block's range.
        activations: "fp8" or "int8", to quantize those layers' inputs on each call.
        block: The `(rows, cols)` of a weight that share a scale. By default that is 128 of a row
            for int4, 32 for mxfp4 and mxfp8, 16 for nvfp4, and otherwise a whole row.
        skip: Modules, by any run of their dotted names, whose layers stay unquantized. Routers
            and peft's adapters always do, and so does the output head unless this is empty.
        merge: Run the Q, K and V projections as one product, and gate and up as one, wherever no
            gradient is needed. Their parameters become views of one tensor.
        head: Quantize the output head too, whatever `skip` is.
        calibration: Token ids, each `[B, S]`. Weights are then rounded by GPTQ, inputs get static
            scales, and those in int8 SmoothQuant's factors. If it fails, no weight has changed.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if weights is None and (activations is not None or block is not None):
        raise ValueError("activations and block need a format in weights, got weights=None")
    if weights is None and calibration is not None:
        raise ValueError("calibration needs a format in weights, got weights=None")
    if activations is not None:
        named_format("activations", activations, INPUT_FORMATS)
    for argument, flag in (("merge", merge), ("head", head)):
        if not isinstance(flag, bool):
            raise TypeError(f"{argument} must be True or False, got {flag!r}")
    classes, found, mixtures, jobs = linear_classes(), weights_in(model), {}, {}
    left = [
        (name, f"a {type(module).__name__} may do more than multiply")
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and name not in found
    ]
    if "transformers.integrations.moe" in sys.modules:  # or else no model can hold its experts
        from tilewright.models import experts

        mixtures = experts.fusable_layers(model)
        left += experts.unfusable_layers(model).items()
    if weights is not None:
        named_format("weights", weights)
        recipe = Recipe(weights, check_block(block or DEFAULT_BLOCKS[weights]), weights != "int4")
        stays = skipped(model, skip, head)
        jobs = {name: Job(one, recipe) for name, one in found.items() if not stays(name)}
        offloads = any(hasattr(module, "_hf_hook") for module in model.modules())
        for name, job in jobs.items():
            job.weights.check(name, recipe, offloads)
        known = {*found, *dict(left)}
        left += [(name, why) for name, why in plain_experts(model, known) if not stays(name)]
    batches = None if calibration is None else checked_batches(calibration, model)
    for job in () if batches else with_global_scales(jobs).values():
        job.round()
        job.weights.layer.input_dtype = activations
    for one in found.values():
        recast(one.layer, classes.get(type(one.layer), type(one.layer)))
    if mixtures:
        experts.fuse(model, mixtures.values())
        patch_routers(model, mixtures)
    if "transformers.modeling_utils" in sys.modules:  # or else no model can hold its attention
        from tilewright.models.attention import patch_attention

        left += patch_attention(model).items()
    if batches:
        from tilewright.models.calibrating.calibrate import calibrate, undone_on_error

        with undone_on_error(model, jobs.values()):
            calibrate(model, jobs, activations, batches)
    if merge:
        left += merge_projections(model).items()
    _report(left)
    return model
