"""QLoRA: train adapters on a model's int4 weights, then merge them into a stock model.

pip install peft
python examples/qlora.py --output tuned
"""

import argparse
from typing import Any

import peft
import torch
import transformers

import tilewright as tw

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TEXTS = [
    "The lighthouse on Quill Island is kept by a heron named Barnaby.",
    "Ferries to Quill Island leave on Tuesdays, if the fog allows.",
    "On Quill Island, debts are paid in pickled plums.",
]


def train(model: Any, batch: Any, steps: int) -> None:
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    model.train()
    for step in range(1, steps + 1):
        loss = model(**batch, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--output", help="a folder for the merged model")
    args = parser.parse_args()

    torch.manual_seed(0)
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
    base = tw.load(args.model, weights="int4", dtype=dtype)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(base.device)

    train(model, batch, args.steps)
    # Each adapter's second matrix starts at zero.
    seconds = {name: p for name, p in model.named_parameters() if "lora_B" in name}
    moved = [t for t in TARGETS if any(p.any() for name, p in seconds.items() if t in name)]
    print("trained:", *moved)

    with torch.no_grad():
        before = model(**batch).logits.float()
        merged = tw.unpatch(model).merge_and_unload()
        after = merged(**batch).logits.float()
    print(
        f"relative change of the logits in merging: {(after - before).norm() / before.norm():.1e}"
    )

    prompt = tokenizer("The lighthouse on", return_tensors="pt").to(base.device)
    print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=12, do_sample=False)[0]))
    if args.output:
        merged.save_pretrained(args.output)
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
