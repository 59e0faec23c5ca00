"""The files that go with a model's weights: what prepares its inputs, and its terms of use."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from tilewright.checkpoints.files import Source, read_json
from tilewright.checkpoints.staging import Stage

# transformers reads these wherever it finds them, so another model's must not stay.
INPUTS = (
    *("tokenizer.json", "tokenizer.model*", "tokenizer_config.json", "special_tokens_map.json"),
    "added_tokens.json",
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*processor_config.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
MORE_INPUTS = (
    *("tokenizer*.json", "*.model", "*.tiktoken", "vocab.*", "chat_template*", "*_tokenizer/*"),
    *("audio_tokenizer_config.json", "tokenization_*.py", "*processing_*.py"),
    *("configuration_*.py", "modeling_*.py"),
)
TERMS = ("LICEN[CS]E*", "licen[cs]e*", "NOTICE*", "Notice*", "USE_POLICY*", "COPYING*")
RECORD = ".copied.json"  # the digests of the terms that were copied, which tell them from a user's


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _vocabularies(source: Source) -> list[str]:
    """Each kind of tokenizer has its own names for them."""
    name = source.json("tokenizer_config.json").get("tokenizer_class")
    try:
        kind: Any = name and tokenizer_class_from_name(name)
        return [*kind.vocab_files_names.values()]
    except (AttributeError, ImportError):  # It is the checkpoint's own class, or needs a package.
        return []


def _copy_terms(source: Source, folder: Path, stage: Stage) -> None:
    earlier = read_json(folder / RECORD) if (folder / RECORD).is_file() else {}
    there = {path for pattern in TERMS for path in folder.glob(pattern) if path.is_file()}
    ours = {path for path in there if earlier.get(path.name) == _digest(path)}
    stage.leaving.update(ours, folder.glob(RECORD))
    copied = {}
    for path in source.matching(*TERMS):
        target, digest = folder / path.name, _digest(path)
        while target.is_dir() or (target in there - ours and _digest(target) != digest):
            target = target.with_name(f"{target.name}.source")
        if target not in there - ours:
            shutil.copyfile(path, stage.new / target.name)
            copied[target.name] = digest
    if copied:
        (stage.new / RECORD).write_text(json.dumps(copied))


def copy_companions(source: Source, folder: Path, stage: Stage) -> None:
    """Into the stage of `folder`, in place of those of the model that was there."""
    stage.leaving.update(path for one in INPUTS for path in folder.glob(one) if path.is_file())
    for path in source.matching(*INPUTS, *MORE_INPUTS, *_vocabularies(source)):
        target = stage.new / path.relative_to(source.folder)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target)
    _copy_terms(source, folder, stage)
