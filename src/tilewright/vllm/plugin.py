"""Which of a model's layers we take, and the line that tells of them.

vLLM lays quantized weights out for its own kernel as it loads them. So those layers get their
method as they join the model, and the plain ones once it has loaded.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import vllm
from torch import nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import get_model_architecture

from tilewright.vllm import attention, experts, fusion, gates, latent, linear, warmup
from tilewright.vllm.weights import Verdict

TESTED_RELEASE = "0.36."
MEASURED_CARD = "H100"
LAYERS = {
    LinearBase: "linear layers",
    ParallelLMHead: "head",
    RoutedExperts: "layers of experts",
    Attention: "attention layers",
    MLAAttention: "layers of latent attention",
}
ATTENTION = {Attention: attention, MLAAttention: latent}


def _obstacle(config: VllmConfig) -> str:
    """Why every layer stays vLLM's, or nothing."""
    offloading = config.offload_config
    if offloading.uva.cpu_offload_gb or offloading.prefetch.offload_group_size:
        return "weights are offloaded"
    return "VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else ""


def _has_own_kernels(config: VllmConfig) -> bool:
    """Such a model may read its layers' weights itself, in the layout of vLLM's kernels."""
    return get_model_architecture(config.model_config)[0].__module__.startswith("vllm.models.")


def _doubts() -> list[str]:
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    doubts = [] if MEASURED_CARD in card else [f"It has not been measured faster on the {card}."]
    if not vllm.__version__.startswith(TESTED_RELEASE):
        doubts.append(f"It has not been tested with vLLM {vllm.__version__}.")
    return doubts


class Plugin:
    def __init__(self, config: VllmConfig) -> None:
        self.config, self.obstacle = config, _obstacle(config)
        self.attention: list[nn.Module] = []
        self.fuses = not self.obstacle and fusion.install(config)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Within it, vLLM builds and loads the model."""

        def adopt(parent: nn.Module, name: str, module: nn.Module | None) -> None:
            if isinstance(module, MoERunner):
                experts.adopt(module, self.config)
            elif isinstance(module, (LinearBase, ParallelLMHead)):
                linear.adopt_quantized(module)

        if self.obstacle or _has_own_kernels(self.config):
            yield
        else:
            with nn.modules.module.register_module_module_registration_hook(adopt):
                yield

    def finish(self, models: Sequence[nn.Module]) -> str:
        """Returns the line for the log."""
        modules = list(dict.fromkeys(module for model in models for module in model.modules()))
        for module in [] if self.obstacle else modules:
            linear.adopt_plain(module)
            for kind, ours in ATTENTION.items():
                if isinstance(module, kind):
                    ours.adopt(module)
                    self.attention.append(module)
        for module in modules if self.fuses else []:
            gates.mark(module)
        counts = Counter(
            (words, self._verdict(module))
            for module in modules
            for kind, words in LAYERS.items()
            if isinstance(module, kind)
        )
        taken: list[str] = []
        left: list[str] = []
        for (words, (kind, obstacle)), count in counts.items():
            said = f"{count} {words} ({kind}{': ' + obstacle if obstacle else ''})"
            (left if obstacle else taken).append(said)
        line = f"tilewright runs {', '.join(taken) or 'nothing'}."
        return " ".join([line, f"vLLM keeps {', '.join(left) or 'no layer'}.", *_doubts()])

    @torch.inference_mode()
    def rehearse(self) -> None:
        """Once the cache exists."""
        limits, keys = self.config.scheduler_config, self.config.model_config.max_model_len
        for ours in ATTENTION.values():
            ours.rehearse(self.attention, limits.max_num_seqs, limits.max_num_batched_tokens, keys)
        warmup.finish()

    def _verdict(self, layer: nn.Module) -> Verdict:
        if verdict := getattr(layer, "tilewright", None):
            return verdict
        obstacle = self.obstacle or "no kernel for it"
        if not self.obstacle and _has_own_kernels(self.config):
            obstacle = "the model has kernels of its own"
        method = layer.impl if isinstance(layer, tuple(ATTENTION)) else layer.quant_method
        return Verdict(type(getattr(layer, "scheme", method)).__name__, obstacle)
