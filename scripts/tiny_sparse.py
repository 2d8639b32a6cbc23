"""The tiny checkpoints with sparse attention and no recurrent layer."""

from typing import Any

from tiny_common import FP8, LATENT, NO_LATENT_GAIN, SIGMOID, Family

SPARSE_LATENT: dict[str, Any] = (
    LATENT
    | SIGMOID
    | {"vocab_size": 199, "hidden_size": 32, "intermediate_size": 24, "moe_intermediate_size": 32}
    | {"index_n_heads": 12, "index_head_dim": 32, "index_topk": 7}
)
COMPRESSED: dict[str, Any] = {
    "vocab_size": 131,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 32,
    "index_n_heads": 12,
    "index_head_dim": 32,
    "index_topk": 4,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 0.1,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "num_hash_layers": 1,
    "routed_scaling_factor": 1.7,
    "swiglu_limit": 1.0,
    "rope_theta": 50.0,
    "compress_rope_theta": 400.0,
    "rope_scaling": {"type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32, "beta_fast": 4.0},
}
BLOCK_SPARSE: dict[str, Any] = {
    "vocab_size": 131,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rotary_dim": 16,
    "partial_rotary_factor": 0.5,
    "rope_theta": 100.0,
    "intermediate_size": 16,
    "dense_intermediate_size": 40,
    "shared_intermediate_size": 32,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.7,
    "swiglu_limit": 1.0,
}
BLOCKS: dict[str, Any] = {
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 32,
    "sparse_block_size": 16,
    "sparse_topk_blocks": 3,
    "sparse_local_block": 1,
    "sparse_attention_freq": [0, 1],
}

SPARSE = {
    # glm_moe_dsa differs from it only in the indexer's RoPE.
    "deepseek_v32": Family(
        config=SPARSE_LATENT, mistakes=[{"index_topk": 8}, {"model_type": "glm_moe_dsa"}, NO_LATENT_GAIN]
    ),
    "glm_moe_dsa": Family(
        config=SPARSE_LATENT
        | {"num_hidden_layers": 3, "first_k_dense_replace": 2, "rope_scaling": None}
        | {"index_topk_freq": 2, "index_skip_topk_offset": 1},
        mistakes=[{"index_topk": 6}, {"indexer_types": ["full", "shared", "shared"]}],
    ),
    "deepseek_v32-fp8": Family(
        config=SPARSE_LATENT
        | {
            "num_hidden_layers": 1,
            "first_k_dense_replace": 0,
            # The casts of these matrices' inputs would hide a lost pick. kimi_k2 has them in FP8.
            "quantization_config": FP8
            | {
                "scale_fmt": "ue8m0",
                "modules_to_not_convert": ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"],
            },
        },
        mistakes=[{"index_topk": 8}],
        packed=r"((q_a|gate|up|down)_proj|wq_b|wk)\.weight$",
    ),
    "deepseek_v4": Family(
        config=COMPRESSED
        | {
            "num_hidden_layers": 3,
            "compress_ratios": [128, 4, 0],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
            "sliding_window": 9,
        },
        mistakes=[
            {"index_topk": 3},
            {"sliding_window": 10},
            {"compress_rope_theta": 50.0},
            {"rope_scaling": None},
            {"rope_scaling": COMPRESSED["rope_scaling"] | {"attention_factor": 1.28}},
            {"hc_sinkhorn_iters": 1},
            {"hc_eps": 1e-6},
            {"swiglu_limit": 10.0},
            {"scoring_func": "sigmoid"},
            {"routed_scaling_factor": 1.0},
        ],
        respell_config=True,
        tokens=64,
    ),
    # As it is published: its names, its experts, its window and its ratios. Casts to FP8 would hide a lost pick.
    "deepseek_v4-fp4": Family(
        config=COMPRESSED
        | {
            "compress_ratios": [4, 128, 0],
            "sliding_window": 128,
            "expert_dtype": "fp4",
            "quantization_config": FP8 | {"scale_fmt": "ue8m0", "modules_to_not_convert": ["attn", "shared_experts"]},
        },
        mistakes=[{"index_topk": 512}, {"compress_rope_theta": 50.0}],
        packed=r"\.experts\..*\.weight$",
        tokens=272,
    ),
    # Its other matrices as they are published.
    "deepseek_v4-fp4-and-fp8": Family(
        config=COMPRESSED
        | {
            "num_hidden_layers": 1,
            "compress_ratios": [4],
            "sliding_window": 128,
            "expert_dtype": "fp4",
            "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
        },
        mistakes=[{"index_topk": 512}],
        packed=r"(attn\.wkv|wq_[ab]|wo_[ab]|\.w\d)\.weight$",
        fp8_inputs=r"self_attn\.(kv|q_b|o_[ab])_proj|shared_experts",
    ),
    "minimax_m3_vl": Family(
        config=BLOCK_SPARSE
        | {
            "model_type": "minimax_m3_vl_text",
            "hidden_act": "swigluoai",
            "use_gemma_norm": True,
            "moe_layer_freq": [0, 1],
            "sparse_attention_config": BLOCKS,
        },
        mistakes=[
            {"sparse_attention_config": BLOCKS | {"sparse_topk_blocks": 4}},
            {"sparse_attention_config": BLOCKS | {"sparse_local_block": 2}},
            {"swiglu_limit": 7.0},
            {"swiglu_alpha": 1.0},
            {"partial_rotary_factor": 1.0},
        ],
        stacked=True,
        tokens=112,
    ),
    "minimax_m3_vl_text": Family(
        config=BLOCK_SPARSE
        | {
            "num_hidden_layers": 1,
            "sparse_attention_config": BLOCKS | {"sparse_local_block": 2, "sparse_attention_freq": [1]},
        },
        mistakes=[{"sparse_attention_config": BLOCKS | {"sparse_attention_freq": [1]}}],
        respell_config=True,
        stacked=True,
        tokens=88,
    ),
}
