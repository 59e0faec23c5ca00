"""What transformers and vLLM open, out of all that compressed-tensors can describe."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tilewright.checkpoints.encoding import Scheme
from tilewright.checkpoints.readers.compressed import MXFP4, NVFP4, PACKED
from tilewright.models.weights import product_of

BY_ROWS = ("fp8", (1, -1), False)  # with no static scale


class Layer(NamedTuple):
    stored: str  # the name of its weight in the files
    parameter: str  # that it is, or is a part of
    scheme: Scheme | None  # if it is quantized
    converted: bool  # whether transformers has to stack, join or cut it
    global_scale: float | None = None

    @property
    def experts(self) -> str | None:
        """The path of the experts that it is one of."""
        path, found, _ = self.stored.rpartition(".experts.")
        return path + found if found else None


def _is_packed(scheme: Scheme | None) -> bool:
    """Then its layer has no `weight` until the first pass."""
    return scheme is not None and scheme.layout in (PACKED, MXFP4, NVFP4)


def _first_unpacked(model: Any, packed: Sequence[Layer]) -> Layer | None:
    """One whose `weight` the model asks for as it is opened."""
    by_module = {model.get_submodule(x.parameter.rpartition(".")[0]): x for x in packed}
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    weights = {module: module._parameters.pop("weight") for module in by_module}
    try:
        model.initialize_weights()
    except AttributeError as error:
        return next((x for module, x in by_module.items() if module is error.obj), packed[0])
    finally:
        for module, weight in weights.items():
            module.weight = weight
    return None


def _of_transformers(layers: Sequence[Layer], model: Any) -> Iterator[tuple[Layer, str]]:
    converted = [layer for layer in layers if layer.converted]
    schemes = [layer.scheme for layer in (*converted, *layers) if layer.scheme]
    for layer in converted:  # It decodes all of them by one scheme, with code that knows few.
        if (scheme := layer.scheme) is None:
            if schemes and schemes[0].format != "fp8":
                yield layer, "plain weights that it has to join only beside fp8"
        elif not layer.experts and (scheme.format, scheme.block, scheme.static) != BY_ROWS:
            yield (
                layer,
                "it plain or in fp8 by rows, since this family's files rearrange it",
            )
        elif scheme != schemes[0]:
            yield layer, "all experts quantized alike"
        elif scheme.layout == NVFP4:  # It would leave out their global scales.
            yield layer, "experts in nvfp4 only in the layout 'modelopt', which is for vLLM"
        elif scheme.block[1] != -1 if scheme.format == "fp8" else not _is_packed(scheme):
            yield layer, "experts in int4, in int8 with plain inputs, in fp8 by rows, or in mxfp4"
        elif not scheme.symmetric:
            yield layer, "experts with no zero points, as `tilewright quantize` makes them"
    packed = [x for x in layers if _is_packed(x.scheme) and x.parameter.endswith(".weight")]
    if packed and (asked := _first_unpacked(model, packed)):
        yield asked, "it plain or in fp8, since this family reads that weight as it is opened"


def _wanted_by_vllm(scheme: Scheme, of_expert: bool) -> str | None:
    (rows, cols), inputs = scheme.block, scheme.activations
    if scheme.exponents:
        return "fp8 or plain inputs for such scales" if inputs == "int8" or scheme.static else None
    if scheme.layout == NVFP4:
        return "plain inputs for nvfp4" if inputs else None
    if scheme.format == "fp8":
        if rows == 1 and cols != -1:
            return "fp8 by rows, by blocks of rows or by tensor"
        if inputs == "int8" or (of_expert and inputs is None):
            return "fp8 activations for these weights"
        by_rows = of_expert and scheme.static and rows == 1
        return "static scales only for experts with one scale a matrix" if by_rows else None
    if inputs == "fp8":
        return "int8 or plain inputs for integers"
    if inputs and scheme.layout == PACKED and (scheme.static or of_expert):
        return "plain inputs for these weights"
    if of_expert and scheme.static:
        return "no static scales for integer experts"
    return "groups of a power of two" if cols != -1 and cols & (cols - 1) else None


def _of_vllm(layers: Sequence[Layer]) -> Iterator[tuple[Layer, str]]:
    firsts: dict[tuple[str, ...], Layer] = {}
    leaders: dict[tuple[str, ...], Layer] = {}  # likewise, but each expert has its own
    for layer in layers:
        if layer.scheme and (wanted := _wanted_by_vllm(layer.scheme, bool(layer.experts))):
            yield layer, wanted
        joined = product_of(layer.stored.removesuffix(".weight"))
        first = firsts.setdefault((layer.experts,) if layer.experts else joined, layer)
        if first.scheme != layer.scheme:
            yield layer, f"it and {first.stored} both plain, or quantized alike"
        if (first := leaders.setdefault(joined, layer)).global_scale != layer.global_scale:
            yield layer, f"it and {first.stored} to have one global scale, as tw.patch gives them"


def check(layers: Sequence[Layer], empty_model: Any, for_transformers: bool) -> None:
    objections = {"transformers": _of_transformers(layers, empty_model)} if for_transformers else {}
    for engine, found in (objections | {"vLLM": _of_vllm(layers)}).items():
        for layer, wanted in found:
            otherwise = "With strict=False, or --no-strict, it is saved for tw.load"
            raise ValueError(f"{engine} would not open {layer.stored}: want {wanted}. {otherwise}")
