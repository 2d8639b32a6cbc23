#!/usr/bin/env python3
"""Measures what structured output costs 32 sequences, through `shunt serve` on random weights.

    python scripts/structured_cost.py SHAPE_FOLDER TOKENIZER_JSON [--shunt BINARY]

Constrained output repeats tokens, and so touches fewer experts, which would hide a cost. So the shape is changed:
every token takes every expert, and these hold half of the shape's expert weights. That is the model "even". The model
"bare" is one narrow layer, whose forward pass on a GPU is too short to hide masks behind: the time added to a token
is about the whole cost of a mask, on the host and on the device.

Each request has a new schema. "text" is long strings, and "records" changes state at almost every token.
"""

import argparse
import http.client
import json
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

from local_server import serving

SEQUENCES = 32
KINDS = ("free", "text", "records")

Json = dict[str, Any]


def models(shape: Json) -> dict[str, Json]:
    """Returns configs whose steps read the same weights whatever the tokens."""
    chosen = shape["num_experts_per_tok"]
    width = "moe_intermediate_size" if "moe_intermediate_size" in shape else "intermediate_size"
    dense = shape | {"num_experts": chosen}
    narrow = {"num_hidden_layers": 1, "hidden_size": 256}
    return {"even": dense | {width: shape[width] * max(1, shape["num_experts"] // chosen // 2)}, "bare": dense | narrow}


def schema(kind: str, i: int) -> Json:
    """Returns a schema that no output of a few thousand tokens completes."""
    fields: Json = {f"text{i}": {"type": "string"}}
    if kind == "records":
        fields = {f"name{i}": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "maximum": 100 + i}}
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": item, "minItems": 500}


def request(kind: str, i: int, tokens: int) -> Json:
    prompt = random.Random(f"{kind}{i}").choices(range(30000), k=8)
    body: Json = {"prompt": prompt, "max_tokens": tokens, "seed": i}
    if kind == "free":
        return body | {"ignore_eos": True}
    return body | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema(kind, i)}}}


def step_seconds(address: str, kind: str, first: int, tokens: int) -> float:
    """Returns the time of a step, with compiling and prefill spread over the steps."""
    bodies = [json.dumps(request(kind, first + i, tokens)) for i in range(SEQUENCES)]
    connections = [http.client.HTTPConnection(address) for _ in bodies]
    start = time.perf_counter()
    for connection, body in zip(connections, bodies, strict=True):
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
    replies = [json.load(connection.getresponse()) for connection in connections]
    seconds = time.perf_counter() - start
    for connection, reply in zip(connections, replies, strict=True):
        connection.close()
        if reply.get("usage", {}).get("completion_tokens") != tokens:
            raise SystemExit(f"a request failed or ended early: {reply!s:.500}")
    return seconds / tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--shunt", default="shunt")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--only", choices=("even", "bare"))
    args = parser.parse_args()
    flags = ["--load-format", "dummy", "--max-model-len", "4096", "--max-num-seqs", str(SEQUENCES)]
    print("model output    tokens/s  ms/step    cost  added µs/token")
    for name, config in models(json.loads((args.shape / "config.json").read_text())).items():
        if args.only not in (None, name):
            continue
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            shutil.copy(args.tokenizer, Path(folder, "tokenizer.json"))
            with serving(args.shunt, Path(folder), flags) as address:
                for kind in KINDS:  # what a server does once, under schemas that do not come again
                    step_seconds(address, kind, SEQUENCES, 16)
                steps = {kind: step_seconds(address, kind, 0, args.tokens) for kind in KINDS}
        for kind, step in steps.items():
            cost, added = 1 - steps["free"] / step, (step - steps["free"]) / SEQUENCES
            print(f"{name:5} {kind:8} {SEQUENCES / step:9.0f} {step * 1e3:8.2f} {cost:7.1%} {added * 1e6:15.1f}")


if __name__ == "__main__":
    main()
