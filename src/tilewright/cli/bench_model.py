"""`tilewright bench model`."""

import gc
import json
import statistics
import time
from collections.abc import Iterator
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from tilewright.cli.options import Activations, DType, Weights, best_device
from tilewright.models.decoder import Decoder
from tilewright.models.patch import patch
from tilewright.runtime.devices import describe

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
MIXTURE = ("num_experts", "num_experts_per_tok", "moe_intermediate_size")
MODELS: dict[str, tuple[str, tuple[int, ...]]] = {
    "llama-3-8b": ("llama", (128256, 4096, 14336, 32, 32, 8, 128)),
    "qwen3-30b-a3b": ("qwen3_moe", (151936, 2048, 6144, 48, 32, 4, 128, 128, 8, 768)),
    "tiny": ("llama", (512, 256, 512, 2, 4, 2, 64)),
    "tiny-moe": ("qwen3_moe", (512, 256, 512, 2, 4, 2, 64, 8, 2, 128)),
}
OURS = "tilewright"
WORDS = ("tuned", "eager", "grouped", "whole")
WARM_STEPS, ROUNDS = 4, 4


def build(name: str, layers: int | None, dtype: torch.dtype, device: torch.device) -> Any:
    """With transformers' own random weights, made on the device."""
    import transformers

    family, numbers = MODELS[name]
    sizes: dict[str, Any] = dict(zip((*SIZES, *HEADS, *MIXTURE), numbers, strict=False))
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    if "num_experts" in sizes:
        sizes["norm_topk_prob"] = True
    config = transformers.AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure(decoder: Any, ids: Tensor, tokens: int) -> tuple[float, Tensor]:
    """Milliseconds for a greedy step, and the logits after some steps on given tokens."""
    decoder.start(ids[:, :-WARM_STEPS])
    for column in ids[:, -WARM_STEPS:].T:
        logits = decoder.step(column)
    kept, times = logits.to(torch.float32, copy=True), []
    for _ in range(ROUNDS):
        start = _now(ids.device)
        for _ in range(tokens // ROUNDS):
            logits = decoder.step(logits.argmax(-1))
        times.append(1e3 * (_now(ids.device) - start) / (tokens // ROUNDS))
    return statistics.median(times), kept


def _decoders(
    model: Any, contenders: list[str], formats: dict[str, Any], batch: int, capacity: int
) -> Iterator[tuple[str, Any]]:
    """They share one model, so the stock ones go before it is patched, and quantizing is last."""
    from tilewright.cli.stock_decoder import StockDecoder

    for name in contenders:
        if name != OURS:
            yield name, StockDecoder(model, batch, capacity, set(name.split("-")))
            torch.compiler.reset()
    model.set_attn_implementation("sdpa")
    if OURS in contenders:
        yield OURS, Decoder(patch(model, merge=True), batch, capacity)
    if any(formats.values()):
        name = "-".join([OURS, *filter(None, formats.values())])
        yield name, Decoder(patch(model, **formats, merge=True), batch, capacity)


def _check(name: str, contenders: list[str], formats: dict[str, Any]) -> None:
    if name not in MODELS:
        raise ValueError(f"the model must be one of {', '.join(MODELS)}, got {name!r}")
    for contender in contenders:
        first, *words = contender.split("-")
        if contender != OURS and (first != "stock" or not set(words) <= set(WORDS)):
            wanted = f"{OURS}, or stock with any of {', '.join(f'-{word}' for word in WORDS)}"
            raise ValueError(f"--contender must be {wanted}, got {contender!r}")
    patch(torch.nn.Identity(), **formats)  # It refuses a format before minutes are spent.


def _line(row: dict[str, Any]) -> str:
    speed = f"{row['ms']:8.3f} ms a step {row['tokens_per_s']:8.1f} tokens/s"
    ratio = f"{row['speedup']:5.2f}x" if "speedup" in row else " " * 6
    return f"{row['contender']:26}{speed}  {ratio}  logits off by {row['error']:.1e}"


def bench(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help=f"{', '.join(MODELS)}. On a GPU, the first."),
    ] = None,
    contenders: Annotated[
        list[str] | None,
        typer.Option(
            "--contender",
            help="tilewright, or stock with any of -tuned, -eager, -grouped and -whole. Repeat it "
            "for several. By default stock, stock-tuned, stock-tuned-eager and tilewright.",
        ),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="In place of the model's own.")] = None,
    batch: Annotated[int, typer.Option(min=1)] = 1,
    prompt_tokens: Annotated[int, typer.Option(min=1)] = 128,
    new_tokens: Annotated[int, typer.Option(min=ROUNDS)] = 124,
    dtype: DType = DType.bfloat16,
    weights: Weights = None,
    activations: Activations = None,
    as_json: Annotated[bool, typer.Option("--jsonl", help="Print each result as JSON.")] = False,
) -> None:
    """Time decoding with random weights, beside compiled transformers. --weights adds a run."""
    device, formats = best_device(), {"weights": weights, "activations": activations}
    name = name or ("llama-3-8b" if device.type == "cuda" else "tiny")
    contenders = contenders or ["stock", "stock-tuned", "stock-tuned-eager", OURS]
    _check(name, contenders, formats)
    model = build(name, layers, dtype.torch, device)
    ids = torch.randint(model.config.vocab_size, (batch, prompt_tokens + WARM_STEPS), device=device)
    about = {"model": name, "layers": model.config.num_hidden_layers, "batch": batch}
    about["device"] = describe(device, dtype.torch)
    if not as_json:
        typer.echo("{model}, {layers} layers, batch {batch}, on {device}".format(**about))
    stock: list[float] = []
    first = None
    for contender, decoder in _decoders(
        model, contenders, formats, batch, ids.shape[1] + new_tokens
    ):
        try:
            ms, logits = measure(decoder, ids, new_tokens)
        except RuntimeError as error:  # Not every stock set-up compiles on every card.
            if contender.startswith(OURS):
                raise
            typer.echo(f"{contender} cannot run: {error!s:.600}", err=True)
            continue
        del decoder  # It holds the weights that quantizing is about to replace.
        gc.collect()
        first = logits if first is None else first
        row = {
            "contender": contender,
            "ms": round(ms, 4),
            "tokens_per_s": round(1e3 * batch / ms, 1),
        }
        row["error"] = float((logits - first).norm() / first.norm())
        if not contender.startswith(OURS):
            stock.append(ms)
        elif stock:
            row["speedup"] = round(min(stock) / ms, 3)
        typer.echo(json.dumps(about | row) if as_json else _line(row))
