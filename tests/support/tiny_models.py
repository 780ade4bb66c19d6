"""Tiny Hugging Face configs, by model type."""

_TEXT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 20}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 4, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "v_head_dim": 4}
_LATENT |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4}
_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}

TINY = {
    "gpt2": {"n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": 8, "vocab_size": 20, "bos_token_id": 0}
    | {"eos_token_id": 0, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "llama": _DECODER,
    "gemma": _DECODER,
    "gemma2": _DECODER | {"sliding_window": 4},
    "mistral": _DECODER | {"sliding_window": 4},
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    "llama4_text": _DECODER | {"num_local_experts": 4, "intermediate_size_mlp": 8, "attention_chunk_size": 4},
    "mamba": {"hidden_size": 8, "state_size": 4, "num_hidden_layers": 2, "vocab_size": 20, "time_step_rank": 2},
    "deepseek_v3": _DECODER | _ROUTED | _LATENT | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1},
    "qwen3_moe": _DECODER | _EXPERTS,
    "nemotron_h": _DECODER
    | {"hybrid_override_pattern": "M*", "mamba_num_heads": 4, "mamba_head_dim": 4}
    | {"ssm_state_size": 4, "n_groups": 2, "chunk_size": 4},
    "qwen3_next": _DECODER
    | _EXPERTS
    | {"shared_expert_intermediate_size": 8, "full_attention_interval": 2}
    | {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    | {"head_dim": 8},
    "kimi_linear": _DECODER
    | _EXPERTS
    | _LATENT
    | {"linear_head_dim": 4, "linear_num_heads": 4}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "minimax": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "block_size": 4},
    "bert": _TEXT | _NO_DROPOUT | {"max_position_embeddings": 8},
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4, "vocab_size": 20, "dropout_rate": 0}
    | {"decoder_start_token_id": 0},
    "vit": _TEXT | _NO_DROPOUT | {"image_size": 8, "patch_size": 4, "num_labels": 6},
    "resnet": {"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 2], "num_labels": 6, "image_size": 16},
}
