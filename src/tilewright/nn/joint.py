"""Linear layers that take the same input, and whose weights lie end to end in one tensor.

Each keeps its own parameter, which is a view. Nothing else holds the whole, so whatever replaces
a parameter, as `.to()` and `deepcopy` do, only makes the layers run one by one again.
"""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.api import linear


def _end_to_end(pieces: Sequence[Any]) -> Tensor | None:
    """The tensor that these were cut from along their first dimension, if there is one."""

    def kind(t: Tensor) -> tuple[Any, ...]:
        return t.untyped_storage().data_ptr(), t.dtype, t.stride(), t.shape[1:]

    if any(type(piece) not in (Tensor, torch.nn.Parameter) for piece in pieces):
        return None
    first, rows = pieces[0], 0
    start, step, alike = first.storage_offset(), first.stride(0), kind(first)
    for piece in pieces:
        if piece.storage_offset() != start + rows * step or kind(piece) != alike:
            return None
        rows += piece.shape[0]
    return first.detach().as_strided((rows, *first.shape[1:]), first.stride())


def _whole_weight(weights: Sequence[Any]) -> Tensor | None:
    if not all(isinstance(weight, Quantized) for weight in weights):
        return _end_to_end(weights)
    first, parts = weights[0], [weight.parts for weight in weights]
    kinds = {(w.dtype, w.block, w.format, w.parts.shuffled, id(w.perm)) for w in weights}
    if len(kinds) > 1 or first.block[0] < 0 or any(w.transposed for w in weights):
        return None
    if any(weight.shape[0] % first.block[0] for weight in weights[:-1]):
        return None
    data, scale, extra = (_end_to_end([one[i] for one in parts]) for i in range(3))
    if data is None or scale is None or (extra is None) != (first.parts.extra is None):
        return None
    return Quantized.of(first.parts._replace(data=data, scale=scale, extra=extra), first.dtype)


class Product(NamedTuple):
    """What a linear layer does, or several at once."""

    weight: Tensor
    bias: Tensor | None = None
    input_dtype: str | None = None
    exchange: Any = None  # a sharded layer's
    input_scale: float | None = None

    @staticmethod
    def of(layer: Any) -> "Product":
        return Product(
            layer.weight, layer.bias, layer.input_dtype, layer.exchange, layer.input_scale
        )

    @staticmethod
    def of_all(layers: Sequence[Any]) -> "Product | None":
        """One product, with no copy and no gradient, or None if they do not lie end to end."""
        weights, biases, formats, exchanges, scales = zip(*map(Product.of, layers), strict=True)
        weight, bias = _whole_weight(weights), _end_to_end(biases)
        biases_apart = bias is None and any(one is not None for one in biases)
        inputs_differ = len(set(formats)) > 1 or len(set(scales)) > 1
        if weight is None or biases_apart or inputs_differ or any(exchanges):
            return None
        return Product(weight, bias, formats[0], None, scales[0])

    def __call__(self, x: Tensor, **options: Any) -> Tensor:
        if self.exchange is not None:
            return self.exchange(self, x, **options)
        if isinstance(x, Quantized):
            return linear(x, self.weight, self.bias, **options)
        format, scale = self.input_dtype, self.input_scale
        return linear(x, self.weight, self.bias, input_dtype=format, input_scale=scale, **options)

    def added_to(self, residual: Tensor, x: Tensor) -> Tensor:
        if self.exchange is not None:
            return self(x, residual=residual)
        return self(x, epilogue=torch.add, aux=(residual,))


class _Thread(threading.local):
    def __init__(self) -> None:
        # For each joint whose parent is running: the layers' input, and results not yet taken.
        self.open: dict[Joint, tuple[Tensor | None, dict[Any, Tensor]]] = {}


_thread = _Thread()


class Joint:
    """Within one call of `parent`, the first of `layers` to be called computes for them all.

    `torch.compile` cannot see where weights lie, so under it each layer computes for itself.
    """

    def __init__(self, parent: torch.nn.Module, layers: Sequence[Any], contiguous: bool) -> None:
        """`contiguous` is for a parent that may take any view of the results."""
        self.layers, self.contiguous = tuple(layers), contiguous
        self.hooks = (
            parent.register_forward_pre_hook(self._open),
            parent.register_forward_hook(self._close, always_call=True),
        )
        for layer in layers:
            layer.joint = self

    def dissolve(self) -> None:
        """From now on the layers run one by one. Their weights stay where they lie."""
        for hook in self.hooks:
            hook.remove()
        for layer in self.layers:
            vars(layer).pop("joint", None)

    def _open(self, *_: object) -> None:
        if not torch.compiler.is_compiling() and not torch.is_grad_enabled():
            _thread.open[self] = (None, {})

    def _close(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            _thread.open.pop(self, None)

    def result_for(self, layer: Any, x: Tensor) -> Tensor | None:
        """None if the layer has to compute it alone."""
        if torch.compiler.is_compiling():
            return None
        if self not in _thread.open or layer not in self.layers:  # A replica is not among them.
            return None
        seen, results = _thread.open[self]
        if seen is None and (product := Product.of_all(self.layers)):
            sizes = [one.weight.shape[0] for one in self.layers]
            seen, results = x, dict(zip(self.layers, product(x).split(sizes, -1), strict=True))
            _thread.open[self] = (seen, results)
        result = results.pop(layer, None) if seen is x else None
        return result.contiguous() if result is not None and self.contiguous else result
