"""A transformer's MLP block in two kernels, with an activation and an epilogue of its own.

python examples/fused_mlp.py
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import tilewright as tw

TOKENS, HIDDEN, INTERMEDIATE = 64, 256, 512


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate.clamp(max=7.0)) * up.clamp(-7.0, 7.0)


def scaled_residual(total: Tensor, x: Tensor, gain: Tensor) -> Tensor:
    return x + gain * total


def fused(x: Tensor, gate_up: Tensor, down: Tensor, gain: Tensor) -> Tensor:
    """Each function is compiled into its product's kernel, and works on the float32 sums."""
    hidden = tw.linear(x, gate_up, gate=clamped_swiglu)
    return tw.linear(hidden, down, epilogue=scaled_residual, aux=(x, gain))


def unfused(x: Tensor, gate_up: Tensor, down: Tensor, gain: Tensor) -> Tensor:
    hidden = clamped_swiglu(*F.linear(x, gate_up).chunk(2, -1))
    return scaled_residual(F.linear(hidden, down), x, gain)


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    values = {
        "x": torch.randn(TOKENS, HIDDEN),
        "gate_up": torch.randn(2 * INTERMEDIATE, HIDDEN) / HIDDEN**0.5,  # the gate's rows first
        "down": torch.randn(HIDDEN, INTERMEDIATE) / INTERMEDIATE**0.5,
        "gain": torch.rand(HIDDEN),
    }
    inputs = [t.to(device, torch.bfloat16).requires_grad_() for t in values.values()]
    doubles = [t.detach().double().requires_grad_() for t in inputs]

    y, exact = fused(*inputs), unfused(*doubles)
    upstream = torch.randn_like(y)
    ours = [y, *torch.autograd.grad(y, inputs, upstream)]
    truth = [exact, *torch.autograd.grad(exact, doubles, upstream.double())]

    print(f"Relative error in bfloat16 on {device}, beside PyTorch in float64")
    names = ["output", *(f"gradient of {name}" for name in values)]
    for name, got, wanted in zip(names, ours, truth, strict=True):
        print(f"{name}: {(got - wanted).norm() / wanted.norm():.1e}")


if __name__ == "__main__":
    main()
