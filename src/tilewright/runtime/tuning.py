"""The tuning file: for each kind of GPU, the plans that `tilewright tune` found fastest.

A plan in it only selects among those that the planner offers, so no file can make a call wrong.
"""

import json
import os
import warnings
from functools import cache
from pathlib import Path

from filelock import FileLock

from tilewright.planning.targets import Target

VARIABLE = "TILEWRIGHT_TUNING"
FORMAT, VERSION = "tilewright-tuning", 1
Picks = dict[str, str]  # an `Option.identity` for each product's key


def location() -> Path | None:
    """None if the variable is empty, which turns tuning off."""
    folder = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    name = os.environ.get(VARIABLE, f"{folder}/tilewright/tuning.json")
    return Path(os.path.expanduser(name)) if name else None


def _gpu(target: Target) -> str:
    return f"{target.name}, {target.sms} SMs"


def read(path: Path) -> dict[str, Picks]:
    """By GPU."""
    try:
        saved = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"the tuning file {path} cannot be read: {error}") from error
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError(f"{path} is not a tuning file: want a format of {FORMAT!r}")
    if saved.get("version") != VERSION:
        came = f"the tuning file {path} has version {saved.get('version')!r}"
        raise ValueError(f"{came}: this release reads version {VERSION}")
    gpus = saved.get("gpus")
    if not isinstance(gpus, dict) or not all(map(_are_picks, gpus.values())):
        raise ValueError(f"the tuning file {path} is damaged: want a plan's name for each product")
    return gpus


def _are_picks(picks: object) -> bool:
    return isinstance(picks, dict) and all(isinstance(pick, str) for pick in picks.values())


@cache
def picks_for(target: Target) -> Picks:
    """The file is read once in a process."""
    path = location()
    try:
        gpus = read(path) if path else {}
    except ValueError as error:
        warnings.warn(f"{error}. It is ignored.", stacklevel=2)
        return {}
    if gpus and _gpu(target) not in gpus:
        came = f"the tuning file {path} is for {'; '.join(gpus)}"
        warnings.warn(f"{came}, and this is {_gpu(target)}. It is ignored.", stacklevel=2)
    return gpus.get(_gpu(target), {})


def save(path: Path, target: Target, picks: Picks) -> None:
    """Adds to what is there. Other processes may do the same, or read it, meanwhile."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        gpus, draft = read(path), Path(f"{path}.new")
        gpus.setdefault(_gpu(target), {}).update(picks)
        saved = {"format": FORMAT, "version": VERSION, "gpus": gpus}
        draft.write_text(json.dumps(saved, indent=1) + "\n")
        draft.replace(path)
    picks_for.cache_clear()
