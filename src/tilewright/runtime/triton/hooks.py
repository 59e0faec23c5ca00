"""Triton's launch hooks, by which its profiler hears of kernels."""

from triton import knobs

NO_HOOKS = (None,) * 3  # what they are told, and those before and after a launch


def hooked() -> bool:
    """Whether a profiler listens. A hook is a chain of `calls`, or else a function or None."""
    before, after = knobs.runtime.launch_enter_hook, knobs.runtime.launch_exit_hook
    return bool(getattr(before, "calls", before) or getattr(after, "calls", after))
