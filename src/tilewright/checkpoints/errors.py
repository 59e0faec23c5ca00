from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def naming(subject: str, *others: type[Exception]) -> Iterator[None]:
    """A check deep down knows what is wrong. This adds where, and makes it a `ValueError`."""
    kinds: tuple[type[Exception], ...] = (ValueError, TypeError, *others)
    try:
        yield
    except kinds as error:
        reason = f"{error} is not a known name" if isinstance(error, KeyError) else error
        raise ValueError(f"{subject}: {reason}") from error
