"""The switch: vLLM's own worker, with the plugin around its loading and its warm-up."""

from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.worker import gpu_worker

from tilewright.vllm import warmup
from tilewright.vllm.plugin import Plugin

logger = init_logger("vllm.tilewright")  # vLLM shows only the loggers under its own


class Worker(gpu_worker.Worker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        self.tilewright = Plugin(vllm_config)
        super().__init__(vllm_config, *args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        warmup.begin()
        with self.tilewright.loading():
            super().load_model(*args, **kwargs)
        models = [self.get_model(), self.get_draft_model()]
        logger.info("%s", self.tilewright.finish([model for model in models if model is not None]))

    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        self.tilewright.rehearse()
        return times
