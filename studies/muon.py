"""How much sooner do Muon and SOAP reach tuned AdamW's held-out loss? Prints Markdown tables, and draws a chart.

    python studies/muon.py --losses losses.json --chart docs/images/muon.png

Each optimizer gets the same search with the same number of trials, on seed 0. The comparison is on other seeds. A run's
schedule depends on its length, so Muon and SOAP are run afresh at several lengths, and the length at which they end on
AdamW's loss is interpolated. Times are steps times the mean iteration, which is measured last, with the optimizers in
turn. So the losses may be found on a busy machine, and a second call with the same `--losses` only takes the times.

The text is the source of Python's standard library, and no run sees a byte of it twice. The digits are scikit-learn's
copy of UCI's handwritten digits (Alpaydin and Kaynak, 1998).
"""

import argparse
import json
import math
import statistics
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path

import torch
from matplotlib import pyplot
from sklearn.datasets import load_digits
from torch import nn

import fusedstep as fs
from fusedstep.cli.bench import timing
from fusedstep.cli.demo.model import CONTEXT, mean_loss, next_byte_loss, transformer

Recipe = dict[str, float]
Recipes = dict[str, Recipe]  # by optimizer

# The values that the search may give each setting, in the order in which it takes them up.
LADDERS: dict[str, tuple[float, ...]] = {
    "lr": (0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.128),
    "embedding": (1 / 4, 1, 4, 16, 64),  # a multiple of the rate, as "head" and "vector" are
    "momentum": (0.98, 0.95, 0.9, 0.8, 0.7, 0.5),  # or the first beta
    "warmup": (0.01, 0.04, 0.12, 0.3),  # a share of the steps
    "head": (4, 1, 1 / 4, 1 / 16),
    "decay": (0.2, 0.5, 0.8, 1),  # the share of the steps after the warm-up in which the rate falls to 0
    "momentum at first": (1, 0.85),  # a factor, which rises to 1 over the first half
    "weight decay at last": (1, 0),  # a factor, to which that of 0.1 falls
    "vector": (1 / 16, 1 / 4, 1, 4, 16),
    "beta2": (0.9, 0.95, 0.99),
}
SHARED = {"embedding": 1, "head": 1, "vector": 1, "decay": 0.5, "warmup": 0.04, "beta2": 0.95}
SHARED |= {"momentum at first": 1, "weight decay at last": 1}
STARTS: Recipes = {
    "AdamW": {"lr": 0.008, "momentum": 0.9, **SHARED},
    "Muon": {"lr": 0.016, "momentum": 0.95, **SHARED},
    "SOAP": {"lr": 0.008, "momentum": 0.95, **SHARED},
}
SHARES = (0.25, 0.35, 0.5, 0.7, 1.0, 1.4)  # of AdamW's steps
TUNED_AT = 2  # the index of the share at which Muon and SOAP are tuned
PERIOD = 10  # of SOAP's refreshes, so a timing takes this many iterations together


@dataclass(frozen=True)
class Task:
    name: str
    steps: int
    model: Callable[[int], nn.Module]  # a sequence of layers, which ends with the head
    losses: Callable[[nn.Module, int], Callable[[int], torch.Tensor]]  # for a seed, the loss of each batch by its index
    held_out: Callable[[nn.Module], float]
    has_embedding: bool


def language(batch: int, steps: int) -> Task:
    def rows_of(files: list[Path]) -> torch.Tensor:
        text = bytearray(b"".join(file.read_bytes() for file in files))
        return torch.frombuffer(text, dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT + 1)

    def shuffled(rows: torch.Tensor, seed: int) -> torch.Tensor:
        return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    training = rows_of([file for k, file in enumerate(files) if k % 10])
    held_out = shuffled(rows_of(files[::10]), 0)[:512].long()

    def losses(model: nn.Module, seed: int) -> Callable[[int], torch.Tensor]:
        batches = shuffled(training, seed).split(batch)
        return lambda index: next_byte_loss(model, batches[index].long())

    return Task(
        f"text, {batch * CONTEXT} bytes a step", steps, transformer, losses, lambda m: mean_loss(m, held_out), True
    )


def digits() -> Task:
    images, labels = map(torch.from_numpy, load_digits(return_X_y=True))
    images = images.float().view(-1, 1, 8, 8) / 16
    training, held_out = torch.randperm(len(images), generator=torch.Generator().manual_seed(0)).split([1300, 497])

    def model(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        convolutions = [nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()]
        dense = [nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10)]
        return nn.Sequential(*convolutions, nn.MaxPool2d(2), nn.Flatten(), *dense)

    def loss_on(model: nn.Module, chosen: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(images[chosen]), labels[chosen])

    def losses(model: nn.Module, seed: int) -> Callable[[int], torch.Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return lambda _: loss_on(model, training[torch.randint(len(training), (64,), generator=generator)])

    return Task("digits", 200, model, losses, lambda model: loss_on(model, held_out).item(), False)


def optimizer_for(model: nn.Module, name: str, recipe: Recipe, steps: int) -> fs.Optimizer:
    lr, betas = recipe["lr"], (recipe["momentum"], recipe["beta2"])
    warmup = max(1, round(recipe["warmup"] * steps))
    schedule = {"lr": fs.schedules.WarmupStableDecay(warmup, steps, round(recipe["decay"] * (steps - warmup)))}
    if recipe["momentum at first"] != 1:
        rising = fs.schedules.Ramp(recipe["momentum at first"], 1, steps // 2)
        schedule["momentum" if name == "Muon" else "betas[0]"] = rising
    if recipe["weight decay at last"] != 1:
        schedule["weight_decay"] = fs.schedules.Ramp(1, recipe["weight decay at last"], steps)
    options = {"weight_decay": 0.1, "clip": 1.0, "schedule": schedule}
    if name == "AdamW":  # in the groups that for_model makes
        vectors = [p for p in model.parameters() if p.dim() < 2]
        *hidden, head = [p for p in model.parameters() if p.dim() > 1]
        groups = [{"params": vectors, "lr": lr * recipe["vector"], "weight_decay": 0}]
        groups.append({"params": [head], "lr": lr * recipe["head"]})
        if "embedding" in recipe:
            groups.append({"params": [hidden.pop(0)], "lr": lr * recipe["embedding"]})
        return fs.AdamW([{"params": hidden}, *groups], lr, betas, **options)
    options |= {f"{role}_lr": lr * recipe[role] for role in ("embedding", "head", "vector") if role in recipe}
    if name == "Muon":
        return fs.Muon.for_model(model, lr, momentum=betas[0], betas=(0.9, betas[1]), **options)
    return fs.SOAP.for_model(model, lr, betas=betas, adamw={"betas": (0.9, betas[1])}, **options)


def start(task: Task, name: str, recipe: Recipe, steps: int, seed: int) -> tuple[nn.Module, Callable[[int], None]]:
    """The model, and what trains it for a number of steps."""
    model, indices = task.model(seed), count()
    stepper, loss = fs.Stepper(optimizer_for(model, name, recipe, steps)), task.losses(model, seed)

    def train(length: int) -> None:
        for _ in range(length):
            stepper.optimize(loss(next(indices)))

    return model, train


class Runs:
    """The held-out loss at the end of each run. None is repeated, and a file keeps them if one is given."""

    def __init__(self, file: Path | None) -> None:
        self.file, self.known = file, json.loads(file.read_text("utf-8")) if file and file.exists() else {}

    def loss(self, task: Task, name: str, recipe: Recipe, steps: int, seed: int) -> float:
        if (key := f"{task.name}, {name}, {steps} steps, seed {seed}, {sorted(recipe.items())}") not in self.known:
            model, train = start(task, name, recipe, steps, seed)
            train(steps)
            self.known[key] = task.held_out(model)
            print(f"{key}: {self.known[key]:.4f}", file=sys.stderr, flush=True)
            if self.file:
                self.file.write_text(json.dumps(self.known, indent=1), "utf-8")
        return self.known[key]


def tune(loss_of: Callable[[Recipe], float], best: Recipe, trials: int) -> tuple[Recipe, float]:
    """Moves one setting at a time along its ladder, for as long as that helps, until the trials are spent.

    Returns the best recipe, and the loss when only the rate had been tuned.
    """
    tried, by_rate_alone = [best], None
    settings = [setting for setting in LADDERS if setting in best]
    for _, setting in zip(range(trials * len(settings)), cycle(settings)):
        ladder = LADDERS[setting]
        for direction in (1, -1):
            while 0 <= (k := ladder.index(best[setting]) + direction) < len(ladder):
                if (recipe := best | {setting: ladder[k]}) not in tried and len(tried) < trials:
                    tried.append(recipe)
                if recipe not in tried or not loss_of(recipe) < loss_of(best):
                    break
                best = recipe
        by_rate_alone = by_rate_alone or loss_of(best)
    return best, by_rate_alone


def crossing(loss_at: Callable[[int], float], lengths: list[int], target: float) -> tuple[float, dict[int, float]]:
    """The length at which the loss is the target, and the runs that show it. It is 0 or infinite beyond `lengths`."""
    k, curve = TUNED_AT, {lengths[TUNED_AT]: loss_at(lengths[TUNED_AT])}
    is_below = curve[lengths[k]] <= target
    while 0 <= (j := k - 1 if is_below else k + 1) < len(lengths):
        near, far = curve[lengths[k]], curve.setdefault(lengths[j], loss_at(lengths[j]))
        if (far <= target) != is_below:
            return lengths[k] * (lengths[j] / lengths[k]) ** ((near - target) / (near - far)), curve
        k = j
    return 0 if is_below else math.inf, curve


def table(*rows: list[object]) -> None:
    print(
        "", *("| " + " | ".join(map(str, row)) + " |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]]), sep="\n"
    )


def study(task: Task, starts: Recipes, trials: int, runs: Runs, seeds: int, axes: pyplot.Axes) -> Recipes:
    """Prints the task's tables, and returns the best recipes."""
    lengths, best, rows = [round(share * task.steps) for share in SHARES], {}, []
    for name, first in starts.items():
        steps = task.steps if name == "AdamW" else lengths[TUNED_AT]
        first = {setting: x for setting, x in first.items() if setting != "embedding" or task.has_embedding}
        best[name], by_rate = tune(lambda recipe: runs.loss(task, name, recipe, steps, 0), first, trials)  # noqa: B023
        loss = runs.loss(task, name, best[name], steps, 0)
        rows.append([name, steps, f"{by_rate:.4f}", f"{loss:.4f}", *(f"{x:g}" for x in best[name].values())])
    print(f"\n## {task.name}")
    table(["optimizer", "steps", "loss with the best rate", "with the best recipe", *best["AdamW"]], *rows)

    targets = {seed: runs.loss(task, "AdamW", best["AdamW"], task.steps, seed) for seed in range(1, seeds + 1)}
    found = {
        name: [
            crossing(lambda steps: runs.loss(task, name, best[name], steps, seed), lengths, target)  # noqa: B023
            for seed, target in targets.items()
        ]
        for name in ("Muon", "SOAP")
    }

    trains = {name: start(task, name, recipe, task.steps, 0)[1] for name, recipe in best.items()}
    contenders = [timing.Contender(name, lambda: None, lambda f=train: f(PERIOD)) for name, train in trains.items()]
    seconds = {each.name: time / PERIOD for each, time in timing.race(contenders, 9, timing.wall_clock, 2).items()}

    rows = [["AdamW", task.steps, f"{1000 * seconds['AdamW']:.1f}", "", ""]]
    axes.plot([task.steps * seconds["AdamW"]] * seeds, targets.values(), "o", color="tab:gray", label="AdamW")
    for (name, results), colour in zip(found.items(), ("tab:blue", "tab:orange"), strict=True):
        words = {0: f"under {lengths[0]}", math.inf: f"over {lengths[-1]}"}
        needed = ", ".join(words.get(steps, f"{steps:.0f}") for steps, _ in results)
        gain = task.steps / max(statistics.median(steps for steps, _ in results), lengths[0])
        gains = [f"{x:.2f}x" if x else "none" for x in (gain, gain * seconds["AdamW"] / seconds[name])]
        rows.append([name, needed, f"{1000 * seconds[name]:.1f}", *gains])
        for k, (_, curve) in enumerate(results):
            steps, losses = zip(*sorted(curve.items()), strict=True)
            axes.plot([x * seconds[name] for x in steps], losses, "o-", color=colour, label=None if k else name)
    print("\nAdamW's loss by seed:", ", ".join(f"{target:.4f}" for target in targets.values()))
    table(["optimizer", "steps to that loss, by seed", "ms an iteration", "fewer steps", "less time"], *rows)
    axes.set(title=task.name, xlabel="seconds of a whole run", ylabel="held-out loss at its end", xlim=(0, None))
    axes.legend()
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=20, help="for each optimizer")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--losses", type=Path, help="a JSON file that keeps finished runs, so that none is repeated")
    args = parser.parse_args()

    runs = Runs(args.losses)
    figure, panels = pyplot.subplots(1, 3, figsize=(11, 3.5), layout="constrained")
    best = study(language(16, 400), STARTS, args.trials, runs, args.seeds, panels[0])
    study(language(64, 150), best, args.trials // 2, runs, args.seeds, panels[1])  # goes on from the smaller batch's
    study(digits(), STARTS, args.trials, runs, args.seeds, panels[2])
    if args.chart:
        figure.savefig(args.chart, dpi=100)


if __name__ == "__main__":
    main()
