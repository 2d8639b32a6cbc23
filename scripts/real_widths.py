"""Builds each family at a published model's widths, with a layer of each kind and random weights, for accuracy.py.

The vocabulary is cut, and the experts to 32. Where transformers' defaults are a published model's, they stand.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import packers
from packers import RoundedInputs, cast_rows_to_fp8
from tiny_checkpoints import build, cast_inputs_to_fp8, randomize, write_config
from tiny_common import FP8

VOCAB = 8192
YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
DEEPSEEK: dict[str, Any] = {"first_k_dense_replace": 1, "n_routed_experts": 32, "max_position_embeddings": 163840}
DEEPSEEK_V4: dict[str, Any] = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "num_hash_layers": 1,
    "n_routed_experts": 32,
    "index_topk": 64,
    "rope_scaling": YARN | {"factor": 16.0, "original_max_position_embeddings": 65536},
}
HYBRID: dict[str, Any] = {"num_experts": 32, "full_attention_interval": 2, "rope_theta": 1e7}

FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v3": DEEPSEEK
    | {"rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "quantization_config": FP8},
    "kimi_k2": DEEPSEEK
    | {
        "model_type": "deepseek_v3",
        "num_attention_heads": 64,
        "num_key_value_heads": 64,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.827,
        "rope_theta": 5e4,
        "rope_scaling": YARN | {"beta_fast": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
        "quantization_config": FP8,
    },
    "gpt_oss": {
        "num_local_experts": 32,
        "swiglu_limit": 7.0,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "glm4_moe": {"n_routed_experts": 32, "head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    "minimax_m2": {
        "num_hidden_layers": 1,
        "num_local_experts": 32,
        "partial_rotary_factor": 0.5,
        "quantization_config": FP8,
    },
    "deepseek_v2": DEEPSEEK
    | {
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "num_experts_per_tok": 6,
        "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "qwen2_moe": {"num_hidden_layers": 1, "num_experts": 32},
    "qwen3_next": HYBRID,
    "qwen3_5_moe": HYBRID | {"model_type": "qwen3_5_moe_text"},
}
# These run only when named, since one run has no room or time for them beside the others. Those with sparse attention
# pick fewer keys than they are published to, so that most of a prompt lies past the top-k.
FURTHER_FAMILIES: dict[str, dict[str, Any]] = {
    "deepseek_v32": FAMILIES["deepseek_v3"] | {"index_topk": 256},
    "glm_moe_dsa": DEEPSEEK | {"index_topk": 256, "indexer_types": ["full", "shared"]},
    "deepseek_v4": DEEPSEEK_V4
    | {"quantization_config": FP8 | {"scale_fmt": "ue8m0", "modules_to_not_convert": ["ffn.experts"]}},
    # Casts to FP8 widen the bounds, which could hide a lost pick.
    "deepseek_v4-bf16": DEEPSEEK_V4,
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "indexed_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "num_local_experts": 32,
        "partial_rotary_factor": 0.5,
        "index_topk_blocks": 3,
    },
    "gemma4_text": {
        "hidden_size": 2816,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 32,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "sliding_window": 128,
    },
    "nemotron_h": {
        "hybrid_override_pattern": "M*E",
        "num_key_value_heads": 2,
        "n_routed_experts": 32,
        "num_experts_per_tok": 22,
        "routed_scaling_factor": 5.0,
        "moe_latent_size": 1024,
        "moe_intermediate_size": 2688,
        "moe_shared_expert_intermediate_size": 5376,
    },
    "kimi_linear": {
        "num_experts": 32,
        "layer_types": ["linear_attention", "full_attention"],
        "pad_token_id": None,
    },
    "glm5_next_text": {
        "n_routed_experts": 32,
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", "sparse"],
        "index_topk": 256,
        "pad_token_id": None,
    },
    # transformers has no defaults for the indexer, so its sizes are assumed. The table of n-grams is cut.
    "qwen4_exp_text": HYBRID
    | {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 256,
        "indexer_compress_ratio": 4,
        "partial_rotary_factor": 0.25,
        "ple_layer_ids": [1],
        "ngram_vocab_size_base": 4096,
        "split_ngram_parts": 4,
        "eos_token_id": 2,
    },
    "laguna": {
        "num_experts": 32,
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [48, 64],
        "sliding_window": 128,
        "moe_routed_scaling_factor": 2.5,
    },
    "granitemoehybrid": {  # Granite 4.0 H Small
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "num_key_value_heads": 8,
        "mamba_d_state": 128,
        "intermediate_size": 768,
        "shared_intermediate_size": 1536,
        "num_local_experts": 32,
        "num_experts_per_tok": 10,
        "attention_multiplier": 1 / 128,
        "residual_multiplier": 0.22,
    },
    "glm4_moe_lite": {"n_routed_experts": 32, "rope_theta": 1e6},
    # Qwen3-VL-30B-A3B. transformers has no class for this text model with its head, and for text it equals qwen3_moe.
    "qwen3_vl_moe_text": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 32,
        "norm_topk_prob": True,
        "rope_theta": 5e6,
    },
    "qwen3_5_text": {  # Qwen3.5-27B
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "full_attention_interval": 2,
        "rope_theta": 1e7,
    },
}
GAINS = {
    "gemma4_text": {"q_norm": 0.3, "k_norm": 0.3, "embed_tokens": 1.0, "router.proj": 50.0},
    "nemotron_h": {"conv1d": 1.5, "down_proj": 0.3},
    "granitemoehybrid": {"conv1d": 1.5},
}
ALL_FAMILIES = FAMILIES | FURTHER_FAMILIES
# Narrow enough for two cores. The heads keep their sizes.
SMALL: dict[str, Any] = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_num_heads": 2,
    "mamba_num_heads": 8,
    "moe_latent_size": 128,
}
SMALLER: dict[str, dict[str, Any]] = {
    "deepseek_v4": {"num_key_value_heads": 1, "o_groups": 2},
    "laguna": {"num_attention_heads_per_layer": [4, 8], "gating": "per-element"},
    "granitemoehybrid": {"mamba_n_heads": 8},
    "minimax_m3_vl_text": {"dense_intermediate_size": 128, "shared_intermediate_size": 128},
}
FP8_TENSORS = r"((?<!weights)_proj|_mqa|\.w\d|\.wq_b|\.wk)(\.weight)?$"
# DeepSeek-V4's dense matrices in FP8, by transformers' names and by the hub's, and those whose inputs shunt casts.
V4_FP8_TENSORS = r"(attn\.(kv_proj|wkv)|[qo]_[ab]_proj|w[qo]_[ab]|shared_experts\.\w+)\.weight$"
V4_FP8_INPUTS = r"self_attn\.(kv|q_b|o_[ab])_proj|shared_experts"


def draw_mxfp4(name: str, weight: Tensor) -> dict[str, Tensor]:
    """Gives stacked experts, [experts, inputs, outputs], random packed values of about the size that they have."""
    experts, depth, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, depth // 32, 16), dtype=torch.uint8)
    exponent = 127 + int((weight.std() / 3).log2().round())  # e2m1's values have a deviation of about 3
    scales = torch.randint(exponent - 1, exponent + 1, blocks.shape[:-1], dtype=torch.uint8)
    weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}


def hub_tensors(name: str, model: PreTrainedModel) -> dict[str, Tensor]:
    """Qwen3-VL's experts stay stacked, and are transposed."""
    tensors: dict[str, Tensor] = model.state_dict()
    if name == "qwen3_vl_moe_text":
        return {key: tensor.mT if ".experts." in key else tensor for key, tensor in tensors.items()}
    return dict(revert_weight_conversion(model, tensors))


def write(name: str, folder: Path, small: bool) -> PreTrainedModel:
    """Writes a checkpoint in the hub's layout, and returns the float32 model that it stands for."""
    config: dict[str, Any] = {"model_type": name, "num_hidden_layers": 2, "vocab_size": VOCAB} | ALL_FAMILIES[name]
    if small:
        config |= SMALL | SMALLER.get(config["model_type"], {})
    quantization = config.pop("quantization_config", None)
    method = quantization and quantization["quant_method"]
    in_fp8 = V4_FP8_TENSORS if name == "deepseek_v4" else FP8_TENSORS
    torch.manual_seed(0)
    model = build(config)
    randomize(model, model.config.to_dict(), 16, GAINS.get(name, {}))

    stored: dict[str, Tensor] = {}
    for key, weight in model.named_parameters():
        if method == "mxfp4" and re.search(r"experts\.\w+_proj$", key):
            stored |= draw_mxfp4(key, weight)
        elif method == "fp8" and re.search(in_fp8, key):
            # What has been rounded to FP8 packs again without loss, below, once it has the hub's names.
            for matrix in weight.view(-1, *weight.shape[-2:]):
                matrix.copy_(packers.fp8(matrix, quantization)[1])
    for saved, weight in hub_tensors(name, model).items():
        key = saved.replace("model.language_model.", "model.")  # there is no vision tower
        if method == "fp8" and re.search(in_fp8, key):
            parts, _ = packers.fp8(weight, quantization)
            stored |= {key.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
        elif f"{key}_blocks" not in stored:
            stored[key] = weight.bfloat16() if weight.is_floating_point() else weight
    if name == "deepseek_v4":
        weights = [weight for key, weight in model.named_parameters() if re.search(V4_FP8_INPUTS, key)]
        model.forward = RoundedInputs(weights, cast_rows_to_fp8).around(model.forward)
    elif method == "fp8":
        cast_inputs_to_fp8(model, FP8_TENSORS)

    folder.mkdir()
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / "model.safetensors")
    model_type = name if name == "qwen3_vl_moe_text" else model.config.model_type
    write_config(folder, model.config.to_dict() | {"model_type": model_type, "quantization_config": quantization})
    return model
