"""A transformers model with no weights yet, and what it needs once they are in."""

import copy
import re
from functools import partial
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.files import CONFIG, GENERATION, POINTER, Source
from tilewright.formats.quantized import Quantized

# transformers decodes MX formats and NVFP4 to bfloat16 in any model. So that it runs them, a saved
# config names that dtype, and has the model's own in this field.
EXACT_DTYPE = "exact_dtype"
# What transformers raises for a field of the wrong type or size.
BAD_FIELD = (StrictDataclassError, ArithmeticError, AttributeError, LookupError, RuntimeError)
# Fields whose types it does not check, so that it fails later, and without their names.
USUAL_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("dtype", "torch_dtype", "rope_type"), (str,)),
    **dict.fromkeys(("rope_theta", "factor", "partial_rotary_factor"), (int, float)),
}


def _with_suspects(file: object, fields: object) -> str:
    """The subject of an error, which names the fields that have an unusual type."""
    pairs = fields.items() if isinstance(fields, dict) else ()
    odd = [f"{k} is {v!r:.40}" for k, v in pairs if not isinstance(v, USUAL_TYPES.get(k, object))]
    return ", where ".join([str(file), *odd])


def model_class(config: Any, whole: bool = False) -> Any:
    """What makes its model. The causal one may be a part, and the `whole` have a vision tower."""
    causal, seeing = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
    sees = hasattr(config, "text_config") and not config.is_encoder_decoder
    for auto in (causal,) if not sees else (seeing, causal) if whole else (causal, seeing):
        if type(config) in auto._model_mapping:
            return partial(auto.from_config, trust_remote_code=False)
    # Some such parts, once they are saved alone, are known only by their class.
    for name in {*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()} & {*(config.architectures or ())}:
        if (kind := getattr(transformers, name)).config_class is type(config):
            return kind._from_config
    return None


def config_of(fields: dict[str, Any], source: Source) -> Any:
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        wanted = f"one that transformers {transformers.__version__} has"
        came = f"model_type in {CONFIG} is {kind!r}"
        raise ValueError(f"{came}: want {wanted}, since a checkpoint's own code is never run")
    if kind == "mistral" and "layer_types" in fields:  # as `AutoConfig` reads it
        kind = fields["model_type"] = "ministral"
    # An implementation may name a kernel on the hub, which is code.
    # A plan for sharding suits the code of the release that wrote it.
    ignored = ("_implementation", "_tp_plan", POINTER)
    fields = {name: one for name, one in fields.items() if not name.endswith(ignored)}
    if EXACT_DTYPE in fields:
        fields["dtype"] = fields.pop(EXACT_DTYPE)
    with naming(_with_suspects(source.folder / CONFIG, fields), *BAD_FIELD):
        base = transformers.CONFIG_MAPPING[kind]
        config = base.from_dict(base._decode_special_floats(fields))
    if model_class(config) is None:
        raise ValueError(f"model_type in {CONFIG} is {kind!r}: want a causal language model")
    if not isinstance(config.dtype, torch.dtype | dict | None):  # A dict has one for each part.
        raise ValueError(f"dtype in {CONFIG} is {config.dtype!r}: want a name, such as 'bfloat16'")
    config.name_or_path = source.name
    return config


def on_meta(config: Any, dtype: torch.dtype, whole: bool = False) -> Any:
    subject = _with_suspects(CONFIG, getattr(config, "rope_parameters", None))
    with naming(subject, *BAD_FIELD), torch.device("meta"):
        return model_class(config, whole)(copy.deepcopy(config), dtype=dtype)


def generation_config_of(source: Source) -> Any:
    """Without a file of their own, the settings are among the model's."""
    file, kind = GENERATION if source.path(GENERATION) else CONFIG, transformers.GenerationConfig
    fields = source.json(file)
    with naming(f"{source.folder / file}", *BAD_FIELD):
        return (kind.from_dict if file == GENERATION else kind.from_model_config)(fields)


def prepared(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """From `on_meta`. Only what no checkpoint holds, such as rotary frequencies, is filled in."""
    saved = model.state_dict(keep_vars=True)
    wide = "|".join(name.replace("*", ".*") for name in model._get_dtype_plan(dtype))
    for name, t in saved.items():
        t._is_hf_initialized = True
        if wide and re.search(wide, name) and t.is_floating_point():
            t.data = t.data.float()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in saved:
            setattr(*owner_of(model, name), torch.empty_like(buffer, device=device))
    model.initialize_weights()
    return model.eval()


def owner_of(model: torch.nn.Module, name: str) -> tuple[Any, str]:
    """The module that holds a tensor, and the tensor's name there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def tie(model: Any) -> None:
    """A checkpoint holds either of two tied weights, or both. If those differ, both stay."""
    for names in list(model.all_tied_weights_keys.items()):
        copied, kept = sorted(names, key=lambda name: not model.get_parameter(name).is_meta)
        first, second = model.get_parameter(copied), model.get_parameter(kept)
        plain = not isinstance(first, Quantized) and not isinstance(second, Quantized)
        if first.is_meta or (plain and torch.equal(first, second)):
            setattr(*owner_of(model, copied), second)
        else:
            del model.all_tied_weights_keys[names[0]]
