"""Importing PyTorch takes seconds. If that is for the command, Ctrl-C ends it with no traceback."""

import signal
import sys
from pathlib import Path

_before = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]  # up to the program's name
_is_command = Path(_before[-1] if _before else "").name.removesuffix(".exe") == "tilewright"
_is_held = _is_command and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _is_held:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def finish() -> None:
    """From here on it raises `KeyboardInterrupt` again, so that a command can clean up."""
    if _is_held:
        signal.signal(signal.SIGINT, signal.default_int_handler)
