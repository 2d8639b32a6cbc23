#!/usr/bin/env python3
"""Measures the cache in host memory through `shunt serve` on random weights, and passes a cache between two servers.

    python scripts/cache_figures.py SHAPE_FOLDER [--shunt BINARY] [-- FLAGS OF EVERY SERVER]

One server has the tier and one has not, in turn. Each gets conversations of 16,000 to 32,000 tokens, together four
times its device's cache. Their first turns repeat nothing, and so show what the tier costs. Their second turns show
what it gains. The first server also computes one long prompt before all that, and loads it from host memory afterwards.

Then two servers with a few layers each share the device. One hands a prompt over, and both must give the same bits.
"""

import argparse
import json
import math
import os
import random
import secrets
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

PAGE = 16

Json = dict[str, Any]


@dataclass
class Server:
    """One that is ready."""

    url: str
    device_tokens: int
    start_seconds: float

    def complete(self, prompt: list[int], tokens: int, **fields: Any) -> tuple[Json, float]:
        """Return a reply, and the seconds that it took."""
        body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "seed": 1} | fields).encode()
        began = time.perf_counter()
        with urllib.request.urlopen(
            urllib.request.Request(self.url + "/completions", body, {"Content-Type": "application/json"})
        ) as reply:
            return json.load(reply), time.perf_counter() - began

    def complete_all(self, prompts: list[list[int]], tokens: int) -> tuple[list[Json], float]:
        """Send all prompts at once. Return the replies, and the seconds until the last."""
        began = time.perf_counter()
        with ThreadPoolExecutor(len(prompts)) as clients:
            replies = list(clients.map(lambda prompt: self.complete(prompt, tokens)[0], prompts))
        return replies, time.perf_counter() - began


@contextmanager
def serve(args: argparse.Namespace, *flags: str) -> Iterator[Server]:
    """Run a server on a free port."""
    command = [
        args.shunt,
        "serve",
        args.shape,
        "--load-format",
        "dummy",
        "--port",
        "0",
        "--log-format",
        "json",
        "--log-level",
        "info",
    ]
    began, logged = time.perf_counter(), {}
    with subprocess.Popen([*command, *flags, *args.flags], stderr=subprocess.PIPE, text=True) as process:
        log = process.stderr
        assert log
        try:
            for line in log:
                if not line.startswith("{"):
                    sys.stderr.write(line)
                elif (entry := json.loads(line))["msg"] == "ready":
                    break
                else:
                    logged[entry["msg"]] = entry
            else:
                sys.exit(f"the server has ended: {list(logged.values())}")
            threading.Thread(
                target=lambda: sys.stderr.writelines(line for line in log if '"INFO"' not in line), daemon=True
            ).start()
            yield Server(entry["url"], logged["memory planned"]["cache_tokens_per_rank"], time.perf_counter() - began)
        finally:
            process.terminate()
            process.wait()


def text(args: argparse.Namespace, tokens: int) -> list[int]:
    """Return random ids."""
    return random.choices(range(args.vocab), k=tokens)


def from_host(reply: Json) -> int:
    """Return the tokens of a prompt that came from host memory."""
    return int(reply["usage"]["prompt_tokens_details"].get("host_cached_tokens", 0))


def lengths_to_fill(args: argparse.Namespace, tokens: int) -> list[int]:
    """Return those of conversations with so many tokens together, spread evenly from the shortest to twice that."""
    count = max(2, math.ceil(tokens / (1.5 * args.conversation)))
    lengths = [args.conversation + args.conversation * i // (count - 1) for i in range(count)]
    random.Random(0).shuffle(lengths)
    return lengths


def converse(args: argparse.Namespace, server: Server, lengths: list[int]) -> tuple[float, float]:
    """Return the seconds of some conversations' first turns, and the output tokens a second of their next."""
    prompts = [text(args, length) for length in lengths]
    _, first = server.complete_all(prompts, 1)
    replies, later = server.complete_all([prompt + text(args, args.turn) for prompt in prompts], args.output)
    found = sum(map(from_host, replies)) / sum(lengths)
    print(f"   first turns {first:.2f} s; second turns {later:.2f} s, with {found:.0%} of the first from host memory")
    return first, len(lengths) * args.output / later


def measure_tier(args: argparse.Namespace) -> bool:
    """Print the tier's gains and costs, and return whether it kept the whole prefix."""
    without = ("--cache-host-gib", "0")
    with serve(args, *without) as server:  # it fills the cache of kernels, so that the next two start alike
        lengths = lengths_to_fill(args, 4 * server.device_tokens)
        print(f"{len(lengths)} conversations of {sum(lengths)} tokens in all; the device holds {server.device_tokens}")
    with serve(args, "--cache-host-gib", args.host_gib) as tiered:
        print("with the tier")
        tiered.complete(text(args, args.turn), 2)
        prompt = text(args, args.prefix + 1)
        _, computing = tiered.complete(prompt, 1)
        first, rate = converse(args, tiered, lengths)
        reply, loading = tiered.complete(prompt, 1)
    print(f"   {from_host(reply)} of a prefix's {args.prefix} tokens from host memory: {loading:.3f} s, ", end="")
    print(f"against {computing:.3f} s computed: {computing / loading:.1f} times")
    with serve(args, *without) as plain:
        print("without it")
        plain.complete(text(args, args.prefix + 1), 2)
        plain_first, plain_rate = converse(args, plain, lengths)
    print(f"later turns: {rate:.0f} output tokens a second with the tier, {plain_rate:.0f} without: ", end="")
    print(f"{rate / plain_rate:.1f} times")
    print(f"cost of the tier: {first / plain_first - 1:+.1%} to a load that repeats nothing, ", end="")
    print(f"{tiered.start_seconds - plain.start_seconds:+.2f} s to the start")
    return bool(from_host(reply) == args.prefix // PAGE * PAGE)


def transfer(args: argparse.Namespace) -> None:
    """Fail unless a cache passes between two servers and gives the same bits."""
    os.environ["SHUNT_CLUSTER_TOKEN"] = secrets.token_hex(16)
    flags = ["--kv-transfer", "--deterministic", "--hf-overrides", json.dumps({"num_hidden_layers": args.layers})]
    flags += ["--gpu-memory-utilization", "0.3", "--cache-host-gib", str(min(4, float(args.host_gib)))]
    with serve(args, *flags) as prefill, serve(args, *flags) as decode:
        prompt = text(args, args.prefix + 1)
        handed, computing = prefill.complete(prompt, 1, kv_transfer_params={"do_remote_decode": True})
        got, taking = decode.complete(prompt, 8, logprobs=1, kv_transfer_params=handed["kv_transfer_params"])
        want, _ = prefill.complete(prompt, 8, logprobs=1)
    if (
        from_host(got) != args.prefix // PAGE * PAGE
        or got["choices"] != want["choices"]
        or not want["choices"][0]["logprobs"]
    ):
        sys.exit(f"the transfer gave {got}, and one server {want}")
    print(f"{from_host(got)} tokens of {args.layers} layers passed between two servers, with the same bits: ", end="")
    print(f"{computing:.3f} s to compute, {taking:.3f} s to fetch and decode 8")


def main() -> None:
    """Run both parts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--shunt", default="shunt")
    parser.add_argument("--host-gib", default="72", help="room for all conversations and the prefix")
    for name, tokens in {"prefix": 32768, "conversation": 16000, "turn": 500, "output": 128, "vocab": 32000}.items():
        parser.add_argument("--" + name, type=int, default=tokens, metavar="TOKENS")
    parser.add_argument("--layers", type=int, default=4, help="of the servers that share the device")
    args = parser.parse_intermixed_args()
    kept = measure_tier(args)
    transfer(args)
    if not kept:
        sys.exit("host memory lacked part of the prefix: it could not keep up, or --host-gib is too small")


if __name__ == "__main__":
    main()
