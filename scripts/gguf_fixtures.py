"""Writes the GGUF test data, with llama.cpp's converter and its gguf package.

    python scripts/gguf_fixtures.py PATH/TO/llama.cpp [FAMILY...]

models/testdata/FAMILY/model.gguf is that folder's checkpoint, converted with no tokenizer.
ops/testdata/blocks/TYPE.bin is 512 weights in random blocks, and then the same as float32.
"""

import importlib
import json
import multiprocessing
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "granitemoe": "GraniteMoeForCausalLM",
    "olmoe": "OlmoeForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "qwen3_next": "Qwen3NextForCausalLM",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
    "gpt_oss-mxfp4": "GptOssForCausalLM",
    "glm4_moe": "Glm4MoeForCausalLM",
    "glm4_moe_lite": "Glm4MoeLiteForCausalLM",
    "deepseek_v2": "DeepseekV2ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "minimax_m2": "MiniMaxM2ForCausalLM",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen4_exp": "Qwen4ExpForConditionalGeneration",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v4-fp4": "DeepseekV4ForCausalLM",
    "minimax_m3_vl": "MiniMaxM3SparseForConditionalGeneration",
    "gemma4": "Gemma4ForConditionalGeneration",
    "granitemoehybrid": "GraniteMoeHybridForCausalLM",
    "nemotron_h": "NemotronHForCausalLM",
    "kimi_linear": "KimiLinearForCausalLM",
    "glm5_next": "Glm5NextForConditionalGeneration",
    "drafts/glm4_moe": "Glm4MoeForCausalLM",
    "drafts/glm_moe_dsa": "GlmMoeDsaForCausalLM",
    "drafts/glm5_next": "Glm5NextForConditionalGeneration",
    "drafts/nemotron_h": "NemotronHForCausalLM",
    "drafts/qwen3_5_text": "Qwen3_5ForCausalLM",
    "drafts/qwen4_exp_text": "Qwen4ExpForCausalLM",
}
# These are converted with --fuse-qkv.
FUSED = {"kimi_linear", "drafts/glm4_moe", "drafts/qwen3_5_text"}
# The converter needs these as the published configs have them, and transformers drops or respells them.
PUBLISHED: dict[str, dict[str, object]] = {
    "gemma4": {"num_kv_shared_layers": 0},
    "glm5_next": {"mla_use_nope": True, "first_k_dense_replace": 1},
    "drafts/glm5_next": {"mla_use_nope": True, "first_k_dense_replace": 1},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "minimax_m3_vl": {"n_shared_experts": 1},
    "nemotron_h": {"hybrid_override_pattern": "M*E-"},
}


def write_blocks() -> None:
    gguf = importlib.import_module("gguf")
    folder = ROOT / "ops/testdata/blocks"
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(1)
    for name in TYPES.split():
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        blocks, values = b"", b""
        while len(values) < 4 * 512:
            block = random.integers(0, 256, size, dtype=np.uint8)
            with np.errstate(all="ignore"):
                decoded = gguf.dequantize(block, kind).astype("<f4")
            if decoded.size == weights and np.isfinite(decoded).all():
                blocks, values = blocks + block.tobytes(), values + decoded.tobytes()
        (folder / f"{name}.bin").write_bytes(blocks + values)


def convert(family: str) -> None:
    gguf, conversion = importlib.import_module("gguf"), importlib.import_module("conversion")
    folder = ROOT / "models/testdata" / family
    converter = conversion.get_model_class(FAMILIES[family])
    converter.set_vocab = lambda _: None
    converter.no_mtp = family.startswith("qwen")
    dense = [gguf.MODEL_TENSOR.FFN_GATE, gguf.MODEL_TENSOR.FFN_UP, gguf.MODEL_TENSOR.FFN_DOWN]
    # Some tiny checkpoints have a dense layer where no published one has.
    gguf.MODEL_TENSORS[converter.model_arch] += dense
    gguf.MODEL_TENSORS[gguf.MODEL_ARCH.NEMOTRON_H_MOE] += dense
    settings = converter.load_hparams(folder, False)
    text = settings.get("text_config", settings)
    text.update(PUBLISHED.get(family, {}))
    with tempfile.TemporaryDirectory() as scratch:
        source = shutil.copytree(folder, Path(scratch) / folder.name)
        config = json.loads((folder / "config.json").read_text())
        config["architectures"] = [FAMILIES[family]]
        (source / "config.json").write_text(json.dumps(config))
        if family == "gemma4":  # its embedding is cut to the tokenizer's size
            tokenizer = {"model": {"vocab": [""] * text["vocab_size"]}, "added_tokens": []}
            (source / "tokenizer.json").write_text(json.dumps(tokenizer))
        model = converter(
            source,
            gguf.LlamaFileType.MOSTLY_BF16,
            folder / "model.gguf",
            eager=True,
            hparams=settings,
            fuse_qkv=family in FUSED,
        )
        if family == "kimi_linear":  # transformers saves its dense layer under the name of a MoE
            model.model_tensors = {
                name.replace("layers.0.block_sparse_moe", "layers.0.mlp"): read
                for name, read in model.model_tensors.items()
            }
        model.write()


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
    write_blocks()
    # A conversion changes tables that the next would use, so each has a process of its own.
    with multiprocessing.Pool(1, maxtasksperchild=1) as pool:
        pool.map(convert, sys.argv[2:] or FAMILIES, chunksize=1)
