"""`quantize` and `prepack` on drawn shapes, layouts and blocks, beside a search of all codes."""

import torch
import torch.nn.functional as F
from calls import launching
from codes import FORMATS, STORAGE, TABLES, values_of
from conftest import GPU, Backend
from drawing import FLOATS, Draws, examples, guarded
from hypothesis import note

import tilewright as tw

LARGEST = {"fp8": 448, "bf8": 57344, "int8": 127, "int4": 7}


def block_max(t, sides):
    pooled = F.max_pool2d(t.flatten(0, -3) if t.dim() > 2 else t[None], sides, ceil_mode=True)
    return pooled.reshape(*t.shape[:-2], *pooled.shape[-2:])


def dynamic_scales(t, format, sides, symmetric):
    above, below = (block_max(side.clamp(min=0), sides) for side in (t, -t))
    largest = above.maximum(below)
    if format == "mxfp4":
        return (2 ** (largest.log2().floor() - 2)).clamp(min=2.0**-126)
    scale = largest / LARGEST[format] if symmetric else (above + below) / (len(TABLES[format]) - 1)
    return scale.where(largest > 0, 1)


def least_error(t, q, sides):
    """How near any code comes to each element."""
    at = (
        ...,
        torch.arange(t.shape[-2])[:, None] // sides[0],
        torch.arange(t.shape[-1]) // sides[1],
    )
    zero = 8 * (q.format == "int4") if q.zero is None else q.zero.double()[at]
    codes, scale = torch.tensor(TABLES[q.format], dtype=torch.float64), q.scale.float().double()[at]
    return ((t / scale + zero)[..., None] - codes[codes.isfinite()]).abs().amin(-1) * scale


@examples(40)
def test_any_tensor_gets_the_nearest_codes(portable, rng):
    draws, format = Draws(rng, portable), rng.choice(FORMATS)
    pairs = 1 if format in STORAGE else 2
    shape = (*draws.pick((), (), (2,), (2, 1, 2)), draws.size(17), pairs * draws.size(70))
    block = draws.pick(1, 1, -1, 5, 16), draws.pick(-1, 32, 128, 3 * pairs, 24)
    sides = [min(n, s) if s > 0 else n for n, s in zip(shape[-2:], block, strict=True)]
    size, centre = draws.pick(1, 1e-3, 1e-6, 3000), draws.pick(0, 0, 5, -5)
    t = (portable.normal(*shape, dtype=torch.float32) + centre) * size
    t[..., 0, :] = t[..., 0, :1].clone() * draws.flag()  # a constant row, or one of zeros
    t = draws.placed(t.to(draws.pick(*FLOATS)))
    values, options = t.cpu().double(), {"symmetric": format[:3] != "int" or draws.flag()}
    scales = dynamic_scales(values, format, sides, **options)
    if options["symmetric"] and draws.flag():
        scales = (scales.clamp(min=1e-20) * draws.pick(0.3, 2)).float()
        options["scale"] = draws.placed(scales.to(t.device))
    note(f"{format} in blocks of {block}, with {options}")
    with guarded(), launching(portable):
        q = tw.quantize(t, format, block=block, **options)
    assert (q.shape, q.dtype, q.format, q.block) == (t.shape, t.dtype, format, block)
    q = q.cpu()
    torch.testing.assert_close(q.scale.float(), scales.float(), rtol=3e-7, atol=0)
    least = least_error(values, q, sides)
    # Float32's division may tip a near tie.
    assert ((values_of(q) - values).abs() <= least + 3e-7 * values.abs() + 1e-12 * size).all()


@examples(60, compiles=False)
def test_any_quantized_tensor_keeps_its_value(rng):
    draws = Draws(rng, Backend("reference", "cuda" if GPU else "cpu"))
    shape = (*draws.pick((), (2,)), draws.size(40, 0), draws.pick(draws.size(70, 0), 32, 96))
    q = draws.with_perm(draws.quantized(shape, torch.float32))
    for changed in (q, tw.prepack(q), tw.prepack(q.mT).mT, tw.prepack(tw.prepack(q).clone())):
        assert torch.equal(changed.dequantize().double(), values_of(q))
