import torch
from torch import Tensor

from tilewright.nn.linear import Linear
from tilewright.ops.moe import unfused
from tilewright.ops.moe.checks import Tensors, check_count
from tilewright.ops.moe.experts import Options, run
from tilewright.ops.moe.route import route
from tilewright.planning.choice import MAX_COUNT
from tilewright.planning.routing import MAX_EXPERTS
from tilewright.pointwise.activations import Pointwise, trace_hidden


class MoE(torch.nn.Module):
    """A router, and gated experts of which each token takes its `top_k` by renormalized softmax.

    The parameters are `router.weight [E, H]`, `gate_up [E, 2I, H]` and `down [E, H, I]`. The last
    two may be `Quantized`. `activation` is as for `fused_moe`.

    `fused_moe` has no gradient. Where one is needed, the experts run one at a time on `linear`,
    which is slower and waits for the device, so infer under `torch.no_grad()`.
    """

    input_dtype: str | None = None  # the format that the experts' inputs are quantized to

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        top_k: int,
        *,
        activation: Pointwise = "silu",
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
        self.router = Linear(hidden, experts, bias=False, device=device, dtype=dtype)
        self.gate_up, self.down = (
            torch.nn.Parameter(torch.empty(experts, *shape, device=device, dtype=dtype))
            for shape in ((2 * intermediate, hidden), (hidden, intermediate))
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as a `torch.nn.Linear` does."""
        for weight in (self.gate_up, self.down):
            bound = weight.shape[-1] ** -0.5
            torch.nn.init.uniform_(weight, -bound, bound)

    def extra_repr(self) -> str:
        names = ("hidden", "intermediate", "experts", "top_k")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def forward(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"x is {list(x.shape)}: want [..., {self.hidden}]")
        rows = x.reshape(-1, self.hidden)
        logits = self.router(rows)
        weights, ids = route(logits.detach(), self.top_k)
        if logits.requires_grad:
            weights = logits.gather(1, ids.long()).float().softmax(1)
        tensors = Tensors(rows, self.gate_up, self.down, weights, ids)
        options = Options(self.activation, input_dtype=self.input_dtype)
        experts = unfused.run if unfused.needs_gradient(tensors) else run
        return experts(tensors, options).view(x.shape)
