"""A backward pass, planned. Its forward pass has checked the arguments."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.ops.attention.backward import reference
from tilewright.ops.attention.backward.plan import hopper, tilings
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.op import Attention
from tilewright.ops.attention.plan.problem import Options, Tensors


def _unseen(t: Tensors, dlse: Tensor | None) -> Tensor:
    """The deltas of queries that see no key."""
    return torch.zeros_like(t.lse) if dlse is None else -dlse


class Backward(Op):
    """It is run on the forward pass's `Tensors`, with the keys and values as their cache, and the
    gradients of its results. It gives those of `q`, `k` and `v`, and the deltas.
    """

    def prepare(
        self, keys: tuple[Key | None, ...], options: Options, dout: Key, dlse: Key | None
    ) -> None:
        forward = Attention.of(self.modes, keys, options, False)
        self.problem, self.device, given = forward.problem, forward.device, forward.layouts
        q, k, v = (
            Layout.contiguous(x.shape, x.dtype, x.device)
            for x in (given.q, given.k_cache, given.v_cache)
        )
        self.layouts = Gradients(q, k, v, Layout.of(dout), Layout.of(dlse), given.lse, given.lse)
        self.read = (given.q, self.layouts.out, given.out, given.k_cache, given.v_cache)

    def _zeros(self, t: Tensors, dlse: Tensor | None) -> Gradients:
        dq, dk, dv = (x.empty().zero_() for x in self.layouts[:3])
        return Gradients(dq, dk, dv, deltas=_unseen(t, dlse))

    def reference(self, t: Tensors, dout: Tensor, dlse: Tensor | None) -> Gradients:
        grads = self._zeros(t, dlse)
        reference.run(self.problem, t, grads._replace(out=dout))
        return grads

    @cached_property
    def on_hopper(self) -> bool:
        return hopper.can_run(self.problem, self.read, self.target)

    @cached_property
    def splits(self) -> int:
        problem, target = self.problem, self.target
        tiling = hopper.TILING if self.on_hopper else tilings.tilings_of(problem, target)[1]
        return tilings.splits_of(problem, tiling, target)

    def _partials(self, whole: Layout) -> Layout:
        """Where programs share a KV head, each has a head of its own, in float32."""
        *outer, heads, size = whole.shape
        dtype = whole.dtype if self.splits == 1 else torch.float32
        return Layout.contiguous((*outer, heads * self.splits, size), dtype, whole.device)

    def _added_up(self, partials: Tensor) -> Tensor:
        if self.splits == 1:
            return partials
        return partials.unflatten(-2, (-1, self.splits)).sum(-2).to(self.problem.dtype)

    def compile(self) -> Callable[..., Gradients]:
        from tilewright.ops.attention.backward.launch import kernels_of

        problem, layouts = self.problem, self.layouts
        if not (all(layouts.q.shape) and all(layouts.k.shape)):
            return lambda t, dout, dlse, stream: self._zeros(t, dlse)
        layouts = layouts._replace(k=self._partials(layouts.k), v=self._partials(layouts.v))
        for_hopper = self.read if self.on_hopper else None
        self.kernels = kernels_of(problem, for_hopper, layouts, self.target, self.gpu)
        # The sinks need the deltas of padding too, which no tile has.
        presets = problem.packed and problem.views.sinks is not None

        def launch(t: Tensors, dout: Tensor, dlse: Tensor | None, stream: int) -> Gradients:
            dq, dk, dv = (x.empty() for x in layouts[:3])
            deltas = _unseen(t, dlse) if presets else layouts.deltas.empty()
            grads = Gradients(dq, dk, dv, dout, dlse, deltas, layouts.shifts.empty())
            for kernel in self.kernels:
                kernel(t, grads, stream)
            return Gradients(dq, self._added_up(dk), self._added_up(dv), deltas=deltas)

        return launch
