"""Small random transformers models, all of the same sizes so that they share their kernels."""

import copy

import tokenizers
import torch
import transformers
from codes import values_of
from conftest import GPU

DEVICE = "cuda" if GPU else "cpu"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"initializer_range": 0.1, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
PROMPTS = ["w5 w9", "w7 w1 w3 w60 w2 w8 w11"]
FAMILIES = {
    "llama": {"rope_parameters": YARN | {"rope_theta": 100.0}},
    "mistral": {"sliding_window": 4},
    "mixtral": EXPERTS,
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    | {"mlp_only_layers": [1]},
    "gpt_oss": EXPERTS | {"sliding_window": 4},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
    "gpt2": {"num_key_value_heads": 4},
}


def tiny(family, device="cpu", dtype=torch.float32, **changes):
    """No norm's weight is 1 and no bias is 0, so that neither can be dropped unseen."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().to(device, dtype)


def in_float64(stock, patched=None):
    """With the values of `patched`, whatever their format."""
    model = copy.deepcopy(stock).double()
    model.load_state_dict({k: values_of(t) for k, t in (patched or stock).state_dict().items()})
    if hasattr(model.config, "num_experts_per_tok"):
        model.set_experts_implementation("eager")
    return model


def prompts(device="cpu", lengths=(3, 7)):
    """The ids and their mask, padded on the left."""
    longest, generator = max(lengths), torch.Generator().manual_seed(1)
    mask = torch.arange(longest, 0, -1) <= torch.tensor(lengths)[:, None]
    ids = torch.randint(1, 64, mask.shape, generator=generator) * mask
    return ids.to(device), mask.to(device, torch.int64)


def assert_near(got, expected, bound=1e-5):
    assert got.shape == expected.shape and (got - expected).norm() < bound * expected.norm()


def saved(model, folder):
    """With a tokenizer that has no padding token."""
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(64)} | {"abcdef": 64}, "w0")
    (
        tokenizer := tokenizers.Tokenizer(words)
    ).pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return "--model", folder, "--max-new-tokens", 6
