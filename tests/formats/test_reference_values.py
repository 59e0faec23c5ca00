"""The reference's quick decoding gives the bits of `dequantize`."""

import pytest
import torch

import tilewright as tw
from tilewright.formats import values
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import scale_shape
from tilewright.formats.values import values_of


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("block", [(1, 32), (1, 48), (3, 20), (-1, -1), (1, 1000)])
@pytest.mark.parametrize("zeros", [False, True])
def test_every_code_in_every_layout(format, block, zeros):
    every = torch.arange(256, dtype=torch.uint8).repeat(4).view(2, 8, 64)
    for data in (every, every.masked_fill(every % 128 == 127, 0)):  # with and without NaN
        shape = scale_shape(block, (2, 8, 64 * 8 // format.bits))
        parts = {
            "block": block,
            "format": format.name,
            "zero": torch.randn(shape) if zeros else None,
        }
        scale = torch.randn(shape)
        if format.has_global_scale:  # in place of zero points: one for a matrix, or for each row
            factors = torch.rand(2, shape[1] if zeros else 1, 1)
            parts, scale = (
                parts | {"zero": None, "global_scale": factors},
                scale.to(format.scale_dtype),
            )
        t = tw.Quantized(data.view(format.storage), scale, **parts)
        for view in (t, tw.prepack(t), tw.prepack(t).mT[1], t[:1].expand(3, -1, -1)):
            expected = view.dequantize(torch.float32)
            torch.testing.assert_close(values_of(view), expected, rtol=0, atol=0, equal_nan=True)


def test_weights_are_kept_decoded_on_request_and_up_to_a_limit(reference_only, monkeypatch):
    x, weights = torch.randn(2, 32), tw.quantize(torch.randn(3, 8, 32), "int4", block=(1, 16))
    expected, decoded = [tw.linear(x, weights[e]) for e in range(3)], []
    monkeypatch.setattr(values, "values_of", lambda t: decoded.append(t) or values_of(t))
    monkeypatch.setattr(values, "MOST_KEPT_BYTES", 2 * 8 * 32 * 4)
    with values.keeping_weights():
        assert all(torch.equal(tw.linear(x, weights[e]), expected[e]) for e in (0, 1, 2) * 2)
    tw.linear(x, weights[0])
    assert len(decoded) == 3 + 1 + 1
