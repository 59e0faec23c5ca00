"""The host's path. A call builds a key, looks up its `Op`, and runs that."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, TypeVar

import torch

from tilewright.core.modes import Modes, Planning, within
from tilewright.planning.plan import Plan
from tilewright.planning.targets import Target, named_target
from tilewright.runtime.devices import HopperVetoError, interpreting, target_of
from tilewright.runtime.streams import on_stream

Function = TypeVar("Function", bound=Callable[..., Any])
_plannable: list[Callable[..., Any]] = []


class Op:
    """An operation that is checked and planned for one key. It holds no tensor.

    A key is all that decides what a call launches: the thread's modes, the tensors' layouts and the
    options. An operation supplies `prepare`, `reference` and `compile`, and is called as
    `Gemm.of(mode.now, *key).run(*arguments)`.
    """

    of: ClassVar[Any]  # It makes one, or finds the one that an equal key has made.
    device: torch.device

    def __init_subclass__(cls) -> None:
        cls.of = staticmethod(lru_cache(maxsize=4096)(cls))

    def __init__(self, modes: Modes, *key: Any) -> None:
        self.modes, self._key = modes, key
        self.prepare(*key)

    def prepare(self, *key: Any) -> None:
        """Checks and plans, and sets `device`."""
        raise NotImplementedError

    def reference(self, *arguments: Any) -> Any:
        """Runs it in plain PyTorch."""
        raise NotImplementedError

    def compile(self) -> Callable[..., Any]:
        """Compiles every kernel. It returns what launches them: `launch(*arguments, stream)`."""
        raise NotImplementedError

    @cached_property
    def target(self) -> Target:
        planning = self.modes.planning
        if planning and not planning.target and self.device.type == "meta":
            came = "target is None and the tensors are on meta"
            raise ValueError(f"{came}: want a name, such as 'h100'")
        return (planning and planning.target) or target_of(self.device)

    @cached_property
    def gpu(self) -> int | None:
        """Without one, kernels are only compiled, or else interpreted."""
        return self.device.index if self.device.type == "cuda" else None

    @cached_property
    def run(self) -> Callable[..., Any]:
        if self.modes.planning:
            raise _Planned(self)
        if self.device.type != "cpu":
            return self._kernels
        return lambda *arguments: (self._kernels if interpreting() else self.reference)(*arguments)

    @cached_property
    def _kernels(self) -> Callable[..., Any]:
        try:
            return partial(on_stream, self.gpu, on_stream(self.gpu, lambda _: self.compile()))
        except HopperVetoError:  # Nothing has been launched, and a new plan will be portable.
            return type(self)(self.modes, *self._key)._kernels


class _Planned(Exception):
    """It ends a call that is only planned, just before anything would run."""


def op_of(function: Callable[..., Any], *args: Any, target: Target | None, **kwargs: Any) -> Any:
    """The `Op` that `function(*args, **kwargs)` would run."""
    with within(planning=Planning(target)), torch.no_grad():
        try:
            function(*args, **kwargs)
        except _Planned as planned:
            return planned.args[0]
    raise TypeError(f"{function!r} runs no operation")


def plannable(function: Function) -> Function:
    """For a public function whose `Op` has a `plan`."""
    _plannable.append(function)
    return function


def plan(op: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    """What `op(*args, **kwargs)` launches. It raises what that call would under `no_grad`.

    With a `target`, such as "h100", no GPU is needed, and meta tensors will do.
    """
    if not any(op is known for known in _plannable):
        names = " or ".join(sorted(f"tw.{known.__name__}" for known in _plannable))
        raise TypeError(f"op must be {names}, got {op!r}")
    card = None if target is None else named_target(target)
    return op_of(op, *args, target=card, **kwargs).plan
