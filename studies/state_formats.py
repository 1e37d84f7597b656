"""Does the demo's model learn as well with fewer bytes of weights and state? Prints a Markdown table.

    python studies/state_formats.py

A seed fixes the first weights, the batches and the rounding noise, so each run is compared with the fp32 run of its
seed. The layers compute in fp32 from the bf16 weights, and their gradients are rounded to bf16.
"""

import argparse
import statistics
import sys

import torch

import fusedstep as fs
from fusedstep.cli.demo import recipe
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import mean_loss, next_byte_loss, transformer
from fusedstep.rules.muon import MuonRule

FP32 = ("fp32", "exact", "fp32")
FORMATS = [
    FP32,
    ("bf16", "exact", "fp32"),
    ("bf16", "exact", "bf16"),
    ("bf16", "compact", "int8"),
    ("bf16", "stochastic", "int8"),
    ("bf16", "stochastic", "int4"),
]


def tolerance(formats: tuple[str, str, str]) -> float:
    return 0.02 if formats[2] == "int4" else 0.01


def train(corpus: Corpus, formats: tuple[str, str, str], seed: int, steps: int, muon: bool) -> tuple[float, float]:
    """The held-out loss, and the bytes of weights and state a parameter."""
    precision, master_weights, state_format = formats
    model = transformer(seed, recipe.PRECISIONS[precision])
    options = {"master_weights": master_weights, "state_format": state_format, "seed": seed}
    if muon:
        schedule = fs.schedules.WarmupCosine(20, steps, floor=0.05)
        optimizer = fs.Muon.for_model(model, 0.016, clip=recipe.CLIP, schedule=schedule, **options)
    else:
        optimizer = recipe.adamw(model, **options)
    stepper = fs.Stepper(optimizer)
    for index in range(steps):
        stepper.optimize(next_byte_loss(model, corpus.batch(seed, index)))
    params = list(model.parameters())
    state = [value for entry in optimizer.state.values() for value in entry.values() if torch.is_tensor(value)]
    return mean_loss(model, corpus.held_out), sum(t.nbytes for t in params + state) / sum(p.numel() for p in params)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=recipe.STEPS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--muon", action="store_true", help="train with Muon.for_model in place of AdamW")
    args = parser.parse_args()

    corpus = Corpus.python_manual()
    if args.muon:
        MuonRule.four_bits = True  # this study is why it is refused
    losses, sizes = {formats: [] for formats in FORMATS}, {}
    for seed in range(args.seeds):
        for formats in FORMATS:
            loss, sizes[formats] = train(corpus, formats, seed, args.steps, args.muon)
            losses[formats].append(loss)
            print(f"seed {seed}, {'/'.join(formats)}: {loss:.4f}", file=sys.stderr, flush=True)

    print("| weights | `master_weights` | `state_format` | bytes | held-out loss by seed | mean gap | worst gap |")
    print("| --- " * 7 + "|")
    gaps = {f: [loss / base - 1 for loss, base in zip(losses[f], losses[FP32], strict=True)] for f in FORMATS}
    for formats in FORMATS:
        cells = [*formats, f"{sizes[formats]:.2f}", ", ".join(f"{loss:.4f}" for loss in losses[formats])]
        print("|", " | ".join(cells), f"| {statistics.mean(gaps[formats]):+.2%} | {max(gaps[formats]):+.2%} |")
    missed = ["/".join(formats) for formats in FORMATS if not all(gap <= tolerance(formats) for gap in gaps[formats])]
    if missed:
        print(f"too far above fp32: {', '.join(missed)}", file=sys.stderr)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
