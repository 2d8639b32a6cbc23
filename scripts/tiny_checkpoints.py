#!/usr/bin/env python3
"""Has transformers write a tiny checkpoint of each model family, with the logits to expect of it.

    python scripts/tiny_checkpoints.py [FAMILY ...]

models/testdata/FAMILY gets config.json, the weights under the names that published checkpoints use, and
expected.safetensors:

    tokens      I32 [n]
    logits      F32 [n, vocab]  of transformers in float32
    bf16_error  F32 [2]         the largest and the mean absolute logprob error of transformers in BF16

A quantised checkpoint is packed by packers.py, and transformers runs the weights that it stands for. Where the
scheme has FP8 activations, each input of those weights is cast to FP8 as well. Where weights are integers, the run in
BF16 rounds their inputs to 8 bits.

Before it writes them, the script proves that the logits can tell a wrong model from a right one: losing any
expert, norm, bias or setting moves them far beyond BF16's error, and BF16's rounding changes no routing
and no indexer's picks.
"""

import argparse
import copy
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, DynamicCache, PreTrainedModel
from transformers.models.glm5_next import modeling_glm5_next as glm5_next

from packers import PACKERS, RoundedInputs, cast_rows_to_fp8, round_rows_to_int8
from tiny_common import COMMON, COMMON_MISTAKES, Family
from tiny_families import FAMILIES
from tiny_formats import FORMATS
from tiny_hybrids import HYBRIDS
from tiny_names import publish_deepseek_v4, publish_minimax_m3
from tiny_sparse import SPARSE

CHECKPOINTS = FAMILIES | SPARSE | HYBRIDS | FORMATS
TESTDATA = Path(__file__).resolve().parent.parent / "models" / "testdata"
Writer = Callable[[str, Path, Path], str]  # as write

LOGIT_DEVIATION = 2.0
SCORE_DEVIATION = 1.5  # of attention's scores: a few positions get most of the weight
MIN_PICKING_MARGIN = 0.14  # as Family.routing_margin for an indexer's scores, over their root mean square
MIN_SAFETY = 8.0  # a margin, and the effect of a fault, in multiples of BF16's largest error
SEEDS = 60

QWEN_NESTING = ("model.language_model.", "lm_head.", "model.visual.merger.norm.weight")
# For a model with a vision tower: the published prefixes of the text model's body and head, and of a tower's tensor.
NESTED = {
    "gemma4": ("model.language_model.", "lm_head.", "model.vision_tower.std_bias"),
    "glm5_next": ("model.language_model.", "lm_head.", "model.visual.post_layernorm.weight"),
    "kimi_k25": ("language_model.model.", "language_model.lm_head.", "mm_projector.pre_norm.weight"),
    "minimax_m3_vl": (
        "language_model.model.",
        "language_model.lm_head.",
        "vision_tower.vision_model.pre_layrnorm.bias",
    ),
    "qwen3_5": QWEN_NESTING,
    "qwen3_5_moe": QWEN_NESTING,
    "qwen3_vl_moe": QWEN_NESTING,
    "qwen4_exp": QWEN_NESTING,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1, "depth": 1}


class Glm5NextForCausalLM(glm5_next.Glm5NextPreTrainedModel):  # type: ignore[misc]
    """transformers has this text model's head only beside the vision tower. The script compares the whole with this."""

    config: transformers.Glm5NextTextConfig

    def __init__(self, config: transformers.Glm5NextTextConfig) -> None:
        super().__init__(config)
        self.model = glm5_next.Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_config(cls, config: transformers.Glm5NextTextConfig, **settings: Any) -> Any:
        return cls._from_config(config, **settings)

    def forward(self, tokens: Tensor, **settings: Any) -> SimpleNamespace:
        return SimpleNamespace(logits=self.lm_head(self.model(tokens, **settings).last_hidden_state))


def class_of(config: transformers.PreTrainedConfig) -> Any:
    return Glm5NextForCausalLM if config.model_type == "glm5_next_text" else AutoModelForCausalLM


class WeakCheckpointError(Exception):
    """The weights of one seed make a poor test."""


def build(config: dict[str, Any]) -> PreTrainedModel:
    """Returns a float32 model. transformers edits the dictionaries that it is given, so it gets a copy."""
    settings = AutoConfig.for_model(**json.loads(json.dumps(config)))
    return (
        class_of(settings)
        .from_config(
            settings,
            dtype=torch.float32,
            attn_implementation="eager",
            experts_implementation="eager",
        )
        .eval()
    )


def load(folder: Path, dtype: torch.dtype) -> PreTrainedModel:
    """Reads a checkpoint as a user of transformers would, and insists on every tensor."""
    model, report = class_of(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    if any(report.values()):
        raise RuntimeError(f"{folder} does not load cleanly: {report}")
    return model


def tensors_of(model: PreTrainedModel) -> list[tuple[str, Tensor]]:
    """Returns the parameters, and the buffers that are trained: routers' biases and layers' gains."""
    trained = [(name, b) for name, b in model.named_buffers() if name.endswith(("bias", "layer_scalar"))]
    return [*model.named_parameters(), *trained]


def randomize(model: PreTrainedModel, config: dict[str, Any], tokens: int, own_gains: dict[str, float]) -> None:
    """Draws weights that keep activations near 1, with values that BF16 and F16 both hold exactly."""
    hidden = config["hidden_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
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
        "conv1d": 3.0,
        "dt_bias": 3.0,
        "linear_attn.norm": 3.0,
        "e_score_correction_bias": 0.3,
    }
    if config["model_type"] == "gpt_oss":  # some values must reach its swiglu_limit
        gains = {"down_proj_bias": 1.0, "gate_up_proj": 4.0} | gains | {"down_proj": 0.06}
    if "kv_lora_rank" in config:  # YaRN sharpens the scores
        gains |= {"q_proj": 0.7, "q_b_proj": 0.7}
    if "hc_mult" in config:  # attention and every setting of the streams must matter
        gains |= {"position_bias": 2.0, "compressor.kv_norm": 2.0, "attn.kv_norm": 1.6, ".fn": 1.5, "hc_fn": 2.0}
        gains |= {"mlp.gate.weight": 2.0, "e_score_correction_bias": 0.5, "down_proj": 1.2}
    gains = own_gains | gains | own_gains  # first in order, and with their own values
    norm_offset = float("linear_key_head_dim" in config or "dense_intermediate_size" in config)
    for name, weight in tensors_of(model):
        gain = next((gain for part, gain in gains.items() if part in name), 1.0)
        if name.endswith("A_log"):
            weight.uniform_(0.02, 0.5).log_()  # a state outlasts a chunk
        elif name.endswith("scale"):  # this and the next are a hyper-connection's
            weight.uniform_(-1.2, -0.6)
        elif name.endswith("base"):
            weight.copy_(torch.linspace(-3, 1, len(weight))[torch.randperm(len(weight))])
        elif name.endswith("sinks"):
            weight.uniform_(2, 5)
        elif name.endswith("bias"):
            weight.normal_(0, 0.5 * gain)
        elif weight.dim() == 1:
            # With mixed signs, a tied embedding does not simply predict the token that it was given.
            weight.uniform_(0.5 * gain, 1.5 * gain).mul_(torch.randn_like(weight).sign())
            weight.sub_(0 if "linear_attn" in name else norm_offset)
        else:
            weight.normal_(0, gain / weight.shape[-1] ** 0.5)

    for name, table in model.named_buffers():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), config["n_routed_experts"]).topk(table.shape[1]).indices)

    logits, _ = forward(model, torch.randint(config["vocab_size"], (tokens,)))
    if norm := getattr(model.model, "norm", None) or getattr(model.model, "norm_f", None):
        norm.weight.add_(norm_offset).mul_(LOGIT_DEVIATION / logits.std()).sub_(norm_offset)
    else:
        model.lm_head.weight.mul_(LOGIT_DEVIATION / logits.std())
    for _, weight in tensors_of(model):
        weight.copy_(weight.bfloat16().half().bfloat16())


def router_scores(router: Any, args: tuple[Tensor, ...]) -> Tensor:
    """Returns what a router ranks its experts by. Other functions are stretched to about a logit's slope."""
    if hasattr(router, "per_expert_scale"):
        return torch.as_tensor(router.forward(*args)[0]).log()
    hidden = args[0].to(router.weight.dtype)
    logits = torch.nn.functional.linear(hidden, router.weight, getattr(router, "bias", None)).float()
    bias = getattr(router, "e_score_correction_bias", args[1] if len(args) > 1 else None)
    if hasattr(router, "score_fn"):  # the root of a softplus
        return 2 * (router.score_fn(logits) + bias)
    return logits if bias is None else 4 * (logits.sigmoid() + bias)


def forward(model: PreTrainedModel, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [..., n]. Returns the logits, [..., n, vocab], and router scores, [sparse layers, ..., n, experts]."""
    routed: list[Tensor] = []
    hooks = [
        module.register_forward_hook(
            lambda router, args, _: routed.append(router_scores(router, args).view(*tokens.shape, -1))
        )
        for module in model.modules()
        if type(module).__name__.endswith("Router") and not hasattr(module, "tid2eid")
    ]
    logits = model(tokens.view(-1, tokens.shape[-1]), use_cache=False).logits.view(*tokens.shape, -1)
    for hook in hooks:
        hook.remove()
    return logits.float(), torch.stack(routed) if routed else torch.empty(0)


@contextmanager
def watching_indexers(model: PreTrainedModel) -> Iterator[list[tuple[Tensor, int]]]:
    """Collects each indexer's scores, [sequences, ..., n, candidates], over their size, and its top-k."""
    seen: list[tuple[Tensor, int]] = []
    source = sys.modules[type(model.model).__module__]
    select = getattr(source, "select_topk_indices", None)

    def watch(scores: Tensor, budget: int) -> Any:
        size = scores.where(scores.isfinite(), torch.nan).square().nanmean(-1, keepdim=True).sqrt()
        if scores.shape[-1] > budget:
            seen.append((scores / size, budget))
        return select(scores, budget) if select else None

    with patch.object(source, "select_topk_indices", watch, create=True):
        yield seen


def picking_margins(seen: list[tuple[Tensor, int]], sequences: int) -> Tensor:
    """Returns how far each sequence's closest pick is from going another way."""
    gaps = [gap(scores, budget).nan_to_num(torch.inf).flatten(1).amin(1) for scores, budget in seen]
    return torch.stack([torch.full((sequences,), torch.inf), *gaps]).amin(0)


def picking_safety(seen: list[tuple[Tensor, int]], rounded: list[tuple[Tensor, int]]) -> float:
    """Returns the least margin of a pick over the mean error that rounding gives a score."""
    errors = [(a - b).abs().where(a.isfinite(), torch.nan) for (a, _), (b, _) in zip(seen, rounded, strict=True)]
    return float(picking_margins(seen, 1) / max(error.nanmean() for error in errors))


def gap(scores: Tensor, chosen: int) -> Tensor:
    best = scores.topk(chosen + 1).values
    return best[..., -2] - best[..., -1]


def margins(routed: Tensor, config: dict[str, Any]) -> Tensor:
    """Returns how far each routing decision is from going another way, [sparse layers, ..., n]."""
    chosen = next(config[k] for k in ("num_experts_per_tok", "num_experts_per_token", "top_k_experts") if k in config)
    if config.get("n_group", 1) == 1:
        return gap(routed, chosen)
    groups = routed.unflatten(-1, (config["n_group"], -1))
    scores = groups.topk(1 if "topk_method" in config else 2).values.mean(-1)
    left_out = scores < scores.topk(config["topk_group"]).values[..., -1:]
    within = groups.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
    return torch.minimum(gap(scores, config["topk_group"]), gap(within, chosen))


def choose_tokens(model: PreTrainedModel, config: dict[str, Any], family: Family) -> Tensor:
    """Picks tokens one by one, unused ones first, each decided by wide margins. The first and last ids come early."""
    vocab = config["vocab_size"]
    candidates = [vocab - 1, 0, *(torch.randperm(vocab - 2) + 1).tolist()]
    tokens: list[int] = []
    while len(tokens) < family.tokens:
        for some in torch.tensor(candidates).split(8):
            with watching_indexers(model) as picked:
                _, routed = forward(model, torch.tensor([[*tokens, token] for token in some]))
            wide = picking_margins(picked, len(some)) >= MIN_PICKING_MARGIN
            if routed.numel():
                wide &= margins(routed, config).amin((0, 2)) >= family.routing_margin
            if len(clear := some[wide]):
                tokens.append(int(clear[0]))
                after = candidates.index(tokens[-1]) + 1
                candidates = candidates[after:] + candidates[:after]
                break
        else:
            raise WeakCheckpointError(f"no token is routed clearly at position {len(tokens)}")
    return torch.tensor(tokens)


def faulty_models(model: PreTrainedModel, config: dict[str, Any], family: Family) -> Iterator[tuple[str, Any]]:
    """Yields the model with one fault at a time. That of a precision need only show its experts and own mistakes."""
    of_precision = family.packed or family.fp8_cache
    for name, weight in tensors_of(model):
        if name.endswith("experts.down_proj"):
            parts = [(f"{name}[{e}] = 0", expert, 0.0) for e, expert in enumerate(weight)]
        elif of_precision:
            continue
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
    for suffix, attribute, wrong in family.patches:
        patched = copy.deepcopy(model)
        for name, module in patched.named_modules():
            if name.endswith(suffix):
                setattr(module, attribute, wrong)
        yield f"another {suffix}.{attribute}", patched
    common = [] if of_precision else [m for m in COMMON_MISTAKES if m.keys().isdisjoint(family.lacks)]
    for mistake in common + family.mistakes:
        mistaken = build(config | mistake)
        mistaken.load_state_dict(model.state_dict(), strict="indexer_types" not in mistake)
        yield str(mistake), mistaken


def logprob_error(logits: Tensor, want: Tensor) -> Tensor:
    """Returns the absolute error of every logprob."""
    return (logits.log_softmax(-1) - want.log_softmax(-1)).abs()


def pack(plain: Path, folder: Path, family: Family) -> None:
    """Packs the checkpoint in plain into folder, and leaves in plain the weights that the result stands for."""
    quantization = family.config.get("quantization_config", {})
    tensors = load_file(plain / "model.safetensors")
    stored: dict[str, Tensor] = {}
    for name, weight in tensors.items():
        if re.search(family.packed, name):
            # Rows and blocks of unlike sizes make a misplaced scale show.
            sizes = torch.linspace(0.6, 1.3, weight.shape[-2])[:, None] * torch.linspace(1.3, 0.6, weight.shape[-1])
            method = family.config.get("expert_dtype") if ".experts." in name else None
            usual: tuple[str, str, dict[str, Any]] = ("", method or quantization.get("quant_method"), {})
            _, packer, settings = next(p for p in (*family.packers, usual) if re.search(p[0], name))
            parts, tensors[name] = PACKERS[packer](weight.float() * sizes, quantization | settings | {"name": name})
            stored |= {name.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
        else:
            stored[name] = weight
    for path, contents in (folder, stored), (plain, tensors):
        save_file({name: tensor.contiguous().clone() for name, tensor in contents.items()}, path / "model.safetensors")


def nest(name: str, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Moves a text model to its place beside a vision tower, of which it adds one tensor. Returns the new config."""
    body, head, tower = NESTED[name]
    tensors = {
        re.sub(r"^lm_head\.", head, re.sub(r"^model\.", body, key)): tensor.clone()
        for key, tensor in load_file(folder / "model.safetensors").items()
    }
    if name == "minimax_m3_vl":
        tensors = publish_minimax_m3(tensors)
    if name == "qwen3_vl_moe":
        tensors |= {key: tensor.mT.contiguous() for key, tensor in tensors.items() if ".experts." in key}
    save_file(tensors | {tower: torch.ones(16)}, folder / "model.safetensors")
    outer = {"tie_word_embeddings": name == "gemma4", "projection_hidden_size": 16, "vision_config": TOWER}
    return outer | {"model_type": name, "text_config": config}


def write_config(folder: Path, config: dict[str, Any]) -> None:
    (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def cast_inputs_to_fp8(model: PreTrainedModel, packed: str) -> None:
    """Casts the input of every matrix that the pattern names, as shunt does.

    That leaves out MLA's kv_b_proj, whose input is the KV cache, and those from which an indexer's picks follow.
    """
    uncast = "kv_b_proj|indexer|q_a_proj" if hasattr(model.config, "index_topk") else "kv_b_proj"
    weights = [
        weight
        for name, weight in model.named_parameters()
        if (".experts." in name or re.search(packed, name)) and not re.search(uncast, name)
    ]
    model.forward = RoundedInputs(weights, cast_rows_to_fp8).around(model.forward)


class FP8Cache(DynamicCache):  # type: ignore[misc]
    """Rounds what it is given to FP8: keys and values, or the two parts of a latent row."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        keys, values = (t.to(torch.float8_e4m3fn).to(t.dtype) for t in (keys, values))
        return super().update(keys, values, *args, **kwargs)


def load_oracle(plain: Path, dtype: torch.dtype, family: Family) -> PreTrainedModel:
    model = load(plain, dtype)
    quantization = family.config.get("quantization_config", {})
    if quantization.get("activation_scheme") == "dynamic" and family.config.get("expert_dtype") != "fp4":
        cast_inputs_to_fp8(model, family.packed)
    elif family.fp8_inputs:
        weights = [weight for name, weight in model.named_parameters() if re.search(family.fp8_inputs, name)]
        model.forward = RoundedInputs(weights, cast_rows_to_fp8).around(model.forward)
    if family.fp8_cache:
        model.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"past_key_values": FP8Cache()}), with_kwargs=True
        )
    return model


def integer_weights(model: PreTrainedModel, family: Family) -> list[Tensor]:
    quantization = family.config.get("quantization_config", {})
    groups = quantization.get("config_groups", {}).values()
    if "bits" not in quantization and not any(group["weights"]["type"] == "int" for group in groups):
        return []
    return [
        weight for name, weight in model.named_parameters() if ".experts." in name or re.search(family.packed, name)
    ]


def save(name: str, family: Family, folder: Path, plain: Path) -> dict[str, Any]:
    """Saves a model from the current random state, and returns its config. plain gets what transformers runs."""
    common = {key: value for key, value in COMMON.items() if key not in family.lacks}
    published: dict[str, Any] = {"model_type": name.partition("-")[0]} | common | family.config
    config = {key: value for key, value in published.items() if key != "quantization_config"} | family.hints
    model = build(config)
    randomize(model, config, family.tokens, family.gains)
    model.to(getattr(torch, family.dtype)).save_pretrained(
        plain, max_shard_size=family.shard_size, save_original_format=not family.stacked
    )
    (plain / "generation_config.json").unlink(missing_ok=True)
    shutil.copytree(plain, folder)
    if family.packed:
        pack(plain, folder, family)
    if family.modelopt_file:
        (folder / "hf_quant_config.json").write_text(
            json.dumps({"quantization": family.modelopt_file}, indent=2) + "\n"
        )
    if name.startswith("deepseek_v4-fp4"):
        tensors = publish_deepseek_v4(load_file(folder / "model.safetensors"))
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors")
    if not family.respell_config:
        published |= {"architectures": [type(model).__name__], "torch_dtype": family.dtype}
        write_config(folder, nest(name, folder, published) if name in NESTED else published)
    return config


def write(name: str, folder: Path, plain: Path) -> str:
    """Writes a checkpoint and what to expect of it, and returns its figures."""
    family = CHECKPOINTS[name]
    config = save(name, family, folder, plain)
    model = load_oracle(plain, torch.float32, family)
    tokens = choose_tokens(model, config, family)
    with watching_indexers(model) as picked:
        logits, routed = forward(model, tokens)
    bf16 = load_oracle(plain, torch.bfloat16, family)
    with RoundedInputs(integer_weights(bf16, family), round_rows_to_int8), watching_indexers(bf16) as bf16_picked:
        bf16_logits, bf16_routed = forward(bf16, tokens)
    if name in NESTED:
        write_config(plain, nest(name, plain, config | family.nested_hints))
        whole = AutoModelForImageTextToText.from_pretrained(plain, dtype=torch.float32)
        torch.testing.assert_close(forward(whole, tokens)[0], logits, rtol=0, atol=1e-3)
    error = logprob_error(bf16_logits, logits)
    figures = f"logit deviation {logits.std():.2f}, BF16 error {error.max():.3f} (mean {error.mean():.4f})"

    if routed.numel():
        safety = margins(routed, config).min() / (bf16_routed - routed).abs().max()
        if safety < MIN_SAFETY:
            raise WeakCheckpointError(f"a routing margin is only {safety:.1f} times BF16's error")
        figures += f", routing margin {safety:.1f}x"

    if picked:
        safety = picking_safety(picked, bf16_picked)
        if safety < MIN_SAFETY:
            raise WeakCheckpointError(f"a picking margin is only {safety:.1f} times BF16's error")
        figures += f", picking margin {safety:.1f}x"

    effect, fault = min(
        (float(logprob_error(forward(faulty, tokens)[0], logits).max() / error.max()), fault)
        for fault, faulty in faulty_models(model, config, family)
    )
    if effect < MIN_SAFETY:
        raise WeakCheckpointError(f"{fault} moves logprobs by only {effect:.1f} times BF16's error")

    expected = {"tokens": tokens.int(), "logits": logits, "bf16_error": torch.stack([error.max(), error.mean()])}
    save_file(expected, folder / "expected.safetensors")
    return f"{figures}, faintest fault {effect:.1f}x ({fault})"


def write_family(name: str, write: Writer, parent: Path) -> None:
    """Keeps the first seed that makes a good test."""
    for seed in range(SEEDS):
        torch.manual_seed(seed)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            try:
                figures = write(name, folder, Path(scratch) / "plain")
            except WeakCheckpointError as weakness:
                print(f"{name}, seed {seed}: passed over, since {weakness}")
                continue
            shutil.rmtree(parent / name, ignore_errors=True)
            shutil.copytree(folder, parent / name, copy_function=shutil.copyfile)
            print(f"{name}, seed {seed}: {figures}")
            return
    raise SystemExit(f"{name}: none of {SEEDS} seeds makes a good test")


def write_named(description: str | None, known: Collection[str], write: Writer, parent: Path) -> None:
    """Writes the checkpoints named on the command line, or all."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(known))
    names = parser.parse_args().families or list(known)
    if unknown := sorted(set(names) - set(known)):
        parser.error(f"unknown family: {', '.join(unknown)}")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    for name in names:
        write_family(name, write, parent)


if __name__ == "__main__":
    write_named(__doc__, CHECKPOINTS, write, TESTDATA)
