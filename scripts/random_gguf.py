#!/usr/bin/env python3
"""Writes random weights of a Qwen3-MoE shape as a GGUF file, much as `--load-format dummy` makes them.

    python scripts/random_gguf.py CONFIG OUTPUT [--type BF16|Q8_0|Q4_0|Q4_K_M]

It needs numpy and gguf, which is the folder gguf-py of llama.cpp. Each token's embedding outweighs what attention adds
to it, so that tokens spread evenly over the experts. Every tensor repeats one run of blocks, which takes seconds where
drawing and quantising them all would take minutes.
"""

import argparse
import json
import math
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np

RUN = 65_537  # blocks; a prime, so that no two rows of an embedding or a router are the same
DEVIATIONS = {"token_embd": 1.0, "attn_output": 0.002}
USUAL_DEVIATION = 0.02


def tensors(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, head, width = config["hidden_size"], config["head_dim"], config["moe_intermediate_size"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    experts, table = config["num_experts"], (config["vocab_size"], hidden)
    layer = {
        "attn_norm": (hidden,),
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "attn_output": (hidden, queries),
        "ffn_norm": (hidden,),
        "ffn_gate_inp": (experts, hidden),
        "ffn_gate_exps": (experts, width, hidden),
        "ffn_up_exps": (experts, width, hidden),
        "ffn_down_exps": (experts, hidden, width),
    }
    layers = {f"blk.{i}.{name}": shape for i in range(config["num_hidden_layers"]) for name, shape in layer.items()}
    return {"token_embd": table, **layers, "output_norm": (hidden,), "output": table}


def describe(writer: Any, config: dict[str, Any]) -> None:
    writer.add_tokenizer_model("no_vocab")
    for add, key in (
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_key_length, "head_dim"),
        (writer.add_value_length, "head_dim"),
        (writer.add_rope_freq_base, "rope_theta"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_expert_count, "num_experts"),
        (writer.add_expert_used_count, "num_experts_per_tok"),
        (writer.add_expert_feed_forward_length, "moe_intermediate_size"),
    ):
        add(config[key])


def type_of(name: str, shape: tuple[int, ...], layers: int, type_name: str) -> str:
    """Q4_K_M gives six bits to the output layer, and to the values and the down projections of half the layers."""
    if len(shape) == 1 or name.endswith("ffn_gate_inp"):
        return "F32"
    if type_name != "Q4_K_M":
        return type_name
    if name.endswith(("attn_v", "ffn_down_exps")):
        layer, eighth = int(name.split(".")[1]), layers // 8
        return "Q6_K" if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else "Q4_K"
    return "Q6_K" if name == "output" else "Q4_K"


def draw(random: Any, kind: Any, deviation: float) -> Any:
    """Returns a run of blocks. Package gguf cannot quantise the K types, so those get random codes and even scales."""
    if not kind.name.endswith("_K"):
        return gguf.quantize(random.standard_normal((RUN, 32), np.float32) * deviation, kind).view(np.uint8)
    run = random.integers(256, size=(RUN, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    if kind.name == "Q4_K":  # codes from 0 to 15, less 7.5
        run[:, :4] = (np.array([1, 7.5]) * deviation / 4.61).astype("<f2").view(np.uint8)
        run[:, 4:16] = [1] * 8 + [0x11] * 4
    else:  # codes from -32 to 31, whose mean cancels under scales of 1 and -1
        run[:, 192:208] = [1, 255] * 8
        run[:, 208:] = np.array([deviation / 18.5], "<f2").view(np.uint8)
    return run


def append_tensors(output: Path, plan: list[tuple[Any, int, int]], alignment: int) -> None:
    """Takes each tensor's run, bytes and turn of the run. Writes to one file take turns, so it is mapped."""
    sizes = [output.stat().st_size, *(size for _, size, _ in plan)]
    *starts, end = accumulate(size + -size % alignment for size in sizes)
    if (free := shutil.disk_usage(output).free) < end:
        output.unlink()
        sys.exit(f"the file has {end / 1e9:.1f} GB, and {output.parent} has room for {free / 1e9:.1f}")
    os.truncate(output, end)
    file = np.memmap(output, np.uint8, "r+")

    def fill(start: int, tensor: tuple[Any, int, int]) -> None:
        run, size, turn = tensor
        turned = np.roll(run, turn, axis=0).ravel()
        for done in range(0, size, turned.size):
            piece = turned[: size - done]
            file[start + done : start + done + piece.size] = piece

    with ThreadPoolExecutor() as pool:
        list(pool.map(fill, starts, plan))


def write(config: dict[str, Any], output: Path, type_name: str) -> None:
    random = np.random.default_rng(1)
    writer = gguf.GGUFWriter(output, "qwen3moe")
    describe(writer, config)
    runs: dict[tuple[str, Any], Any] = {}
    plan = []
    for name, shape in tensors(config).items():
        role = name.split(".")[-1]
        kind = gguf.GGMLQuantizationType[type_of(name, shape, config["num_hidden_layers"], type_name)]
        if len(shape) == 1:
            runs[role, kind] = np.ones((1, 32), np.float32).view(np.uint8)
        elif (role, kind) not in runs:
            runs[role, kind] = draw(random, kind, DEVIATIONS.get(role, USUAL_DEVIATION))
        run, blocks = runs[role, kind], math.prod(shape) // max(gguf.GGML_QUANT_SIZES[kind][0], 32)
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), blocks * run.shape[1], kind)
        plan.append((run, blocks * run.shape[1], random.integers(RUN)))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    append_tensors(output, plan, writer.data_alignment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, metavar="CONFIG")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--type", choices=("BF16", "Q8_0", "Q4_0", "Q4_K_M"), default="BF16")
    args = parser.parse_args()
    config = json.loads(args.config.read_bytes())
    if config.get("model_type") != "qwen3_moe":
        parser.error(f"{args.config} describes a {config.get('model_type')} model; only qwen3_moe can be written")
    write(config, args.output, args.type)


if __name__ == "__main__":
    main()
