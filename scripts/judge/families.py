"""The mode "families": each larger family at a published model's widths, with random weights."""

import argparse
import random
import shutil
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import real_widths
from judge.bounds import compare, random_bounds
from judge.reference import DEVICE, logits_of, predictions, round_to_bf16
from judge.replies import Request, run_shunt, with_device

# A prompt's length, and the tokens to generate.
# The longest are longer than a step, a window and a chunk of the delta rule.
LENGTHS = [(700, 0), (130, 0), (33, 0), (2, 0), (1, 24), (20, 40), (90, 56), (120, 72), (600, 88)]
FLAGS = ["--max-model-len", "1024", "--max-num-seqs", "8", "--max-num-batched-tokens", "256"]
AT_ONCE = 3  # families. Each holds a float32 model, and a CUDA context for shunt


def check_family(name: str, args: argparse.Namespace, flags: list[str], folder: Path, turn: threading.Lock) -> bool:
    """Only shunt runs out of turn: transformers builds its models through global state."""
    with turn, torch.no_grad(), torch.device(DEVICE):
        model = real_widths.write(name, folder, args.small)
        torch.cuda.empty_cache()
    draw = random.Random(0)
    requests = [Request(draw.choices(range(real_widths.VOCAB), k=length), more) for length, more in LENGTHS]
    scored = run_shunt(args.shunt, str(folder), flags, requests)
    shutil.rmtree(folder)
    with turn, torch.no_grad():
        exact = [logits_of(model, sequence) for sequence in scored]
        round_to_bf16(model)
        rounded = [logits_of(model, sequence) for sequence in scored]
        holds, first = [], sum(not request.generate for request in requests)
        for phase, some in ("prefill", slice(first)), ("decode", slice(first, None)):
            want, bf16 = (predictions(logits[some], scored[some]) for logits in (exact, rounded))
            holds.append(compare(f"{name}, {phase}", scored[some], want, bf16, random_bounds))
    return all(holds)


def check(args: argparse.Namespace, flags: list[str], scratch: Path) -> bool:
    names, turn = args.families or list(real_widths.FAMILIES), threading.Lock()
    if unknown := sorted(set(names) - set(real_widths.ALL_FAMILIES)):
        raise SystemExit(f"unknown family: {', '.join(unknown)}")
    flags = FLAGS + with_device(args, flags)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        checks = {name: pool.submit(check_family, name, args, flags, scratch / name, turn) for name in names}
    for name, check in checks.items():
        if error := check.exception():
            traceback.print_exception(error)
        print(f"{name}: {'ok' if not error and check.result() else 'FAILED'}")
    return all(not check.exception() and check.result() for check in checks.values())
