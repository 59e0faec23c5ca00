"""What a thread has promised or asked for: `batch_invariant`, and two modes for serving."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from tilewright.ops.gemm.launch.launcher import is_compiled
from tilewright.ops.gemm.plan.launches import Launch


class _Mode(threading.local):
    def __init__(self) -> None:
        self.invariant = self.static_weights = self.precompiled = False


mode = _Mode()


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Within it, a row's or a sequence's bits do not depend on the rest of its batch.

    It covers `gemm`, `linear`, `fused_moe` and `attention_with_kvcache`, on this thread. Each then
    keeps to one kernel and never splits a sum, which is slower, most of all for small batches.
    """
    before, mode.invariant = mode.invariant, True
    try:
        yield
    finally:
        mode.invariant = before


@contextmanager
def static_weights() -> Iterator[None]:
    """Promises that no kernel on its way writes a product's second operand. It is not exported."""
    before, mode.static_weights = mode.static_weights, True
    try:
        yield
    finally:
        mode.static_weights = before


@contextmanager
def precompiled() -> Iterator[None]:
    """A new size takes the best plan whose kernel has compiled, if any has. It is not exported."""
    before, mode.precompiled = mode.precompiled, True
    try:
        yield
    finally:
        mode.precompiled = before


def at_hand(device: torch.device) -> Callable[[Launch], bool] | None:
    """For `planning.choice.choose`."""
    return partial(is_compiled, device) if mode.precompiled else None
