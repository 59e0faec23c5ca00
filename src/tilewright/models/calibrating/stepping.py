"""Takes all batches through a model one block at a time, whatever its family.

Each step enters the model's own `forward` again, so that a block gets its own mask and positions.
The blocks before it are not run again: the last gives the result that it kept, and the others NaN.
If that NaN reaches the block, raises an error or vanishes on its way, the model reads older results
too, and from then on all blocks do run again.
"""

from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_leaves, tree_map_only

from tilewright.models.calibrating.batches import call

LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
Call = Callable[[], Any]  # of a block, on one batch


def blocks_of(model: Module, layers: Collection[Module]) -> list[Module]:
    """The members of the outermost lists that hold any of `layers`, such as decoder layers."""

    def members(module: Module) -> list[Module]:
        unrun = isinstance(module, torch.nn.ModuleList)
        return [x for child in module.children() for x in members(child)] if unrun else [module]

    if not any(module in layers for module in model.modules()):
        return []
    if isinstance(model, LISTS):
        return [x for child in model.children() for x in members(child)]
    return list(dict.fromkeys(x for child in model.children() for x in blocks_of(child, layers)))


@contextmanager
def intercepted(blocks: Sequence[Module], instead: Callable[..., Any]) -> Iterator[None]:
    """A call of a block becomes `instead(block, forward, *args, **kwargs)`."""
    with ExitStack() as undo:
        for block in blocks:
            if "forward" in vars(block):  # as accelerate's hooks are
                undo.callback(setattr, block, "forward", block.forward)
            else:
                undo.callback(delattr, block, "forward")
            block.forward = partial(instead, block, block.forward)
        yield


@dataclass
class _Progress:
    """Of one batch."""

    batch: Tensor
    results: list[Any] = field(default_factory=list)  # All but the last are hollow.
    notes: dict[str, dict[Any, Any]] = field(default_factory=dict)  # that blocks leave for others

    def keep(self, result: Any, kwargs: dict[str, Any]) -> None:
        def hollow(t: Tensor) -> Tensor:
            return t.new_full((), torch.nan).expand(t.shape) if t.is_floating_point() else t

        self.results[-1:] = [*tree_map_only(Tensor, hollow, self.results[-1:]), result]
        self.notes |= {name: dict(x) for name, x in kwargs.items() if isinstance(x, MutableMapping)}

    def remind(self, kwargs: dict[str, Any]) -> None:
        for name, notes in self.notes.items():
            if isinstance(given := kwargs.get(name), MutableMapping):
                given.update(notes | dict(given))


class _Reached(BaseException):
    """It ends a pass at a block. With no `call`, that block's inputs were spoiled."""

    def __init__(self, block: Module, call: Call | None) -> None:
        self.block, self.call = block, call


class _KeepingNaN(TorchDispatchMode):
    """Raises where a NaN would vanish, as it does in a mask, an index or a branch."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        had_nan = tree_any_only(Tensor, _has_nan, (args, kwargs))
        result = func(*args, **kwargs or {})
        if had_nan and not all(isinstance(x, Tensor) and _has_nan(x) for x in tree_leaves(result)):
            raise FloatingPointError(f"{func} reads a block's result that was not kept")
        return result


class Stepper:
    def __init__(self, model: Module, blocks: Sequence[Module], batches: Sequence[Tensor]) -> None:
        self.model, self.blocks, self.all = model, blocks, [*map(_Progress, batches)]
        self.step, self.skips = 0, True  # the blocks' calls that are behind, and if those are kept

    def _reach(self, now: _Progress) -> tuple[Module, Call] | None:
        """None if the model ends first."""
        numbers, between_blocks = iter(range(self.step + 1)), ExitStack()

        def instead(block: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            between_blocks.close()
            if (number := next(numbers)) >= len(now.results):
                now.remind(kwargs)
                if number == self.step:
                    spoiled = self.skips and tree_any_only(Tensor, _has_nan, (args, kwargs))
                    raise _Reached(block, None if spoiled else partial(block, *args, **kwargs))
                if not self.skips:
                    return forward(*args, **kwargs)
                now.keep(forward(*args, **kwargs), kwargs)
            result = tree_map_only(Tensor, Tensor.clone, now.results[number])
            if len(now.results) > 1:
                between_blocks.enter_context(_KeepingNaN())
            return result

        try:
            with intercepted(self.blocks, instead), between_blocks:
                call(self.model, now.batch)
        except _Reached as reached:
            if reached.call is not None:
                return reached.block, reached.call
        except Exception:  # One that has another cause comes again.
            if len(now.results) < 2:
                raise
        else:
            return None
        self.skips = False
        for one in self.all:
            one.results, one.notes = [], {}
        return self._reach(now)

    def steps(self) -> Iterator[Module]:
        """Each block in its turn. Those before it have run as they were left."""
        while reached := self._reach(self.all[0]):
            yield reached[0]
            self.step += 1

    def calls(self) -> Iterator[Call]:
        """Of the block whose turn it is, one for each batch."""
        return (reached[1] for now in self.all if (reached := self._reach(now)))


def _has_nan(t: Tensor) -> bool:
    return t.is_floating_point() and bool(t.isnan().any())
