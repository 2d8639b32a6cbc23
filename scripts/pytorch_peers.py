#!/usr/bin/env python3
"""Times PyTorch at the jobs that shunt's kernels are compared with.

    python scripts/pytorch_peers.py [moe] [exchange] [copy] [--json] [--device cpu]

moe       One MoE layer: router, sort, two torch._grouped_mm calls and the weighted sum, over several layers' weights
          in turn. The peer of `shunt bench moe`.
exchange  Dispatch (sort the choices by expert, gather their rows) and combine (each token's weighted sum, in token
          order), for all ranks' tokens on one card.
copy      The card's device-to-device copy rate.

Each job is written in several ways, with PyTorch's own operators and without torch.compile. Each way is captured in a
CUDA graph, held to a plain loop, and timed. The fastest is reported; --json lists them all. `--device cpu` runs the
same code and checks at tiny sizes, with no graph; its times mean nothing.

Exit status: 0 done, 1 a wrong result or no way that runs, 2 wrong usage.
"""

import argparse
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

DEFAULT_SHAPE = Path(__file__).parent / "shapes" / "qwen3-30b-a3b"
CALLS_PER_GRAPH = 4  # of a short job, so that the launch of the graph does not count
TOLERANCE = 0.02  # of a row's error over its length: a few roundings to BF16. One wrong expert in eight gives over 0.1

Row = dict[str, Any]
Way = Callable[[], Any]


@dataclass(frozen=True)
class Shape:
    hidden: int
    experts: int
    top_k: int
    width: int = 0


def normal(deviation: float, *size: int) -> Tensor:
    return torch.empty(size, dtype=torch.bfloat16).normal_(0, deviation)


# Timing


def capture(way: Way, calls: int) -> tuple[Way, Any]:
    """Returns a function that makes some calls of a way, and where the last call leaves its result."""
    if torch.get_default_device().type == "cpu":
        return lambda: [way() for _ in range(calls)], way()
    way()  # the first call sets up libraries and workspaces, which a capture forbids
    # A wait for the host would spoil the capture and the stream with it. Here it is a plain error.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        way()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(calls):
            result = way()
    graph.replay()
    return graph.replay, result


def seconds_of(replay: Way) -> float:
    """Times as `shunt bench` does: the median of five batches, each long enough to hide the wait at its end."""
    on_gpu = torch.get_default_device().type == "cuda"
    long_enough, runs = 0.03 if on_gpu else 0, 1
    samples: list[float] = []
    while len(samples) < 5:
        began = time.perf_counter()
        for _ in range(runs):
            replay()
        if on_gpu:
            torch.cuda.synchronize()
        took = time.perf_counter() - began
        if took < long_enough and not samples:
            runs *= 2
        else:
            samples.append(took / runs)
    return statistics.median(samples)


def race(ways: dict[str, Way], is_right: Callable[[Any], bool], calls: int = 1, jobs_per_call: int = 1) -> Row:
    """Returns the fastest way and its microseconds a job, those of all the ways, and the ways that are wrong."""
    times, wrong = {}, []
    for name, way in ways.items():
        try:
            replay, result = capture(way, calls)
        except RuntimeError as error:
            print(f"left out {name!r}, which does not run here: {error}", file=sys.stderr)
            continue
        if is_right(result):
            times[name] = round(1e6 * seconds_of(replay) / calls / jobs_per_call, 2)
        else:
            print(f"left out {name!r}, which differs from the plain loop", file=sys.stderr)
            wrong.append(name)
        del replay, result  # a graph's memory goes before the next is captured
    if not times:
        sys.exit("no way is left")
    best = min(times, key=times.__getitem__)
    return {"microseconds": times[best], "fastest": best, "ways": times, "wrong": wrong}


def close_to(want: Tensor, got: Tensor) -> bool:
    return got.shape == want.shape and bool(((got.float() - want).norm(dim=1) <= TOLERANCE * want.norm(dim=1)).all())


# Dispatch. A choice is one of a token's top-k experts, numbered token * top_k + k.


def key_types(experts: int) -> dict[str, Any]:
    """A radix sort of narrow keys takes fewer passes, and the cast takes a launch."""
    return {"wide keys": torch.int64, "narrow keys": torch.uint8 if experts <= 256 else torch.int16}


GATHERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "index_select": lambda x, tokens: x.index_select(0, tokens),
    "index": lambda x, tokens: x[tokens],
}


@dataclass(frozen=True)
class Dispatched:
    """For each row in the order of the experts: its expert, its choice, its token and its values."""

    experts: Tensor
    choices: Tensor
    tokens: Tensor
    rows: Tensor


def dispatch(x: Tensor, ids: Tensor, key_type: Any, gather: str = "index_select") -> Dispatched:
    experts, choices = ids.flatten().to(key_type).sort(stable=True)
    tokens = choices // ids.shape[1]
    return Dispatched(experts, choices, tokens, GATHERS[gather](x, tokens))


# Combine. rows: [tokens * top_k, hidden] in dispatch's order, weights: [tokens, top_k] -> [tokens, hidden].
# counting is 0, 1, 2, ... for each row, made once.


def places(sent: Dispatched, counting: Tensor) -> Tensor:
    """Returns the row of each choice."""
    return torch.empty_like(counting).scatter_(0, sent.choices, counting)


def by_index_add(rows: Tensor, weights: Tensor, sent: Dispatched, _: Tensor) -> Tensor:
    scaled = rows * weights.flatten()[sent.choices, None]
    return rows.new_zeros(len(weights), rows.shape[1]).index_add_(0, sent.tokens, scaled)


def by_gather_and_sum(rows: Tensor, weights: Tensor, sent: Dispatched, counting: Tensor) -> Tensor:
    return (rows.index_select(0, places(sent, counting)).view(*weights.shape, -1) * weights[:, :, None]).sum(1)


def by_gather_and_bmm(rows: Tensor, weights: Tensor, sent: Dispatched, counting: Tensor) -> Tensor:
    return torch.bmm(weights[:, None], rows.index_select(0, places(sent, counting)).view(*weights.shape, -1))[:, 0]


def by_scatter_and_bmm(rows: Tensor, weights: Tensor, sent: Dispatched, _: Tensor) -> Tensor:
    in_order = torch.empty_like(rows).index_copy_(0, sent.choices, rows)
    return torch.bmm(weights[:, None], in_order.view(*weights.shape, -1))[:, 0]


def by_embedding_bag(rows: Tensor, weights: Tensor, sent: Dispatched, counting: Tensor) -> Tensor:
    bags = places(sent, counting).view(weights.shape)
    return functional.embedding_bag(bags, rows, per_sample_weights=weights, mode="sum")


Combine = Callable[[Tensor, Tensor, Dispatched, Tensor], Tensor]
COMBINES: dict[str, Combine] = {
    "index_add": by_index_add,
    "gather, sum": by_gather_and_sum,
    "gather, bmm": by_gather_and_bmm,
    "scatter, bmm": by_scatter_and_bmm,
    "embedding_bag": by_embedding_bag,
}


def time_exchange(shape: Shape, ranks: int, tokens_per_rank: int) -> list[Row]:
    tokens, top_k = ranks * tokens_per_rank, shape.top_k
    x, outputs = normal(1, tokens, shape.hidden), normal(1, tokens * top_k, shape.hidden)
    scores, ids = torch.randn(tokens, shape.experts).topk(top_k)
    weights, counting = scores.softmax(1).bfloat16(), torch.arange(tokens * top_k)

    order = sorted(range(tokens * top_k), key=ids.flatten().tolist().__getitem__)
    want_rows = torch.stack([x[choice // top_k] for choice in order])
    want_sums, weight_of = torch.zeros(tokens, shape.hidden), weights.flatten().tolist()
    for row, choice in enumerate(order):
        want_sums[choice // top_k].add_(outputs[row], alpha=weight_of[choice])

    dispatches: dict[str, Way] = {
        f"{keys}, {gather}": partial(dispatch, x, ids, key_type, gather)
        for keys, key_type in key_types(shape.experts).items()
        for gather in GATHERS
    }
    sent = dispatch(x, ids, torch.int64)
    combines: dict[str, Way] = {name: partial(way, outputs, weights, sent, counting) for name, way in COMBINES.items()}
    phases = {
        "dispatch": race(dispatches, lambda got: torch.equal(got.rows, want_rows), CALLS_PER_GRAPH),
        "combine": race(combines, partial(close_to, want_sums), CALLS_PER_GRAPH),
    }
    return [{"phase": name, "ranks": ranks, "tokens_per_rank": tokens_per_rank, **row} for name, row in phases.items()]


# The MoE layer


class Layer:
    """One layer's weights, each [out, in] as in a checkpoint.

    torch._grouped_mm takes BF16 rows [m, in], weights [experts, in, out] and the int32 end of each expert's rows. A
    transposed view will do, strides must be multiples of 16 bytes, and an expert may have any number of rows, or none.
    """

    def __init__(self, shape: Shape) -> None:
        self.top_k = shape.top_k
        self.router = normal(0.02, shape.experts, shape.hidden)
        self.gate_up = normal(0.02, shape.experts, 2 * shape.width, shape.hidden)
        self.down = normal(0.02, shape.experts, shape.hidden, shape.width)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The softmax of the top k equals the normalised top k of the softmax, and is less work."""
        scores, ids = functional.linear(x, self.router).topk(self.top_k, sorted=False)
        return scores.softmax(1), ids

    def forward(self, x: Tensor, all_ids: Tensor, counting: Tensor, combine: Combine) -> Tensor:
        weights, ids = self.route(x)
        sent = dispatch(x, ids, all_ids.dtype)
        ends = torch.searchsorted(sent.experts, all_ids, right=True, out_int32=True)  # bincount would wait for the host
        gate, up = torch._grouped_mm(sent.rows, self.gate_up.mT, offs=ends).chunk(2, dim=1)
        return combine(torch._grouped_mm(functional.silu(gate) * up, self.down.mT, offs=ends), weights, sent, counting)

    def plain(self, x: Tensor) -> Tensor:
        """Goes an expert at a time, in float32. BF16 scores tie, so it takes route's choices once they prove best."""
        ids, shares = self.route(x)[1], functional.linear(x, self.router).float().softmax(1)
        chosen = shares.gather(1, ids)
        if not torch.equal(chosen.sort(descending=True).values, shares.topk(self.top_k).values):
            sys.exit("the router did not choose the best experts")
        weights, out = chosen / chosen.sum(1, keepdim=True), torch.zeros(x.shape)
        for expert in range(len(self.router)):
            tokens, k = torch.where(ids == expert)
            gate, up = (x[tokens].float() @ self.gate_up[expert].float().T).chunk(2, dim=1)
            out[tokens] += weights[tokens, k, None] * ((functional.silu(gate) * up) @ self.down[expert].float().T)
        return out


def time_moe(shape: Shape, layers: list[Layer], tokens: int) -> Row:
    x, counting = normal(1, tokens, shape.hidden), torch.arange(tokens * shape.top_k)

    def through_all(all_ids: Tensor, combine: Combine) -> Tensor:
        for layer in layers:
            out = layer.forward(x, all_ids, counting, combine)
        return out

    ways: dict[str, Way] = {
        f"{keys}, {name}": partial(through_all, torch.arange(shape.experts).to(key_type), combine)
        for keys, key_type in key_types(shape.experts).items()
        for name, combine in COMBINES.items()
    }
    return {
        "tokens": tokens,
        "experts_touched": round(statistics.fmean(len(layer.route(x)[1].unique()) for layer in layers), 1),
        "experts_expected": round(shape.experts * (1 - (1 - shape.top_k / shape.experts) ** tokens), 1),
        **race(ways, partial(close_to, layers[-1].plain(x)), jobs_per_call=len(layers)),
    }


# The jobs


def moe(args: argparse.Namespace) -> list[Row]:
    shape, sizes = Shape(hidden=64, experts=12, top_k=3, width=32), [1, 5, 40]
    if args.device == "cuda":
        shape, sizes = read_shape(args.shape), [1, 8, 32, 128, 512, 2048, 8192]
    layers = [Layer(shape) for _ in range(args.layers)]
    return [time_moe(shape, layers, tokens) for tokens in args.tokens or sizes]


def exchange(args: argparse.Namespace) -> list[Row]:
    shape = Shape(hidden=7168 if args.device == "cuda" else 64, experts=256, top_k=8)
    return [row for tokens in args.tokens_per_rank for row in time_exchange(shape, args.ranks, tokens)]


def copy(args: argparse.Namespace) -> list[Row]:
    """The traffic counts each byte twice, read and written."""
    size = 2 << 30 if args.device == "cuda" else 1 << 20
    source = torch.rand(size // 4)
    target = torch.zeros_like(source)

    def arrived(_: Tensor) -> bool:
        same = bool(torch.equal(source, target))
        target.zero_()
        return same

    row = race({"memcpy": lambda: target.copy_(source), "kernel": lambda: torch.mul(source, 1, out=target)}, arrived)
    rate = size / row["microseconds"] / 1e3
    return [{"bytes": size, "copied_gb_per_second": round(rate, 1), "traffic_gb_per_second": round(2 * rate, 1), **row}]


JOBS = {"moe": moe, "exchange": exchange, "copy": copy}


def read_shape(folder: Path) -> Shape:
    path = folder / "config.json"
    try:
        c = json.loads(path.read_bytes())
        width = c.get("moe_intermediate_size") or c["intermediate_size"]
        return Shape(c["hidden_size"], c.get("num_local_experts") or c["num_experts"], c["num_experts_per_tok"], width)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{path} does not give the shape of an MoE layer: {error!r}")


def print_table(title: str, rows: list[Row]) -> None:
    keys = [key for key in rows[0] if key not in ("ways", "wrong")]
    columns = [[key.replace("_", " "), *(str(row[key]) for row in rows)] for key in keys]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    print(title, *("   ".join(line) for line in zip(*padded, strict=True)), sep="\n", end="\n\n", flush=True)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def counts(text: str) -> list[int]:
    return [count(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="moe, exchange or copy; the default is all three")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--shape", type=Path, default=DEFAULT_SHAPE, help="moe on the GPU: a folder with config.json")
    parser.add_argument("--tokens", type=counts, help="moe: the batch sizes (1,8,32,128,512,2048,8192)")
    parser.add_argument("--layers", type=count, default=6, help="moe: the sets of weights (6)")
    parser.add_argument("--ranks", type=count, default=8, help="exchange: the ranks (8)")
    parser.add_argument("--tokens-per-rank", type=counts, default=[128], help="exchange: the sizes (128)")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"there is no job {min(unknown)!r}; choose from {', '.join(JOBS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU; --device cpu checks the results without one")

    torch.set_default_device(args.device)
    torch.set_grad_enabled(False)
    name = "CPU"
    if args.device == "cuda":
        name = torch.cuda.get_device_name()
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    report: Row = {"device": name, "pytorch": torch.__version__}
    try:
        for job in args.jobs or JOBS:
            torch.manual_seed(0)
            report[job] = JOBS[job](args)
            if not args.json:
                print_table(f"{job}: PyTorch {torch.__version__}, {name}", report[job])
    finally:  # a job that fails does not take the earlier ones' figures with it
        if args.json:
            print(json.dumps(report, indent=2))
    if any(row["wrong"] for job in JOBS for row in report.get(job, [])):
        sys.exit("some ways gave wrong results")


if __name__ == "__main__":
    main()
