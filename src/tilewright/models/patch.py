"""Moves a model's linear, expert and attention layers onto our kernels."""

import logging
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import VALUE_DTYPES, Block, Quantized, check_block
from tilewright.models.classes import linear_classes, recast
from tilewright.models.merge import merge_projections
from tilewright.models.routers import patch_routers
from tilewright.models.skipping import plain_experts, skipped
from tilewright.nn import MoE
from tilewright.ops.quantize.api import prepack, quantize

Model = TypeVar("Model", bound=torch.nn.Module)

DEFAULT_BLOCKS = {
    "int4": (1, 128),
    "mxfp4": (1, 32),
    "int8": (1, -1),
    "fp8": (1, -1),
    "bf8": (1, -1),
}


class Weights(NamedTuple):
    """The matrices of a layer."""

    layer: Any
    names: Sequence[str]
    transposed: bool = False  # whether they are `[..., K, N]`

    def along_k(self, name: str) -> torch.Tensor:
        weight = getattr(self.layer, name)
        return weight.mT if self.transposed else weight

    def check(self, path: str, format: str, block: Block, offloads: bool) -> None:
        """A dry run, so that a layer that cannot be quantized leaves the whole model as it was."""
        for weight in map(self.along_k, self.names):
            if isinstance(weight, Quantized) or weight.dtype not in VALUE_DTYPES:
                came = f"{path} is {weight!r:.60}"
                raise ValueError(f"{came}: want a plain float weight, or it in skip")
            if offloads and weight.is_meta:
                came = f"{path} is offloaded, so its weight is not here to be quantized"
                raise ValueError(f"{came}: want it in skip, or tw.load(..., weights={format!r})")
            try:
                quantize(torch.empty_like(weight, device="meta"), format, block=block)
            except ValueError as error:
                came = f"{path} cannot be quantized"
                raise ValueError(f"{came}, so put it in skip: {error}") from None

    def quantize(self, format: str, block: Block) -> None:
        for name in self.names:
            codes = quantize(self.along_k(name), format, block=block, symmetric=format != "int4")
            packed = prepack(codes).mT if self.transposed else prepack(codes)
            setattr(self.layer, name, torch.nn.Parameter(packed, requires_grad=False))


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
) -> Model:
    """Run the linear layers, experts and attention of `model` on our kernels, in place.

    Names, hooks and unquantized parameters stay. The "tilewright" logger warns of each layer that
    is left as it was, with the reason.

    Args:
        weights: The format to quantize weights to. "int4" gets zero points.
        activations: "fp8" or "int8", to quantize those layers' inputs on each call.
        block: The `(rows, cols)` of a weight that share a scale. By default that is 128 of a row
            for int4, 32 for mxfp4, and otherwise a whole row.
        skip: Modules, by any run of their dotted names, whose layers stay unquantized. Routers
            and peft's adapters always do, and so does the output head unless this is empty.
        merge: Run the Q, K and V projections as one product, and gate and up as one, wherever no
            gradient is needed. Their parameters become views of one tensor.
        head: Quantize the output head too, whatever `skip` is.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if weights is None and (activations is not None or block is not None):
        raise ValueError("activations and block need a format in weights, got weights=None")
    if activations is not None:
        named_format("activations", activations, INPUT_FORMATS)
    for argument, flag in (("merge", merge), ("head", head)):
        if not isinstance(flag, bool):
            raise TypeError(f"{argument} must be True or False, got {flag!r}")
    classes, found, mixtures = linear_classes(), {}, {}
    left: list[tuple[str, str]] = []
    for name, module in model.named_modules():
        if ours := classes.get(type(module)):
            names = getattr(ours, "matrices", ["weight"])
            found[name] = Weights(module, names, getattr(ours, "is_transposed", False))
        elif type(module) is MoE:
            found[name] = Weights(module, ["gate_up", "down"])
        elif isinstance(module, torch.nn.Linear):
            left.append((name, f"a {type(module).__name__} may do more than multiply"))
    if "transformers.integrations.moe" in sys.modules:  # or else no model can hold its experts
        from tilewright.models import experts

        mixtures = experts.fusable_layers(model)
        left += experts.unfusable_layers(model).items()
        for name, module in mixtures.items():
            found[name] = Weights(module, experts.weight_names(module), module.is_transposed)
    if weights is not None:
        named_format("weights", weights)
        block = check_block(block or DEFAULT_BLOCKS[weights])
        stays = skipped(model, skip, head)
        chosen = {name: one for name, one in found.items() if not stays(name)}
        offloads = any(hasattr(module, "_hf_hook") for module in model.modules())
        for name, one in chosen.items():
            one.check(name, weights, block, offloads)
        known = {*found, *dict(left)}
        left += [(name, why) for name, why in plain_experts(model, known) if not stays(name)]
        for one in chosen.values():
            one.quantize(weights, block)
            one.layer.input_dtype = activations
    for one in found.values():
        recast(one.layer, classes.get(type(one.layer), type(one.layer)))
    if mixtures:
        experts.fuse(model, mixtures.values())
        patch_routers(model, mixtures)
    if "transformers.modeling_utils" in sys.modules:  # or else no model can hold its attention
        from tilewright.models.attention import patch_attention

        left += patch_attention(model).items()
    if merge:
        left += merge_projections(model).items()
    _report(left)
    return model
