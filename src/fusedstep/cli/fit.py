"""`fusedstep fit`: which formats let a model train in the memory that there is."""

from __future__ import annotations

import argparse
import re
import sys
from typing import Any

import torch

from fusedstep.integrations import advice
from fusedstep.sizing.totals import Estimate, estimate
from fusedstep.util import checks, pretrained, text

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PREFIXES = "KMGT"
_MOST_GPUS = 65_536
# From the most exact to the smallest, as docs/memory.md ranks them.
_CHOICES: tuple[dict[str, Any], ...] = (
    {"master_weights": "exact", "state_format": "fp32"},
    {"master_weights": "exact", "state_format": "bf16"},
    {"master_weights": "compact", "state_format": "int8"},
    {"master_weights": "stochastic", "state_format": "int8"},
    {"master_weights": "stochastic", "state_format": "int4"},
    {"master_weights": "exact", "state_format": "bf16", "offload": True},
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"A config may have {pretrained.LIMITS}."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, folder or config.json; no weight is read")
    add("--memory", required=True, metavar="SIZE", help="of each GPU, such as 24GB or 80GiB")
    add("--gpus", type=int, default=1, metavar="N", help="over which FSDP2 shards the model (%(default)s)")
    add("--optimizer", default="adamw", metavar="SPEC", help="such as 'muon' or 'adamw,ema=0.999' (%(default)s)")
    add("--precision", type=str.lower, choices=_DTYPES, default="bf16", help="of weights and gradients (%(default)s)")
    add("--accumulate", type=int, default=1, metavar="N", help="that of a Stepper; leave it out under Trainer")


def run(args: argparse.Namespace) -> int:
    try:
        lines = _report(args)
    except ValueError as error:
        print(f"fusedstep fit: {text.one_line(str(error))}", file=sys.stderr)
        return 1
    print(text.encodable("\n".join(lines), sys.stdout.encoding or "utf-8"))
    return 0


def _report(args: argparse.Namespace) -> list[str]:
    memory = _bytes(args.memory)
    checks.number("--gpus", args.gpus, low=1, high=_MOST_GPUS)
    checks.integer("--accumulate", args.accumulate, low=1)
    model = pretrained.empty_model(pretrained.read_config(args.model))
    rule = args.optimizer if advice.has_name(args.optimizer) else f"adamw,{args.optimizer}"
    rule = text.one_line(rule).rstrip(", ")
    estimates = _estimates(model, rule, args)

    count = sum(param.numel() for param in model.parameters())
    spread = f", sharded over {args.gpus:,} GPUs by FSDP2" if args.gpus > 1 else ""
    lines = [f"{text.one_line(args.model)}: {count:,} parameters in {args.precision}, trained by {rule}{spread}", ""]
    lines += _table(estimates, memory)
    lines += ["", "The sizes are for each GPU. Activations are not counted: they depend on the batch and its length."]
    fitting = [keywords for keywords, sizes in estimates.items() if sizes.total <= memory]
    if not fitting:
        least = _shown(min(sizes.total for sizes in estimates.values()))
        return [
            *lines,
            f"Nothing fits in {_shown(memory)}: the smallest choice needs {least}. Try more --gpus, or LoRA.",
        ]
    sizes = estimates[fitting[0]]
    host = f", and takes {_shown(sizes.offloaded)} of host memory for each GPU" if sizes.offloaded else ""
    lines.append(f"The first choice that fits leaves {_shown(memory - sizes.total)} for them{host}.")
    return [*lines, f"Load the model in {args.precision}, and use: {','.join(filter(None, [rule, fitting[0]]))}"]


def _estimates(model: torch.nn.Module, rule: str, args: argparse.Namespace) -> dict[str, Estimate]:
    """By the keywords that are added to the user's spec. What that sets itself stays."""
    fixed = advice.keys_in(rule) | ({"master_weights"} if args.precision == "fp32" else set())
    estimates: dict[str, Estimate] = {}
    for choice in _CHOICES:
        keywords = ",".join(f"{key}={value}".lower() for key, value in choice.items() if key not in fixed)
        try:
            estimates[keywords] = estimate(
                model, f"{rule},{keywords}", dtype=_DTYPES[args.precision], ranks=args.gpus, accumulate=args.accumulate
            )
        except ValueError:
            if choice["state_format"] != "int4":  # which most rules refuse
                raise
    return estimates


def _table(estimates: dict[str, Estimate], memory: int) -> list[str]:
    rows = [["choice", "weights", "gradients", "state", "scratch", "total", "fits"]]
    for keywords, sizes in estimates.items():
        figures = sizes.weights, sizes.gradients, sizes.state - sizes.offloaded, sizes.scratch, sizes.total
        rows.append([keywords or "as given", *map(_shown, figures), "yes" if sizes.total <= memory else "no"])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def _bytes(size: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*([KMGT])(I?)B?\s*", size.upper())
    if match is None or not float(match[1]):
        raise ValueError(f"invalid --memory: {checks.shown(size)} (it must be a size with a unit, such as 24GB)")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (_PREFIXES.index(match[2]) + 1))


def _shown(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
