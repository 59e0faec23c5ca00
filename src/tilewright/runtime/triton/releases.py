"""Mends what one release of Triton gets wrong on the host. Importing it is enough.

What differs inside the Hopper kernels is in `v3_8.py`.
"""

import atexit
import sys
from typing import Any

import triton
from triton.language import core


def _tuple_type(values: list[Any], fields: list[str] | None = None) -> Any:
    """Triton 3.6's own fails on a tuple that holds None or a string, as our records do."""
    types = [x.type if isinstance(x, core.base_value) else core.constexpr_type(x) for x in values]
    return core.tuple_type(types, fields)


if triton.__version__.startswith("3.6."):
    core._type_for_tuple_values = _tuple_type


@atexit.register
def _let_gluon_go() -> None:
    """Triton 3.9 never frees Gluon's layout classes, and would print a page on what they keep.

    Python empties each module that is still held when it ends, so one of the classes holds them.
    """
    if gl := sys.modules.get("triton.experimental.gluon.language"):
        gl.BlockedLayout.modules = [m for name, m in sys.modules.items() if ".gluon" in name]
