"""Runs a model's layers inside vLLM: `vllm serve MODEL --worker-cls tilewright.vllm.Worker`."""

from tilewright.vllm.worker import Worker

__all__ = ["Worker"]
