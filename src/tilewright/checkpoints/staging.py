"""Replaces the checkpoint in a folder only once the new one is whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.checkpoints.files import CONFIG, GENERATION, INDEX, WEIGHTS
from tilewright.checkpoints.readers import SIDE_FILES

# What is left of an earlier checkpoint would be read as part of the new one.
SUPERSEDED = (WEIGHTS, INDEX, "model-*-of-*.safetensors", GENERATION, *SIDE_FILES)


def _swap(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and comes last, so a mix of the two can never be loaded."""
    coming = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    stale = {path.name for pattern in SUPERSEDED for path in folder.glob(pattern)}
    leaving = [name for name in (*coming[::-1], *stale - {*coming}) if (folder / name).exists()]
    moves = [(folder / name, old / name) for name in leaving]
    moves += [(new / name, folder / name) for name in coming]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        for source, target in moves[::-1]:
            if not os.path.lexists(source):
                target.replace(source)
        raise


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder, whose files move into `folder` if the block ends well."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder is {folder}, a file: want a folder, or a new name")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    stage = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = stage / "new", stage / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        for path in filter(Path.is_file, new.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        _swap(folder, new, old)
        shutil.rmtree(old)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        with suppress(FileNotFoundError):
            old.rmdir()  # It raises rather than delete files that could not be put back.
        stage.rmdir()
        if created and not os.listdir(folder):
            folder.rmdir()
