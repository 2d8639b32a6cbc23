"""Trains a small byte-level MoE on PyTorch's own Python sources, for a set time.

Random weights hide outliers, sharp attention and skewed routing, and a GPU host may have no published checkpoint.
The heads have the sizes of published models, and all widths are multiples of 128, so that the same kernels run.
"""

import copy
import math
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from judge.draft_layer import DraftLayer
from judge.reference import DEVICE, round_to_bf16

COMMON: dict[str, Any] = {
    "vocab_size": 256,
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "num_experts_per_tok": 4,
    "norm_topk_prob": True,
    "max_position_embeddings": 2048,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "grouped-query": {
        "model_type": "qwen3_moe",
        "num_experts": 32,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 128,
    },
    "latent": {
        "model_type": "deepseek_v3",
        "n_routed_experts": 32,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 256,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    },
    "recurrent": {
        "model_type": "qwen3_next",
        "num_experts": 32,
        "shared_expert_intermediate_size": 256,
        "full_attention_interval": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
# Narrow enough for two cores. The heads keep their sizes.
SMALL: dict[str, Any] = {
    "num_hidden_layers": 2,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 128,
}

CORPUS_BYTES = 12 << 20
BATCH = 4  # texts in a step, each as long as the context
SHORT = 0.6  # of the time goes to more and shorter texts, in which attention sooner learns where to look
SHORTER = 16  # times
LEARNING_RATE = 1.5e-3
WARM_UP = 0.1  # of the time
BIAS_STEP = 2e-3


def configure(attention: str, small: bool, deep: bool) -> PreTrainedConfig:
    settings = COMMON | CONFIGS[attention] | (SMALL if small else {})
    if deep:  # a draft layer pays only beside many others. One of them is recurrent, since those train slowly
        layers = settings["num_hidden_layers"] = 3 * settings["num_hidden_layers"]
        settings["layer_types"] = ["linear_attention"] + (layers - 1) * ["full_attention"]
    return AutoConfig.for_model(**settings)


def read_sources(paths: Iterator[Path], size: int) -> Tensor:
    text = bytearray()
    while len(text) < size and (path := next(paths, None)):
        text += path.read_bytes()
    return torch.frombuffer(text, dtype=torch.uint8)


@cache
def sources() -> tuple[list[Path], list[Path]]:
    """Returns the files to train on, and every twentieth, which are held out. Their names' order mixes the folders."""
    paths = sorted(Path(torch.__file__).parent.rglob("*.py"), key=lambda path: (path.name[::-1], path))
    return [path for i, path in enumerate(paths) if i % 20], paths[::20]


def held_out_text() -> Tensor:
    return read_sources(iter(sources()[1]), CORPUS_BYTES // 20)


def draw(text: Tensor, texts: int, length: int) -> Tensor:
    """Returns [texts, length] tokens from random places."""
    starts = torch.randint(len(text) - length, (texts, 1), device=text.device)
    return text[starts + torch.arange(length, device=text.device)].long()


def balance(router: Any, _: Any, output: tuple[Tensor, Tensor, Tensor]) -> None:
    """Moves each expert's bias against its load, as DeepSeek-V3 does in place of an auxiliary loss."""
    bias, chosen = router.e_score_correction_bias, output[2].flatten()
    load = torch.zeros_like(bias).index_add_(0, chosen, bias.new_ones(len(chosen)))
    bias += BIAS_STEP * (load.mean() - load).sign()


def new_model(config: PreTrainedConfig) -> PreTrainedModel:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("dt_bias"):  # as in Mamba-2; with transformers' 1, a state would fade within a few tokens
            weight.uniform_(math.log(1e-3), math.log(1e-1))
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.register_forward_hook(balance)
    return model


def train(model: PreTrainedModel, draft: DraftLayer | None, seconds: float, folder: Path) -> float:
    """Writes a BF16 checkpoint, and returns its perplexity on held-out text."""
    config, trained = model.config, torch.nn.ModuleList([model, draft.mtp] if draft else [model]).train()
    text, context = read_sources(iter(sources()[0]), CORPUS_BYTES).to(DEVICE), config.max_position_embeddings
    # The model computes in BF16, which its grouped GEMMs need. The optimiser keeps the weights in float32.
    weights = list(trained.parameters())
    masters = [weight.data for weight in weights]
    round_to_bf16(trained)
    optimiser = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True)
    auxiliary = {"output_router_logits": True} if hasattr(config, "router_aux_loss_coef") else {}

    def step(rate: float, shorter: int) -> None:
        tokens = draw(text, BATCH * shorter, context // shorter)
        with torch.enable_grad():
            loss = model(tokens, labels=tokens, use_cache=False, **auxiliary).loss
            gradients = torch.autograd.grad(loss + draft.loss(tokens) if draft else loss, weights)
        for master, gradient in zip(masters, gradients, strict=True):
            master.grad = torch.empty_like(master).copy_(gradient)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimiser.param_groups[0]["lr"] = rate
        optimiser.step()
        torch._foreach_copy_(weights, masters)

    for shorter in 1, SHORTER:  # loads the kernels, before the clock starts
        step(0, shorter)
    began, steps = time.monotonic(), 0
    while (done := (time.monotonic() - began) / seconds) < 1:
        rate = LEARNING_RATE * min(done / WARM_UP, 1, 3 * (1 - done))  # up, level, and down for the last third
        step(rate, SHORTER if done < SHORT else 1)
        steps += 1

    trained.eval()
    model.save_pretrained(folder)
    if draft:
        draft.save(folder)
    held_out = held_out_text().to(DEVICE)
    batches = [draw(held_out, BATCH, context) for _ in range(4)]
    perplexity = float(torch.stack([model(t, labels=t, use_cache=False).loss for t in batches]).mean().exp())
    size = sum(weight.numel() for weight in weights) / 1e6
    print(f"{folder.name}: {size:.0f}M weights, {steps} steps of {BATCH * context} tokens, perplexity {perplexity:.2f}")
    return perplexity
