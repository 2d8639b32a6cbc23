#!/usr/bin/env python3
"""Measures what structured output costs 32 sequences, through `shunt batch` on random weights.

    python scripts/structured_cost.py SHAPE_FOLDER TOKENIZER_JSON [--shunt BINARY]

Each request has a schema of its own. "text" is long strings, whose tokens route like free ones, so it shows the
masks' cost alone. "records" changes state at almost every token, but repeats tokens and so touches fewer experts.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

SEQUENCES = 32


def schema(kind: str, i: int) -> dict[str, Any]:
    """Returns a schema that no output of a few hundred tokens completes."""
    fields: dict[str, Any] = {f"text{i}": {"type": "string"}}
    if kind == "records":
        fields = {f"name{i}": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "maximum": 100 + i}}
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": item, "minItems": 500}


def request(kind: str, i: int, tokens: int) -> dict[str, Any]:
    body: dict[str, Any] = {"prompt": random.Random(i).choices(range(30000), k=64), "max_tokens": tokens, "seed": i}
    if kind == "free":
        return body | {"ignore_eos": True}
    return body | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema(kind, i)}}}


def speed(shunt: str, folder: Path, kind: str, tokens: int) -> float:
    lines = "".join(json.dumps(request(kind, i, tokens)) + "\n" for i in range(SEQUENCES))
    (folder / "in.jsonl").write_text(lines)
    files = ["-i", str(folder / "in.jsonl"), "-o", str(folder / f"{kind}.jsonl")]
    flags = ["--load-format", "dummy", "--log-format", "json", "--log-level", "info"]
    run = subprocess.run([shunt, "batch", str(folder), *files, *flags], capture_output=True, text=True, check=False)
    if run.returncode != 0:
        raise SystemExit(run.stderr)
    summary = json.loads(run.stderr.splitlines()[-1])
    if summary["output_tokens"] != SEQUENCES * tokens:
        raise SystemExit(f"some requests failed or ended early: {(folder / f'{kind}.jsonl').read_text()[:500]}")
    return float(summary["output_tokens_per_second"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--shunt", default="shunt")
    parser.add_argument("--tokens", type=int, default=384)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(args.shape / "config.json", folder)
        shutil.copy(args.tokenizer, folder / "tokenizer.json")
        speeds = {kind: speed(args.shunt, folder, kind, args.tokens) for kind in ("free", "text", "records")}
    for kind, value in speeds.items():
        print(f"{kind:8} {value:8.1f} tokens/s {value / speeds['free']:6.1%}")


if __name__ == "__main__":
    main()
