"""What a layer's inputs were, as far as quantizing it needs to know."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.models.weights import Weights
from tilewright.nn import MoE
from tilewright.ops.gemm.api import gemm


class Moments:
    """Of the rows that meet a matrix. Their sum of products is GPTQ's Hessian."""

    def __init__(self, weight: Tensor) -> None:
        columns = weight.shape[-1]
        self.hessian = torch.zeros(columns, columns, dtype=torch.float32, device=weight.device)
        self.largest, self.total = (self.hessian.new_zeros(()) for _ in range(2))
        self.tokens = 0

    def add(self, x: Tensor) -> "Moments":
        rows = x.reshape(-1, len(self.hessian)).to(self.hessian.device)
        if len(rows):
            gemm(rows.T, rows, out=self.hessian, accumulate=True)
            sizes, self.tokens = rows.abs(), self.tokens + len(rows)
            self.largest = self.largest.maximum(sizes.amax())
            self.total = self.total + sizes.sum(dtype=torch.float32)
        return self

    @property
    def typical(self) -> float:
        """The mean size of an element."""
        return float(self.total) / max(self.tokens * len(self.hessian), 1)


class Routed:
    """The rows that meet a stack of experts. A Hessian for each would take far more memory."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.tokens = weights, 0
        self.rows: list[Tensor] = []
        self.ids: list[Tensor] = []  # `[rows, top_k]`

    def add(self, x: Tensor, routing: Any = None, *_: Any) -> None:
        """The arguments are the layer's own."""
        layer, (experts, _, columns) = self.weights.layer, self.weights.first.shape  # type: ignore[assignment]
        rows = x.reshape(-1, columns).to(self.weights.first.device)
        every = torch.arange(experts, device=rows.device)
        if isinstance(layer, MoE):
            ids = layer.routing(rows)[1]
        elif isinstance(routing, Tensor):
            ids = routing.to(rows.device)
        elif routing is not None:  # They are sorted, and it counts each expert's.
            ids = every.repeat_interleave(every.new_tensor(routing))
        else:  # Each expert gets every token, as zeros unless it was chosen.
            chosen = rows.any(1)
            rows, ids = rows[chosen], every.repeat_interleave(len(rows) // experts)[chosen]
        self.tokens += len(rows)
        if len(rows):
            self.rows.append(rows.clone())
            self.ids.append(ids.reshape(len(rows), -1))


@contextmanager
def hooked(modules: Iterable[Any], hook: Callable[..., None]) -> Iterator[None]:
    """Before each call of one of them comes `hook(module, *its arguments)`."""

    def before(signature: inspect.Signature, module: Any, args: Any, kwargs: Any) -> None:
        hook(module, *signature.bind(*args, **kwargs).args)

    with ExitStack() as undo:
        for module in modules:
            own = partial(before, inspect.signature(module.forward))
            undo.enter_context(module.register_forward_pre_hook(own, with_kwargs=True))
        yield


def observed(
    layers: Mapping[str, Weights], calls: Iterable[Callable[[], Any]]
) -> dict[str, Moments | Routed]:
    """By path, of the layers that got any input. Those that take one tensor share its `Moments`."""
    paths = {weights.layer: path for path, weights in layers.items()}
    found: dict[str, Any] = {}
    last: list[Any] = [None, None]  # the latest input of a linear layer, and where it was added

    def see(layer: Any, x: Tensor, *rest: Any) -> None:
        weights = layers[path := paths[layer]]
        if weights.first.dim() == 3:
            found.setdefault(path, Routed(weights)).add(x, *rest)
            return
        if path not in found:
            found[path] = last[1] if x is last[0] else Moments(weights.first)
        if x is not last[0] or found[path] is not last[1]:
            last[:] = x, found[path].add(x)

    for call in calls:
        with hooked(paths, see):
            call()
        if not found:  # They are no part of this way through the model, as a vision tower's.
            break
    return {path: one for path, one in found.items() if one.tokens}
