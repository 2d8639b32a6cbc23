"""The modes "train" and "judge": a small model that was trained on the spot, in BF16, FP8 and 4 bits."""

import argparse
import copy
import random
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig, PreTrainedModel

from judge import drafting, training
from judge.bounds import Distance, compare
from judge.draft_layer import DraftLayer
from judge.reference import DEVICE, predictions, round_to_bf16
from judge.replies import Request, Scored, run_shunt, with_device
from judge.schemes import BF16, BLOCK_FP8, Scheme, schemes_of
from packers import RoundedInputs, cast_rows_to_fp8, round_rows_to_int8
from tiny_checkpoints import write_config

MAX_PERPLEXITY = 6.0  # of a held-out byte. A model above it has hardly left its random start
QUANTISED_FACTOR = 1.25

# The lengths of texts, as shares of the context, which is also the size of a step.
SCORED_SHARES = [0.64, 0.999, 0.93, 0.999, 0.81, 0.999, 0.25, 0.064, 0.016]
DECODE_SHARES = [0.9, 0.7, 0.5, 0.3, *(0.12 * 0.93**i for i in range(36))]
SEQUENCES_AT_ONCE = 13  # in transformers


@dataclass(frozen=True)
class Workload:
    """Requests on held-out text.

    shunt scores a prompt in short chunks, since each position costs a row of logits. Long chunks have other kernels.
    So the texts are also cut at many places, and the token after each cut is asked for. Those prompts fill whole
    steps, and most straddle two, so that their second chunk attends to a cached first.
    """

    texts: list[Request]
    decodes: list[Request]
    cuts: list[tuple[int, int]]  # a text's index, and a length

    @staticmethod
    def draw(context: int) -> "Workload":
        torch.manual_seed(0)
        text = training.held_out_text()

        def prompt(share: float) -> Any:
            return training.draw(text, 1, max(2, int(share * context)))[0].tolist()

        texts = [Request(prompt(share)) for share in SCORED_SHARES]
        # They end one by one, so the batch takes every size. They sample, since greedy text soon repeats itself.
        decodes = [Request(prompt(share), context // 32 + 2 * i, seed=i) for i, share in enumerate(DECODE_SHARES)]
        cuts = [(i, length) for i, text in enumerate(texts) for length in range(context // 4, len(text.prompt), 9)]
        random.Random(0).shuffle(cuts)
        return Workload(texts, decodes, cuts)

    def requests(self) -> list[Request]:
        cut = [Request(self.texts[i].prompt[:length], 1, seed=length) for i, length in self.cuts]
        return self.texts + cut + self.decodes

    def phases(self) -> dict[str, slice]:
        first, second = len(self.texts), len(self.texts) + len(self.cuts)
        return {"prefill": slice(first), "long chunks": slice(first, second), "decode": slice(second, None)}

    def logits(self, model: PreTrainedModel, scored: list[Scored]) -> list[Tensor]:
        """Returns transformers' logits for each request. Those after a cut are a row of its text's."""
        texts, _, decodes = (scored[phase] for phase in self.phases().values())
        whole = batched_logits(model, texts + decodes)
        return whole[: len(texts)] + [whole[i][length - 1 : length] for i, length in self.cuts] + whole[len(texts) :]


def engine_flags(args: argparse.Namespace, config: PreTrainedConfig, flags: list[str]) -> list[str]:
    limits = ["--max-num-seqs", "64", "--max-num-batched-tokens", str(config.max_position_embeddings)]
    return limits + with_device(args, flags)


def write_folder(folder: Path, config: PreTrainedConfig, scheme: Scheme) -> Path:
    folder.mkdir()
    write_config(folder, config.to_dict() | {"quantization_config": scheme.config})
    return folder


def batched_logits(model: PreTrainedModel, sequences: list[Scored]) -> list[Tensor]:
    """Padding goes at the end, where no position that counts can see it."""
    logits = []
    for first in range(0, len(sequences), SEQUENCES_AT_ONCE):
        batch = sequences[first : first + SEQUENCES_AT_ONCE]
        inputs = pad_sequence([torch.tensor(sequence.tokens[:-1]) for sequence in batch], batch_first=True)
        for rows, sequence in zip(model(inputs.to(DEVICE), use_cache=False).logits.cpu(), batch, strict=True):
            logits.append(rows[: len(sequence.tokens) - 1][-len(sequence.ids) :])
    return logits


def load_float32(config: PreTrainedConfig, weights: dict[str, Tensor]) -> PreTrainedModel:
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None,
        config=copy.deepcopy(config),
        state_dict={name: weight.cpu() for name, weight in weights.items()},
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    if any(report.values()):
        raise SystemExit(f"transformers does not load the checkpoint cleanly: {report}")
    return model.to(DEVICE)


def as_users_run(model: PreTrainedModel, scheme: Scheme, flags: list[str]) -> AbstractContextManager[Any]:
    """Turns the model to BF16. Within the context, quantised matrices take their inputs as the scheme has them."""
    round_to_bf16(model)
    matrices = [w for name, w in model.named_parameters() if ".experts." in name or re.search(scheme.packed, name)]
    if scheme is BLOCK_FP8:
        return RoundedInputs(matrices, cast_rows_to_fp8)
    if scheme is not BF16 and ("--device", "cpu") in pairwise(flags):
        return RoundedInputs(matrices, round_rows_to_int8)
    model.set_experts_implementation("grouped_mm")
    return nullcontext()


def bounds(scheme: Scheme, theirs: Distance) -> dict[str, float]:
    """The largest error has none: it is wherever rounding happens to change an expert."""
    factor = 1 if scheme is BF16 else QUANTISED_FACTOR
    return {"next_mean": factor * theirs.next_mean, "mean": factor * theirs.mean}


def check(args: argparse.Namespace, flags: list[str], _: Path) -> bool:
    if not (args.folder / "model.safetensors").is_file():
        raise SystemExit(f"{args.folder} has no model.safetensors; the mode train writes one")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would compile a kernel for each length
    config, tensors = AutoConfig.from_pretrained(args.folder), load_file(args.folder / "model.safetensors", DEVICE)
    work = Workload.draw(config.max_position_embeddings)
    flags, runs, holds = engine_flags(args, config, flags), [], []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as pool:
        for scheme in schemes_of(config.model_type):
            stored, restored = scheme.quantise(tensors)
            folder = write_folder(Path(scratch) / scheme.name, config, scheme)
            save_file(stored, folder / "model.safetensors")
            runs.append((scheme, restored, pool.submit(run_shunt, args.shunt, str(folder), flags, work.requests())))
        for scheme, restored, run in runs:
            title, model = f"{args.folder.name}, {scheme.name}", load_float32(config, restored)
            if error := run.exception():  # the other precisions are still worth judging
                print(f"{title} FAILED: {error}")
                holds.append(False)
                continue
            scored = run.result()
            exact = work.logits(model, scored)
            with as_users_run(model, scheme, flags):
                rounded = work.logits(model, scored)
            for phase, some in work.phases().items():
                want, theirs = (predictions(logits[some], scored[some]) for logits in (exact, rounded))
                holds.append(compare(f"{title}, {phase}", scored[some], want, theirs, partial(bounds, scheme)))
    return all(holds)


def compile_kernels(args: argparse.Namespace, config: PreTrainedConfig, flags: list[str]) -> None:
    """Starts shunt on random weights in each precision, which fills its kernel cache."""
    request = Request([0], 1).line(0).encode()
    with tempfile.TemporaryDirectory() as scratch:
        for scheme in schemes_of(config.model_type):
            folder = write_folder(Path(scratch) / scheme.name, config, scheme)
            command = ["nice", args.shunt, "batch", str(folder), "--load-format", "dummy", "-i", "-", "-o", "-"]
            command += engine_flags(args, config, flags)
            subprocess.run(command, input=request, stdout=subprocess.DEVNULL, check=False)


def train(args: argparse.Namespace, flags: list[str], cache: Path) -> bool:
    if args.seconds <= 0:
        raise SystemExit("--seconds must be above 0")
    if args.folder.exists() and (not args.folder.is_dir() or any(args.folder.iterdir())):
        raise SystemExit(f"{args.folder} is not an empty folder; remove it, or name a new one")
    if args.drafts and args.attention != "recurrent":
        raise SystemExit("--drafts needs the attention recurrent, whose family has a draft layer")
    config = training.configure(args.attention, args.small, deep=args.drafts)
    with ThreadPoolExecutor(1) as meanwhile:
        if args.judge:
            meanwhile.submit(compile_kernels, args, config, flags)
        model = training.new_model(config)
        draft = DraftLayer(model) if args.drafts else None
        perplexity = training.train(model, draft, args.seconds, args.folder)
    if draft:
        return drafting.report(args, flags, draft)
    del model
    torch.cuda.empty_cache()
    learnt = args.small or perplexity <= MAX_PERPLEXITY
    if not learnt:
        print(f"{args.folder.name} FAILED to reach a perplexity of {MAX_PERPLEXITY}; give it more --seconds")
    holds = not args.judge or check(args, flags, cache)
    return learnt and holds
