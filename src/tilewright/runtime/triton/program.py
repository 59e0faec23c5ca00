"""Launches a plain Triton kernel, on a GPU or in Triton's interpreter."""

import threading
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

import numpy as np
import triton.language as tl
from torch import Tensor

from tilewright.formats.numbers import for_kernel
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import compile_kernel
from tilewright.runtime.triton.driver import NO_HOOKS, hooked

_interpreter = threading.Lock()  # It keeps the running program's number in a global.


class Program:
    """A kernel with its grid and the arguments that stay, which follow those of each call.

    A kernel whose last parameter is `DEPENDENT` promises to pass it to `await_inputs`. Where the
    card allows, it is then launched before the kernel ahead of it has ended.
    """

    def __init__(
        self,
        kernel: Any,
        stand_ins: tuple[Any, ...],
        kept: tuple[Any, ...],
        grid: int,
        target: Target,
        gpu: int | None,
        **options: int,
    ) -> None:
        if kernel.arg_names[-1] == "DEPENDENT":
            dependent = target.backend == "cuda" and int(target.arch) >= 90
            kept = (*kept, tl.constexpr(dependent))
            if dependent:
                options["launch_pdl"] = True
        self.kernel, self.kept, self.grid = kernel, kept, (grid, 1, 1)
        self.beside_hopper = target.runs_hopper
        self.compiled: Any = None
        if target.backend != "cpu":
            self.compiled = compile_kernel(kernel, (*stand_ins, *kept), target, gpu, **options)

    def __call__(self, fresh: tuple[Any, ...], stream: int) -> None:
        """Of a tensor Triton would ask the driver where it lies, which fails for a graph's own."""
        self.launch(addresses(fresh) if self.compiled else fresh, stream)

    @cached_property
    def _loaded(self) -> Callable[[tuple[Any, ...], int], None]:
        """It relies on Triton's insides only where the Hopper family does too."""
        compiled, kept, grid = self.compiled, self.kept, self.grid
        compiled[grid]  # This loads it onto the current device.
        function, size, facts = compiled.function, compiled.packed_metadata, compiled.metadata
        if self.beside_hopper and not (facts.global_scratch_size or facts.profile_scratch_size):
            from tilewright.runtime.triton.direct import direct

            types = tuple(compiled.src.signature.values())
            return direct(compiled.name, function, types, kept, grid[0], size, facts.launch_pdl)
        run, how = compiled.run, (function, size, *NO_HOOKS)

        def launch(fresh: tuple[Any, ...], stream: int) -> None:
            if hooked():
                compiled[grid](*fresh, *kept, stream=stream)
            else:
                run(*grid, stream, *how, *fresh, *kept)

        return launch

    def launch(self, fresh: tuple[Any, ...], stream: int) -> None:
        """On a GPU, tensors come as their addresses."""
        if self.compiled is None:
            with _interpreter, np.errstate(all="ignore"):
                self.kernel[self.grid](*_for_interpreter(fresh + self.kept))
        else:
            self._loaded(fresh, stream)


def addresses(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    found = list(arguments)
    for place, value in enumerate(found):
        if value is None:
            continue
        if isinstance(value, Tensor):
            found[place] = value.data_ptr()
        elif isinstance(value, tuple):
            found[place] = addresses(value)
    return tuple(found)


def _for_interpreter(value: Any) -> Any:
    """It reads no attributes through a `constexpr`, so records go bare.

    And it takes a pointer's type from the tensor, of which a compiled kernel gets only the address.
    """
    if isinstance(value, tuple):
        items = [_for_interpreter(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Tensor):
        return for_kernel(value)
    return value.value if isinstance(value, tl.constexpr) and is_dataclass(value.value) else value
