"""For tests that compile with no GPU."""

from importlib.metadata import version

import pytest
from conftest import HAS_TRITON

from tilewright.planning.targets import TARGETS
from tilewright.runtime.devices import HOPPER_TRITONS

needs_gluon = pytest.mark.skipif(
    not HAS_TRITON or not version("triton").startswith(HOPPER_TRITONS),
    reason="needs Triton 3.8 or 3.9",
)
ARCHITECTURES = list({target.arch: name for name, target in TARGETS.items()}.values())
