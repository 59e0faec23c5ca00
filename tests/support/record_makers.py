"""Records `data/makers.safetensors`: one layer, packed and decoded by each format's maker.

Those packages are too heavy for CI. The file is from gptqmodel 7.7.0, auto-gptq 0.7.1,
autoawq 0.2.9, torchao 0.18.0 and nvidia-modelopt 0.49.0. They need differing environments, so the
cases to record may be named as arguments, and the others stay as they are.
"""

import importlib
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path

import torch
from folders import AWQ, GPTQ, LAYER, random_integers, tensors_in, tiny
from safetensors.torch import load_file, save_file

SIDE = 64
PATH = Path(__file__).parents[1] / "data" / "makers.safetensors"


def alone(name):
    """A module without its packages' `__init__`, which need older releases of transformers."""
    root, *inner = name.split(".")
    folder = Path(importlib.util.find_spec(root).submodule_search_locations[0])
    for depth in range(len(inner)):
        package = types.ModuleType(".".join([root, *inner[:depth]]))
        package.__path__ = [str(folder.joinpath(*inner[:depth]))]
        package.__spec__ = importlib.util.spec_from_loader(package.__name__, None)
        package.__spec__.submodule_search_locations = package.__path__
        sys.modules.setdefault(package.__name__, package)
    return importlib.import_module(name)


def layer_for(config, lowest_zero=0):
    """Scales are powers of two, so that no packer or decoder rounds."""
    codes, zeros, _, groups, _ = random_integers(SIDE, SIDE, config)
    zeros, scales = zeros.clamp(min=lowest_zero), 2.0 ** -torch.randint(4, 9, zeros.shape)
    linear = torch.nn.Linear(SIDE, SIDE, bias=False)
    linear.weight.data = (codes - zeros[groups].T) * scales[groups].T
    return linear, scales, zeros, groups


def gptqmodel(config):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    linear, scales, zeros, groups = layer_for(config)
    fields = {key: config[key] for key in ("bits", "group_size", "sym", "desc_act")}
    layer = TorchLinear(**fields, in_features=SIDE, out_features=SIDE)
    layer.pack_original(linear, scales.T, zeros.T, groups)
    layer.post_init()
    value = layer.dequantize_weight().T
    if config["checkpoint_format"] == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(**fields))
    return {name: getattr(layer, name) for name in ("qweight", "qzeros", "scales", "g_idx")}, value


def auto_gptq(config):
    """It cannot write a zero point of 0."""
    linear, scales, zeros, groups = layer_for(config, lowest_zero=1)
    module = alone("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    layer = module.QuantLinear(config["bits"], config["group_size"], SIDE, SIDE, False)
    layer.pack(linear, scales.T, zeros.T, groups)
    layer.autogptq_cuda_available = False
    return layer.state_dict(), layer(torch.eye(SIDE)).T


def autoawq(config):
    linear, scales, zeros, _ = layer_for(config)
    module = alone("awq.modules.linear.gemm")
    layer = module.WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales, zeros=zeros)
    value = module.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales, 4, 32)
    return layer.state_dict(), value.T


def torchao(config):
    from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

    kind = torch.float4_e2m1fn_x2
    scales, data = to_mx(torch.randn(SIDE, SIDE), kind, 32)
    parts = {"weight_blocks": data.view(torch.uint8).view(SIDE, -1, 16)}
    parts["weight_scales"] = scales.view(torch.uint8).view(SIDE, -1)
    return parts, to_dtype(data, scales, kind, 32, torch.float32)


def modelopt(config):
    """It exports a whole model. The layer's largest value gives a global scale of 2 ** -12."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model, algorithm = tiny(dtype=torch.bfloat16), config["quant_algo"]
    model.config.architectures = [type(model).__name__]
    model.get_submodule(LAYER).weight.data[0, 0] = 6 * 448 / 4096
    mtq.quantize(
        model, getattr(mtq, f"{algorithm}_DEFAULT_CFG"), lambda m: m(m.dummy_inputs["input_ids"])
    )
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        written = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        stored = tensors_in(Path(folder))
    assert config.items() <= written.items()
    parts = {name.removeprefix(f"{LAYER}."): t for name, t in stored.items() if LAYER in name}
    return parts, decoded_by_modelopt(parts)


def decoded_by_modelopt(parts):
    from modelopt.torch.quantization.qtensor import MXFP8QTensor, NVFP4QTensor

    codes, scale = parts["weight"], parts["weight_scale"]
    if "weight_scale_2" not in parts:
        return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    weight = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
    return weight.dequantize(
        scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
    )


MODELOPT = {"quant_method": "modelopt"}
BY_GPTQMODEL = GPTQ | {"meta": {"quantizer": ["gptqmodel:7.7.0"]}, "checkpoint_format": "gptq"}
CASES = {
    "gptqmodel v1": (gptqmodel, BY_GPTQMODEL | {"desc_act": True}),
    "gptqmodel v1 8 bits": (gptqmodel, BY_GPTQMODEL | {"bits": 8}),
    "gptqmodel v2": (gptqmodel, BY_GPTQMODEL | {"checkpoint_format": "gptq_v2"}),
    "auto-gptq": (auto_gptq, GPTQ | {"desc_act": True}),
    "auto-gptq 8 bits": (auto_gptq, GPTQ | {"bits": 8, "sym": True, "group_size": -1}),
    "autoawq": (autoawq, AWQ),
    "torchao": (torchao, {"quant_method": "mxfp4"}),
    "modelopt nvfp4": (modelopt, MODELOPT | {"quant_algo": "NVFP4", "group_size": 16}),
    "modelopt mxfp8": (modelopt, MODELOPT | {"quant_algo": "MXFP8", "group_size": 32}),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    tensors = {name: t.clone() for name, t in load_file(PATH).items()} if sys.argv[1:] else {}
    for case in sys.argv[1:] or CASES:
        maker, config = CASES[case]
        parts, value = maker(config)
        assert torch.equal(value.bfloat16().double(), value.double())
        parts = {**parts, "value": value.bfloat16()}
        tensors |= {f"{case}/{name}": t.detach().contiguous() for name, t in parts.items()}
    save_file(tensors, PATH, {case: json.dumps(config) for case, (_, config) in CASES.items()})
