#!/usr/bin/env python3
"""Estimates what a small card would gain in decode if the experts that it borrows stayed on it.

    python scripts/replay_routing.py MODEL [--routing FILE] [--shunt BINARY]

It serves MODEL on the CPU, takes the routing of each text in accuracy_text, and replays that a token at a time. A layer
costs --layer-ms, plus the time in which the bus and the host together get through the experts that the card lacks.
The default costs are near those of Qwen3-30B-A3B in BF16 in docs/performance.md.

A small model chooses more of its experts than a large one. So there are two shapes: the model's own, and one in which
each --join layers make one, each bringing all its experts and its best few choices. With the default model and
--join 4, a token then chooses 8 of 128.

A share of the card's slots holds the borrowed experts that were used last. The others are fixed. For a "new" subject
they hold the experts that the other texts chose most. For a "known" one, as after a rebalancing, they hold those that
the first half of the text chose most, and the second half is replayed.
"""

import argparse
import json
from collections import Counter
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from itertools import product
from pathlib import Path

from local_server import serving

ON_CARD = (0.125, 0.25, 0.5)  # shares of a layer's experts
STAYING = (0.25, 0.5, 1.0)  # shares of the card's slots

Routing = list[list[list[int]]]  # of a text: by token, by layer, best first
Choices = list[list[int]]  # of a text in one layer


def record(shunt: str, model: Path) -> list[Routing]:
    texts = []
    with serving(shunt, model, ["--device", "cpu", "--max-model-len", "2048"]) as address:
        for path in sorted(Path(__file__).with_name("accuracy_text").iterdir()):
            body = {"prompt": path.read_text(encoding="utf-8"), "max_tokens": 1, "return_routed_experts": True}
            with closing(HTTPConnection(address)) as connection:
                connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
                reply = connection.getresponse()
                if reply.status != HTTPStatus.OK:
                    raise SystemExit(reply.read().decode())
                texts.append(json.load(reply)["choices"][0]["routed_experts"])
    return texts


def joined(text: Routing, first: int, join: int, experts: int) -> Choices:
    """Makes one layer of several."""
    return [
        [i * experts + e for i, chosen in enumerate(token[first : first + join]) for e in chosen[: len(chosen) // join]]
        for token in text
    ]


def by_load(texts: list[Choices]) -> list[int]:
    return [e for e, _ in Counter(e for text in texts for chosen in text for e in chosen).most_common()]


def replay(text: Choices, favourites: list[int], slots: int, staying: int, args: argparse.Namespace) -> float:
    """Returns the milliseconds of one layer for a whole text. It borrows as ops.Borrow does."""
    fixed, stay = set(favourites[: slots - staying]), favourites[slots - staying : slots][::-1]  # the oldest first
    total = 0.0
    for chosen in text:
        lacking = [e for e in chosen if e not in fixed and e not in stay]
        borrowed = [e for i, e in enumerate(lacking) if (i + 1) * args.copy_ms < (len(lacking) - i) * args.host_ms]
        total += args.layer_ms + max(len(borrowed) * args.copy_ms, (len(lacking) - len(borrowed)) * args.host_ms)
        stay = [e for e in stay if e not in chosen] + [e for e in stay if e in chosen] + borrowed
        del stay[: max(len(stay) - staying, 0)]
    return total


def speedups(layers: list[list[Choices]], slots: int, known: bool, args: argparse.Namespace) -> list[float]:
    """Returns that of each share in STAYING, over fixed slots."""
    runs = []
    for texts in layers:
        for i, text in enumerate(texts):
            half = len(text) // 2
            past, now = ([text[:half]], text[half:]) if known else (texts[:i] + texts[i + 1 :], text)
            favourites = by_load(past)
            runs.append([replay(now, favourites, slots, round(share * slots), args) for share in (0, *STAYING)])
    fixed, *rest = map(sum, zip(*runs, strict=True))
    return [fixed / time for time in rest]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--routing", type=Path, metavar="FILE", help="keeps the routing, for runs with other costs")
    parser.add_argument("--shunt", default="shunt", metavar="BINARY", help="default: the one on PATH")
    parser.add_argument("--join", type=int, default=4, choices=(2, 4, 8), help="default: %(default)s")
    for flag, default, meaning in (
        ("--copy-ms", 0.2, "to copy an expert"),
        ("--host-ms", 0.1, "for the host to compute one"),
        ("--layer-ms", 0.08, "for the rest of a layer"),
    ):
        parser.add_argument(flag, type=float, default=default, help=f"the time {meaning}; default: {default}")
    args = parser.parse_args()

    kept = args.routing and args.routing.exists()
    texts: list[Routing] = json.loads(args.routing.read_bytes()) if kept else record(args.shunt, args.model)
    if args.routing and not kept:
        args.routing.write_text(json.dumps(texts))
    depth, top = len(texts[0][0]), len(texts[0][0][0])
    experts = 1 + max(e for text in texts for token in text for chosen in token for e in chosen)
    if args.join > min(depth, top):
        parser.error(f"--join is {args.join}, and the model has {depth} layers that each choose {top} experts")

    print(f"{sum(map(len, texts))} tokens. Speed over that with fixed slots:")
    print("shape", "on the card", "subject", *(f"{share:.0%} stay" for share in STAYING), sep="\t")
    for join in (1, args.join):
        layers = [[joined(text, i * join, join, experts) for text in texts] for i in range(depth // join)]
        for share, subject in product(ON_CARD, ("new", "known")):
            slots = round(share * join * experts)
            gains = (f"{gain:.2f}" for gain in speedups(layers, slots, subject == "known", args))
            print(f"{top // join * join} of {join * experts}", slots, subject, *gains, sep="\t")


if __name__ == "__main__":
    main()
