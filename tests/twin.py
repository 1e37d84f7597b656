"""A fusedstep optimizer and the oracle side by side, and what else the engine's tests share."""

import copy
import io
from collections.abc import Mapping

import pytest
import torch
from oracle import Oracle, wide
from shaped_rules import Sketch

import fusedstep as fs

DTYPES = {"fp32": torch.float32, "fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}
CLIPS = {"global": fs.clip.GlobalNorm, "tensor": fs.clip.PerTensorNorm, "lagged": fs.clip.LaggedNorm}
CLIPS["value"] = fs.clip.Value

# Rates and decays are large, so that a lost term is far outside the tolerance.
RULES = {
    "Adam": {"lr": 0.1, "weight_decay": 0.1},
    "AdamW": {"lr": 0.1, "weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-2},
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1},
    "Adadelta": {"lr": 2.0, "eps": 1e-2, "weight_decay": 0.1},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1},
    "Adamax": {"lr": 0.1, "betas": (0.8, 0.7), "eps": 1e-2, "weight_decay": 0.1},
    "RMSprop": {"lr": 0.05, "alpha": 0.8, "eps": 1e-2, "weight_decay": 0.1},
    "Lion": {"lr": 0.05, "betas": (0.613, 0.827), "weight_decay": 0.1},
    "NovoGrad": {"lr": 0.1, "betas": (0.8, 0.7), "eps": 1e-2, "weight_decay": 0.1},
    "BertAdam": {"lr": 0.05, "b2": 0.9, "e": 1e-2, "weight_decay": 0.1, "max_grad_norm": -1},
    "NAdam": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "momentum_decay": 0.5},
    "RAdam": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1},
    "ASGD": {"lr": 0.1, "lambd": 0.3, "t0": 0, "weight_decay": 0.1},
    "Rprop": {"lr": 0.1, "etas": (0.4, 1.5), "step_sizes": (0.03, 0.2)},
    "Adafactor": {"lr": 0.1, "eps": (1e-6, 1e-2), "weight_decay": 0.1},
    "Lamb": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1},
    "Lars": {"lr": 0.5, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1, "trust_coeff": 0.2},
    "AdEMAMix": {"lr": 0.05, "betas": (0.7, 0.9, 0.95), "eps": 1e-2, "weight_decay": 0.1, "beta3_warmup": 3},
    "AdamWScheduleFree": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1, "warmup_steps": 2},
    "SGDScheduleFree": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.1, "r": 0.5},
    "Prodigy": {"lr": 0.5, "d0": 0.1, "betas": (0.8, 0.9), "eps": 1e-2, "weight_decay": 0.1},
}
# It takes matrices only, so it is not among the rules that any test can use.
MUON = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.3, "ns_dtype": "float64"}
# Only short sides get a factor, since a singular one leaves its basis open.
SOAP = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 0.1, "weight_decay": 0.3, "precondition_frequency": 2}
SOAP |= {"max_precond_dim": 4}
WITH_SHAPED = {"SOAP": SOAP | {"max_precond_dim": 3}, "Sketch": {"lr": 0.1}} | RULES  # for the searches

every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
every_rule = pytest.mark.parametrize("name", RULES)
on_cpu_backends = pytest.mark.parametrize("backend", ["numba", "torch"], indirect=True)
skips_quietly = pytest.mark.filterwarnings("ignore:fusedstep skipped")


def class_of(name):
    return Sketch if name == "Sketch" else getattr(fs, name)


def parameter(*shape, dtype=torch.float32, device="cpu"):
    return torch.nn.Parameter(torch.randn(shape, dtype=dtype).to(device))


def clones(params):
    return [torch.nn.Parameter(p.detach().clone()) for p in params]


def gradients_for(params):
    """Drawn on the CPU, so that every device sees the same numbers."""
    return [torch.randn(p.shape, dtype=p.dtype).to(p.device) for p in params]


def parameters_of(optimizer):
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


def step_with(optimizer, gradients):
    for param, gradient in zip(parameters_of(optimizer), gradients, strict=True):
        param.grad = gradient
    optimizer.step()
    return getattr(optimizer, "report", None)


def linear_loss(params, gradients):
    """A loss that has these gradients."""
    return sum((p * g).sum(dtype=torch.float64) for p, g in zip(params, gradients, strict=True) if g is not None)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def bits(value):
    """A copy of nested containers and tensors that compares equal only to the same bits, NaNs and all."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().to_dense().cpu().resolve_conj().resolve_neg()
        flat = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.reshape(-1))
        return value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, Mapping):
        return {key: bits(item) for key, item in value.items()}
    return [bits(item) for item in value] if isinstance(value, list | tuple) else copy.deepcopy(value)


def snapshot(optimizer):
    """All that a skip or an error must leave alone. The count of skips in a row is not part of it."""
    saved = bits(optimizer.state_dict())
    for group in saved["param_groups"]:
        del group["fusedstep"]["skips"]
    return bits(parameters_of(optimizer)), saved


def weights_and_state(optimizer):
    """Without the last norm, whose last bits depend on the back end."""
    weights, saved = snapshot(optimizer)
    return weights, saved["state"]


def tolerance(dtype):
    return 1e-12 if dtype.to_real() is torch.float64 else 3e-6


def assert_near(actual, expected, limit):
    torch.testing.assert_close(wide(actual), expected, rtol=limit, atol=limit)


class Twin:
    """Takes the oracle's arguments, and fusedstep's other keywords in `ours`."""

    def __init__(self, name, params, backend, ours=None, **options):
        params = list(params)
        self.oracle = Oracle(name, params, **options)
        if isinstance(clip := options.get("clip"), tuple):
            options["clip"] = CLIPS[clip[0]](*clip[1:])
        self.build = lambda params: class_of(name)(params, backend=backend, **options, **(ours or {}))
        self.optimizer = self.build(params)

    @property
    def params(self):
        return parameters_of(self.optimizer)

    def step(self, gradients=None):
        """Steps both, checks that they agree and that no gradient was written, and returns the report."""
        gradients = gradients_for(self.params) if gradients is None else gradients
        self.outcome = self.oracle.step(gradients)
        given = bits(gradients)
        report = step_with(self.optimizer, gradients)
        assert bits(gradients) == given
        assert (report.applied, report.step) == (self.outcome.applied, self.oracle.steps)
        if report.applied:
            limit = max(tolerance(g.dtype) for g in gradients if g is not None) / 3
            assert report.grad_norm == pytest.approx(self.outcome.grad_norm, rel=limit, abs=0)
        self.check()
        return report

    def states(self):
        """From a checkpoint, because reading `optimizer.state` would take the engine off its usual, faster path."""
        saved = self.optimizer.state_dict()
        indices = dict.fromkeys(index for group in saved["param_groups"] for index in group["params"])
        return [saved["state"].get(index, {}) for index in indices]

    def check(self):
        for i, (param, state) in enumerate(zip(self.params, self.states(), strict=True)):
            master = self.optimizer.master(param)
            assert_near(master, self.oracle.weights[i], tolerance(param.dtype))
            assert_rounds_to(master, param)
            assert int(state.get("step", 0)) == self.oracle.counts[i]
            for key, expected in self.oracle.state[i].items():
                if not key.startswith("_"):
                    assert_near(state[key], expected, tolerance(param.dtype))

    def follow_edit(self, i):
        """Tells the oracle of a weight that the test has written."""
        master = self.optimizer.master(self.params[i])
        assert_rounds_to(master, self.params[i])
        self.oracle.weights[i] = wide(master)


def assert_rounds_to(master, param):
    """No number of the weight's dtype is nearer to the master than the weight. A tie may go either way."""
    nearest, master, weight = wide(master.to(param.dtype)), wide(master), wide(param)
    assert ((master - weight).abs() <= (master - nearest).abs()).all()


def assert_same_but_for_rounding(found, expected, start):
    """For runs whose moments were rounded with other noise or to another code."""
    for ours, theirs, first in zip(found, expected, start, strict=True):
        assert (ours - theirs).norm() <= 0.06 * (theirs - first).norm()
