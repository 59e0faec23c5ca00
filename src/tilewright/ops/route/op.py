"""Routing, planned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout, matrix_of
from tilewright.core.op import Op
from tilewright.ops.route import reference
from tilewright.ops.route.plan import Routing


class Route(Op):
    """It is run on the logits, the bias, the padding and the scale."""

    def prepare(self, logits: Key, bias: Key | None, padded: bool, *how: Any) -> None:
        (tokens, experts), _, _, self.device, _ = logits
        self.routing = Routing(experts, *how)
        self.inputs = (matrix_of(Layout.of(logits)), matrix_of(Layout.of(bias)), padded, tokens)
        self.weights = Layout.contiguous((tokens, self.routing.top_k), torch.float32, self.device)
        self.ids = self.weights._replace(dtype=torch.int32)

    def reference(self, logits: Tensor, bias: Any, padding: Any, scale: float) -> Any:
        weights, ids = reference.route(logits, bias, self.routing, scale)
        ids = ids if padding is None else ids.masked_fill(padding[:, None], -1)
        return self.weights.empty().copy_(weights), self.ids.empty().copy_(ids)

    def compile(self) -> Callable[..., Any]:
        from tilewright.ops.route.launch import router

        self.program = program = router(self.inputs, self.routing, self.target, self.gpu)

        def launch(logits: Tensor, bias: Any, padding: Any, scale: float, stream: int) -> Any:
            results = self.weights.empty(), self.ids.empty()
            if self.ids.shape[0]:
                program((logits, bias, padding, *results, scale), stream)
            return results

        return launch


class RouteGradient(Op):
    """It is run on the logits, contiguous ids and gradients of the weights, and the scale."""

    def prepare(self, logits: Key, top_k: int, sigmoid: bool, renormalize: bool) -> None:
        shape, _, dtype, self.device, _ = logits
        self.routing = Routing(shape[1], top_k, sigmoid, renormalize, 1, 1)
        self.logits = matrix_of(Layout.of(logits))
        self.out = Layout.contiguous(shape, dtype, self.device)

    def reference(self, logits: Tensor, ids: Tensor, grad: Tensor, scale: float) -> Tensor:
        return self.out.empty().copy_(reference.gradient(logits, ids, grad, self.routing, scale))

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.route.launch import gradient

        tokens = self.out.shape[0]
        self.program = gradient(self.logits, tokens, self.routing, self.target, self.gpu)

        def launch(logits: Tensor, ids: Tensor, grad: Tensor, scale: float, stream: int) -> Tensor:
            out = self.out.empty()
            if tokens:
                self.program((logits, ids, grad, out, scale), stream)
            return out

        return launch
