"""`tilewright generate`."""

import time
from typing import Annotated, Any

import torch
import typer

from tilewright.cli.options import Activations, DType, Weights, best_device
from tilewright.models.patch import patch
from tilewright.runtime.devices import describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(
    prompt: Annotated[
        str, typer.Argument(help="A message for a chat model, or text to go on from.")
    ],
    model: Annotated[
        str, typer.Option(metavar="NAME_OR_FOLDER", help="A name on Hugging Face, or a folder.")
    ] = DEFAULT_MODEL,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    dtype: Annotated[
        DType | None, typer.Option(help="By default the checkpoint's on a GPU, float32 on the CPU.")
    ] = None,
    weights: Weights = None,
    activations: Activations = None,
) -> None:
    """Stream a model's answer, with its linear and expert layers on tilewright."""
    import transformers

    if not prompt.strip():
        raise ValueError("the prompt is empty: want some text")
    transformers.logging.set_verbosity_error()
    device = best_device()
    wanted = dtype.torch if dtype else torch.float32 if device.type == "cpu" else "auto"
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=wanted, use_safetensors=True, trust_remote_code=False
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length = inputs["input_ids"].shape[1]
    context = getattr(network.config, "max_position_embeddings", length + max_new_tokens)
    if length >= context:
        raise ValueError(f"the prompt has {length} tokens: want fewer than the model's {context}")
    patch(network.to(device), weights=weights, activations=activations)
    inputs = {name: inputs[name].to(device) for name in ("input_ids", "attention_mask")}
    room = min(max_new_tokens, context - length)
    if device.type == "cuda":  # Kernels compile on first use, which is no part of the speed.
        network.generate(**inputs, max_new_tokens=min(2, room), do_sample=False)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    ids = network.generate(**inputs, max_new_tokens=room, do_sample=False, streamer=streamer)
    count = ids.shape[1] - length
    rate = count / (time.perf_counter() - start)
    where = describe(device, network.dtype, weights)
    typer.echo(f"\n{count} tokens, {rate:.1f} tokens/s, on {where}")
