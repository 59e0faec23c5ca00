"""The activation of a transformers expert layer, as a pointwise function."""

from functools import partial
from typing import Any, NoReturn

from tilewright.pointwise.activations import EPILOGUES, GATES, Pointwise
from tilewright.pointwise.recorder import NotFusableError, trace

EVEN, ODD = ((..., slice(start, None, 2)) for start in (None, 1))


class _Halves:
    """Stands for the first product's result, which a layer may only split into gate and up."""

    def __init__(self, gate: Any, up: Any, interleaved: bool) -> None:
        self.gate, self.up, self.interleaved = gate, up, interleaved

    def _refuse(self) -> NoReturn:
        raise NotFusableError("does not split its input into gate and up")

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, Any]:
        if self.interleaved or (chunks, dim) != (2, -1):
            self._refuse()
        return self.gate, self.up

    def __getitem__(self, index: object) -> Any:
        if not self.interleaved or index not in (EVEN, ODD):
            self._refuse()
        return self.gate if index == EVEN else self.up


def _gate(layer: Any, gate: Any, up: Any) -> Any:
    return layer._apply_gate(_Halves(gate, up, not layer.is_concatenated))


def function_of(layer: Any) -> Pointwise:
    """It runs the layer's own code, so a clamp or a formula of the model's is never lost."""
    return partial(_gate, layer) if layer.has_gate else layer.act_fn


def name_of(layer: Any) -> str | None:
    """Our name for it, which saves tracing it on each call. It raises if it cannot be fused."""
    function: Any = function_of(layer)
    traced = trace("the activation", function, [False] * (1 + layer.has_gate))
    known = GATES if layer.has_gate else EPILOGUES
    return next((name for name in known if known[name] == traced), None)
