"""Draws docs/images/schedules.png: `python studies/plot_schedules.py`."""

from pathlib import Path

from matplotlib.figure import Figure

from fusedstep import schedules

STEPS = range(1, 1101)
PANELS = [
    ("WarmupConstant", (100,), {}),
    ("WarmupLinear", (100, 1000), {}),
    ("WarmupCosine", (100, 1000), {"floor": 0.1}),
    ("WarmupStableDecay", (100, 1000), {"decay": 200}),
    ("WarmupRsqrt", (100,), {}),
    ("WarmupExponential", (100, 400, 900), {"replicas": 2}),
    ("PiecewiseConstant", ([400, 800], [1, 0.5, 0.1]), {}),
    ("CosineRestarts", (100, 150), {"period_mult": 2, "shrink": 0.75}),
]


def main() -> None:
    figure = Figure(figsize=(13.5, 5), layout="constrained")
    for axes, (name, args, keywords) in zip(figure.subplots(2, 4, sharex=True).flat, PANELS, strict=True):
        schedule = getattr(schedules, name)(*args, **keywords)
        factors = [schedule(step) for step in STEPS]
        shown = ", ".join([*map(str, args), *(f"{key}={value}" for key, value in keywords.items())])
        axes.plot(STEPS, factors, linewidth=2)
        axes.set_title(f"{name}\n({shown})", fontsize=9.5)
        axes.set_ylim(-0.03, 1.08 * max(factors))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("step", fontsize=11)
    figure.supylabel("factor on the rate", fontsize=11)
    figure.savefig(Path(__file__).parent.parent / "docs" / "images" / "schedules.png", dpi=100)


if __name__ == "__main__":
    main()
