"""Fine-tunes a small mixture of experts with transformers' Trainer, both stock and patched.

pip install peft
python examples/finetune_moe.py                  # every weight
python examples/finetune_moe.py --weights int4   # adapters on quantized experts
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import tilewright as tw

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LENGTH = 32  # tokens in each sample


def small_model() -> Any:
    """A Qwen3-MoE with random weights, whose tokens are bytes."""
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        moe_intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def with_adapters(model: Any) -> Any:
    torch.manual_seed(1)
    config = peft.LoraConfig(r=8, lora_alpha=32, target_modules=[], target_parameters=EXPERTS)
    return peft.get_peft_model(model, config)


def losses(model: Any, tokens: list[int], steps: int, rate: float) -> list[float]:
    runs = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH, LENGTH)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=rate,
            per_device_train_batch_size=4,
            bf16=torch.cuda.is_available(),
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        samples = [{"input_ids": run, "labels": run} for run in runs]
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="a name or a folder; by default a small random model")
    parser.add_argument("--text", type=Path, default=Path(__file__), help="a file to learn")
    parser.add_argument("--weights", help="a format such as int4; then only adapters train")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()

    torch.manual_seed(0)
    text = args.text.read_text(encoding="utf-8")
    if args.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
        tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(text)
    else:
        model, tokens = small_model(), list(text.encode())
    patched = tw.patch(model, weights=args.weights)
    models = [tw.unpatch(copy.deepcopy(patched)), patched]  # Both start from the rounded weights.
    if args.weights:
        models = [with_adapters(one) for one in models]

    both = [losses(one, tokens, args.steps, args.learning_rate) for one in models]
    for step, (stock, ours) in enumerate(zip(*both, strict=True), 1):
        print(f"step {step}: stock loss {stock:.4f}, patched loss {ours:.4f}")


if __name__ == "__main__":
    main()
