"""One set of cases runs on the reference, in the interpreter and on a GPU."""

import importlib.util
import multiprocessing
import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

ROOT = Path(__file__).parents[1]
GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None
os.environ["TILEWRIGHT_TUNING"] = ""
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
if HAS_TRITON:  # Triton reads that variable as each kernel is defined.
    from interpreting import patch_once_a_launch

    import tilewright.ops.gemm.launch.portable

    patch_once_a_launch()

import tilewright as tw  # noqa: E402
from tilewright.core.op import Op  # noqa: E402
from tilewright.ops.gemm import reference  # noqa: E402
from tilewright.ops.gemm.launch.launcher import Launcher  # noqa: E402
from tilewright.ops.gemm.to_codes import GemmToCodes  # noqa: E402
from tilewright.ops.moe.act_order import ActOrder  # noqa: E402
from tilewright.runtime.devices import target_of  # noqa: E402

torch.set_num_threads(1)
TARGET = target_of(torch.device("cuda", 0) if GPU else torch.device("cpu"))
HOPPER = TARGET.runs_hopper
FAMILIES = {"PortableKernel": "portable", "HopperKernel": "hopper", "GemvKernel": "hopper"}
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs an H100 and Triton 3.8 or 3.9")
needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")


@dataclass
class Backend:
    """Makes tensors and calls for one way of running, and proves that each call ran that way."""

    name: str
    device: str
    ran: list = field(default_factory=list)
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def integers(self, *shape, dtype=torch.bfloat16):
        """Small, so that float32 sums are exact."""
        return torch.randint(-4, 5, shape, generator=self.generator).to(self.device, dtype)

    def normal(self, *shape, dtype=torch.bfloat16, std=1.0):
        return (torch.randn(shape, generator=self.generator) * std).to(self.device, dtype)

    def call(self, op, *args, **options):
        before = len(self.ran)
        pipeline = None if self.name == "reference" else self.name
        result = op(*args, pipeline=pipeline, **options)
        assert self.ran[before:] == [self.name] * (result.numel() > 0)
        return result

    def linear(self, *args, **options):
        return self.call(tw.linear, *args, **options)

    def gemm(self, *args, **options):
        return self.call(tw.gemm, *args, **options)


@pytest.fixture
def ran(monkeypatch):
    """What has run so far: "reference", "portable" or "hopper" for each product."""
    log, launch, evaluate = [], Launcher.__call__, reference.gemm

    def spy_on_launch(self, *args):
        log.append(FAMILIES[type(self.kernel).__name__])
        return launch(self, *args)

    def spy_on_reference(*args):
        log.append("reference")
        return evaluate(*args)

    monkeypatch.setattr(Launcher, "__call__", spy_on_launch)
    monkeypatch.setattr(reference, "gemm", spy_on_reference)
    return log


def plan_anew(monkeypatch, target_of=None):
    """Until the test ends, no call gets a plan that was kept, and none is kept."""
    for op in (*Op.__subclasses__(), ActOrder, GemmToCodes):
        monkeypatch.setattr(op, "of", op)
    if target_of:
        monkeypatch.setattr("tilewright.core.op.target_of", target_of)


@pytest.fixture
def reference_only(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture(scope="session")
def elsewhere():
    """Calls a function in a process where the interpreter is off, as compiling needs."""
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda function, *args: pool.apply_async(function, args).get(timeout=300)


@pytest.fixture
def room_on(tmp_path_factory):
    """Makes a tensor of just over 8 GiB. The CPU commits only the pages that are touched.

    The test processes share one GPU, so they take turns there, and each gives its memory back.
    """
    lock, made = FileLock(tmp_path_factory.getbasetemp().parent / "room.lock"), []

    def make(device, dtype=torch.uint8):
        if device == "cuda":
            lock.acquire()
        made.append(torch.empty(2**33 + 2**28, dtype=torch.uint8, device=device))
        return made[-1].view(dtype)

    yield make
    for room in made:  # A failed test's traceback would keep it alive.
        room.untyped_storage().resize_(0)
    torch.cuda.empty_cache()
    lock.release(force=True)


KERNELS = [
    pytest.param("portable", marks=needs_triton),
    pytest.param("hopper", marks=needs_hopper),
]


def backend_named(request):
    if request.param == "reference":
        request.getfixturevalue("reference_only")
    device = "cuda" if GPU and request.param != "reference" else "cpu"
    return Backend(request.param, device, request.getfixturevalue("ran"))


backend = pytest.fixture(backend_named, params=["reference", *KERNELS], name="backend")
kernels = pytest.fixture(backend_named, params=KERNELS, name="kernels")
# The reference and the portable kernels, for what the Hopper family leaves to them.
portable = pytest.fixture(backend_named, params=["reference", KERNELS[0]], name="portable")
hopper = pytest.fixture(backend_named, params=KERNELS[1:], name="hopper")


def exact(x, weight):
    return x.double() @ weight.double().mT


def assert_rounded(got, expected, slack=1e-5):
    """`got` is `expected`, to within one rounding and float32's noise on values of about 1."""
    assert got.shape == expected.shape
    half_ulp = torch.finfo(got.dtype).eps / 2
    torch.testing.assert_close(
        got.double(), expected, rtol=half_ulp + slack, atol=slack, equal_nan=True
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Without a GPU, only one in `n` cases of a test marked `one_in(n)` runs by default.

    Those on the reference are quick, and all do.
    """
    seen = Counter()
    for item in items:
        mark = item.get_closest_marker("one_in")
        if mark and not GPU and not item.get_closest_marker("exhaustive"):
            way = [item.callspec.params.get(name) for name in ("backend", "kernels", "portable")]
            seen[key := (item.function, *way)] += 1
            if "reference" not in way and (seen[key] - 1) % mark.args[0]:
                item.add_marker(pytest.mark.exhaustive)


def seldom(*case):
    """It runs only under `-m exhaustive`."""
    return pytest.param(*case, marks=pytest.mark.exhaustive)


def some(cases, every=2):
    """One in `every` runs by default."""
    return [(seldom if i % every else pytest.param)(*case) for i, case in enumerate(cases)]


def crossed(rows, columns, every=4):
    """Likewise of all pairs, in diagonals, so that rows and columns take turns."""
    return [
        (seldom if (i + j) % every else pytest.param)(row, *column)
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]
