"""A layer's two stacks of experts, `[E, N, K]`, as each of vLLM's methods has loaded them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.vllm.weights import Names, Stored, checked, from_awq, from_words

Stack = tuple[Names, Tensor]
PREFIXES = ("w13", "w2")
BIASES = ("w13_bias", "w2_bias")


def _loaded(layer: Any, *suffixes: str) -> list[tuple[Names, list[Any]]]:
    """For each stack, the names with these endings and their tensors, or None."""
    names = [Names(*(f"{prefix}_{suffix}" for suffix in suffixes)) for prefix in PREFIXES]
    found = [[getattr(layer, name or "", None) for name in each] for each in names]
    return [
        (x, [t if t is None else t.data for t in ts]) for x, ts in zip(names, found, strict=True)
    ]


def plain(method: Any, layer: Any) -> list[Stack]:
    return [(names, tensors[0]) for names, tensors in _loaded(layer, "weight", "scale")]


def fp8(method: Any, layer: Any, *given: Tensor) -> list[Stack]:
    """`given` are both stacks' codes and then their scales, if the layer does not hold them yet."""
    suffix = getattr(method, "weight_scale_name", "weight_scale")
    block = getattr(method, "scale_block_size", None) or method.weight_block_size or (1, -1)
    found: list[Stack] = []
    for i, (names, tensors) in enumerate(_loaded(layer, "weight", suffix)):
        data, scale = given[i::2] or tensors[:2]
        if data.dtype != torch.float8_e4m3fn:
            raise ValueError(f"its codes are {data.dtype}")
        if scale.dim() < 3:  # One for each expert, or for its gate and its up, or for each row.
            scale = scale.reshape(len(data), -1, 1)
            scale = scale.repeat_interleave(data.shape[1] // scale.shape[1], 1)
        found.append((names, Quantized(data, scale, block=block, dtype=layer.params_dtype)))
    return found


def gptq(method: Any, layer: Any) -> list[Stack]:
    """vLLM takes only symmetric ones, whose zero points say nothing."""
    if not method.quant_config.is_sym:
        raise ValueError("it has GPTQ's zero points")
    bits, dtype = method.quant_config.weight_bits, layer.params_dtype
    return [
        (names, from_words(words.mT, scale.mT, None, bits, dtype))
        for names, (words, scale, _) in _loaded(layer, "qweight", "scales", "qzeros")
    ]


def awq(method: Any, layer: Any) -> list[Stack]:
    if method.quant_config.weight_bits != 4 or not method.quant_config.zero_point:
        raise ValueError("it is not of 4 bits with zero points")
    return [
        (names, from_awq(words, scale, zero, layer.params_dtype))
        for names, (words, scale, zero) in _loaded(layer, "qweight", "scales", "qzeros")
    ]


def compressed(method: Any, layer: Any) -> list[Stack]:
    loaded = _loaded(layer, "weight_packed", "weight_scale", "weight_zero_point")
    return [
        (names, from_words(words, scale, zero, method.num_bits, layer.params_dtype))
        for names, (words, scale, zero) in loaded
    ]


def mxfp4(method: Any, layer: Any) -> list[Stack]:
    suffix = "weight_packed" if hasattr(layer, "w2_weight_packed") else "weight"
    return [
        (names, checked(Stored(names, "mxfp4", (1, 32)).weight(layer, layer.params_dtype)))
        for names, _ in _loaded(layer, suffix, "weight_scale")
    ]


def drop_absent_biases(method: Any, layer: Any) -> None:
    """GPTQ's method makes room for biases whether or not the checkpoint has any."""
    if READERS.get(type(method).__name__) is gptq:
        for name in set(BIASES) - layer._loaded_expert_biases:
            layer.register_parameter(name, None)


READERS: dict[str, Callable[[Any, Any], list[Stack]]] = {
    "UnquantizedFusedMoEMethod": plain,
    "Fp8MoEMethod": fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": fp8,
    "AutoGPTQMoEMethod": gptq,
    "AutoAWQMoEMethod": awq,
    "CompressedTensorsWNA16MoEMethod": compressed,
    "GptOssMxfp4MoEMethod": mxfp4,
    "Mxfp4MoEMethod": mxfp4,
    "PackedMxfp4MoEMethod": mxfp4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": mxfp4,
}
ONLINE = ("Fp8PerTensorOnlineMoEMethod", "Fp8PtpcOnlineMoEMethod", "Fp8PerBlockOnlineMoEMethod")
