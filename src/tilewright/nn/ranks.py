"""The processes that share a layer, and what passes between them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Ranks:
    """A process group. Each sharded module has one as its `ranks`."""

    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            wanted = "a torch.distributed process group that this process is in"
            raise TypeError(f"group is {group!r:.60}: want {wanted}")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self  # A copy of a layer works with the same processes.

    @property
    def can_be_captured(self) -> bool:
        """In a CUDA graph. Other backends go through the host."""
        return "nccl" in dist.get_backend(self.group)

    def share(self, owner: str, size: int, things: str) -> range:
        """This rank's run of so many things."""
        if size % self.count:
            came = f"{owner} has {size} {things}, and group has {self.count} ranks"
            raise ValueError(f"{came}: want a number of ranks that divides {size}")
        each = size // self.count
        return range(self.rank * each, (self.rank + 1) * each)

    def sum(self, t: Tensor) -> Tensor:
        """In place."""
        dist.all_reduce(t, group=self.group)
        return t

    def max(self, t: Tensor) -> Tensor:
        """In place."""
        dist.all_reduce(t, dist.ReduceOp.MAX, group=self.group)
        return t

    def side_by_side(self, t: Tensor) -> Tensor:
        """Every rank's, joined along the last dimension."""
        pieces = [t.new_empty(t.shape) for _ in range(self.count)]
        dist.all_gather(pieces, t.contiguous(), group=self.group)
        return torch.cat(pieces, -1)

    def of_first(self, t: Tensor) -> Tensor:
        """The first rank's, on the CPU. It is pickled, so that any backend can carry it."""
        box = [t.detach().cpu()]
        dist.broadcast_object_list(box, group=self.group, group_src=0)
        return box[0]


def is_shard(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "ranks", None), Ranks)


def is_sharded(model: torch.nn.Module) -> bool:
    """Whether other processes hold some of its weights."""
    return any(map(is_shard, model.modules()))


class Shared(torch.autograd.Function):
    """Marks a tensor that every rank has and puts to its own use, so that its gradient is a sum."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return t.view_as(t)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.ranks.sum(grad.clone(memory_format=torch.contiguous_format)), None


class Summed(torch.autograd.Function):
    """The sum over the ranks. All go on to the same loss, so each has the whole gradient."""

    @staticmethod
    def forward(ctx: Any, t: Tensor, ranks: Ranks) -> Tensor:
        return ranks.sum(t.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
