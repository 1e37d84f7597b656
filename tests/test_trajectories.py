"""Weights that the original programs gave. tests/data/README.md names them."""

import functools
import json
import math
import types
from pathlib import Path

import pytest
import torch

import fusedstep as fs

DATA = json.loads((Path(__file__).parent / "data" / "trajectories.json").read_text())
RULES = json.loads((Path(__file__).parent / "data" / "rule-trajectories.json").read_text())


def on_backend(backend):
    """`fs`, with every optimizer held to one back end."""
    makers = ["from_spec", *(name for name in fs.__all__ if hasattr(getattr(fs, name), "add_param_group"))]
    held = {name: functools.partial(getattr(fs, name), backend=backend) for name in makers}
    return types.SimpleNamespace(**(vars(fs) | held))


@pytest.mark.parametrize("case", DATA["cases"], ids=lambda case: case["name"])
def test_matches_the_original(case, backend, device):
    def tensors(values):
        return [torch.tensor(v, device=device).view(shape) for v, shape in zip(values, DATA["shapes"], strict=True)]

    params = [torch.nn.Parameter(weight) for weight in tensors(DATA["weights"])]
    stepper = eval(case["setup"], {"fs": on_backend(backend), "params": params})
    seen = []
    for i, entry in enumerate(DATA["gradients"]):
        gradients = [gradient * case["gradient_factor"] for gradient in tensors(entry)]
        if i in case["overflow_at"]:
            gradients[-1][0] = math.inf
        stepper.optimize(sum((p * g).sum() for p, g in zip(params, gradients, strict=True)))
        if (i + 1) % 6 == 0:
            seen.append([p.detach().clone() for p in params])
    torch.testing.assert_close(seen, [tensors(weights) for weights in case["expected"]], rtol=0, atol=1e-5)
    assert stepper.report.backends == (backend,)


@pytest.mark.parametrize("case", RULES["cases"], ids=lambda case: case["name"])
def test_matches_the_original_rule(case, backend, device):
    def tensors(values):
        return [torch.tensor(v, device=device).view(shape) for v, shape in zip(values, RULES["shapes"], strict=True)]

    params = [torch.nn.Parameter(weight) for weight in tensors(RULES["weights"])]
    name = case["class"].rpartition(".")[2].removesuffix("Legacy")
    optimizer, seen = getattr(fs, name)(params, **case["options"], backend=backend), []
    for i, entry in enumerate(RULES["gradients"], 1):
        optimizer.apply_gradients(zip(tensors(entry), params, strict=True))
        if i % 4 == 0:
            seen.append([p.detach().clone() for p in params])
    torch.testing.assert_close(seen, list(map(tensors, case["expected"])), rtol=0, atol=5e-6)
    assert optimizer.report.backends == (backend,)
    if "expected_eval" in case:
        optimizer.eval()
        torch.testing.assert_close([p.detach() for p in params], tensors(case["expected_eval"]), rtol=0, atol=5e-6)
