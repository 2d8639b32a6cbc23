#!/usr/bin/env python3
"""Times the field's best Hopper kernels, each beside shunt's benchmark of the same shape.

    python scripts/kernel_peers.py [PEER ...] [--ours BINARY]

cudnn     Causal attention: heads of 128 and 256, and MLA's prefill.
cublas    Dense BF16 GEMMs of 8,192 rows.
deepgemm  Dense and grouped FP8 GEMMs. Its rows are already gathered and cast, and no activation follows them.
flashmla  MLA's decode.
fla       The gated delta rule, by flash-linear-attention.

The first two come with PyTorch. A peer whose package is missing is skipped. These versions run on PyTorch 2.11:

    pip install --no-deps sgl-deep-gemm==0.1.0 apache-tvm-ffi==0.1.9 sgl-flash-mla==1.0.0 fla-core==0.6.2 einops

BINARY comes from `go test -c ./cuda`. First everything compiles, side by side. Then each kernel has the card alone.
Both sides are timed alike, by the card's clock: the median of three batches, each of which follows a rest of 20 ms and
one call that does not count. A row's name is that of shunt's benchmark, and its last figure is shunt's speed over the
peer's. Each benchmark's comment says what it includes: some do more than the peer, such as RoPE.

Exit status: 0 done, 1 a peer or a benchmark failed, 2 wrong usage.
"""

import argparse
import importlib.util
import multiprocessing
import re
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import torch

from peer_cases import CASES, PEERS, Call, Case

CALLS = 10  # in a row, of ours and of theirs
HEAD_START = 40_000_000  # cycles, or about 20 ms


def microseconds(call: Call) -> float:
    """Returns the median of three batches. The card waits until the host has queued one, so Python does not count."""
    call()
    samples = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(HEAD_START)
        call()
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        samples.append(1e3 * start.elapsed_time(end) / CALLS)
    return float(statistics.median(samples))


def compile_triton_side_by_side() -> None:
    """Triton's autotuner compiles its candidates one by one. This has it compile them together first."""
    import triton

    tune = triton.runtime.Autotuner.run

    def run(tuner: Any, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            tuner.warmup(*args, **kwargs)
        return tune(tuner, *args, warmup=warmup, **kwargs)

    triton.runtime.Autotuner.run = run


def compile_case(case: Case) -> None:
    """Leaves a peer's kernels in its cache on disk. It runs in a process of its own."""
    torch.set_default_device("cuda")
    if case.peer == "fla":
        compile_triton_side_by_side()
    case.prepare(*case.shape)()
    torch.cuda.synchronize()


def run_ours(binary: str, names: list[str], calls: int, *flags: str) -> dict[str, float]:
    """Returns the microseconds of each benchmark that ran."""
    pattern = "|".join("/".join(f"^{level}$" for level in f"Benchmark{name}".split("/")) for name in names)
    command = [binary, "-test.run", "^$", "-test.bench", pattern, "-test.benchtime", f"{calls}x", "-test.cpu", "4"]
    done = subprocess.run([*command, *flags], stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        print(done.stdout, file=sys.stderr)
    rows = re.findall(r"^Benchmark(\S+)-4\s.*\s([\d.]+) ([nu])s/op", done.stdout, re.MULTILINE)
    return {name: float(time) / (1e3 if prefix == "n" else 1) for name, time, prefix in rows}


def compile_all(cases: list[Case], binary: str | None) -> None:
    """What fails here fails again when it is timed, and is reported then."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(len(cases), spawn, max_tasks_per_child=1) as theirs, ThreadPoolExecutor(4) as ours:
        for case in cases:
            if PEERS[case.peer].compiles:
                theirs.submit(compile_case, case)
            if binary:
                ours.submit(run_ours, binary, [case.name], 1)


def report(case: Case, ours: float | None) -> bool:
    """Times a peer, prints its row, and returns whether it ran."""
    row = f"{case.name:32}{case.peer:10}{f'{ours:.1f}' if ours else '-':>10}"
    try:
        layers = [case.prepare(*case.shape) for _ in range(case.layers)]
        theirs = microseconds(lambda: [layer() for layer in layers]) / case.layers
    except Exception as error:  # noqa: BLE001 - each package raises its own, and the other peers still count
        print(f"{row}  FAILED: {error!r}", flush=True)
        return False
    print(f"{row}{theirs:10.1f}{f'{theirs / ours:.2f}' if ours else '-':>8}", flush=True)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peers", nargs="*", metavar="PEER", help=f"{', '.join(PEERS)}; the default is all")
    parser.add_argument("--ours", metavar="BINARY", help="the tests of the package cuda; without it, only peers run")
    args = parser.parse_args()
    if unknown := set(args.peers) - set(PEERS):
        parser.error(f"there is no peer {min(unknown)!r}; choose from {', '.join(PEERS)}")
    if args.ours and not shutil.which(args.ours):
        parser.error(f"{args.ours} is not a program; run `go test -c ./cuda` and pass --ours ./cuda.test")

    cases = []
    for name in args.peers or PEERS:
        if importlib.util.find_spec(PEERS[name].module):
            cases += [case for case in CASES if case.peer == name]
        else:
            print(f"skipped {name}: the package {PEERS[name].package} is not installed")
    if not cases:
        sys.exit("no peer is left")
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")

    compile_all(cases, args.ours)
    names = [case.name for case in cases]
    ours = run_ours(args.ours, names, CALLS, "-rested") if args.ours else {}
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    print(f"{'benchmark':32}{'peer':10}{'ours, µs':>10}{'theirs':>10}{'speed':>8}")
    ran = [report(case, ours.get(case.name)) for case in cases]
    if args.ours and (missing := [name for name in names if name not in ours]):
        sys.exit(f"{args.ours} gave no time for {', '.join(missing)}")
    return 0 if all(ran) else 1


if __name__ == "__main__":
    sys.exit(main())
