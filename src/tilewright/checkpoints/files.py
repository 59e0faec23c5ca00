"""The files of a checkpoint, in a folder or on the hub. transformers finds and fetches them."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode, snapshot_download
from transformers.modeling_utils import _get_resolved_checkpoint_files
from transformers.utils import cached_file

from tilewright.checkpoints.errors import naming

CONFIG, GENERATION, ADAPTER = "config.json", "generation_config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
POINTER = "transformers_weights"  # the field of a config that names its weights, or their index
STAGE = ".saving-"  # how the name of a folder starts in which a save puts a checkpoint together
INDEXED = "the name of a file beside it for each tensor"


def read_json(path: Path) -> dict[str, Any]:
    with naming(f"{path} is damaged"):
        if not isinstance(content := json.loads(path.read_bytes()), dict):
            raise ValueError(f"it holds {content!r:.40}: want a JSON object")
    return content


def stage_in_use(config: dict[str, Any]) -> str | None:
    """For the last steps of a save, the config points at the new checkpoint in its stage."""
    first = str(config.get(POINTER)).partition("/")[0]
    return first if first.startswith(STAGE) else None


class Source:
    """From the hub, each file comes when it is asked for, and all from one commit."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = self.location = os.path.expanduser(name)
        self.is_remote, self.revision = not os.path.isdir(self.name), revision
        if os.path.isfile(self.name):
            raise ValueError(f"name_or_folder is the file {self.name}: want a checkpoint's folder")
        if revision is not None and not self.is_remote:
            came = f"revision is {revision!r}, and {self.name} is a folder"
            raise ValueError(f"{came}: want a name on the hub, or no revision")
        try:
            config = cached_file(self.name, CONFIG, revision=revision)
        except (OSError, ValueError) as error:
            came = f"{self.name} is no folder, and did not come from the hub"
            raise FileNotFoundError(f"{came}: {error}") from error
        if config is None:
            raise FileNotFoundError(f"{self.name} has no {CONFIG}: want a transformers checkpoint")
        self.folder = self.home = Path(config).parent
        self.revision = self.folder.name if self.is_remote else None
        self._stamp = self._config_stamp()
        if not self.is_remote and (stage := stage_in_use(self.json(CONFIG))):
            self.folder = self.home / stage / "new"
            self.location = str(self.folder)

    def _config_stamp(self) -> tuple[int, int]:
        status = (self.home / CONFIG).stat()
        return status.st_ino, status.st_mtime_ns

    def check_unchanged(self) -> None:
        """A save replaces the config before any other file."""
        if self._config_stamp() != self._stamp:
            raise OSError(f"{self.name} was saved over while it was being opened: try again")

    def path(self, file: str) -> Path | None:
        options = {"revision": self.revision, "_raise_exceptions_for_missing_entries": False}
        found = cached_file(self.location, file, **options)
        return None if found is None else Path(found)

    def json(self, file: str) -> dict[str, Any]:
        """It is empty if there is no such file."""
        return {} if (path := self.path(file)) is None else read_json(path)

    def matching(self, *patterns: str) -> list[Path]:
        """Offline, those that are in the cache."""
        if self.is_remote and not is_offline_mode():
            nested = [pattern for pattern in patterns if "/" in pattern]
            options: dict[str, Any] = {"repo_id": self.name, "revision": self.revision}
            snapshot_download(**options, allow_patterns=[*patterns], ignore_patterns="*/*")
            if nested:
                snapshot_download(**options, allow_patterns=nested)
        return sorted({path for p in patterns for path in self.folder.glob(p) if path.is_file()})

    def weight_files(self) -> tuple[dict[str, Path], dict[str, str]]:
        """By the names that an index gives them. Then comes that index, if there is one."""
        explicit = self.json(CONFIG).get(POINTER)
        if explicit is None and not self.path(WEIGHTS) and not self.path(INDEX):
            return self._freely_named(), {}
        try:
            found, about = _get_resolved_checkpoint_files(
                *(self.location, None, None),
                use_safetensors=True,
                user_agent=None,
                is_remote_code=False,
                transformers_explicit_filename=explicit,
                download_kwargs={"revision": self.revision},
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            came = f"the weight_map or metadata of {explicit or INDEX} is damaged ({error!r})"
            raise ValueError(f"{came}: want {INDEXED}") from error
        paths = {Path(os.path.relpath(p, self.folder)).as_posix(): Path(p) for p in found or ()}
        for name, path in paths.items():
            if name.startswith("../"):
                raise ValueError(f"weight_map in {INDEX} has {name}: want {INDEXED}")
            if not path.is_file():
                lister = INDEX if about else CONFIG
                raise FileNotFoundError(f"{self.name} has no {name}, which {lister} lists")
        index = about["weight_map"] if about else {}
        return paths, {tensor: Path(file).as_posix() for tensor, file in index.items()}

    def _freely_named(self) -> dict[str, Path]:
        """As AutoGPTQ's single file is."""
        paths = {path.name: path for path in self.matching("*.safetensors")}
        if len(paths) != 1:
            came = f"{self.name} has {', '.join(paths) or 'no safetensors file'}"
            wanted = f"{WEIGHTS} or {INDEX}, since pickled weights are never read"
            raise FileNotFoundError(f"{came}: want {wanted}")
        return paths
