"""What a thread has promised or asked for, which holds for every operation that it calls."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.planning.targets import Target


@dataclass(eq=False)
class Planning:
    """One call of `plan`. It equals no other, so it never gets a plan that was kept."""

    target: Target | None


class Modes(NamedTuple):
    """They are part of every `Op`'s key."""

    invariant: bool = False
    static_weights: bool = False  # No kernel that is on its way writes a GEMM's second operand.
    planning: Planning | None = None


class _Thread(threading.local):  # Dynamo rejects a `ContextVar`.
    def __init__(self) -> None:
        self.now, self.precompiled = Modes(), False


mode = _Thread()


@contextmanager
def within(**changes: Any) -> Iterator[None]:
    before = mode.now
    mode.now = before._replace(**changes)
    try:
        yield
    finally:
        mode.now = before


def batch_invariant() -> AbstractContextManager[None]:
    """Within it, a row's or a sequence's bits do not depend on the rest of its batch.

    It covers `gemm`, `linear`, `fused_moe` and attention, on this thread. No sum is then split by
    the batch, which is slower, most of all for small batches.
    """
    return within(invariant=True)


@contextmanager
def precompiled() -> Iterator[None]:
    """A new size takes the best plan whose kernel has compiled, if any has."""
    before, mode.precompiled = mode.precompiled, True
    try:
        yield
    finally:
        mode.precompiled = before
