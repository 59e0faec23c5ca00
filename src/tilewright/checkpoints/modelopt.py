"""NVFP4 and MXFP8 matrices as ModelOpt stores and describes them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints.encoding import Scheme, global_scale_in
from tilewright.formats.quantized import Quantized

SIDE_FILE = "hf_quant_config.json"
ALGORITHMS = {
    Scheme("nvfp4", (1, 16), True, None): "W4A16_NVFP4",
    Scheme("fp8", (1, 32), True, "fp8", exponents=True): "MXFP8",
}


def tensors_of(name: str, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    if scheme.exponents:
        return {name: weight.qdata, f"{name}_scale": weight.scale.view(torch.uint8)}
    scales = {f"{name}_scale": weight.scale, f"{name}_scale_2": global_scale_in(weight)}
    return {name: weight.qdata} | scales


def config_of(layers: Mapping[str, Scheme], ignored: Iterable[str]) -> dict[str, Any]:
    """The `quantization_config`. Where compressed-tensors has a pattern, this has a wildcard."""
    first = next(iter(layers.values()))
    for layer, scheme in layers.items():
        if scheme != first or scheme not in ALGORITHMS:
            wanted = "all layers in nvfp4 with plain inputs, or all in mxfp8 with fp8 inputs"
            raise ValueError(f"layout is 'modelopt', which cannot hold {layer}: want {wanted}")
    names = [
        x.removeprefix("re:").replace("\\", "").removesuffix(".") + "*" * x.startswith("re:")
        for x in sorted(ignored)
    ]
    fields = {"quant_algo": ALGORITHMS[first], "group_size": first.block[1], "ignore": names}
    return {"quant_method": "modelopt"} | fields


def side_file_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The same, as TensorRT-LLM and older engines read it."""
    fields = {name: config[name] for name in ("quant_algo", "group_size")}
    fields |= {"kv_cache_quant_algo": None, "exclude_modules": config["ignore"]}
    return {"producer": {"name": "tilewright"}, "quantization": fields}
