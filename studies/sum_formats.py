"""Does the demo's model learn as well with its gradients summed in 16 or 8 bits? Prints a Markdown table.

    python studies/sum_formats.py

Every step sees the same 64 sequences, cut into more or fewer micro-batches, so the runs of a seed differ only in how
their sums are rounded. Weights and state are fp32.
"""

import argparse
import statistics
import sys

import fusedstep as fs
from fusedstep.cli.demo import recipe
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import mean_loss, next_byte_loss

SEQUENCES = 64
FORMATS, ACCUMULATE = ("bf16", "int8"), (1, 8, 64)


def train(corpus: Corpus, sum_format: str, accumulate: int, seed: int, steps: int) -> float:
    """The held-out loss."""
    model = recipe.Recipe(seed=seed).model()
    schedule = fs.schedules.WarmupCosine(20, steps, floor=0.05)
    optimizer = fs.AdamW(model.named_parameters(), **recipe.ADAMW, clip=recipe.CLIP, schedule=schedule, seed=seed)
    stepper = fs.Stepper(optimizer, accumulate=accumulate, sum_format=sum_format)
    for index in range(steps):
        for micro_batch in corpus.batch(seed, index, SEQUENCES).chunk(accumulate):
            stepper.optimize(next_byte_loss(model, micro_batch))
    loss = mean_loss(model, corpus.held_out)
    print(f"seed {seed}, {sum_format}, accumulate={accumulate}: {loss:.4f}", file=sys.stderr, flush=True)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    corpus, seeds = Corpus.python_manual(), range(args.seeds)
    exact = [train(corpus, "fp32", 1, seed, args.steps) for seed in seeds]
    print("| `sum_format` |", " | ".join(f"`accumulate={count}`" for count in ACCUMULATE), "|")
    print("| --- " * (1 + len(ACCUMULATE)) + "|")
    for sum_format in FORMATS:
        cells = []
        for count in ACCUMULATE:
            gaps = [train(corpus, sum_format, count, seed, args.steps) / exact[seed] - 1 for seed in seeds]
            cells.append(f"{statistics.mean(gaps):+.2%} ({max(gaps):+.2%})")
        print(f"| `{sum_format}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
