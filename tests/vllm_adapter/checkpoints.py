"""Tiny seeded checkpoints of real architectures. They have no tokenizer: prompt with token ids."""

from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY_SIZE = 256
CONTEXT_LENGTH = 1024
WINDOW = 32  # of the sliding-window and chunked families, in tokens

_COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "max_position_embeddings": CONTEXT_LENGTH,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # At the usual 0.02 the output hardly depends on the cache, so a corrupt one would pass.
    "initializer_range": 0.1,
}
_MLP = {"intermediate_size": 128}
_GROUPED = {**_MLP, "num_key_value_heads": 2}
_GROUPED_WIDE = {**_GROUPED, "head_dim": 32}
_ALTERNATING = {
    **_GROUPED_WIDE,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 16,
}

# family: (transformers' model type, its settings beyond _COMMON)
FAMILIES = {
    "llama": ("llama", _GROUPED_WIDE),
    "mistral": ("mistral", {**_GROUPED_WIDE, "sliding_window": WINDOW}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", _GROUPED_WIDE),
    "gemma": ("gemma", {**_GROUPED_WIDE, "num_key_value_heads": 1}),
    # A cap low enough to bend these small scores.
    "gemma2": ("gemma2", {**_ALTERNATING, "attn_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _ALTERNATING),
    "phi": ("phi", _MLP),
    "phi3": ("phi3", _GROUPED),
    "gpt2": ("gpt2", {}),
    "opt": ("opt", {"ffn_dim": 128, "init_std": 0.1}),
    "gpt_neox": ("gpt_neox", _MLP),
    "granite": ("granite", {**_GROUPED, "attention_multiplier": 0.5}),
    "olmo2": ("olmo2", _GROUPED),
    "starcoder2": ("starcoder2", _GROUPED),
    "bloom": ("bloom", {}),
    "mixtral": ("mixtral", {**_GROUPED_WIDE, "num_local_experts": 4}),
    "deepseek_v3": (
        "deepseek_v3",
        {
            **_MLP,
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            # The latent keeps its real size, which vLLM insists on.
            "first_k_dense_replace": 2,
        },
    ),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            **_GROUPED,
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 8,
            "mamba_d_head": 16,
            "mamba_d_state": 8,
            "mamba_chunk_size": 16,
        },
    ),
    "llama4": (
        "llama4_text",
        {
            **_GROUPED_WIDE,
            "intermediate_size_mlp": 128,
            "num_local_experts": 2,
            "attention_chunk_size": WINDOW,
            "no_rope_layers": [1, 0],  # chunked attention, then full
        },
    ),
}


def save_checkpoint(family, folder, seed=0, **settings) -> Path:
    """Save a model with random weights in `folder`; `settings` override its config."""
    model_type, family_settings = FAMILIES[family]
    config = AutoConfig.for_model(model_type, **_COMMON | family_settings | settings)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    return Path(folder)


def reference_logprobs(folder, token_ids):
    """transformers' own `[position, token]` logprobs of what follows each of `token_ids`."""
    # Only the eager implementation applies a soft cap.
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor([token_ids]), use_cache=False).logits[0].log_softmax(-1)
