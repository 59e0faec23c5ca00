"""Products of drawn shapes, layouts, formats and options. Sums are exact, so results are too."""

import torch
from codes import values_of
from drawing import FLOATS, Draws, examples, guarded
from hypothesis import assume, note

import tilewright as tw

AUX_DTYPES = (*FLOATS, torch.float64, torch.bool, torch.int8, torch.int64)
TILES = (None, (16, 16, 32), (32, 16, 64), (16, 64, 32), (64, 32, 128))


def narrowed(draws, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draws.pick(*range(len(shape) + 1)) :]
    return tuple(draws.pick(size, size, 1) for size in kept)


def operand(draws, shape, dtype):
    """Plain, and maybe with one of its dimensions repeated."""
    repeats = draws.pick(None, None, None, *range(len(shape)))
    stored = [1 if dim == repeats else size for dim, size in enumerate(shape)]
    return draws.placed(draws.backend.integers(*stored, dtype=dtype)).expand(shape)


def shapes(draws, least):
    """Whether it is `linear`, and the two shapes, with K last in both."""
    m, n, k = draws.size(40, least), draws.size(70, least), draws.size(200, least)
    batch = draws.pick((), (), (2,), (3, 2), (1, 2))
    if draws.flag():
        return True, (*batch, m, k), (n, k)
    return False, (*narrowed(draws, batch), m, k), (*narrowed(draws, batch), n, k)


def check(draws, is_linear, a, b, dtype):
    """With drawn options. `b` is `[..., N, K]`."""
    backend, options, sums = draws.backend, {}, values_of(a) @ values_of(b).mT
    gated = is_linear and len(b) % 2 == 0 and draws.flag()
    if draws.flag():
        shape = sums.shape[-1:] if gated else narrowed(draws, sums.shape)
        options["bias"] = operand(draws, shape, draws.pick(*FLOATS))
        sums = sums + options["bias"]
    if gated:
        options["gate"] = lambda gate, up: gate.relu() - 2 * up
        sums = options["gate"](*sums.tensor_split(2, -1))
    if draws.flag():
        aux = [operand(draws, narrowed(draws, sums.shape), draws.pick(*AUX_DTYPES)) for _ in "rs"]
        options |= {"epilogue": lambda acc, r, s: (acc + r).abs() - s, "aux": aux}
        sums = options["epilogue"](sums, *(t.double() for t in aux))
    if dtype == torch.int32 and options:
        dtype = options["out_dtype"] = torch.float32
    if draws.flag():
        dtype = options["out_dtype"] = draws.pick(*FLOATS)
    if draws.flag():
        options["out"] = draws.placed(backend.integers(*sums.shape, dtype=dtype))
        options["accumulate"] = dtype != torch.int32 and draws.flag()
        sums = sums + options["out"] * options["accumulate"]
    options["schedule"] = draws.pick(None, draws.schedule(), draws.schedule())
    options["tile"] = draws.pick(*TILES) if backend.name == "portable" else None
    op, b = (tw.linear, b) if is_linear else (tw.gemm, b.mT)
    note(f"{op.__name__} with {[*options]}, {options['schedule']}, {options['tile']}")
    assume(backend.name != "hopper" or runs_on_hopper(op, a, b, options))
    with guarded(options.get("out")):
        y = backend.call(op, a, b, **options)
    assert y is options.get("out", y) and y.dtype == dtype
    assert torch.equal(y, sums.to(dtype))


def runs_on_hopper(op, a, b, options):
    try:
        return tw.plan(op, a, b, pipeline="hopper", target="h100", **options)
    except ValueError as error:
        assert "pipeline='hopper' cannot run" in str(error)
        return None


@examples(30)
def test_any_plain_product_is_exact(backend, rng):
    draws = Draws(rng, backend)
    is_linear, *both = shapes(draws, least=draws.pick(1, 1, 1, 0))
    dtype = draws.pick(*FLOATS, torch.int8)
    a, b = (operand(draws, shape, dtype) for shape in both)
    check(draws, is_linear, a, b, torch.int32 if dtype == torch.int8 else dtype)


@examples(25)
def test_any_quantized_product_is_exact(backend, rng):
    draws = Draws(rng, backend)
    is_linear, *both = shapes(draws, least=draws.pick(1, 1, 1, 0))
    quantized = Draws.quantized
    makers = draws.pick((operand, quantized), (quantized, quantized), (quantized, operand))
    a, b = (make(draws, x, draws.pick(*FLOATS)) for make, x in zip(makers, both, strict=True))
    b = draws.with_perm(b) if makers[0] is operand else b
    check(draws, is_linear, a, b, b.dtype if makers[1] is operand else a.dtype)
