"""Prints a model's perplexity on a text, under some ways of quantizing it.

python tools/perplexity.py text.txt plain int4 int8:int8 --calibration other.txt
"""

from pathlib import Path
from typing import Any

import torch
import transformers
import typer

import tilewright as tw
from tilewright.cli.generate import DEFAULT_MODEL


def windows(model: str, text: Path, tokens: int, window: int) -> list[torch.Tensor]:
    """Of the text's first tokens, with each run of white space as one space."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    ids = tokenizer(" ".join(text.read_text().split()), return_tensors="pt", verbose=False)
    return list(ids.input_ids[:, :tokens].split(window, 1))


@torch.no_grad()
def main(
    text: Path,
    modes: list[str],
    model: str = DEFAULT_MODEL,
    group: int | None = None,
    tokens: int = 4096,
    calibration: Path | None = None,
    calibration_tokens: int = 8192,
) -> None:
    """A mode is "plain" for the model as it comes, or WEIGHTS, or WEIGHTS:ACTIVATIONS."""
    for mode in modes:
        weights, _, inputs = mode.partition(":")
        options: dict[str, Any] = {"weights": weights, "activations": inputs or None}
        options["block"] = group and (1, group)
        if calibration:
            options["calibration"] = windows(model, calibration, calibration_tokens, 512)
        network = tw.load(model, dtype=torch.float32, **{} if mode == "plain" else options)
        if not any(getattr(layer, "input_dtype", None) for layer in network.modules()):
            tw.unpatch(network)  # The values are the same, and a CPU then decodes them only once.
        batches = [batch.to(network.device) for batch in windows(model, text, tokens, 1024)]
        loss = torch.stack([network(batch, labels=batch).loss for batch in batches]).mean()
        print(f"{model}, {mode}: {loss.exp():.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
