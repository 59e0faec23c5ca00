"""From texts to the tokens of a checkpoint's model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints.errors import naming
from tilewright.models.generation import context_of

LONGEST_WINDOW = 2048  # tokens that are run as one sequence


def tokenizer_of(source: Any) -> Any:
    from transformers import AutoTokenizer

    with naming(
        f"the tokenizer of {source.name} cannot be read", Exception
    ):  # as its parser raises
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source.location, revision=source.revision, trust_remote_code=False
        )
    # Without its files, transformers makes one that knows only the special tokens.
    files = ("tokenizer.json", "tokenizer_config.json", *tokenizer.vocab_files_names.values())
    if not any(map(source.path, files)) or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError(f"{source.name} has no tokenizer: want its files beside the weights")
    return tokenizer


def windows(text: str, tokenizer: Any, config: Any) -> list[Tensor]:
    """Its token ids, each `[1, S]`."""
    ids = torch.tensor([tokenizer(text, verbose=False)["input_ids"]], dtype=torch.int64)
    return list(ids.split(min(context_of(config) or LONGEST_WINDOW, LONGEST_WINDOW), 1))


def tokenized(items: Sequence[Any], source: Any, config: Any) -> list[Any]:
    """Those that are texts become their windows."""
    tokenizer = tokenizer_of(source) if any(isinstance(one, str) for one in items) else None
    each = (windows(one, tokenizer, config) if isinstance(one, str) else [one] for one in items)
    return [batch for batches in each for batch in batches]
