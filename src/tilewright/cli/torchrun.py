"""A command as one of the processes that `torchrun` starts."""

import gc
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from tilewright.cli.options import best_device


def _is_launched() -> bool:
    """Whether this is one of several processes of `torchrun`, which sets these variables."""
    return "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _own_gpu() -> torch.device:
    here, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if here > gpus:
        raise ValueError(f"--nproc-per-node is {here}: want at most {gpus}, one for each GPU here")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    return device


def on_every_rank(command: Callable[..., None]) -> Callable[..., None]:
    """After an error the group is not closed, which could wait for ranks that are still busy."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        if not _is_launched():
            return command(*args, **kwargs)
        gpu = _own_gpu() if torch.cuda.is_available() else None
        dist.init_process_group("nccl" if gpu else "gloo", device_id=gpu)
        command(*args, **kwargs)
        gc.collect()  # NCCL does not close while a CUDA graph holds its work.
        dist.destroy_process_group()

    return run


def group_and_device() -> tuple[Any, torch.device]:
    """Within such a command. A process on its own has no group."""
    if not _is_launched():
        return None, best_device()
    return dist.group.WORLD, _own_gpu() if torch.cuda.is_available() else best_device()
