"""`tilewright generate`."""

import math
import time
from typing import Annotated, Any

import torch
import typer

from tilewright.checkpoints.load import checked
from tilewright.checkpoints.texts import tokenizer_of
from tilewright.cli import prompts as text
from tilewright.cli.options import Activations, DType, Revision, Weights
from tilewright.cli.torchrun import group_and_device, on_every_rank
from tilewright.formats.values import keeping_weights
from tilewright.models.generation import Generator, context_of
from tilewright.models.patch import patch
from tilewright.nn.ranks import Ranks
from tilewright.runtime.devices import describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LEAST_TEMPERATURE = 1e-6  # Below it sampling is greedy, and dividing by it could overflow.


def _sampling(temperature: float | None, top_k: int | None, top_p: float | None) -> dict[str, Any]:
    """The arguments of `model.generate`. They override the checkpoint's own."""
    if temperature is not None and not 0 <= temperature < math.inf:
        raise ValueError(f"--temperature is {temperature}: want a finite number, 0 or more")
    if top_k is not None and top_k < 1:
        raise ValueError(f"--top-k is {top_k}: want 1 or more")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"--top-p is {top_p}: want more than 0, and at most 1")
    cold = temperature is not None and temperature < LEAST_TEMPERATURE
    if cold or (temperature, top_k, top_p) == (None, None, None):
        return {"do_sample": False}
    cuts = {"top_k": top_k or 0, "top_p": top_p or 1.0}
    return {"do_sample": True, "temperature": temperature or 1.0, **cuts}


def _opened(
    source: Any, device: torch.device, dtype: torch.dtype | None, group: Any, **options: Any
) -> Any:
    """A scheme that `load` does not read is left to transformers and that scheme's own package."""
    import transformers.quantizers.auto

    from tilewright.checkpoints.files import CONFIG
    from tilewright.checkpoints.readers import READERS
    from tilewright.checkpoints.reading import read_model

    scheme = source.json(CONFIG).get("quantization_config")
    method = str(scheme.get("quant_method")).lower() if isinstance(scheme, dict) else None
    foreign = transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING.keys() - READERS.keys()
    if method not in {"bitsandbytes", *foreign}:
        return read_model(source, device, dtype, options, group and Ranks(group)).model
    if group is not None:
        wanted = f"one of {', '.join(READERS)}, or a single process"
        raise ValueError(f"quant_method is {method!r}, which cannot be sharded: want {wanted}")
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(
        source.location,
        revision=source.revision,
        dtype=dtype or "auto",
        use_safetensors=True,
        trust_remote_code=False,
    )
    return patch(network.to(device), **options)


@on_every_rank
def generate(
    prompts: Annotated[
        list[str],
        typer.Argument(
            metavar="PROMPT...", help="Messages for a chat model, or texts to go on from."
        ),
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
    temperature: Annotated[
        float | None, typer.Option(help="Sample at this temperature. By default it is greedy.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(help="Sample from so many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the likeliest tokens that add up to this.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
    ] = None,
    revision: Revision = None,
) -> None:
    """Answer each prompt with a model on tilewright. A single answer is streamed.

    Under torchrun, the processes share the model, and the first one prints.
    """
    import transformers

    from tilewright.checkpoints.files import Source

    if not all(prompt.strip() for prompt in prompts):
        raise ValueError("the prompt is empty: want some text")
    options = _sampling(temperature, top_k, top_p)
    transformers.logging.set_verbosity_error()
    group, device = group_and_device()
    prints = group is None or group.rank() == 0
    wanted = dtype.torch if dtype else torch.float32 if device.type == "cpu" else None
    patching = {"weights": weights, "activations": activations, "merge": True}
    checked(device, wanted, patching)
    source = Source(model, revision)
    network = _opened(source, device, wanted, group, **patching)
    tokenizer, tokens = tokenizer_of(source), network.get_input_embeddings().weight.shape[0]
    pad = next(iter(text.end_tokens(network.generation_config, tokens)), 0)
    rows = [text.encoded(tokenizer, prompt, tokens) for prompt in prompts]
    ids, mask = text.left_padded(rows, pad, device)
    length = ids.shape[1]
    context = context_of(network.config) or length + max_new_tokens
    if length >= context:
        raise ValueError(f"the prompt has {length} tokens: want fewer than the model's {context}")
    room = min(max_new_tokens, context - length)
    run = Generator(network, len(prompts), length + room)
    options |= {"pad_token_id": pad, "tokenizer": tokenizer}
    if device.type == "cuda":  # Compiling and capturing are no part of the speed.
        if run.obstacle and prints:
            typer.echo(f"Decoding without a CUDA graph, as {run.obstacle}.", err=True)
        run(ids, mask, max_new_tokens=min(3, room), **options)
    if len(prompts) == 1 and prints:
        options["streamer"] = transformers.TextStreamer(tokenizer, True, skip_special_tokens=True)
    torch.seed() if seed is None else torch.manual_seed(seed)
    start = time.perf_counter()
    with keeping_weights():  # on the CPU
        answers = run.answers(ids, mask, max_new_tokens=room, **options)
    seconds = time.perf_counter() - start
    if not prints:
        return
    if room < max_new_tokens and room in map(len, answers):
        typer.echo(f"The answer ends with the model's context, at {context} tokens.", err=True)
    for number, answer in enumerate(answers if len(answers) > 1 else (), 1):
        typer.echo(f"[{number}] {tokenizer.decode(answer, skip_special_tokens=True)}")
    count, where = sum(map(len, answers)), describe(device, network.dtype, weights)
    where += f", over {group.size()} ranks" if group else ""
    typer.echo(f"\n{count} tokens, {count / seconds:.1f} tokens/s, on {where}")
