"""Measures how many of a trained draft layer's tokens shunt accepts, and what that gains, on held-out text."""

import argparse
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.request import Request, urlopen

import torch

from judge import training
from judge.draft_layer import DraftLayer
from judge.replies import token_id, with_device
from local_server import serving

SEQUENCES = 32
# shunt drafts at only some of the positions that transformers is asked about, so the two differ a little.
MOST_SHORTFALL, LEAST_DRAFTS = 0.15, 100
SETTINGS = {
    "none": ["--speculate", "none"],
    "1": ["--speculate", "mtp", "--num-speculative-tokens", "1"],
    "any": ["--speculate", "mtp"],
}
CASES = [(0, 1), (1, 1), (1, SEQUENCES)]  # a temperature, and the sequences at once


@dataclass(frozen=True)
class Run:
    texts: list[list[int]]  # with their prompts
    speed: float  # tokens a second
    drafted: float
    accepted: float


def counters(address: str) -> list[float]:
    with urlopen(f"http://{address}/metrics") as reply:
        text = reply.read().decode()
    patterns = [rf"^shunt_{name}_tokens_total\S* (\S+)" for name in ("drafted", "accepted")]
    return [sum(map(float, re.findall(pattern, text, re.MULTILINE))) for pattern in patterns]


def generate(address: str, prompts: list[list[int]], tokens: int, temperature: float, at_once: int) -> Run:
    def complete(seed: int) -> list[int]:
        body = {"prompt": prompts[seed], "max_tokens": tokens, "temperature": temperature, "seed": seed}
        body |= {"ignore_eos": True, "logprobs": 0, "return_tokens_as_token_ids": True}
        request = Request(f"http://{address}/v1/completions", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urlopen(request) as reply:
            return prompts[seed] + [token_id(name) for name in json.load(reply)["choices"][0]["logprobs"]["tokens"]]

    before, began = counters(address), time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        texts = list(pool.map(complete, range(len(prompts))))
    speed = len(prompts) * tokens / (time.perf_counter() - began)
    return Run(texts, speed, *(now - then for now, then in zip(counters(address), before, strict=True)))


def report(args: argparse.Namespace, flags: list[str], layer: DraftLayer) -> bool:
    """Prints a table, and holds the acceptance of greedy drafts of one token to transformers'."""
    context = layer.model.config.max_position_embeddings
    prompt_len, tokens = context // 4, min(context // 2, 128)
    torch.manual_seed(0)
    prompts = training.draw(training.held_out_text(), 2 * SEQUENCES, prompt_len).tolist()
    flags = ["--max-num-seqs", str(SEQUENCES), "--max-num-batched-tokens", str(context), *with_device(args, flags)]
    runs: dict[tuple[str, float, int], Run] = {}
    print("drafts  temperature  sequences  tokens/s   gain  drafted  accepted")
    for name, own in SETTINGS.items():
        with serving(args.shunt, args.folder, flags + own) as address:
            for temperature, at_once in CASES:
                some = min(8 * at_once, SEQUENCES)
                generate(address, prompts[-some:], tokens, temperature, at_once)  # the engine learns its costs
                run = runs[name, temperature, at_once] = generate(address, prompts[:some], tokens, temperature, at_once)
                gain, rate = run.speed / runs["none", temperature, at_once].speed, run.accepted / max(run.drafted, 1)
                figures = f"{run.speed:9.0f} {gain:6.2f} {run.drafted:8.0f} {rate:9.0%}"
                print(f"{name:6} {temperature:12} {at_once:10} {figures}")

    greedy = runs["1", 0, 1]
    want = layer.agreement(torch.tensor(greedy.texts), prompt_len + 1)
    print(f"transformers' draft layer guesses {want:.0%} of the greedy tokens")
    if greedy.drafted < LEAST_DRAFTS:
        print(f"{'' if args.small else 'FAILED: '}shunt found that drafts do not pay here, and made too few to compare")
        return bool(args.small)  # beside so few layers they may well not
    holds = greedy.accepted / greedy.drafted >= want - MOST_SHORTFALL
    if not holds:
        print(f"FAILED: shunt accepts {greedy.accepted / greedy.drafted:.0%} of its greedy drafts of one token")
    return holds
