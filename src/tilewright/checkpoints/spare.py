"""Stored tensors that have no place in the model: harmless, foreign, or of another config."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from tilewright.checkpoints.files import CONFIG
from tilewright.checkpoints.mapping import Mapping
from tilewright.checkpoints.readers.stored import Stored

# Tables that models work out for themselves, and scales that are read apart or mean nothing here.
UNNEEDED = re.compile(
    r"\.inv_freq$|\.(cos|sin)_cached$|position_ids$|\.masked_bias$|\.(attn|attention)\.bias$"
    r"|[._](input|output|activation|q|k|v|kv|prob)_(scale|zero_point)$"
    r"|\.input_global_scale$"
)
NUMBERED = re.compile(r"(.*?)\.(\d+)\.")
DRAFTING = re.compile(r"\.(eh_proj|enorm|hnorm|shared_head)\.")  # in a layer that predicts ahead


def _is_expected(model: Any, name: str) -> bool:
    return any(re.search(one, name) for one in model._keys_to_ignore_on_load_unexpected or ())


def foreign(spare: Iterable[Stored]) -> list[Stored]:
    """Those that hold something. AutoGPTQ gives every layer a bias, of zeros if it has none."""
    return [
        one
        for one in spare
        if not UNNEEDED.search(one.name)
        and not (one.name.endswith(".bias") and not one.read().any())
    ]


def surplus(mapping: Mapping, unused: Sequence[Stored]) -> list[str]:
    """Those of layers just like the model's own, past their end, unless they predict ahead."""
    counts: dict[str, int] = {}
    for name in mapping.wanted:
        if match := NUMBERED.match(name):
            counts[match[1]] = max(counts.get(match[1], 0), int(match[2]) + 1)
    found = {one.name: NUMBERED.match(mapping.renamed(one.name)[0]) for one in unused}
    drafts = {match[0] for name, match in found.items() if match and DRAFTING.search(name)}
    ahead = getattr(mapping.model.config.get_text_config(), "num_nextn_predict_layers", 0) or 0
    # Without its own prefix in the model, a base model's name says "layers" for "model.layers".
    prefix = f"{mapping.model.base_model_prefix}."
    counts |= {stem.removeprefix(prefix): count for stem, count in counts.items()}
    return [
        name
        for name, match in found.items()
        if match and match[1] in counts and int(match[2]) >= counts[match[1]] + ahead
        if match[0] not in drafts and not _is_expected(mapping.model, name)
    ]


def check(mapping: Mapping, unused: Sequence[Stored]) -> None:
    """Leaving these out would give another model than the one that was saved."""
    if names := surplus(mapping, unused):
        came = (
            f"the checkpoint has {names[0]} and {len(names) - 1} more tensors past the last layer"
        )
        raise ValueError(f"{came}: want num_hidden_layers in {CONFIG} to count every layer")
    for one in unused:
        name, _, place = mapping.find(f"{one.name.rpartition('.')[0]}.weight") or ("", None, None)
        of_matrix = place is not None and (place.projections or mapping.wanted[name].dim() == 2)
        if of_matrix and not _is_expected(mapping.model, one.name):
            came = f"the checkpoint has {one.name}, which would change what that layer computes"
            raise ValueError(f"{came}: want a {CONFIG} that gives the layer a use for it")


def report(model: Any, unused: Iterable[Stored]) -> None:
    if names := [one.name for one in unused if not _is_expected(model, one.name)]:
        came = f"{type(model).__name__} has no use for {len(names)} of the checkpoint's tensors"
        warnings.warn(f"{came}, such as {', '.join(names[:3])}", stacklevel=6)
