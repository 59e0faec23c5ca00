"""Decides which peers enter a race: those that are installed, run and are right."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Annotated, NamedTuple

import torch
import typer
from torch import Tensor

from tilewright.cli.report import error_of

DEVICE_TYPES = ("cuda",)
ROUNDING = 2**-6  # the error that any peer may have; beyond it, twice ours
Call = Callable[[int], Tensor]  # a `Run` that returns its result
WithPeers = Annotated[
    bool, typer.Option("--peers/--no-peers", help="On a GPU, also time the installed peers.")
]


class Peer(NamedTuple):
    name: str
    modules: tuple[str, ...]  # where it may be, in order of preference
    build: Callable[[ModuleType], Call]  # is given the first of those that is installed


def _installed(modules: Iterable[str]) -> ModuleType | None:
    for name in modules:
        try:
            return import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # It is there, and something that it needs is not.
    return None


@contextmanager
def _without_waiting(device: torch.device) -> Iterator[None]:
    """Waiting for the GPU raises here. In a graph's capture, it would spoil the whole race."""
    if device.type != "cuda":
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _check(call: Call, calls: int, ours: Tensor, exact: Tensor) -> None:
    for i in range(calls):  # Each copy of the operands may have something to set up.
        call(i)
    with _without_waiting(ours.device):
        result = call(0)
    if result.shape != ours.shape:
        raise ValueError(f"its result is {list(result.shape)}: want {list(ours.shape)}")
    error, allowed = error_of(result, exact), max(ROUNDING, 2 * error_of(ours, exact))
    if not error <= allowed:
        raise ValueError(f"its result is off by {error:.2g}: want at most {allowed:.2g}")


def admitted(
    peers: Iterable[Peer], shape: str, calls: int, ours: Tensor, exact: Tensor
) -> dict[str, Call]:
    """`ours` and `exact` are the results of call 0. Stderr is told of each peer that fails."""
    entered = {}
    for peer in peers if ours.device.type in DEVICE_TYPES else ():
        try:
            if module := _installed(peer.modules):
                call = peer.build(module)
                _check(call, calls, ours, exact)
                entered[peer.name] = call
        except Exception as error:  # Another library may raise anything.
            reason = f"{type(error).__name__}: {error!s:.600}"
            typer.echo(f"{peer.name} is left out of {shape}. {reason}", err=True)
    return entered
