"""Calls the launcher that Triton 3.9 has in C for NVIDIA's cards, without the Python around it."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import triton
from triton.backends.nvidia.driver import annotate_arguments, make_kernel_signature

NO_HOOKS_OR_SCRATCH = (None,) * 5


def _leaves(tree: Any, types: Any) -> Iterator[Any]:
    """Those of nested arguments, or of their types, that the kernel is passed."""
    if isinstance(types, tuple):
        for branch, of_branch in zip(tree, types, strict=True):
            yield from _leaves(branch, of_branch)
    elif types != "constexpr":
        yield tree


@cache
def _reading(fresh: tuple[Any, ...], kept: tuple[Any, ...]) -> tuple[Any, Any]:
    """How the launcher is to read arguments of these types, with the `kept` ones flattened."""
    types = (*fresh, *_leaves(kept, kept))
    return annotate_arguments(types), make_kernel_signature(types)


class Direct:
    """A loaded `function`, and the arguments that stay, which follow those of each call.

    They are flattened here, since the launcher would copy each record of them into a list.

    Args:
        size: The warps, the CTAs of a cluster, and the bytes of shared memory.
        dependent: Whether it may start before the kernel ahead of it ends.
    """

    def __init__(
        self,
        function: int,
        types: tuple[Any, ...],
        kept: tuple[Any, ...],
        grid: int,
        size: tuple[int, int, int],
        dependent: bool,
    ) -> None:
        first_kept = len(types) - len(kept)
        of_fresh, of_kept = types[:first_kept], types[first_kept:]
        self.launch, self.grid = triton.runtime.driver.active.utils.launch, grid
        cooperative, reading = False, _reading(of_fresh, of_kept)
        self.how = (function, cooperative, dependent, size, *NO_HOOKS_OR_SCRATCH, *reading)
        self.kept = tuple(_leaves(kept, of_kept))

    def __call__(self, fresh: tuple[Any, ...], stream: int) -> None:
        self.launch(self.grid, 1, 1, stream, *self.how, fresh + self.kept)
