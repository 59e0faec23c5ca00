"""Compiles every kernel before the server is ready.

vLLM's own warm-up shows which calls the model makes, and with how many tokens at most. Each is then
repeated at sizes up to that. From there on a new size picks among the kernels that have compiled.
"""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright.core.modes import precompiled
from tilewright.formats.quantized import Quantized

EVERY_SIZE_UP_TO = 64
AT_LEAST = 256  # A head gets more rows than vLLM tries, for a prompt's log-probabilities.
Function = TypeVar("Function", bound=Callable[..., Any])

# By what tells calls apart: the most tokens, and a function that makes the call with so many.
_calls: dict[Any, tuple[int, Callable[[int], Any]]] | None = None


def _traits(value: Any) -> Any:
    if isinstance(value, Quantized):
        return value.format, value.block, _traits(value.parts[:3])
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_traits, value)) if isinstance(value, (tuple, list)) else value


def _note(function: Callable[..., Any], by_token: tuple[Any, ...], rest: tuple[Any, ...]) -> None:
    assert _calls is not None
    rows = tuple(None if t is None else (t.shape[1:], t.dtype, t.device) for t in by_token)

    def repeat(tokens: int) -> Any:
        blanks = [x and torch.zeros(tokens, *x[0], dtype=x[1], device=x[2]) for x in rows]
        return function(*blanks, *rest)

    key = (function, rows, _traits(rest))
    if key not in _calls or _calls[key][0] < len(by_token[0]):
        _calls[key] = len(by_token[0]), repeat


def rehearsed(by_token: int) -> Callable[[Function], Function]:
    """For a function whose first `by_token` arguments have a row for each token, or are None."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            if _calls is None:
                with precompiled():
                    return function(*arguments)
            _note(function, arguments[:by_token], arguments[by_token:])
            return function(*arguments)

        return call

    return decorate


def sizes_up_to(most: int) -> Iterator[int]:
    size = 1
    while size < most:
        yield size
        size += 1 if size < EVERY_SIZE_UP_TO else 1 << size.bit_length() - 3  # four to an octave
    yield most


def begin() -> None:
    global _calls
    _calls = {}


@torch.inference_mode()
def finish() -> None:
    global _calls
    calls, _calls = _calls or {}, None
    for most, repeat in calls.values():
        # The largest goes first, so that the others reuse its memory.
        for tokens in sorted(sizes_up_to(max(most, AT_LEAST)), reverse=True):
            repeat(tokens)
