"""The tiny checkpoints whose modules are quantised in several ways, or by a tool that the others do not use."""

from typing import Any

from tiny_common import GPTQ, ONE_LAYER, PROJECTIONS, Family

EXPERTS: dict[str, Any] = ONE_LAYER | {"num_experts": 4, "moe_intermediate_size": 32}
WITH_SHARED = EXPERTS | {"shared_expert_intermediate_size": 64}
MIXTRAL = ONE_LAYER | {"intermediate_size": 32, "num_local_experts": 4}
LAYER = "model.layers.0."
ATTENTION = r"self_attn\.._proj\.weight$"

FP8_TENSOR = {"type": "float", "num_bits": 8, "strategy": "tensor"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
FP8_GROUP = {"format": "float-quantized", "targets": ["Linear"], "weights": FP8_TENSOR}
NVFP4_GROUP = {
    "format": "nvfp4-pack-quantized",
    "targets": [r"re:.*\.w\d$"],
    "weights": NVFP4 | {"scale_dtype": "torch.float8_e4m3fn"},
}
MXFP4_GROUP = {"format": "mxfp4-pack-quantized", "targets": ["Linear"], "weights": MXFP4}
INT8 = {"type": "int", "num_bits": 8}
W8A16_GROUP = {
    "format": "pack-quantized",
    "targets": [r"re:.*\.w\d$"],
    "weights": INT8 | {"strategy": "group", "group_size": 32},
}
ASYMMETRIC_GROUP = {
    "format": "pack-quantized",
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "group", "group_size": 32, "symmetric": False},
}
W8A8_GROUP = {
    "format": "int-quantized",
    "targets": ["Linear"],
    "weights": INT8 | {"strategy": "channel"},
    "input_activations": INT8 | {"strategy": "token", "dynamic": True},
}


def groups(*each: dict[str, Any]) -> dict[str, Any]:
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision" if len(each) > 1 else each[0]["format"],
        "ignore": ["lm_head"],
        "config_groups": {f"group_{i}": group for i, group in enumerate(each)},
    }


MIXED = (
    {f"{LAYER}self_attn.{name}_proj": "FP8_PER_CHANNEL_PER_TOKEN" if name == "o" else "FP8" for name in "qkvo"}
    | {f"{LAYER}mlp.shared_expert.{name}_proj": "MXFP8" for name in ("gate", "up", "down")}
    | {f"{LAYER}mlp.experts": "W4A16_NVFP4", "lm_head": "W4A16_NVFP4"}
)

FORMATS = {
    "qwen3_moe-modelopt-nvfp4": Family(
        config=EXPERTS,
        mistakes=[],
        packed=r"(o|gate|up|down)_proj\.weight$",
        packers=[("", "modelopt", {"quant_algo": "NVFP4"})],
        modelopt_file={
            "quant_algo": "NVFP4",
            "group_size": 16,
            "exclude_modules": ["lm_head", f"{LAYER}self_attn.q*", "*.k_proj", f"{LAYER}self_attn.v_proj"],
        },
    ),
    "qwen2_moe-modelopt-mixed": Family(
        config=WITH_SHARED
        | {
            "moe_intermediate_size": 64,
            "quantization_config": {
                "quant_method": "modelopt",
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {name: {"quant_algo": algorithm} for name, algorithm in MIXED.items()},
            },
        },
        mistakes=[],
        packed=f"{PROJECTIONS}|lm_head",
        packers=[(name, "modelopt", {"quant_algo": algorithm}) for name, algorithm in MIXED.items()],
        fp8_inputs=ATTENTION,
        routing_margin=0.8,
    ),
    "qwen3_moe-modelopt-fp8": Family(
        config=EXPERTS
        | {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}},
        mistakes=[],
        packed=PROJECTIONS,
        fp8_inputs=rf"{PROJECTIONS}|\.experts\.",
        routing_margin=0.8,
    ),
    "mixtral-fp8-static": Family(
        config=MIXTRAL | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
        mistakes=[],
        packed=PROJECTIONS,
        packers=[("", "fp8-tensor", {})],
        fp8_inputs=rf"{PROJECTIONS}|\.experts\.",
        routing_margin=0.8,
    ),
    "mixtral-nvfp4-and-fp8": Family(
        config=MIXTRAL | {"quantization_config": groups(FP8_GROUP, NVFP4_GROUP)},
        mistakes=[],
        packed=PROJECTIONS,
        packers=[(ATTENTION, "compressed-tensors", groups(FP8_GROUP)), ("", "compressed-tensors", groups(NVFP4_GROUP))],
    ),
    "mixtral-int8": Family(
        config=MIXTRAL | {"intermediate_size": 64, "quantization_config": groups(W8A8_GROUP, W8A16_GROUP)},
        mistakes=[],
        packed=PROJECTIONS,
        packers=[
            (ATTENTION, "compressed-tensors", groups(W8A8_GROUP)),
            ("", "compressed-tensors", groups(W8A16_GROUP)),
        ],
    ),
    "qwen3_moe-mxfp4": Family(
        config=EXPERTS | {"quantization_config": groups(MXFP4_GROUP)}, mistakes=[], packed=PROJECTIONS
    ),
    "qwen2_moe-auto-round": Family(
        config=WITH_SHARED
        | {
            "quantization_config": {
                "quant_method": "auto-round",
                "packing_format": "auto_round:auto_gptq",
                "data_type": "int",
                "bits": 4,
                "group_size": 32,
                "sym": True,
                "block_name_to_quantize": "model.layers",
                "extra_config": {
                    r".*self_attn\..*": {"bits": 8, "group_size": 64},
                    f"{LAYER}mlp.shared_expert.down_proj": {"bits": 16, "data_type": "fp"},
                },
            }
        },
        mistakes=[],
        dtype="float16",
        packed=rf"^(?!.*shared_expert\.down).*{PROJECTIONS}",
        packers=[(ATTENTION, "auto-round", {"bits": 8, "group_size": 64})],
    ),
    "mixtral-gptq-8-bits": Family(
        config=MIXTRAL | {"intermediate_size": 64, "quantization_config": GPTQ | {"bits": 8, "sym": True}},
        mistakes=[],
        dtype="float16",
        packed=PROJECTIONS,
    ),
    "mixtral-gptq-8-bits-act-order": Family(
        config=MIXTRAL
        | {"intermediate_size": 64, "quantization_config": GPTQ | {"bits": 8, "desc_act": True, "sym": False}},
        mistakes=[],
        dtype="float16",
        packed=PROJECTIONS,
    ),
    "mixtral-int8-zero-points": Family(
        config=MIXTRAL | {"intermediate_size": 64, "quantization_config": groups(ASYMMETRIC_GROUP)},
        mistakes=[],
        packed=PROJECTIONS,
    ),
    "mixtral-gptq-act-order": Family(
        config=MIXTRAL | {"intermediate_size": 64, "quantization_config": GPTQ | {"desc_act": True, "sym": False}},
        mistakes=[],
        dtype="float16",
        packed=PROJECTIONS,
    ),
}
