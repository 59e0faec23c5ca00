"""SmoothQuant (Xiao et al., 2023): an input's large channels shrink, and its weights' columns grow.

Each factor is folded into the norm or the layer that makes the input, so checkpoints need no place
for it. Factors are powers of two, so a fold that is right leaves the block's result as it was, to
the bit. That is how the maker of an input is found in any family.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from tilewright.formats.quantized import Quantized
from tilewright.models.calibrating.observers import hooked
from tilewright.models.calibrating.stepping import Stepper
from tilewright.models.classes import is_transposed

MAKERS_TRIED = 2  # of the latest whose size fits, since up may run before or after gate
LARGEST_FACTOR = 2.0**8


@dataclass
class Input:
    """A tensor that some modules multiply by a matrix."""

    makers: list[Module]
    takers: list[Module] = field(default_factory=list)
    largest: Any = None  # of each channel


def _first_weight(module: Module) -> Any:
    return next(module.parameters(recurse=False), None)


def _along_k(module: Module, weight: Tensor) -> Tensor:
    return weight.mT if is_transposed(module) and weight.dim() > 1 else weight


def _inputs_in(block: Module, stepper: Stepper) -> list[Input]:
    inputs: dict[Module, Input] = {}  # by its first taker
    ran: list[Module] = []
    held: dict[int, tuple[Tensor, Input]] = {}  # by address, which stays its own while it is held

    def see(module: Module, x: Any = None, *_: Any) -> None:
        weight = _along_k(module, _first_weight(module))
        if weight.dim() > 1 and isinstance(x, Tensor) and x.shape[-1:] == weight.shape[-1:]:
            if x.data_ptr() not in held and x.numel():
                fit = [m for m in ran if len(_along_k(m, _first_weight(m))) == x.shape[-1]]
                one = inputs.setdefault(module, Input(fit[::-1][:MAKERS_TRIED]))
                largest = x.reshape(-1, x.shape[-1]).abs().amax(0).float()
                one.largest = largest if one.largest is None else one.largest.maximum(largest)
                held[x.data_ptr()] = x, one
            if x.numel() and module not in (takers := held[x.data_ptr()][1].takers):
                takers.append(module)
        if weight.dim() in (1, 2):
            ran.append(module)

    modules = [module for module in block.modules() if _first_weight(module) is not None]
    for call in stepper.calls():
        with hooked(modules, see):
            call()
        ran.clear()
        held.clear()
    return [*inputs.values()]


def _factors(one: Input) -> Tensor:
    """Inputs and weights share the difficulty evenly. The usual channel stays as it is."""
    weights = (_along_k(module, _first_weight(module)) for module in one.takers)
    sizes = (
        w.abs().amax(tuple(range(w.dim() - 1))).float().to(one.largest.device) for w in weights
    )
    bits = (one.largest / torch.stack([*sizes]).amax(0)).log2() / 2
    bits = bits.where(bits.isfinite(), torch.nan)
    steps = (bits - bits.nanmedian()).nan_to_num(0).round().clamp(min=0)
    return (2**steps).round().clamp(max=LARGEST_FACTOR)


def _folded(maker: Module, one: Input, factors: Tensor) -> dict[Tensor, Tensor]:
    """The new value of each parameter that changes."""
    changes: dict[Tensor, Tensor] = {}
    for module, by in [(maker, None), *((module, factors) for module in one.takers)]:
        for t in module.parameters(recurse=False) if by is None else [_first_weight(module)]:
            with torch.inference_mode(t.is_inference()):
                along = _along_k(module, changes.setdefault(t, t.detach().clone()))
                if by is not None:
                    along.mul_(by.to(t))
                elif t.dim() and len(along) == len(factors):
                    along.div_(factors.to(t).view(-1, *[1] * (t.dim() - 1)))
    return changes


def swap(changes: dict[Tensor, Tensor]) -> None:
    """Each parameter stays the same object. Swapping again undoes it."""
    for t, value in changes.items():
        with torch.inference_mode(t.is_inference()):
            changes[t], t.data = t.data, value


def _result(stepper: Stepper) -> list[Tensor]:
    return [t for t in tree_leaves(next(stepper.calls())()) if isinstance(t, Tensor)]


def _is_same(got: Tensor, expected: Tensor) -> bool:
    """Only float16 is so narrow that a factor pushes small numbers out of its range."""
    if expected.dtype != torch.float16:
        return torch.equal(got, expected)
    error, size = (t.float().norm(dim=-1) for t in (got - expected, expected))
    return bool((error / size.clamp(min=1e-30)).mean() <= torch.finfo(torch.float16).eps)


def smooth(
    block: Module, layers: Collection[Module], stepper: Stepper, tied: Collection[Tensor]
) -> None:
    """The inputs of `layers`, where a module in the block can take the factors."""
    for one in _inputs_in(block, stepper):
        makers = [maker for maker in one.makers if maker not in one.takers]
        held = [t for module in (*makers, *one.takers) for t in module.parameters(recurse=False)]
        fixed = any(isinstance(t, Quantized) or t.is_meta or t in tied for t in held)
        if fixed or not makers or not any(module in layers for module in one.takers):
            continue
        if ((factors := _factors(one)) == 1).all():
            continue
        expected = _result(stepper)
        for maker in makers:
            swap(changes := _folded(maker, one, factors))
            if all(map(_is_same, _result(stepper), expected)):
                break
            swap(changes)
