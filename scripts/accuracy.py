#!/usr/bin/env python3
"""Holds shunt's logprobs to those of transformers in float32.

    python scripts/accuracy.py trained [MODEL] [--cache DIR] [--shunt BINARY] [-- FLAGS OF shunt batch]
    python scripts/accuracy.py random FOLDER [--small] [--cache DIR] [--shunt BINARY] [-- FLAGS OF shunt batch]
    python scripts/accuracy.py families [FAMILY ...] [--small] [--shunt BINARY] [-- FLAGS OF shunt batch]
    python scripts/accuracy.py train ATTENTION FOLDER [--seconds N] [--small] [--judge or --drafts, and options]
    python scripts/accuracy.py judge FOLDER [--small] [--shunt BINARY] [-- FLAGS OF shunt batch]

trained  scores the prose, code and other languages in scripts/accuracy_text. The mean error may be 1.5 times that
         of transformers in BF16, the top token must agree at 96% of positions, and perplexity within 1%.
random   has transformers write four layers of Qwen3-30B-A3B's widths into FOLDER (6 GB; kept for the next run), and
         checks prefill and greedy decoding on CUDA. The mean and the largest error may be twice those of
         transformers in BF16. It needs no network. --small is a narrow model, for any device.
families does the same for each larger family at a published model's widths and in its published precision: a layer
         of each kind, with 32 experts. Three run at a time, in 60 GB of the GPU and 12 GB of TMPDIR. With no
         name it takes those that are listed up to qwen3_5_moe.
train    trains a small MoE with grouped-query, latent or recurrent attention on PyTorch's sources, into FOLDER. Its
         heads are a published model's. With --judge, shunt compiles its kernels meanwhile, and the next mode follows.
         With --drafts it has thrice the layers, and a draft layer. shunt then continues held-out text with drafts,
         and its acceptance may be 15 points below the share of tokens that transformers' draft layer guesses.
judge    checks prefill and sampled decoding of such a model on CUDA, in BF16, FP8 and 4 bits. The mean errors may be
         those of transformers in BF16, or 1.25 times those when quantised. transformers runs the weights that the
         quantised checkpoint stands for, and in BF16 it also casts the inputs of FP8 matrices. After `-- --device cpu`
         it rounds the inputs of 4-bit matrices to 8 bits, as shunt does there.

Errors are absolute, and are taken for shunt and for BF16 over the same entries: at each position, the token that
comes next and the 20 that shunt ranks highest.

Exit status: 0 every bound holds, 1 one does not or shunt failed, 2 wrong usage.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import real_widths
from judge import families, precisions, published, random_layers, training


def main() -> int:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--shunt", default="shunt", metavar="BINARY", help="the binary to check (default: on PATH)")
    common.add_argument("--cache", type=Path, metavar="DIR", help="keep transformers' logits here for the next run")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    modes = parser.add_subparsers(required=True)
    mode = modes.add_parser("trained", parents=[common])
    mode.add_argument("model", nargs="?", default=published.DEFAULT_MODEL, metavar="MODEL", help="a folder or hub name")
    mode.set_defaults(check=published.check)
    mode = modes.add_parser("random", parents=[common])
    mode.add_argument("folder", type=Path, metavar="FOLDER", help="where the checkpoint is written")
    mode.add_argument("--small", action="store_true", help="a narrow model, for any device")
    mode.set_defaults(check=random_layers.check)
    mode = modes.add_parser("families", parents=[common])
    mode.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(real_widths.ALL_FAMILIES))
    mode.add_argument("--small", action="store_true", help="narrow models, for any device")
    mode.set_defaults(check=families.check)
    mode = modes.add_parser("train", parents=[common])
    mode.add_argument("attention", choices=training.CONFIGS, metavar="ATTENTION", help=", ".join(training.CONFIGS))
    mode.add_argument("folder", type=Path, metavar="FOLDER", help="a new folder for the checkpoint")
    mode.add_argument("--seconds", type=float, default=30, metavar="N", help="how long to train (30)")
    mode.add_argument("--small", action="store_true", help="a narrow model and short texts, for any device")
    then = mode.add_mutually_exclusive_group()
    then.add_argument("--judge", action="store_true", help="go on to judge it")
    then.add_argument("--drafts", action="store_true", help="train a draft layer too, and go on to measure it")
    mode.set_defaults(check=precisions.train)
    mode = modes.add_parser("judge", parents=[common])
    mode.add_argument("folder", type=Path, metavar="FOLDER", help="a checkpoint that the mode train wrote")
    mode.add_argument("--small", action="store_true", help="short texts, for any device")
    mode.set_defaults(check=precisions.check)

    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split])
    if (getattr(args, "judge", True) or args.drafts) and not shutil.which(args.shunt):
        parser.error(f"{args.shunt} is not a program; run `go build ./cmd/shunt` and pass --shunt ./shunt")

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")  # no TF32
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as scratch:
        cache = args.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        return 0 if args.check(args, sys.argv[split + 1 :], cache) else 1


if __name__ == "__main__":
    sys.exit(main())
