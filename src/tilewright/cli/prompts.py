"""From the texts that `tilewright generate` is given to a model's tokens."""

from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints.errors import naming


def end_tokens(generation_config: Any, count: int) -> list[int]:
    """Those among the model's `count` tokens."""
    found = {}
    for name in ("bos_token_id", "eos_token_id"):
        given = getattr(generation_config, name)
        found[name] = [] if given is None else given if isinstance(given, list) else [given]
        if any(type(token) is not int for token in found[name]):
            raise ValueError(f"{name} in the generation config is {given!r}: want tokens' numbers")
    return [token for token in found["eos_token_id"] if 0 <= token < count]


def encoded(tokenizer: Any, prompt: str, count: int) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        with naming("the chat template failed", Exception):  # It is a program, and may raise any.
            made = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        made = tokenizer(prompt)
    if not (ids := made["input_ids"]):
        raise ValueError(f"the tokenizer makes no tokens of {prompt!r:.40}: want at least one")
    if (last := max(ids)) >= count:
        came = f"the prompt has token {last}, {tokenizer.convert_ids_to_tokens(last)!r}"
        raise ValueError(f"{came}: want a tokenizer that suits the model's {count} embeddings")
    return ids


def left_padded(rows: list[list[int]], pad: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and their mask. Many tokenizers have no padding token of their own."""
    longest = max(map(len, rows))
    ids = [[pad] * (longest - len(row)) + row for row in rows]
    mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(ids, device=device), torch.tensor(mask, device=device)
