"""`fusedstep fit`: which formats let a model train in the memory that there is."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from fusedstep.integrations import advice
from fusedstep.sizing.totals import Estimate, estimate
from fusedstep.spec import SUM_KEYS
from fusedstep.util import checks, pretrained, text

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PREFIXES = "KMGT"
_MOST_GPUS = _MOST_RANK = 65_536
_NOTHING_FITS = 3  # the exit status; 1 and 2 are for bad input
# From the most exact to the smallest, as docs/memory.md ranks them.
_CHOICES: tuple[dict[str, Any], ...] = (
    {"master_weights": "exact", "state_format": "fp32"},
    {"master_weights": "exact", "state_format": "bf16"},
    {"master_weights": "compact", "state_format": "int8"},
    {"master_weights": "stochastic", "state_format": "int8"},
    {"master_weights": "stochastic", "state_format": "int8", "sum_format": "int8"},
    {"master_weights": "stochastic", "state_format": "int4"},
    {"master_weights": "stochastic", "state_format": "int4", "sum_format": "int8"},
    {"state_format": "bf16", "offload": True},
    {"state_format": "bf16", "offload": True, "sum_format": "bf16", "offload_sums": True},
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"A config may have {pretrained.LIMITS}. If nothing fits, the exit status is {_NOTHING_FITS}."
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name, folder or config.json; no weight is read")
    add("--memory", required=True, metavar="SIZE", help="of each GPU, such as 24GB or 80GiB")
    add("--gpus", type=int, default=1, metavar="N", help="over which FSDP2 shards the model (%(default)s)")
    add("--optimizer", default="adamw", metavar="SPEC", help="such as 'muon' or 'adamw,ema=0.999' (%(default)s)")
    add("--precision", type=str.lower, choices=_DTYPES, default="bf16", help="of weights and gradients (%(default)s)")
    add("--lora", type=int, metavar="RANK", help="train only LoRA adapters of this rank, on all linear layers")
    add("--accumulate", type=int, default=1, metavar="N", help="that of a Stepper; leave it out under Trainer")


def run(args: argparse.Namespace) -> int:
    try:
        lines, status = _report(args)
    except ValueError as error:
        print(f"fusedstep fit: {text.one_line(str(error))}", file=sys.stderr)
        return 1
    print(text.encodable("\n".join(lines), sys.stdout.encoding or "utf-8"))
    return status


def _report(args: argparse.Namespace) -> tuple[list[str], int]:
    memory = _bytes(args.memory)
    checks.number("--gpus", args.gpus, low=1, high=_MOST_GPUS)
    checks.integer("--accumulate", args.accumulate, low=1)
    if args.lora is not None:
        checks.number("--lora", args.lora, low=1, high=_MOST_RANK)
    model = pretrained.empty_model(pretrained.read_config(args.model)).to(_DTYPES[args.precision])
    subject = f"{text.one_line(args.model)}: {_count(model.parameters()):,} parameters in {args.precision}"
    if args.lora is not None:
        subject += f", and {_count(_add_lora(model, args.lora)):,} of LoRA in fp32"
    rule = args.optimizer if advice.has_name(args.optimizer) else f"adamw,{args.optimizer}"
    rule = text.one_line(rule).rstrip(", ")
    estimates = _estimates(model, rule, args)

    spread = f", sharded over {args.gpus:,} GPUs by FSDP2" if args.gpus > 1 else ""
    lines = [f"{subject}, trained by {rule}{spread}", "", *_table(estimates, memory), ""]
    lines.append("The sizes are for each GPU. Activations are not counted: they depend on the batch and its length.")
    fitting = [keywords for keywords, sizes in estimates.items() if sizes.total <= memory]
    if not fitting:
        least = _shown(min(sizes.total for sizes in estimates.values()))
        remedy = "more --gpus" if args.lora else "more --gpus, or --lora"
        lines.append(f"Nothing fits in {_shown(memory)}: the smallest choice needs {least}. Try {remedy}.")
        return lines, _NOTHING_FITS
    sizes = estimates[fitting[0]]
    host = f", and takes {_shown(sizes.offloaded)} of host memory for each GPU" if sizes.offloaded else ""
    lines.append(f"The first choice that fits leaves {_shown(memory - sizes.total)} for them{host}.")
    if "sum_format" in fitting[0]:
        lines.append("Its sum_format needs a Stepper, or Trainer or Lightning in one process.")
    lines.append(f"Load the model in {args.precision}, and use: {','.join(filter(None, [rule, fitting[0]]))}")
    return lines, 0


def _count(params: Iterable[torch.Tensor]) -> int:
    return sum(param.numel() for param in params)


def _add_lora(model: Any, rank: int) -> list[torch.Tensor]:
    """Freezes the model, and returns adapters as PEFT makes them for "all-linear": in fp32, and not on the head."""
    linear = (nn.Linear, pretrained.library().Conv1D)
    layers = [
        each for each in model.modules() if isinstance(each, linear) and each is not model.get_output_embeddings()
    ]
    if not layers:
        raise ValueError("the model has no linear layer for --lora to adapt")
    model.requires_grad_(False)
    for layer in layers:
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else reversed(layer.weight.shape)
        layer.lora_A = nn.Linear(inputs, rank, bias=False, device="meta", dtype=torch.float32)
        layer.lora_B = nn.Linear(rank, outputs, bias=False, device="meta", dtype=torch.float32)
    return [param for param in model.parameters() if param.requires_grad]


def _estimates(model: nn.Module, rule: str, args: argparse.Namespace) -> dict[str, Estimate]:
    """By the keywords that are added to the user's spec. What that sets itself stays."""
    fixed = advice.keys_in(rule)
    if args.precision == "fp32" or args.lora:  # an fp32 weight is its own master
        fixed.add("master_weights")
    if args.gpus > 1:  # where trainers refuse them
        fixed.update(SUM_KEYS)
    estimates: dict[str, Estimate] = {}
    for choice in _CHOICES:
        keywords = ",".join(f"{key}={value}".lower() for key, value in choice.items() if key not in fixed)
        if keywords in estimates:
            continue
        try:
            estimates[keywords] = estimate(model, f"{rule},{keywords}", ranks=args.gpus, accumulate=args.accumulate)
        except ValueError:
            if choice["state_format"] != "int4":  # which most rules refuse
                raise
    return estimates


def _table(estimates: dict[str, Estimate], memory: int) -> list[str]:
    rows = [["weights", "gradients", "state", "scratch", "offloaded", "total", "fits", "choice"]]
    for keywords, sizes in estimates.items():
        figures = sizes.weights, sizes.gradients, sizes.state, sizes.scratch, -sizes.offloaded, sizes.total
        rows.append([*map(_shown, figures), "yes" if sizes.total <= memory else "no", keywords or "as given"])
    *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in rows]


def _bytes(size: str) -> int:
    match = re.fullmatch(r"\s*([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*([KMGT])(I?)B?\s*", size.upper())
    if match is None or not float(match[1]):
        raise ValueError(f"invalid --memory: {checks.shown(size)} (it must be a size with a unit, such as 24GB)")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (_PREFIXES.index(match[2]) + 1))


def _shown(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if abs(size) >= 1e9 else f"{size / 1e6:.1f} MB"
