#!/usr/bin/env python3
"""Compares shunt's speed on the CPU with llama.cpp's, on the same machine and threads.

    python scripts/compare_llama_cpp.py PROGRAMS GGUF [MODEL] [--shunt BINARY] [--threads N] [-- FLAGS OF shunt bench]

PROGRAMS is the folder that holds llama-bench and llama-batched-bench. Build them on this machine: a packaged
llama.cpp may use no vector instructions. GGUF is MODEL at the precision that shunt runs it in, as from

    python convert_hf_to_gguf.py FOLDER --outtype bf16

The two engines take turns for some rounds, so that other work on the machine falls on both. The table gives each
one's median tokens a second, with the slowest and fastest round. shunt's times include scheduling and sampling, and
llama.cpp's do not.

Exit status: 0 done, 1 a program failed, 2 wrong usage.
"""

import argparse
import json
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONTEXT_STEP = 256  # llama.cpp gives each sequence a multiple of this many positions

Speeds = dict[str, float]  # tokens a second, by case


def prefill_case(tokens: int) -> str:
    return f"Prefill, {tokens} tokens"


def decode_case(sequences: int) -> str:
    return f"Decode, {sequences} sequence{'s' * (sequences != 1)}"


def commas(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def run(*command: object) -> str:
    """Returns what a program prints, or exits with the end of its log."""
    words = [str(word) for word in command]
    print(shlex.join(words), file=sys.stderr)
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        log = "\n".join(done.stderr.splitlines()[-20:])
        sys.exit(f"{log}\n{words[0]} failed with status {done.returncode}")
    return done.stdout


def measure_shunt(args: argparse.Namespace) -> Speeds:
    output = run(
        *(args.shunt, "bench", "model", args.model, "--device", "cpu", "--threads", args.threads),
        *("--prefill", commas(args.prefill), "--decode", commas(args.decode)),
        *("--prompt-len", args.prompt_len, "--output-len", args.output_len, "--repeat", 1, "--json", *args.flags),
    )
    return {
        prefill_case(r["prompt_len"]) if r["phase"] == "prefill" else decode_case(r["sequences"]): r[
            "tokens_per_second"
        ]
        for r in json.loads(output)["results"]
    }


def measure_llama_cpp(args: argparse.Namespace) -> Speeds:
    common = ("-m", args.gguf, "-t", args.threads, "-ngl", 0)
    output = run(
        args.programs / "llama-bench", *common, "-fa", 1, "-p", commas(args.prefill), "-n", 0, "-r", 1, "-o", "json"
    )
    speeds = {prefill_case(r["n_prompt"]): r["avg_ts"] for r in json.loads(output)}

    positions = -(-(args.prompt_len + args.output_len) // CONTEXT_STEP) * CONTEXT_STEP
    output = run(
        *(args.programs / "llama-batched-bench", *common, "-fa", "on", "-c", max(args.decode) * positions),
        *("-npp", args.prompt_len, "-ntg", args.output_len, "-npl", commas(args.decode), "--output-format", "jsonl"),
    )
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    return speeds | {decode_case(r["pl"]): r["speed_tg"] for r in rows}


def table(cases: list[str], ours: list[Speeds], theirs: list[Speeds]) -> str:
    def cell(speeds: list[float]) -> str:
        return f"{statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"

    lines = ["| Tokens a second | shunt | llama.cpp | Ratio |", "|---|---|---|---|"]
    for case in cases:
        a, b = [speeds[case] for speeds in ours], [speeds[case] for speeds in theirs]
        lines.append(f"| {case} | {cell(a)} | {cell(b)} | {statistics.median(a) / statistics.median(b):.2f} |")
    return "\n".join(lines)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def positives(text: str) -> list[int]:
    return sorted({positive(part.strip()) for part in text.split(",")})


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", type=lambda text: Path(text).absolute(), metavar="PROGRAMS")
    parser.add_argument("gguf", type=Path, metavar="GGUF")
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help="default: %(default)s")
    parser.add_argument("--shunt", default="shunt", metavar="BINARY", help="default: the one on PATH")
    for flag, kind, default, meaning in (
        ("--threads", positive, "2", "threads of each engine"),
        ("--prefill", positives, "512", "lengths of the prompts to prefill"),
        ("--decode", positives, "1,16", "numbers of sequences to decode at once"),
        ("--prompt-len", positive, "64", "prompt of each decoding sequence"),
        ("--output-len", positive, "32", "decode steps that are timed"),
        ("--rounds", positive, "3", "turns that each engine takes"),
    ):
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"the {meaning}; default: {default}")

    split = argv.index("--") if "--" in argv else len(argv)
    args = parser.parse_args(argv[:split])
    args.flags = argv[split + 1 :]
    if not args.gguf.is_file():
        parser.error(f"{args.gguf} is not a file")
    for program in (args.programs / "llama-bench", args.programs / "llama-batched-bench"):
        if not shutil.which(program):
            parser.error(f"{program} is not a program: give the folder build/bin of llama.cpp")
    if not shutil.which(args.shunt):
        parser.error(f"{args.shunt} is not a program: run `go build ./cmd/shunt`, and pass --shunt ./shunt")
    return args


def main() -> None:
    args = parse(sys.argv[1:])
    cases = [*map(prefill_case, args.prefill), *map(decode_case, args.decode)]
    ours: list[Speeds] = []
    theirs: list[Speeds] = []
    for _ in range(args.rounds):
        for name, measure, rounds in (("shunt", measure_shunt, ours), ("llama.cpp", measure_llama_cpp, theirs)):
            rounds.append(measure(args))
            if missing := [case for case in cases if case not in rounds[-1]]:
                sys.exit(f"{name} gave no figure for: {'; '.join(missing)}")
    print(table(cases, ours, theirs))


if __name__ == "__main__":
    main()
