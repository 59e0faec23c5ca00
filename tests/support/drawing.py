"""What the property tests share: their settings, drawn layouts, and guard bands.

`EXAMPLES=30 pytest -k any_` tries 30 times as many cases, and new ones on each run.
"""

import os
from contextlib import contextmanager
from unittest import mock

import torch
from codes import FORMATS, STORAGE, coded
from conftest import GPU
from hypothesis import HealthCheck, Phase, given, note, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

import tilewright as tw
from tilewright.runtime import memory

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
SCALE_DTYPES = (*FLOATS, torch.float64, torch.float8_e4m3fn, torch.float8_e8m0fnu)
ALLOCATING = (torch.empty, torch.empty_strided, torch.Tensor.new_empty)
POISON = 255  # in every byte: NaN in each float dtype
BAND_BYTES = 512  # which keeps the allocator's alignment
GPU_EXAMPLES = 4  # There, nearly every example compiles for seconds.
EDGES = [side + step for side in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)]


def examples(count, compiles=True):
    """Gives the test an `rng`. So few examples must lie far apart, so they are drawn uniformly."""
    times = int(os.environ.get("EXAMPLES", 1))
    chosen = settings(
        max_examples=times * (GPU_EXAMPLES if GPU and compiles else count),
        derandomize=times == 1,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: chosen(given(rng=st.randoms(use_true_random=True))(test))


class Draws:
    """One example's choices. Its numbers depend on no example before it."""

    def __init__(self, rng, backend=None):
        self.rng, self.backend = rng, backend
        if backend:
            backend.generator.manual_seed(rng.getrandbits(32))

    def pick(self, *choices):
        return self.rng.choice(choices)

    def flag(self):
        return self.pick(False, True)

    def size(self, most, least=1):
        """Any, but often the least, or one at the edge of a tile."""
        edges = [size for size in (least, *EDGES) if least <= size <= most]
        return self.pick(self.rng.randint(least, most), self.pick(*edges))

    def schedule(self, most_workers=23):
        workers = self.pick(None, *[self.size(most_workers)] * 3)
        return self.pick(
            tw.DataParallel(self.flag()), tw.SplitK(self.size(9)), tw.StreamK(workers, self.flag())
        )

    def coding(self, columns):
        """A format, a block and maybe the dtype of zero points, as `codes.coded` takes them."""
        format = self.pick(*(STORAGE if columns % 2 else FORMATS))
        block = self.pick(1, 1, -1, 16, 5, 128), self.pick(-1, 32, 64, 128, 24, 7, 1)
        own = torch.int8 if format == "int8" else torch.uint8
        return format, block, *self.pick((), (), (), [own], [torch.float16], [torch.int32])

    def quantized(self, shape, dtype):
        """Stored along either side, with scales of any dtype, and maybe prepacked."""
        turned = self.pick(False, False, True)
        stored = (*shape[:-2], shape[-1], shape[-2]) if turned else shape
        q = coded(self.backend, stored, self.coding(stored[-1]), self.pick(*SCALE_DTYPES))
        q = self.placed(q.to(dtype))
        q = tw.prepack(q) if self.flag() else q
        note(f"{q}, turned: {turned}, shuffled: {q.parts.shuffled}")
        return q.mT if turned else q

    def with_perm(self, weight):
        """Maybe, if it can have one."""
        if not isinstance(weight, tw.Quantized) or weight.transposed or self.pick(0, 1, 1):
            return weight
        perm = torch.randperm(weight.shape[-1], generator=self.backend.generator)
        return tw.Quantized.of(weight.parts._replace(perm=perm.to(weight.device)), weight.dtype)

    def placed(self, t):
        """A copy of `t` with any order of dimensions, steps and margins, and poison between."""
        if isinstance(t, tw.Quantized):
            return tw.Quantized.of(t.parts.each(self.placed), t.dtype, t.transposed)
        order, kind = list(range(t.dim())), self.pick("plain", "aligned", "any")
        if kind != "plain":
            self.rng.shuffle(order)
        strides, span = [0] * t.dim(), 1 if kind != "any" else self.pick(1, 2)
        for dim in reversed(order):
            strides[dim], span = span, span * max(t.shape[dim], 1)
            span += 0 if kind == "plain" else -span % 16 if kind == "aligned" else self.pick(0, 3)
        view = poisoned(t.shape, strides, t, self.pick(0, 1, 3) if kind == "any" else 0)
        note(f"{t.dtype} {list(t.shape)}, strides {strides}, offset {view.storage_offset()}")
        return view.copy_(t)


def poisoned(shape, strides, like, shift=0):
    """A tensor that holds poison, between two bands of it."""
    itemsize, last = like.dtype.itemsize, sum(map(lambda n, s: max(n - 1, 0) * s, shape, strides))
    size = (shift + last + 1) * itemsize + 2 * BAND_BYTES
    room = torch.full((size,), POISON, dtype=torch.uint8, device=like.device)
    return like.new_empty(0).set_(
        room.untyped_storage(), BAND_BYTES // itemsize + shift, shape, strides
    )


def assert_nothing_beside(t):
    """All of a poisoned tensor's storage that is not the tensor is still poison."""
    room = t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()).clone()
    size = t.dtype.itemsize
    strides = [stride * size for stride in t.stride()]
    room.as_strided((*t.shape, size), (*strides, 1), t.storage_offset() * size).fill_(POISON)
    assert (room == POISON).all(), f"a write beside {t.dtype} {list(t.shape)}"


class _Allocations(TorchFunctionMode):
    def __init__(self, replace):
        self.replace = replace

    def __torch_function__(self, function, types, args=(), kwargs=None):
        t = function(*args, **kwargs or {})
        return self.replace(t) if function in ALLOCATING and t.numel() and not t.is_meta else t


@contextmanager
def allocations_through(replace):
    """Each new tensor goes through `replace`. No mode would see `empty_on_gpu`."""

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")

    with mock.patch.object(memory, "empty_on_gpu", empty), _Allocations(replace):
        yield


@contextmanager
def guarded(*outputs):
    """New results and scratch memory start as poison. Nothing beside them or `outputs` changes."""
    made = []

    def poison(t):
        made.append(poisoned(t.shape, t.stride(), t))
        return made[-1]

    with allocations_through(poison):
        yield
    for t in (*made, *outputs):
        if t is not None:
            assert_nothing_beside(t)
