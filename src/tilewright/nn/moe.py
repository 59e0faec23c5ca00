from typing import Any

import torch
from torch import Tensor

from tilewright.core.operands import check_count
from tilewright.nn.linear import Linear
from tilewright.nn.ranks import Ranks, Shared, Summed
from tilewright.ops.moe.api import Options, Tensors, needs_gradient, run
from tilewright.ops.route.api import route
from tilewright.planning.matrix import MAX_COUNT, MAX_EXPERTS
from tilewright.pointwise.activations import Pointwise, trace_hidden


class MoE(torch.nn.Module):
    """A router, and gated experts of which each token takes its `top_k` by renormalized softmax.

    The parameters are `router.weight [E, H]`, `gate_up [E, 2I, H]` and `down [E, H, I]`. The last
    two may be `Quantized`. `activation` is as for `fused_moe`.

    With `group`, a process group, each rank holds the router and an equal run of the experts. All
    make the layer together and give it the same input, and all get the whole result.
    """

    input_dtype: str | None = None  # the format that the experts' inputs are quantized to
    input_scale: float | None = None  # static scales for those of the two products
    hidden_scale: float | None = None
    ranks: Ranks | None = None
    expert_map: Tensor  # if it is sharded

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        activation: Pointwise = "silu",
        group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("hidden", hidden, MAX_COUNT)
        check_count("intermediate", intermediate, MAX_COUNT // 2)
        check_count("experts", experts, MAX_EXPERTS)
        check_count("top_k", top_k, experts, "experts")
        trace_hidden(activation, True, False)
        self.hidden, self.intermediate, self.experts = hidden, intermediate, experts
        self.top_k, self.activation = top_k, activation
        self.own = range(experts)
        if group is not None:
            self.ranks = Ranks(group)
            self.own = self.ranks.share("the layer", experts, "experts")
        self.router = Linear(hidden, experts, bias=False, device=device, dtype=dtype)
        self.gate_up, self.down = (
            torch.nn.Parameter(torch.empty(len(self.own), *shape, device=device, dtype=dtype))
            for shape in ((2 * intermediate, hidden), (hidden, intermediate))
        )
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each expert starts as a `torch.nn.Linear` does. All ranks take the first one's router."""
        for weight in (self.gate_up, self.down):
            bound = weight.shape[-1] ** -0.5
            # Other ranks' experts are drawn too, or ranks with one seed would hold the same ones.
            for expert in range(self.experts):
                own = expert in self.own
                matrix = weight[expert - self.own.start] if own else torch.empty_like(weight[0])
                torch.nn.init.uniform_(matrix, -bound, bound)
        if self.ranks is not None and not self.router.weight.is_meta:
            self.router.weight.copy_(self.ranks.of_first(self.router.weight))
        self._map_experts()

    def _map_experts(self) -> None:
        if self.ranks is not None:
            places = torch.arange(self.experts, device=self.down.device) - self.own.start
            places = places.where((places >= 0) & (places < len(self.own)), -1)
            self.register_buffer("expert_map", places.int(), persistent=False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """A rank takes its own experts from the state of a whole layer."""
        for name in (f"{prefix}gate_up", f"{prefix}down") if self.ranks else ():
            if isinstance(t := state.get(name), Tensor) and t.shape[:1] == (self.experts,):
                state[name] = t[self.own.start : self.own.stop].clone()
        super()._load_from_state_dict(state, prefix, *others)
        self._map_experts()  # The layer may have been made on the meta device.

    def extra_repr(self) -> str:
        names = ("hidden", "intermediate", "experts", "top_k")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def routing(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's weights, and the ids of its experts."""
        return route(self.router(rows), self.top_k)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"x is {list(x.shape)}: want [..., {self.hidden}]")
        rows = x.reshape(-1, self.hidden)
        tensors = Tensors(rows, self.gate_up, self.down, *self.routing(rows))
        options = Options(
            self.activation, True, self.input_dtype, self.input_scale, self.hidden_scale
        )
        if self.ranks is not None:
            return self._sum_of_ranks(self.ranks, tensors, options).view(x.shape)
        return run(tensors, options).view(x.shape)

    def _sum_of_ranks(self, ranks: Ranks, t: Tensors, options: Options) -> Tensor:
        t = t._replace(expert_map=self.expert_map)
        if not needs_gradient(t):
            return ranks.sum(run(t, options))
        x, weights = (Shared.apply(one, ranks) for one in (t.x, t.topk_weights))
        return Summed.apply(run(t._replace(x=x, topk_weights=weights), options), ranks)
