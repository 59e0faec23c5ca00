"""Prepacked 4-bit codes lie in another order, which no value ever shows."""

import copy
import io

import pytest
import torch
from codes import values_of

import tilewright as tw


@pytest.fixture(params=["int4", "mxfp4"])
def pair(request, reference_only):
    """A prepacked weight, and its value as decoded before it was."""
    t = torch.randn(2, 24, 96, generator=torch.Generator().manual_seed(0))
    plain = tw.quantize(t, request.param, block=(8, 16), symmetric=request.param != "int4")
    packed = tw.prepack(plain)
    assert packed.parts.shuffled and not torch.equal(packed.parts.data, plain.parts.data)
    return packed, values_of(plain).float()


def unpacked(t):
    if not isinstance(t, tw.Quantized):
        return t
    return tw.Quantized(
        t.qdata, t.scale, block=t.block, format=t.format, zero=t.zero, dtype=t.dtype
    )


def saved(t):
    file = io.BytesIO()
    torch.save(t, file)
    file.seek(0)
    return torch.load(file, weights_only=not isinstance(t, torch.nn.Module))


def in_a_module(t):
    module = torch.nn.Module()
    module.weight = torch.nn.Parameter(t.clone(), requires_grad=False)
    return module


def loaded_into_a_module(t):
    module = in_a_module(torch.cat([t[1:], t[:1]]))
    module.load_state_dict(saved(in_a_module(t).state_dict()))
    return module.weight


def written(t, where, source):
    t = t.clone()
    t[where].copy_(source)
    return t


CHANGES = {
    "an expert": lambda t: t[1],
    "rows": lambda t: t[:, 8:19],
    "whole runs": lambda t: t[..., 32:],
    "part of a run": lambda t: t[..., 16:54],
    "no columns": lambda t: t[..., 32:32],
    "transposed": lambda t: t[0].T,
    "transposed, cut": lambda t: t[0].T[48:, :16],
    "transposed, prepacked": lambda t: tw.prepack(t.mT),
    "prepacked again": lambda t: tw.prepack(tw.prepack(t)[..., 16:80]),
    "chunk": lambda t: t.chunk(3, -1)[1],
    "chunk within runs": lambda t: t.chunk(2, -1)[1],
    "cat": lambda t: torch.cat([t[..., 64:], t], -1),
    "cat of rows": lambda t: torch.cat([t[:, 16:], t], 1),
    "cat of both orders": lambda t: torch.cat([t, unpacked(t), t[..., :16], t], -1),
    "copy_": lambda t: written(t, 0, t[1]),
    "copy_ into runs": lambda t: written(t, (..., slice(32, 64)), unpacked(t)[..., 48:80]),
    "copy_ from it": lambda t: written(unpacked(t), (..., slice(16, 48)), t[..., 64:]),
    "copy_, transposed": lambda t: t.mT.clone().copy_(unpacked(torch.cat([t[1:], t[:1]])).mT),
    "to": lambda t: t.to("cpu", torch.float16, copy=True),
    "Module.to": lambda t: in_a_module(t).half().weight,
    "Module.to, transposed": lambda t: in_a_module(t.mT).half().weight,
    "deepcopy": copy.deepcopy,
    "deepcopy of a module": lambda t: copy.deepcopy(in_a_module(t.mT)).weight,
    "save": saved,
    "save a slice": lambda t: saved(t[1, 8:, 32:].T),
    "save a parameter": lambda t: saved(in_a_module(t).weight),
    "save a module": lambda t: saved(in_a_module(t)).weight,
    "load_state_dict": loaded_into_a_module,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("change", CHANGES)
def test_the_value_stays(pair, change, mode):
    packed, values = pair
    with mode():
        changed, expected = CHANGES[change](packed), CHANGES[change](values)
        assert isinstance(changed, tw.Quantized) and changed.dtype == expected.dtype
        assert torch.equal(changed.dequantize(), expected)
        assert torch.equal(values_of(changed).float().to(changed.dtype), expected)
    assert torch.equal(packed.dequantize(), values)


def test_copies_stay_prepacked_and_files_do_not(pair):
    packed, _ = pair
    copies = (packed.half(), copy.deepcopy(packed), in_a_module(packed).half().weight, packed[0].T)
    assert all(t.parts.shuffled for t in copies) and not saved(packed).parts.shuffled


def test_torch_compile_takes_a_transposed_weight(pair):
    packed, values = pair
    x = torch.eye(96)[::7]
    product = torch.compile(lambda x, weight: tw.gemm(2 * x, weight), backend="eager")
    assert torch.equal(product(x, packed.mT), 2 * x @ values.mT)


def test_a_file_whose_parts_do_not_fit_is_refused(pair):
    packed, _ = pair
    packed.parts = packed.parts.each(lambda part: part[:1])
    with pytest.raises(ValueError, match=r"codes are \[1, 24, 96\]: want \[2, 24, 96\]"):
        saved(packed)


def test_a_write_to_part_of_a_run_is_refused_and_not_lost(pair):
    packed, values = pair
    with pytest.raises(ValueError, match="if it is prepacked, of 32 columns"):
        packed[..., 16:32].copy_(packed[..., :16])
    assert torch.equal(packed.dequantize(), values)
