"""A tiny random model of any family in transformers, made by shrinking its default config."""

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_PARAMETERS = 2 * 10**7
SIZES = {
    name: size
    for size, names in {
        1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups depth",
        2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
        "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
        "encoder_attention_heads attention_heads num_experts_per_tok moe_topk moe_k top_k_experts "
        "num_experts_per_token linear_num_key_heads linear_num_value_heads index_n_heads",
        4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
        "mamba_n_heads mamba_num_heads",
        16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
        "mamba_chunk_size chunk_size",
        32: "head_dim v_head_dim q_lora_rank kv_lora_rank qk_head_dim kv_channels mamba_d_head "
        "mamba_head_dim linear_key_head_dim linear_value_head_dim index_head_dim global_head_dim "
        "hidden_size_per_layer_input",
        64: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim "
        "out_hidden_size lru_width hidden_size_global",
        128: "vocab_size vocab_size_per_layer_input intermediate_size moe_intermediate_size "
        "shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size d_ff dff "
        "ffn_hidden_size expert_ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner d_inner "
        "unpadded_vocab_size ffn_dim "
        "moe_shared_expert_intermediate_size dense_intermediate_size mamba_d_ssm",
    }.items()
    for name in names.split()
}
# Those that a default config may leave None, although its model needs them.
UNSET = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts")
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
# No tiny causal model can be made of these alone.
UNMADE = {
    "dots3_note": "its parts' sizes depend on each other; its text model is swept",
    "gemma3n": "it needs timm; its text model is swept",
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), "it drafts for another"),
    **dict.fromkeys(("musicgen", "musicgen_melody"), "it is a part of a model of sound"),
}
# What a family needs besides, for its sizes to fit together.
CHANGES = {
    "bailing_hybrid": {"num_expert_group": 1, "linear_head_dim": 32, "linear_num_heads": 2},
    "blt": {"encoder_hash_byte_group_vocab": 64, "use_cache": False},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [6, 6, 4],
            }
        }
    },
    "dots3_note_text": {"per_layer_config": {1: {}}, "head_dim": 32},
    "kolibri1_1": {"index_num_heads": 1},
    "qwen4_exp_text": INDEXER,
    "qwen4_exp": {"text_config": INDEXER},
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.5, 0.0]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "hybrid_layer_ids": [1]},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config):
    """The arguments that make a config of the same class small."""
    fields, changes = config.to_dict(), {}
    for name, value in fields.items():
        if name in config.sub_configs and value is not None:
            part = getattr(config, name)
            changes[name] = {"model_type": part.model_type} | _shrunk(part)
        elif name in SIZES and (type(value) is int or name in UNSET):
            changes[name] = SIZES[name]
        elif name.endswith("token_id") and value is not None:
            changes[name] = 0 if name == "pad_token_id" else 127
        elif name.endswith("layer_types") and value:
            kinds = list(dict.fromkeys(value))
            changes[name] = [kinds[0], kinds[-1]]
        elif name == "is_decoder":
            changes[name] = True
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes


def build(family, dtype=torch.float32):
    kind = transformers.CONFIG_MAPPING[family]
    fields = _shrunk(kind())
    for name, value in CHANGES.get(family, {}).items():
        fields[name] = fields[name] | value if name == "text_config" else value
    config = kind(**fields)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"{family} keeps {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.05
    return model.eval().to(dtype)
