"""From a checkpoint's files to a patched model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoints import readers, skeleton, spare
from tilewright.checkpoints.deferred import Deferred
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.files import ADAPTER, CONFIG, Source
from tilewright.checkpoints.filling import Filler
from tilewright.checkpoints.mapping import Mapping
from tilewright.checkpoints.readers.cache import cache_scales
from tilewright.checkpoints.recipes import quietly_patched, recipes_of, with_global_scales
from tilewright.checkpoints.tensor_files import Shards
from tilewright.checkpoints.texts import tokenized
from tilewright.formats.quantized import VALUE_DTYPES, Quantized
from tilewright.models.calibrating.batches import call, checked_batches
from tilewright.models.calibrating.calibrate import calibrate
from tilewright.models.calibrating.stepping import intercepted
from tilewright.models.calibration import CacheScales, set_cache_scales
from tilewright.models.patch import patch
from tilewright.models.sharding import Sharding
from tilewright.models.weights import Job, Recipe, weights_in
from tilewright.nn.ranks import Ranks

QUANTIZING = ("weights", "activations", "block", "skip", "head")  # the options that decide it


class Loaded(NamedTuple):
    model: Any
    carried: dict[str, Tensor]  # what the files hold besides, if it is to be saved again


class Opened(NamedTuple):
    loaded: Loaded  # not yet patched
    recipes: dict[str, Recipe]
    deferred: Any  # a `Deferred`, if the weights that have recipes were left plain


def _scale_caches(
    mapping: Mapping, found: dict[str, CacheScales], sharding: Sharding | None
) -> None:
    for layer, scales in found.items():
        if (path := mapping.module(layer)) is None:  # It is of a part that is not loaded.
            continue
        attention = mapping.model.get_submodule(path)
        heads = getattr(attention.config, "num_key_value_heads", None)
        cut = sharding.cuts.get(f"{path}.k_proj.weight") if sharding else None
        with naming(f"the cache's scales in {layer} cannot be used"):
            if {len(scales.k), len(scales.v)} - {1, heads}:
                raise ValueError(f"there are {len(scales.k)}: want 1, or one for each KV head")
            k, v = (
                cut.per(cut.size // len(t)).of(t) if cut and len(t) > 1 else t for t in scales[1:]
            )
            set_cache_scales(attention, scales._replace(k=k, v=v))


def _plain(t: Tensor) -> Tensor:
    return (t.dequantize() if isinstance(t, Quantized) else t).cpu()


@contextmanager
def _opened(
    source: Source,
    device: torch.device,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    ranks: Ranks | None,
    for_saving: bool,
    defers: bool,
) -> Iterator[Opened]:
    if source.path(ADAPTER):
        came = f"{source.name} has an adapter beside its weights, in {ADAPTER}"
        raise ValueError(f"{came}: want it merged, or in a folder of its own for peft to load")
    fields, activations = source.json(CONFIG), options.get("activations")
    settings = readers.take_settings(fields, source)
    config = skeleton.config_of(fields, source)
    generation_config = skeleton.generation_config_of(source)
    with ExitStack() as opened, torch.no_grad():
        shards = Shards(source, device, opened)
        dtype = dtype or (config.dtype if config.dtype in VALUE_DTYPES else shards.float_dtype())
        model = skeleton.prepared(skeleton.on_meta(config, dtype, for_saving), dtype, device)
        model.generation_config, mapping = generation_config, Mapping(model)
        stored, recipes = readers.all_weights(settings, shards, mapping.aliases), {}
        if options.get("weights") is not None:
            quantizing = {key: options[key] for key in QUANTIZING if key in options}
            on_meta = skeleton.on_meta(config, dtype, for_saving)
            recipes = recipes_of(on_meta, quantizing, for_saving)
        elif activations is not None and not any(one.keys for one in stored):
            came = f"weights is None and {source.name} is not quantized"
            raise ValueError(f"{came}: activations need a format in weights")
        placed, unplaced = mapping.places(stored)
        unused, deferred = spare.foreign(unplaced), None
        sharding = None if ranks is None else Sharding(model, ranks)
        at_once = {} if defers else with_global_scales(recipes, placed, model)
        filler = Filler(model, at_once, activations, sharding)
        if defers:
            deferred = Deferred(filler, placed, recipes)
        else:
            filler.fill(placed)
            filler.check_filled(model.state_dict())
        spare.check(mapping, unused)
        if settings is not None:
            names = [one.name for one in unplaced]
            _scale_caches(mapping, cache_scales(settings, shards, names), sharding)
        carried = {one.name: _plain(one.read()) for one in unused if for_saving}
        if sharding is not None:
            sharding.connect(filler.columns)
        yield Opened(Loaded(model, carried), recipes, deferred)
        spare.report(model, () if for_saving else unused)


def _calibrate(opened: Opened, source: Source, options: dict[str, Any]) -> None:
    (model, _), recipes, deferred = opened
    batches = checked_batches(tokenized(options["calibration"], source, model.config), model)
    jobs = {
        path: Job(weights, recipes[name])
        for path, weights in weights_in(quietly_patched(model)).items()
        if (name := f"{path}.{weights.names[0]}") in recipes
    }
    calibrate(model, jobs, options.get("activations"), batches, deferred.fetch)
    deferred.fetch(model)
    for name in recipes:
        model.all_tied_weights_keys.pop(name, None)


def read_model(
    source: Source,
    device: torch.device,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    ranks: Ranks | None = None,
    for_saving: bool = False,
) -> Loaded:
    """The arguments are `checked`. `for_saving` leaves nothing out, and is as in `recipes_of`."""
    calibrates = options.get("calibration") is not None
    with _opened(source, device, dtype, options, ranks, for_saving, calibrates) as opened:
        if calibrates:
            _calibrate(opened, source, options)
    opened.loaded.model.source_folder = str(source.home.resolve())
    rest = {key: options[key] for key in options if key not in (*QUANTIZING, "calibration")}
    patch(opened.loaded.model, **rest)
    return opened.loaded


def plain_logits(
    source: Source,
    device: torch.device,
    dtype: torch.dtype | None,
    options: dict[str, Any],
    ids: Tensor,
) -> Tensor:
    """Of the model as it is before `options` quantize it, which may be too large to hold."""
    with _opened(source, device, dtype, options, None, True, True) as ((model, _), _, deferred):

        def streamed(block: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            deferred.fetch(block)
            result = forward(*args, **kwargs)
            deferred.release(block)
            return result

        with intercepted(deferred.blocks, streamed):
            return call(quietly_patched(model), ids).logits
