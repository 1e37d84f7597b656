"""Fine-tunes distilgpt2 at a small rate in fp32, bf16 and fp16, with torch's AdamW and with fusedstep's.

    python studies/finetune_precision.py --plot docs/images/finetune-precision.png

It needs the `transformers` and `plot` extras. docs/precision.md has the method and the results.
"""

import argparse
import copy
import json
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusedstep as fs

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
RUNS = [("torch", "fp32"), ("torch", "bf16"), ("torch", "fp16"), ("fusedstep", "bf16"), ("fusedstep", "fp16")]
LENGTH, BATCH, HELD_OUT = 64, 2, 32  # tokens a sequence, sequences a step, sequences held out
CENSUS_STEP = 10


def sequences(name):
    """Python's language reference, cut up and shuffled. Its topics repeat one another, so paragraphs are kept once."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)("\n".join(paragraphs), verbose=False).input_ids)
    rows = tokens.unfold(0, LENGTH, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[HELD_OUT:], rows[:HELD_OUT]


def loss_of(model, batch):
    return model(batch, labels=batch, use_cache=False).loss


def finetune(pretrained, library, precision, data, args):
    train, held_out = data
    model = copy.deepcopy(pretrained).to(DTYPES[precision])
    twin = model if precision == "fp32" else copy.deepcopy(pretrained)
    params = list(model.parameters())

    def synced_twin():
        if twin is not model:
            twin.load_state_dict(model.state_dict())
        return twin

    @torch.no_grad()
    def held_out_loss():
        judge = synced_twin()
        return torch.stack([loss_of(judge, batch) for batch in held_out.split(4)]).mean().item()

    def gradients(batch, scale):
        source = synced_twin() if precision in args.twin else model
        found = torch.autograd.grad(scale(loss_of(source, batch)), list(source.parameters()))
        return [(grad.to(param.dtype), param) for grad, param in zip(found, params, strict=True)]

    optimizer = (fs.AdamW if library == "fusedstep" else torch.optim.AdamW)(params, lr=args.lr)
    stepper = fs.Stepper(optimizer) if library == "fusedstep" else None
    result = {"run": f"{library} {precision}", "loss": {0: held_out_loss()}, "skips": 0}
    for step in range(1, args.steps + 1):
        batch = train[torch.arange((step - 1) * BATCH, step * BATCH) % len(train)]
        if stepper is not None:
            result["skips"] += not stepper.apply_gradients(gradients(batch, stepper.scale)).applied
        else:
            for grad, param in gradients(batch, lambda loss: loss):
                param.grad = grad
            optimizer.step()
            optimizer.zero_grad()
        if step == CENSUS_STEP:
            result |= census(pretrained, params, optimizer)
        if step in (CENSUS_STEP, args.steps) or step % args.every == 0:
            result["loss"][step] = held_out_loss()
            if not math.isfinite(result["loss"][step]):
                break
    return result


def census(pretrained, params, optimizer):
    """The shares of weights that are as they started, whose masters are, and that are no longer finite."""
    master = getattr(optimizer, "master", lambda param: param)
    pairs = [(start.to(param.dtype), param) for start, param in zip(pretrained.parameters(), params, strict=True)]
    total = sum(param.numel() for param in params)
    return {
        "unmoved": sum((param == start).sum().item() for start, param in pairs) / total,
        "masters_unmoved": sum((master(param) == start).sum().item() for start, param in pairs) / total,
        "nonfinite": sum((~param.isfinite()).sum().item() for param in params) / total,
    }


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    styles = [
        {"color": "0.7", "linewidth": 6},
        {"color": "tab:red", "marker": "."},
        {"color": "tab:orange", "marker": "x", "markersize": 10, "linestyle": "none"},
        {"color": "tab:blue", "marker": "."},
        {"color": "tab:green", "marker": ".", "linestyle": "--"},
    ]
    for result, style in zip(results, styles, strict=True):
        step, loss = list(result["loss"].items())[-1]
        ending = f"{loss:.3f}" if math.isfinite(loss) else f"NaN by step {step}"
        axes.plot(list(result["loss"]), list(result["loss"].values()), label=f"{result['run']}: {ending}", **style)
    axes.set(xlabel="step", ylabel="held-out loss (nats a token)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--every", type=int, default=30, help="steps between evaluations")
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument(
        "--twin",
        nargs="*",
        choices=["bf16", "fp16"],
        default=["fp16"],
        help="precisions whose gradients an fp32 twin computes, for CPUs that are slow in them (default: fp16)",
    )
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    args = parser.parse_args()

    pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()  # no dropout
    data = sequences(args.model)
    results = []
    for library, precision in RUNS:
        results.append(finetune(pretrained, library, precision, data, args))
        print(json.dumps(results[-1]), flush=True)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
