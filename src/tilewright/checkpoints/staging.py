"""Replaces the checkpoint in a folder so that at every moment the old or the new one loads.

Only one file can be replaced at a time. So the new checkpoint is put together in a stage inside the
folder, and while its files take their places, the folder's config points at the weights there.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from tilewright.checkpoints import files
from tilewright.checkpoints.files import ADAPTER, CONFIG, INDEX, STAGE, WEIGHTS
from tilewright.checkpoints.readers import SIDE_FILES

LOCK = ".saving.lock"
# What is left of an earlier checkpoint would be read as part of the new one.
SUPERSEDED = (WEIGHTS, INDEX, "model-*-of-*.safetensors", files.GENERATION, *SIDE_FILES)


class Stage(NamedTuple):
    new: Path  # an empty folder, for the files that are to come
    leaving: set[Path]  # the folder's files that are to go, beside those that are overwritten
    crowded: bool  # whether other safetensors files stay, which vLLM reads unless there is an index


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _duplicate(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:  # The file system has no hard links.
        shutil.copy(source, target)
        _sync(target)
    return target


def _write_json(path: Path, content: object) -> Path:
    path.write_text(json.dumps(content))
    _sync(path)
    return path


def _pointing_config(stage: Path) -> Path:
    """The new config, with the paths of the weights as they are from the folder."""
    new, weights = stage / "new", f"{stage.name}/new/{WEIGHTS}"
    if (new / INDEX).exists():
        index, weights = files.read_json(new / INDEX), f"{stage.name}/{INDEX}"
        places = {name: f"{stage.name}/new/{file}" for name, file in index["weight_map"].items()}
        _write_json(stage / INDEX, index | {"weight_map": places})
    return _write_json(stage / CONFIG, files.read_json(new / CONFIG) | {files.POINTER: weights})


def _swap(folder: Path, stage: Path, leaving: set[Path]) -> None:
    new, old, config = stage / "new", stage / "old", folder / CONFIG
    coming = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
    for name in coming:
        _sync(new / name)
        if (folder / name).is_dir():
            raise ValueError(f"{folder / name} is a folder: want a file, or nothing, in its place")
    others = sorted(coming - {Path(CONFIG)})
    going = sorted({*leaving, *(folder / name for name in others)})
    moves = [(path, old / str(i)) for i, path in enumerate(going) if os.path.lexists(path)]
    moves += [(_duplicate(new / name, stage / "links" / name), folder / name) for name in others]
    pointing, final = _pointing_config(stage), _duplicate(new / CONFIG, stage / "final")
    first, again = (_duplicate(pointing, stage / name) for name in ("first", "again"))
    old.mkdir()
    earlier = _duplicate(config, old / CONFIG) if os.path.lexists(config) else None
    try:
        first.replace(config)
        for source, target in moves:
            target.parent.mkdir(exist_ok=True)
            source.replace(target)
        final.replace(config)
    except BaseException:
        again.replace(config)
        for source, target in moves[::-1]:
            if not os.path.lexists(source):
                target.replace(source)
        earlier.replace(config) if earlier else config.unlink()
        raise


def _clear_stages(folder: Path) -> None:
    """Those of killed saves too, but not one that holds the folder's only checkpoint."""
    in_use = None
    with suppress(FileNotFoundError, ValueError):
        in_use = files.stage_in_use(files.read_json(folder / CONFIG))
    for stage in folder.glob(f"{STAGE}*"):
        orphaned = not (folder / CONFIG).exists() and (stage / "old" / CONFIG).exists()
        if stage.name != in_use and not orphaned:
            shutil.rmtree(stage, ignore_errors=True)


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    """Other saves wait. Folders that are made for this one go again if they stay empty."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / LOCK):
            try:
                _clear_stages(folder)
                yield
            finally:
                _clear_stages(folder)
                with suppress(
                    OSError
                ):  # Whoever waits for this file sees it go, and makes another.
                    (folder / LOCK).unlink()
    finally:
        for path in made:
            with suppress(OSError):
                path.rmdir()


def target_folder(given: str | os.PathLike[str]) -> Path:
    """With no link and no `..` in it, so that it is known before it exists."""
    folder = Path(given).expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"folder is {given}, a file: want a folder, or a new name")
    if (folder / ADAPTER).exists():
        came = f"folder has an {ADAPTER}, and transformers would add that adapter to the model"
        raise ValueError(f"{came}: want another folder than {given}")
    return folder


@contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    """The files move into `folder`, a `target_folder`, if the block ends well."""
    with _held(folder):
        stage = Path(tempfile.mkdtemp(prefix=STAGE, dir=folder))
        stage.chmod(folder.stat().st_mode)
        (stage / "new").mkdir()
        leaving = {path for pattern in SUPERSEDED for path in folder.glob(pattern)}
        yield Stage(stage / "new", leaving, bool({*folder.glob("*.safetensors")} - leaving))
        _swap(folder, stage, leaving)
