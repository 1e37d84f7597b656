"""How much sooner does Muon reach tuned AdamW's held-out loss? Prints Markdown tables, and draws loss against time.

    python studies/muon.py --chart docs/images/muon.png

Both optimizers get the same recipe (warm-up, cosine decay, weight decay, clipping) and a grid of five rates on the
first seed. A run's schedule depends on its length, so Muon is run afresh at several lengths, and the length at which
it ends on AdamW's loss is interpolated. Times are steps times the median iteration, which is measured last, with the
two optimizers in turn. The digits are scikit-learn's copy of UCI's handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse
import functools
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn

import fusedstep as fs
from fusedstep.cli.bench import timing
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import mean_loss, next_byte_loss, transformer

SHARES = (0.35, 0.5, 0.7, 1.0, 1.4)  # of AdamW's steps; Muon is tuned at the second


@dataclass(frozen=True)
class Task:
    name: str
    steps: int
    rates: dict[str, tuple[float, ...]]
    model: Callable[[int], nn.Module]
    loss: Callable[[nn.Module, int, int], torch.Tensor]  # of a seed's batch with this index
    held_out: Callable[[nn.Module], float]


def language() -> Task:
    corpus = Corpus.python_manual()
    rates = {"AdamW": (0.002, 0.004, 0.008, 0.016, 0.032), "Muon": (0.004, 0.008, 0.016, 0.032, 0.064)}
    return Task(
        "the demo's transformer",
        600,
        rates,
        transformer,
        lambda model, seed, index: next_byte_loss(model, corpus.batch(seed, index)),
        lambda model: mean_loss(model, corpus.held_out),
    )


def digits() -> Task:
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    training, held_out = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).split([1300, 497])

    def model(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        layers = [
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10))

    def loss_on(model: nn.Module, chosen: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[chosen]), labels[chosen])

    def loss(model: nn.Module, seed: int, index: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(10**6 * seed + index)
        return loss_on(model, training[torch.randint(len(training), (64,), generator=generator)])

    rates = dict.fromkeys(["AdamW", "Muon"], (0.004, 0.008, 0.016, 0.032, 0.064))
    return Task("a CNN on digits", 200, rates, model, loss, lambda model: loss_on(model, held_out).item())


def start(task: Task, name: str, rate: float, steps: int, seed: int) -> tuple[nn.Module, Callable[[], object]]:
    """The model, and what trains it for one step."""
    model, indices = task.model(seed), count()
    options = {"weight_decay": 0.1, "clip": 1.0, "schedule": fs.schedules.WarmupCosine(20, steps, floor=0.05)}
    if name == "Muon":
        optimizer = fs.Muon.for_model(model, rate, **options)
    else:  # as for_model does, it decays no vector and has betas of (0.9, 0.95)
        matrices, vectors = ([p for p in model.parameters() if (p.dim() > 1) == k] for k in (True, False))
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        optimizer = fs.AdamW(groups, rate, betas=(0.9, 0.95), **options)
    stepper = fs.Stepper(optimizer)
    return model, lambda: stepper.optimize(task.loss(model, seed, next(indices)))


def final_loss(known: dict[str, float], task: Task, name: str, rate: float, steps: int, seed: int) -> float:
    if (key := f"{task.name}, {name}, rate {rate}, {steps} steps, seed {seed}") not in known:
        model, step = start(task, name, rate, steps, seed)
        for _ in range(steps):
            step()
        known[key] = task.held_out(model)
        print(f"{key}: {known[key]:.4f}", file=sys.stderr, flush=True)
    return known[key]


def crossing(losses: dict[int, float], target: float) -> float | None:
    """The first length at which the loss is the target's. It is the shortest one if that is already below."""
    if next(iter(losses.values())) <= target:
        return next(iter(losses))
    for (short, high), (long, low) in pairwise(losses.items()):
        if low <= target:
            return short + (long - short) * (high - target) / (high - low)
    return None


def study(task: Task, known: dict[str, float], seeds: int, axes: pyplot.Axes) -> None:
    run, lengths, best = functools.partial(final_loss, known, task), [round(s * task.steps) for s in SHARES], {}
    print(f"\n{task.name}\n\n| optimizer | steps | held-out loss by rate |\n| --- | --- | --- |")
    for name, steps in {"AdamW": task.steps, "Muon": lengths[1]}.items():
        grid = {rate: run(name, rate, steps, 0) for rate in task.rates[name]}
        best[name] = min(grid, key=grid.get)
        edge = " (the best is at the grid's edge)" * (best[name] in (min(grid), max(grid)))
        print(f"| {name} | {steps} |", ", ".join(f"{rate}: {loss:.4f}" for rate, loss in grid.items()) + edge, "|")

    targets, curves = [run("AdamW", best["AdamW"], task.steps, seed) for seed in range(seeds)], []
    for seed, target in enumerate(targets):
        curves.append({})
        for steps in lengths:
            curves[-1][steps] = run("Muon", best["Muon"], steps, seed)
            if curves[-1][steps] <= target and steps > lengths[1]:
                break
    shorter = [{steps: run("AdamW", best["AdamW"], steps, 0) for steps in lengths[:4]}]

    contenders = [
        timing.Contender(name, lambda: None, start(task, name, best[name], task.steps, 0)[1]) for name in best
    ]
    seconds = {each.name: median for each, median in timing.race(contenders, 150, timing.wall_clock, 10).items()}
    print("\nan iteration:", ", ".join(f"{name} {1000 * each:.1f} ms" for name, each in seconds.items()))
    print("\n| seed | AdamW's loss | Muon's steps to it | fewer steps | less time |\n" + "| --- " * 5 + "|")
    gains, cost = [], seconds["Muon"] / seconds["AdamW"]
    for seed, (target, curve) in enumerate(zip(targets, curves, strict=True)):
        steps = crossing(curve, target)
        gains.append(task.steps / steps if steps else 0)
        bound = "at most " * (steps == lengths[0])
        cells = f"{bound}{steps:.0f} | {gains[-1]:.2f}x | {gains[-1] / cost:.2f}x" if steps else "never | | "
        print(f"| {seed} | {target:.4f} | {cells} |")
    gain = statistics.median(gains)
    print(f"| median | | | {gain:.2f}x | {gain / cost:.2f}x |" if gain else "| median | | never | | |")

    for name, lines, colour in [("AdamW", shorter, "tab:gray"), ("Muon", curves, "tab:blue")]:
        for k, line in enumerate(lines):
            times = [steps * seconds[name] for steps in line]
            axes.plot(times, list(line.values()), "o-", color=colour, label=None if k else name)
    axes.plot([task.steps * seconds["AdamW"]] * seeds, targets, "o", color="tab:gray")
    axes.set(title=task.name, xlabel="seconds of a whole run", ylabel="held-out loss at its end")
    axes.legend()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--losses", type=Path, help="a JSON file that keeps finished runs, so that none is repeated")
    args = parser.parse_args()

    known = json.loads(args.losses.read_text("utf-8")) if args.losses and args.losses.exists() else {}
    figure, both = pyplot.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
    try:
        for task, axes in zip((language(), digits()), both, strict=True):
            study(task, known, args.seeds, axes)
    finally:
        if args.losses:
            args.losses.write_text(json.dumps(known, indent=1), "utf-8")
    if args.chart:
        figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    main()
