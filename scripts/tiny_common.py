"""What describes a tiny checkpoint, and the settings that several kinds of family share."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    """One checkpoint to write."""

    config: dict[str, Any]
    # Changes to the config that a loader might make by mistake. Each must show in the logits.
    mistakes: list[dict[str, Any]]
    dtype: str = "bfloat16"
    shard_size: str = "1GB"
    # Most of the hub spells its configs as transformers 4 did, and as they stand below.
    respell_config: bool = False
    # What transformers must be told, and published configs do not say.
    hints: dict[str, Any] = field(default_factory=dict)
    # The same, where it runs the text model beside a vision tower.
    nested_hints: dict[str, Any] = field(default_factory=dict)
    # The experts are stacked, as transformers holds them.
    stacked: bool = False
    # A pattern for the names of the tensors that the config's quantization_config packs.
    packed: str = ""
    # Where the quantization_config does not suffice: a pattern, one of PACKERS, and its settings. The first holds.
    packers: list[tuple[str, str, dict[str, Any]]] = field(default_factory=list)
    # A pattern for the weights that take FP8 inputs, unless activation_scheme is dynamic for the experts too.
    fp8_inputs: str = ""
    # What ModelOpt's hf_quant_config.json says, in place of a quantization_config.
    modelopt_file: dict[str, Any] = field(default_factory=dict)
    tokens: int = 48
    # Between the logits of the last expert chosen and the first one left out. Casts to FP8 need a wider one.
    routing_margin: float = 0.3
    fp8_cache: bool = False
    # Mistakes that no setting can make: the end of some modules' names, and an attribute of theirs with a wrong value.
    patches: list[tuple[str, str, Any]] = field(default_factory=list)
    # The settings of COMMON and COMMON_MISTAKES that mean nothing to it.
    lacks: tuple[str, ...] = ()
    # As in randomize, where the usual ones would hide a mistake.
    gains: dict[str, float] = field(default_factory=dict)


COMMON: dict[str, Any] = {
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 0.25,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
COMMON_MISTAKES: list[dict[str, Any]] = [{"rms_norm_eps": 1e-6}, {"rope_theta": 10000.0}]

LATENT: dict[str, Any] = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "kv_lora_rank": 32,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "rope_theta": 200.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 32,
        "beta_fast": 4.0,
        "beta_slow": 1.0,
        "mscale": 0.7,
        "mscale_all_dim": 1.0,
    },
}
NO_LATENT_GAIN = {"rope_scaling": LATENT["rope_scaling"] | {"mscale": 0.0, "mscale_all_dim": 0.0}}
SIGMOID: dict[str, Any] = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.7,
}
THREE_AXES = {"rope_parameters": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [3, 3, 2]}}

# One layer is enough to show a layout.
ONE_LAYER: dict[str, Any] = {
    "num_hidden_layers": 1,
    "vocab_size": 67,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "num_experts_per_tok": 2,
    "rope_theta": 100.0,
}
PROJECTIONS = r"(_proj|_mqa|_qkvz|_qkv|_z|\.w\d)\.weight$"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False}


def compressed(layout: str, ignore: list[str], **weights: Any) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "ignore": ignore,
        "config_groups": {"group_0": group},
    }
