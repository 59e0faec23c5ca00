"""What no operation's result may depend on: where its tensors lie, and PyTorch's global state."""

from contextlib import contextmanager
from itertools import count

import pytest
import torch
from calls import CALLS, assert_same, changed, decode, linear, outcome, quantize, route
from conftest import KERNELS
from drawing import Draws, examples, guarded
from torch.autograd import forward_ad

import tilewright as tw
from tilewright.formats.quantized import VALUE_DTYPES

each_call = pytest.mark.parametrize("make", CALLS, ids=lambda make: make.__name__)
PERIOD_BYTES, LANE_BYTES = 2**20, 2**15


def prepared(backend, make):
    """The call, and its outcome on compact copies."""
    op, given = make(backend)
    return op, given, outcome(backend, op, changed(given, torch.clone))


@each_call
@examples(1)
def test_any_layout_gives_the_result_of_compact_copies(portable, make, rng):
    draws = Draws(rng, portable)
    op, given, expected = prepared(portable, make)
    given = changed(given, draws.placed)
    with guarded(*(given.get(name) for name in ("out", "k_cache", "v_cache"))):
        got = outcome(portable, op, given)
    assert_same(got, expected)


@pytest.mark.parametrize("make", [linear, quantize, route, decode], ids=lambda make: make.__name__)
@pytest.mark.parametrize("portable", [KERNELS[0]], indirect=True)
def test_the_guard_bands_notice_a_write_before_a_result(portable, make):
    op, given = make(portable)
    with pytest.raises(AssertionError, match="a write beside"), guarded():
        result = outcome(portable, op, given)[0]
        stored = result.parts.data if isinstance(result, tw.Quantized) else result
        stored.as_strided((1,), (1,), stored.storage_offset() - 1).zero_()


@each_call
def test_each_index_times_its_stride_may_pass_32_bits(portable, make, room_on):
    op, given, expected = prepared(portable, make)
    room = room_on(portable.device)

    def spread(t):
        """Each stride still fits 32 bits. Every tensor keeps to its own lane of each period."""
        dim, period = turn % t.dim(), PERIOD_BYTES // t.itemsize
        strides = list(t.select(dim, 0).contiguous().stride())
        strides.insert(dim, (2**31 // max(t.shape[dim] - 1, 2) // period + 1) * period)
        start = next(lanes) * LANE_BYTES // t.itemsize
        return room.view(t.dtype).as_strided(t.shape, strides, start).copy_(t)

    for turn in range(max(t.dim() for t in given.values() if torch.is_tensor(t))):  # noqa: B007
        lanes = count()
        assert_same(outcome(portable, op, changed(given, spread)), expected)


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@each_call
@pytest.mark.parametrize("state", ["bfloat16", "float64", "meta", "inference"])
@pytest.mark.one_in(3)
def test_the_defaults_of_pytorch_change_nothing(portable, make, state):
    op, given, expected = prepared(portable, make)
    states = {"meta": torch.device("meta"), "inference": torch.inference_mode()}
    with states.get(state) or default_dtype(getattr(torch, state)):
        got = outcome(portable, op, changed(given, torch.clone))
    assert_same(got, expected)


@each_call
def test_autocast_changes_only_products(portable, make):
    op, given, expected = prepared(portable, make)
    if make.__name__.startswith("linear"):
        expected = outcome(portable, op, given | {"x": given["x"].bfloat16()})
    with torch.autocast(portable.device, torch.bfloat16):
        got = outcome(portable, op, given)
    assert_same(got, expected)


@pytest.mark.parametrize("portable", [KERNELS[0]], indirect=True)
@pytest.mark.parametrize("make", [make for make in CALLS if not make.__name__.endswith("quantize")])
def test_no_kernel_drops_a_tangent(portable, make):
    op, given = make(portable)
    floats = [n for n, t in given.items() if type(t) is torch.Tensor and t.dtype in VALUE_DTYPES]
    for name in floats:
        with forward_ad.dual_level(), pytest.raises(ValueError, match=f"{name}.* has a tangent"):
            op(**given | {name: forward_ad.make_dual(given[name], given[name].clone())})


@each_call
def test_a_tensor_on_another_device_is_named(portable, make):
    op, given = make(portable)
    tensors = {name: t for name, t in given.items() if torch.is_tensor(t)}
    before = changed(tensors, torch.clone)
    for name, t in tensors.items() if len(tensors) > 1 else ():
        for device in {"meta", "cpu"} - {portable.device}:
            with pytest.raises(ValueError, match=rf"\b{name}\b|want {device}"):
                op(**given | {name: t.to(device)})
    assert_same([*tensors.values()], [*before.values()])
