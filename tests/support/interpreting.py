"""Triton's interpreter, less the time that it spends patching what it has patched already."""

from triton.runtime import interpreter


def patch_once_a_launch():
    """It patches the language at each call of a jitted function. Once for a module is the same."""
    patch, launch, modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        if id(function.__globals__) in modules:
            return None
        modules.add(id(function.__globals__))
        return patch(function)

    def launch_afresh(*args, **options):
        modules.clear()
        try:
            return launch(*args, **options)
        finally:
            modules.clear()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
