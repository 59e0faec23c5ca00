"""Routers that call `F.linear` on a parameter of their own, and so hold no linear layer."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from tilewright.nn import Linear
from tilewright.ops.gemm.api import linear

ROUTERS = ("gate", "router")
GATES = (*ROUTERS, "shared_expert_gate")  # Rounding them would change what each expert counts for.


class _OurLinear(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return (_linear if func is F.linear else func)(*args, **(kwargs or {}))


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    """With the argument names of `F.linear`."""
    return linear(input, weight, bias)


def _on_our_linear(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _OurLinear():
        return forward(*args, **kwargs)


def _is_ours(forward: object) -> bool:
    return isinstance(forward, partial) and forward.func is _on_our_linear


def _is_stock(router: torch.nn.Module) -> bool:
    patched = type(router) is Linear or _is_ours(router.forward)
    return not patched and type(getattr(router, "weight", None)) is torch.nn.Parameter


def patch_routers(model: torch.nn.Module, experts: Iterable[str]) -> None:
    """Those beside the named expert layers. Each keeps its own code for scoring and choosing."""
    for path in experts:
        for name, router in model.get_submodule(path.rpartition(".")[0]).named_children():
            if name in ROUTERS and _is_stock(router):
                router.forward = partial(_on_our_linear, router.forward)


def unpatch_routers(model: torch.nn.Module) -> None:
    for router in model.modules():
        if _is_ours(vars(router).get("forward")):
            before = vars(router).pop("forward").args[0]
            if before != router.forward:  # Something else had wrapped it first.
                router.forward = before
