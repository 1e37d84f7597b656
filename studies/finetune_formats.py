"""Fine-tunes distilgpt2 in each small format, against fp32. Prints a line of JSON for each run.

    python studies/finetune_formats.py

It is the task of finetune_precision.py. A seed fixes the order of the batches and the rounding noise. An fp32 twin
computes the gradients from the bf16 weights, and they are rounded to bf16. docs/memory.md has the results.
"""

import argparse
import copy
import json

import torch
from finetune_precision import BATCH, loss_of, sequences
from state_formats import FORMATS
from transformers import AutoModelForCausalLM

import fusedstep as fs

ROUNDED = ("rounded", "exact", "fp32")  # a control: all in fp32, but from weights that were once rounded to bf16


def finetune(pretrained, formats, seed, data, args):
    """The held-out loss of the weights, and that of the masters."""
    (train, held_out), (precision, master_weights, state_format) = data, formats
    train = train[torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))]
    twin = copy.deepcopy(pretrained)
    wide = list((twin if precision == "fp32" else twin.bfloat16().float()).parameters())
    params = [torch.nn.Parameter(param.detach().bfloat16()) for param in wide] if precision == "bf16" else wide
    optimizer = fs.AdamW(params, args.lr, master_weights=master_weights, state_format=state_format, seed=seed)

    def twin_with(values):
        for param, value in zip(wide, values, strict=True):
            param.data.copy_(value)
        return twin

    for batch in train.split(BATCH)[: args.steps]:
        gradients = torch.autograd.grad(loss_of(twin_with(params), batch), wide)
        optimizer.apply_gradients((g.to(param.dtype), param) for g, param in zip(gradients, params, strict=True))
    with torch.no_grad():
        judges = map(twin_with, (params, map(optimizer.master, params)))
        return [torch.stack([loss_of(judge, batch) for batch in held_out.split(4)]).mean().item() for judge in judges]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument(
        "--seeds", type=int, default=3, help="those after the first run only fp32, exact bf16 and the control"
    )
    args = parser.parse_args()

    pretrained = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).eval()  # no dropout
    data = sequences(args.model)
    for seed in range(args.seeds):
        for formats in [*(FORMATS[:2] if seed else FORMATS), ROUNDED]:
            weights, masters = finetune(pretrained, formats, seed, data, args)
            print(json.dumps({"formats": formats, "seed": seed, "loss": weights, "of masters": masters}), flush=True)


if __name__ == "__main__":
    main()
