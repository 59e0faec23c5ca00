"""Prints the default model's perplexity on a text, under each way of quantizing it.

python tools/perplexity.py text.txt
"""

from pathlib import Path

import torch
import transformers
import typer

import tilewright as tw
from tilewright.cli.generate import DEFAULT_MODEL
from tilewright.cli.options import best_device

MODES = [
    *((weights, None) for weights in (None, "int8", "fp8", "bf8", "int4", "mxfp4")),
    *[("int8", "int8"), ("fp8", "fp8"), ("int4", "int8"), ("int4", "fp8")],
]


@torch.no_grad()
def main(text: Path, windows: int = 4, window: int = 1024) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    ids = tokenizer(" ".join(text.read_text().split()), return_tensors="pt").input_ids
    batches = ids[0, : windows * window].view(windows, 1, window).to(best_device())
    for weights, inputs in MODES:
        model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype="float32")
        tw.patch(model.to(best_device()), weights=weights, activations=inputs)
        loss = torch.stack([model(batch, labels=batch).loss for batch in batches]).mean()
        print(f"weights {weights}, activations {inputs}: {loss.exp():.2f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
