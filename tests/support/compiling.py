"""For tests that compile with no GPU, which takes a process where the interpreter is off."""

import multiprocessing
import os
from importlib.metadata import version
from unittest import mock

import pytest
from conftest import HAS_TRITON

from tilewright.planning.targets import TARGETS
from tilewright.runtime.devices import HOPPER_TRITONS

needs_gluon = pytest.mark.skipif(
    not HAS_TRITON or not version("triton").startswith(HOPPER_TRITONS),
    reason="needs Triton 3.8 or 3.9",
)
ARCHITECTURES = list({target.arch: name for name, target in TARGETS.items()}.values())


@pytest.fixture(scope="module")
def elsewhere():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):
        pool = multiprocessing.get_context("spawn").Pool(1)
    with pool:
        yield lambda function, *args: pool.apply_async(function, args).get(timeout=300)
