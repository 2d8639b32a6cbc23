#!/usr/bin/env python3
"""Has transformers write a tiny checkpoint of each model family, with the logits to expect of it.

    python scripts/tiny_checkpoints.py [FAMILY ...]

models/testdata/FAMILY gets config.json, the weights under the names that published checkpoints use, and
expected.safetensors:

    tokens      I32 [n]
    logits      F32 [n, vocab]  of transformers in float32
    bf16_error  F32 [2]         the largest and the mean absolute logprob error of transformers in BF16

Before it writes them, the script proves that the logits can tell a wrong model from a right one: losing any
expert, norm, bias or setting moves them far beyond BF16's error, and BF16's rounding changes no routing.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

TESTDATA = Path(__file__).resolve().parent.parent / "models" / "testdata"

TOKENS = 48
LOGIT_DEVIATION = 2.0
SCORE_DEVIATION = 1.5  # of attention's scores: a few positions get most of the weight
MIN_ROUTING_MARGIN = 0.3  # between the logits of the last expert chosen and the first one left out
MIN_SAFETY = 8.0  # a routing margin, and the effect of a fault, in multiples of BF16's largest error
SEEDS = 20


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

FAMILIES = {
    "granitemoe": Family(
        config={
            "vocab_size": 323,
            "hidden_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "intermediate_size": 16,
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "tie_word_embeddings": True,
            "attention_bias": True,
            "rope_theta": 300.0,
            "rope_scaling": None,
            "embedding_multiplier": 7.3,
            "attention_multiplier": 0.11,
            "residual_multiplier": 0.37,
            "logits_scaling": 2.7,
        },
        mistakes=[
            {"embedding_multiplier": 1.0},
            {"attention_multiplier": 0.25},
            {"residual_multiplier": 1.0},
            {"logits_scaling": 1.0},
        ],
    ),
    "olmoe": Family(
        config={
            "vocab_size": 328,
            "hidden_size": 48,
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "intermediate_size": 16,
            "num_experts": 10,
            "num_experts_per_tok": 4,
            "norm_topk_prob": False,
            "tie_word_embeddings": False,
            "attention_bias": False,
            "clip_qkv": None,
            "rope_theta": 150.0,
            "rope_scaling": None,
        },
        mistakes=[{"norm_topk_prob": True}],
        dtype="float16",
    ),
    "mixtral": Family(
        config={
            "vocab_size": 320,
            "hidden_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 1,
            "intermediate_size": 24,
            "num_local_experts": 5,
            "num_experts_per_tok": 2,
            "tie_word_embeddings": False,
            "sliding_window": None,
            "rope_theta": 200.0,
            "rope_scaling": {"type": "linear", "factor": 2.5},
        },
        mistakes=[{"rope_scaling": None}],
        shard_size="90KB",
    ),
    "qwen3_moe": Family(
        config={
            "vocab_size": 331,
            "hidden_size": 48,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "intermediate_size": 40,
            "moe_intermediate_size": 24,
            "num_experts": 11,
            "num_experts_per_tok": 3,
            "norm_topk_prob": True,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [0],
            "tie_word_embeddings": False,
            "attention_bias": False,
            "use_sliding_window": False,
            "sliding_window": None,
            "rope_theta": 400.0,
            "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        },
        mistakes=[
            {"norm_topk_prob": False},
            {"rope_scaling": None},
            {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
            {
                "rope_scaling": {
                    "rope_type": "yarn",
                    "factor": 4.0,
                    "original_max_position_embeddings": 128,
                    "attention_factor": 1.0,
                }
            },
        ],
    ),
    "llama": Family(
        config={
            "vocab_size": 325,
            "hidden_size": 40,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "intermediate_size": 56,
            "tie_word_embeddings": False,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_theta": 250.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.5,
                "high_freq_factor": 6.0,
                "original_max_position_embeddings": 96,
            },
        },
        mistakes=[{"rope_scaling": None}, {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}],
        dtype="float32",
    ),
    "qwen3": Family(
        config={
            "vocab_size": 321,
            "hidden_size": 56,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 48,
            "intermediate_size": 72,
            "tie_word_embeddings": True,
            "attention_bias": True,
            "rope_theta": 120.0,
        },
        mistakes=[],
        respell_config=True,
    ),
}


class WeakCheckpointError(Exception):
    """The weights of one seed make a poor test."""


def build(config: dict[str, Any]) -> PreTrainedModel:
    """Returns a float32 model. transformers edits the dictionaries that it is given, so it gets a copy."""
    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**json.loads(json.dumps(config))), dtype=torch.float32, attn_implementation="eager"
    ).eval()


def load(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Reads a checkpoint as a user of transformers would, and insists on every tensor."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise RuntimeError(f"{folder} does not load cleanly: {report}")
    return model


def randomize(model: PreTrainedModel, config: dict[str, Any]) -> None:
    """Draws weights that keep activations near 1, with values that BF16 and F16 both hold exactly."""
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim", hidden // config["num_attention_heads"])
    score_scale = config.get("attention_multiplier", head_dim**-0.5)
    query_gain = (SCORE_DEVIATION / (score_scale * head_dim**0.5)) ** 0.5
    branch_gain = 1 / config.get("residual_multiplier", 1.0)
    # Keyed by a part of the parameter's name; a matrix's deviation is its gain / sqrt(inputs).
    gains = {
        "q_proj": query_gain,
        "k_proj": query_gain,
        "q_norm": query_gain,
        "k_norm": query_gain,
        "o_proj": branch_gain,
        "down_proj": branch_gain * 1.5,
        "embed_tokens": hidden**0.5 / config.get("embedding_multiplier", 1.0),
    }
    for name, weight in model.named_parameters():
        gain = next((gain for part, gain in gains.items() if part in name), 1.0)
        if name.endswith("bias"):
            weight.normal_(0, 0.5 * gain)
        elif weight.dim() == 1:
            # With mixed signs, a tied embedding does not simply predict the token that it was given.
            weight.uniform_(0.5 * gain, 1.5 * gain).mul_(torch.randn_like(weight).sign())
        else:
            weight.normal_(0, gain / weight.shape[-1] ** 0.5)

    logits, _ = forward(model, torch.randint(config["vocab_size"], (TOKENS,)))
    model.model.norm.weight.mul_(LOGIT_DEVIATION / logits.std())
    for weight in model.parameters():
        weight.copy_(weight.bfloat16().half().bfloat16())


def forward(model: PreTrainedModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the logits, [n, vocab], and the routers' logits, [sparse layers, n, experts]."""
    routed: list[Tensor] = []
    hooks = [
        module.register_forward_hook(lambda router, args, _: routed.append(args[0] @ router.weight.T))
        for module in model.modules()
        if type(module).__name__.endswith("Router")
    ]
    logits = model(tokens[None], use_cache=False).logits[0]
    for hook in hooks:
        hook.remove()
    return logits.float(), torch.stack(routed).float() if routed else torch.empty(0)


def margins(routed: Tensor, top_k: int) -> Tensor:
    """Returns how far each routing decision is from going another way, [sparse layers, n]."""
    best = routed.topk(top_k + 1).values
    return best[..., -2] - best[..., -1]


def choose_tokens(model: PreTrainedModel, config: dict[str, Any]) -> Tensor:
    """Picks distinct tokens one by one, each routed by a wide margin. The first and last ids come early."""
    vocab = config["vocab_size"]
    candidates = [vocab - 1, 0, *(torch.randperm(vocab - 2) + 1).tolist()]
    tokens: list[int] = []
    while len(tokens) < TOKENS:
        for token in candidates:
            _, routed = forward(model, torch.tensor([*tokens, token]))
            if not routed.numel() or margins(routed, config["num_experts_per_tok"]).min() >= MIN_ROUTING_MARGIN:
                tokens.append(token)
                candidates.remove(token)
                break
        else:
            raise WeakCheckpointError(f"no token is routed clearly at position {len(tokens)}")
    return torch.tensor(tokens)


def faulty_models(model: PreTrainedModel, config: dict[str, Any], family: Family) -> Iterator[tuple[str, Any]]:
    """Yields the model with one fault at a time."""
    for name, weight in model.named_parameters():
        if name.endswith("experts.down_proj"):
            parts = [(f"{name}[{e}] = 0", expert, 0.0) for e, expert in enumerate(weight)]
        elif name.endswith("bias"):
            parts = [(f"{name} = 0", weight, 0.0)]
        elif weight.dim() == 1:
            parts = [(f"{name} = 1", weight, 1.0)]
        else:
            continue
        for fault, part, value in parts:
            kept = part.clone()
            part.fill_(value)
            yield fault, model
            part.copy_(kept)
    for mistake in COMMON_MISTAKES + family.mistakes:
        mistaken = build(config | mistake)
        mistaken.load_state_dict(model.state_dict())
        yield str(mistake), mistaken


def logprob_error(logits: Tensor, want: Tensor) -> Tensor:
    """Returns the absolute error of every logprob."""
    return (logits.log_softmax(-1) - want.log_softmax(-1)).abs()


def write(name: str, folder: Path) -> str:
    """Writes a checkpoint from the current random state, and returns its figures."""
    family = FAMILIES[name]
    config: dict[str, Any] = {"model_type": name} | COMMON | family.config
    model = build(config)
    randomize(model, config)
    model.to(getattr(torch, family.dtype)).save_pretrained(folder, max_shard_size=family.shard_size)
    (folder / "generation_config.json").unlink()
    if not family.respell_config:
        published = config | {"architectures": [type(model).__name__], "torch_dtype": family.dtype}
        (folder / "config.json").write_text(json.dumps(published, indent=2, sort_keys=True) + "\n")

    model = load(folder, torch.float32)
    tokens = choose_tokens(model, config)
    logits, routed = forward(model, tokens)
    bf16_logits, bf16_routed = forward(load(folder, torch.bfloat16), tokens)
    error = logprob_error(bf16_logits, logits)
    figures = f"logit deviation {logits.std():.2f}, BF16 error {error.max():.3f} (mean {error.mean():.4f})"

    if routed.numel():
        safety = margins(routed, config["num_experts_per_tok"]).min() / (bf16_routed - routed).abs().max()
        if safety < MIN_SAFETY:
            raise WeakCheckpointError(f"a routing margin is only {safety:.1f} times BF16's error")
        figures += f", routing margin {safety:.1f}x"

    effect, fault = min(
        (float(logprob_error(forward(faulty, tokens)[0], logits).max() / error.max()), fault)
        for fault, faulty in faulty_models(model, config, family)
    )
    if effect < MIN_SAFETY:
        raise WeakCheckpointError(f"{fault} moves logprobs by only {effect:.1f} times BF16's error")

    expected = {"tokens": tokens.int(), "logits": logits, "bf16_error": torch.stack([error.max(), error.mean()])}
    save_file(expected, folder / "expected.safetensors")
    return f"{figures}, faintest fault {effect:.1f}x ({fault})"


def write_family(name: str) -> None:
    """Keeps the first seed that makes a good test."""
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            try:
                figures = write(name, folder)
            except WeakCheckpointError as weakness:
                print(f"{name}, seed {seed}: passed over, since {weakness}")
                continue
            shutil.rmtree(TESTDATA / name, ignore_errors=True)
            shutil.copytree(folder, TESTDATA / name, copy_function=shutil.copyfile)
            print(f"{name}, seed {seed}: {figures}")
            return
    raise SystemExit(f"{name}: none of {SEEDS} seeds makes a good test")


def main() -> None:
    """Writes the families named on the command line, or all."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(FAMILIES))
    names = parser.parse_args().families or list(FAMILIES)
    if unknown := sorted(set(names) - set(FAMILIES)):
        parser.error(f"unknown family: {', '.join(unknown)}")

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in names:
        write_family(name)


if __name__ == "__main__":
    main()
