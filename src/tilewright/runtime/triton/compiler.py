"""Compiles a kernel for exactly the facts that its arguments declare.

Triton's own launcher specializes on each integer that happens to be 1 or a multiple of 16, so that
a new size often compiles anew. Here an integer is just a number unless it is marked.
"""

import atexit
import threading
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

import tilewright.runtime.triton.releases  # noqa: F401
from tilewright.planning.targets import Target

TYPE_NAMES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}


@dataclass(frozen=True)
class Pointer:
    """Stands for the address of a tensor, which only the launch knows."""

    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


class TensorMap:
    """Stands for a TMA descriptor of any geometry, of which the kernel uses only the address."""


class Multiple(int):
    """An integer of which the compiler may know that `of` divides it."""

    of: int


def hinted(value: int, divisor: int) -> int:
    if value % divisor:
        return value
    marked = Multiple(value)
    marked.of = divisor
    return marked


def folded(count: int) -> Any:
    """A count of 1 is compiled in, which spares a loop or a division."""
    return tl.constexpr(1) if count == 1 else count


Path = tuple[int, ...]
_compiled: dict[object, Any] = {}
_lock = threading.Lock()


class NotCompiledError(Exception):
    """The kernel was only to be looked up."""


class _Thread(threading.local):
    only_looks = False


thread = _Thread()


@atexit.register
def _leave_loaded() -> None:
    """Triton 3.9 would unload each kernel after its own modules are gone, and print an error."""
    for compiled in _compiled.values():
        compiled.module = None


def _type_of(value: Any, path: Path, constants: dict[Path, Any], facts: dict[Path, Any]) -> Any:
    if isinstance(value, tuple):
        types = [_type_of(item, (*path, i), constants, facts) for i, item in enumerate(value)]
        return type(value)(*types) if hasattr(value, "_fields") else tuple(types)
    if value is None or isinstance(value, tl.constexpr):
        constants[path] = value if value is None else value.value
        return "constexpr"
    if isinstance(value, TensorMap):
        return "tensordesc<u16[64],NVMMASharedLayout(0, 16, rank=1)>"
    if isinstance(value, Pointer):
        if value.aligned:
            facts[path] = (("tt.divisibility", 16),)
        return f"*{TYPE_NAMES[value.dtype]}"
    if isinstance(value, float):
        return "fp32"
    if isinstance(value, Multiple):
        facts[path] = (("tt.divisibility", value.of),)
    return "i32" if value < 2**31 else "i64"


def compile_kernel(
    kernel: Any, arguments: tuple[Any, ...], target: Target, device: int | None, **options: Any
) -> Any:
    """Triton's compiled kernel. It loads itself onto one device, so each `device` gets its own."""
    constants: dict[Path, Any] = {}
    facts: dict[Path, Any] = {}
    types = _type_of(arguments, (), constants, facts)
    key = (
        kernel,
        target.arch,
        device,
        types,
        *(tuple(d.items()) for d in (constants, facts, options)),
    )
    with _lock:
        if key not in _compiled:
            if thread.only_looks:
                raise NotCompiledError
            signature = dict(zip(kernel.arg_names, types, strict=True))
            source = _source_class(kernel)(kernel, signature, constants, facts)
            gpu = GPUTarget(target.backend, target.arch, target.warp_size)
            _compiled[key] = triton.compile(source, gpu, options | {"enable_fp_fusion": True})
        return _compiled[key]


def _source_class(kernel: Any) -> Any:
    if not kernel.is_gluon():
        return ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    return GluonASTSource
