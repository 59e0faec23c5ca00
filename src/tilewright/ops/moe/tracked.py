"""The way of `fused_moe` into autograd: as a function, or in a graph as two custom ops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import Layout
from tilewright.core.operands import check_untracked
from tilewright.ops.moe import training
from tilewright.ops.moe.checks import INPUTS_SCHEMA, MoeKey, Scales, Tensors, check, tensor_keys
from tilewright.ops.moe.training import TRAINED, Recipe

INPUTS = Tensors._fields[:-1]
STACKS = slice(1, 3)
Remakers = Sequence[Callable[[], Tensor] | None]


def needs_gradient(t: Tensors) -> bool:
    if torch.is_grad_enabled():
        for one in t:
            if one is not None and isinstance(one, Tensor) and one.requires_grad:
                return True
    return False


def run(
    t: Tensors, how: Recipe, numbers: tuple[float, ...], scales: Scales, remakers: Remakers
) -> Tensor:
    """`remakers` are as in `Options`."""
    if t.out is not None:
        raise ValueError("out is given while a tensor requires grad: want out=None, or no_grad")
    check_untracked("smoothing", ("input_smooth", "hidden_smooth"), t[7:9])
    if not custom.tracing():
        return _Differentiable.apply(how, numbers, scales, remakers, *t[:-1])
    text = repr((custom.flat_epilogue(how.epilogue), *how[1:]))
    return _custom(*t[:-1], *[custom.as_tensor(x, t.x) for x in scales], list(numbers), text)[0]


def _forward(t: Tensors, how: Recipe, numbers: Any, scales: Scales) -> tuple[Tensor, ...]:
    fields: Any = (*tensor_keys(t), (False, False), False, True, *how)
    key = MoeKey(*fields)
    check(Tensors._make(map(Layout.of, key.tensors)), key)
    return training.forward(t, how, tuple(numbers), scales)


def _gradients(needs: Sequence[bool], find: Callable[[list[str]], list[Tensor]]) -> list[Any]:
    """One for each of `INPUTS`."""
    custom.refuse_second_derivative("fused_moe")
    wanted = [name for name, need in zip(INPUTS, needs, strict=False) if need and name in TRAINED]
    found = dict(zip(wanted, find(wanted), strict=True))
    return [found.get(name) for name in INPUTS]


def _parted(saved: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
    """The `INPUTS`, and what the forward pass has made for the backward."""
    return list(saved[: len(INPUTS)]), list(saved[len(INPUTS) :])


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, how: Recipe, numbers: Any, scales: Scales, remakers: Remakers, *tensors: Any
    ) -> Tensor:
        y, *kept = _forward(Tensors(*tensors), how, numbers, scales)
        ctx.how, ctx.numbers, ctx.remakers, inputs = how, numbers, remakers, list(tensors)
        inputs[STACKS] = [None if f else t for f, t in zip(remakers, inputs[STACKS], strict=True)]
        ctx.save_for_backward(*inputs, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        def find(wanted: list[str]) -> list[Tensor]:
            tensors, kept = _parted(ctx.saved_tensors)
            pairs = zip(ctx.remakers, tensors[STACKS], strict=True)
            tensors[STACKS] = [f().to(kept[0].dtype) if f else t for f, t in pairs]
            return training.backward(Tensors(*tensors), kept, grad, ctx.how, ctx.numbers, wanted)

        return None, None, None, None, *_gradients(ctx.needs_input_grad[4:], find)


def _recipe_from(text: str) -> Recipe:
    epilogue, *rest = custom.parsed(text)
    return Recipe(custom.epilogue_from(epilogue), *rest)


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    *tensors, input_scale, hidden_scale, numbers, text = arguments
    return _forward(Tensors(*tensors), _recipe_from(text), numbers, (input_scale, hidden_scale))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    return training.results_like(Tensors(*arguments[: len(INPUTS)]))


def _real_backward(*arguments: Any) -> list[Tensor]:
    *tensors, kept, grad, numbers, text, wanted = arguments
    how = (_recipe_from(text), tuple(numbers), wanted.split())
    return training.backward(Tensors(*tensors), kept, grad, *how)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    return training.gradients_like(Tensors(*arguments[: len(INPUTS)]), arguments[-1].split())


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.how = inputs[len(INPUTS) + 2 : len(INPUTS) + 4]
    ctx.save_for_backward(*inputs[: len(INPUTS)], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # It would fill a gradient of the sums with zeros.


def _backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
    def find(wanted: list[str]) -> list[Tensor]:
        tensors, kept = _parted(ctx.saved_tensors)
        return _custom_backward(*tensors, kept, grad, *ctx.how, " ".join(wanted))

    needs = ctx.needs_input_grad
    found = [] if grad is None else _gradients(needs, find)
    return *found, *custom.no_gradients(needs[len(found) :])


_custom = custom.define(
    "fused_moe_forward",
    f"{INPUTS_SCHEMA}, Tensor? input_scale, Tensor? hidden_scale, float[] numbers, str options",
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _real,
    _fake,
    (_save, _backward),
)
_custom_backward = custom.define(
    "fused_moe_backward",
    f"{INPUTS_SCHEMA}, Tensor[] kept, Tensor grad, float[] numbers, str options, str wanted",
    "Tensor[]",
    _real_backward,
    _fake_backward,
)
