"""Calls the launcher that Triton has in C for NVIDIA's cards, without the Python around it."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from triton import knobs
from triton.backends.nvidia.driver import annotate_arguments, make_kernel_signature
from triton.compiler.compiler import LazyDict

from tilewright.runtime.triton.driver import NO_HOOKS, hooked, load, utils
from tilewright.runtime.triton.tensor_maps import MAP_TYPES

Direct = Callable[[tuple[Any, ...], int], None]  # It takes a call's arguments and a stream.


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


def direct(
    name: str,
    function: int,
    types: tuple[Any, ...],
    kept: tuple[Any, ...],
    grid: int,
    size: tuple[int, int, int],
    dependent: bool,
) -> Direct:
    """Launches a loaded `function` with each call's arguments, and then those that are `kept`.

    Those are flattened here, since the launcher would copy each record of them into a list.

    Args:
        size: The warps, the CTAs of a cluster, and the bytes of shared memory.
        dependent: Whether it may start before the kernel ahead of it ends.
    """
    first_kept, run = len(types) - len(kept), utils().launch
    annotations, signature = _reading(types[:first_kept], types[first_kept:])
    flat, cooperative = tuple(_leaves(kept, types[first_kept:])), False

    def launch(fresh: tuple[Any, ...], stream: int) -> None:
        hooks: tuple[Any, ...] = NO_HOOKS
        if hooked():
            told = LazyDict({"name": name, "function": function, "stream": stream})
            hooks = (told, knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook)
        run(
            grid, 1, 1, stream, function, cooperative, dependent, size,
            *hooks, None, None,
            annotations, signature, fresh + flat,
        )  # fmt: skip

    return launch


def direct_with_maps(
    compiled: Any,
    kept: tuple[Any, ...],
    grid: int,
    size: tuple[int, int, int],
    most_smem_bytes: int,
    gpu: int | None,
) -> Direct:
    """Loads a Hopper kernel, whose first argument is its TMA descriptors."""
    maps, *rest = compiled.src.signature.values()
    function, types = load(compiled, most_smem_bytes, gpu), ((MAP_TYPES,) * len(maps), *rest)
    return direct(compiled.name, function, types, kept, grid, size, dependent=True)
