"""Small runs that a release saves halfway, and that every later release must continue.

It uses public names only. Add runs for a new release, and never change one that a release has saved.
"""

import copy
import io
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import Parameter

import fusedstep as fs
from fusedstep import rules

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SAVED_AT, ENDS_AT = 5, 9  # calls
TEXT = "".join(f"{k} times {k % 7} is {k * (k % 7)}.\n" for k in range(80))
# The smallest formats, as the demo's file would otherwise have megabytes.
DEMO = ["--precision", "bf16", "--optimizer", "sgd,lr=0.1,momentum=0.9,master_weights=stochastic,state_format=int8"]
DEMO_SAVED_AT, DEMO_ENDS_AT = 3, 6


def pattern(shape, k):
    """Numbers that do not depend on a generator, which torch may change."""
    return ((torch.arange(torch.Size(shape).numel()) * (37 + k) + 11 * k) % 101 - 50).view(shape) / 64


def weights(*dtypes, shape=(3, 5)):
    return [Parameter(pattern(shape, k).to(dtype)) for k, dtype in enumerate(dtypes)]


def named(params):
    return [(f"w{k}", param) for k, param in enumerate(params)]


def rule(name, **options):
    def build():
        params = weights(FP32, BF16, FP16)
        return params, getattr(fs, name)(named(params), **{"lr": 0.05} | options)

    return build


def formats(name, dtype, master_weights, state_format):
    def build():
        params = weights(dtype, shape=(64, 64) if state_format.startswith("int") else (3, 5))
        return params, getattr(fs, name)(params, lr=0.05, master_weights=master_weights, state_format=state_format)

    return build


def embedding():
    params = weights(FP32)
    return params, fs.AdamW([{"params": params, "is_embedding": True}], lr=0.05)


def spec(text, **keywords):
    def build():
        params = weights(FP32, FP32)
        return params, fs.Stepper(fs.from_spec(params, text), **keywords)

    return build


def several():
    params = weights(FP16, BF16, FP32)
    optimizers = {
        "adam": fs.AdamW(named(params[:1]), lr=0.05, clip=1.0, stats=True, spike_guard=fs.SpikeGuard(warmup=2)),
        "lion": fs.Lion(params[1:2], lr=0.05, clip=fs.clip.Value(0.3), ema=0.5),
        "plain": torch.optim.SGD(params[2:], lr=0.05, momentum=0.9),
    }
    scale, model = fs.LossScale(init=4, interval=3), torch.nn.ParameterList(params)
    return params, fs.Stepper(optimizers, accumulate=2, loss_scale=scale, model=model, loggers=[fs.loggers.Console()])


def stepper(dtype, clip, **keywords):
    def build():
        params = weights(dtype, dtype)
        return params, fs.Stepper(fs.Adam(params, lr=0.05, clip=clip), **keywords)

    return build


def matrices(name, shape=(4, 6), **options):
    def build():
        params = weights(FP32, BF16, shape=shape)
        return params, getattr(fs, name)(named(params), **{"lr": 0.05} | options)

    return build


@dataclass(frozen=True)
class CustomRule(rules.Rule):
    """A user's rule, with a moment for each element, each row and each tensor."""

    beta: float = 0.9
    normed: bool = False

    def moments(self):
        by_row = rules.Moment("rows", rules.Kind.SQUARE, per="row")
        return rules.Moment("m"), by_row, rules.Moment("size", initial=1.0, per="tensor")

    def update(self, w, g, s, step):
        s.m = rules.lerp(g, s.m, self.beta)
        s.rows = rules.lerp(rules.row_mean(g * g), s.rows, self.beta)
        s.size = rules.lerp(rules.norm(w), s.size, self.beta)
        return w - step.lr * s.m / (rules.sqrt(s.rows) + 0.1) / (s.size if self.normed else 1)


class Custom(rules.RuleOptimizer, rule=CustomRule, lr=0.05):
    pass


def custom():
    params = weights(FP32)
    return params, Custom(named(params), beta=0.8, normed=True, clip=1.0)


def patterned(model):
    for k, param in enumerate(model.parameters()):
        param.data.copy_(pattern(param.shape, k))
    return model


def many_kinds():
    """Each group that `Muon.for_model` makes, and tensors that better routing would take away from Muon."""
    model = nn.ModuleDict({"embed": nn.Embedding(9, 8), "qkv": nn.Linear(8, 24, bias=False), "norm": nn.LayerNorm(8)})
    model["conv"] = nn.Conv1d(4, 8, 2, bias=False)
    model["classifier"] = nn.ModuleDict({"dense": nn.Linear(8, 8), "out_proj": nn.Linear(8, 9, bias=False)})
    model["lm_head"] = nn.Linear(8, 9, bias=False)
    model.experts = Parameter(torch.empty(2, 8, 8))
    model.codebook = Parameter(torch.empty(9, 8))
    model.A_log = Parameter(torch.empty(8, 8))
    return patterned(model)


def muon_for(model):
    """In float64, as the default dtype of the iteration depends on the processor."""
    return fs.Muon.for_model(model, lr=0.05, adamw={"lr": 0.02}, ns_dtype="float64", clip=1.0)


def routed():
    model = many_kinds()
    return list(model.parameters()), muon_for(model)


def averaged_buffers():
    model = patterned(nn.BatchNorm1d(3))
    model.running_mean += 2
    return list(model.parameters()), fs.SGD(model.named_parameters(), lr=0.05, ema=0.5, ema_warmup=3, ema_buffers=model)


def joint_clip():
    params = weights(FP32, FP32)
    optimizers = [fs.Adam(params[:1], lr=0.05), torch.optim.SGD(params[1:], lr=0.05, momentum=0.9)]
    return params, fs.Stepper(optimizers, accumulate=2, clip=1.0)


schedules = fs.schedules
SINCE_201B291 = {
    "Adam": rule("Adam", amsgrad=True, weight_decay=0.1, clip=fs.clip.GlobalNorm(1.0, 3)),
    "AdamW": rule("AdamW", clip=1.0, ema=0.5, schedule=schedules.WarmupCosine(2, 20), stats=True, seed=5),
    "SGD": rule("SGD", momentum=0.9, dampening=0.5, clip=fs.clip.LaggedNorm(1.0)),
    "Adadelta": rule("Adadelta", schedule=schedules.WarmupConstant(3) * schedules.PiecewiseConstant([6], [1, 0.5])),
    "Adagrad": rule("Adagrad", lr_decay=0.1, clip=fs.clip.PerTensorNorm(1.0)),
    "Adamax": rule("Adamax", spike_guard=fs.SpikeGuard(warmup=2), backend="torch"),
    "RMSprop": rule("RMSprop", centered=True, momentum=0.5, max_skips=None),
    "Lion": rule("Lion", clip=fs.clip.Value(0.3), backend="numba"),
    "NovoGrad": rule("NovoGrad", schedule=schedules.WarmupRsqrt(3)),
    "BertAdam": rule("BertAdam", warmup=0.2, t_total=20),
    "embedding": embedding,
    "bf16 compact bf16": formats("AdamW", BF16, "compact", "bf16"),
    "fp16 compact fp32": formats("AdamW", FP16, "compact", "fp32"),
    "fp16 stochastic bf16": formats("AdamW", FP16, "stochastic", "bf16"),
    "bf16 stochastic int8": formats("AdamW", BF16, "stochastic", "int8"),
    "bf16 compact int8": formats("Adamax", BF16, "compact", "int8"),
    "xlm": spec("adam_inverse_sqrt,lr=0.05,warmup_updates=3"),
    "asgd": spec("asgd,lr=0.05,t0=1", accumulate=2),
    "rprop": spec("rprop", accumulate=2),
    "several": several,
    "window": stepper(FP16, 1.0, accumulate=3, loss_scale=8),
    "in_backward": stepper(FP32, fs.clip.LaggedNorm(1.0), in_backward=True),
}
SINCE_107D6D7 = {
    "NAdam": matrices("NAdam", weight_decay=0.1, schedule=schedules.WarmupStableDecay(2, 9, 4)),
    "RAdam": matrices("RAdam", betas=(0.9, 0.9), schedule=schedules.CosineRestarts(2, 3)),
    "ASGD": matrices("ASGD", t0=1),
    "Rprop": matrices("Rprop"),
    "Adafactor": matrices("Adafactor", weight_decay=0.1),
    "Lamb": matrices("Lamb"),
    "Lars": matrices("Lars", momentum=0.9, weight_decay=0.1, trust_coeff=0.2),
    "AdEMAMix": matrices("AdEMAMix", beta3_warmup=7, alpha_warmup=7),
    "Prodigy": matrices("Prodigy", lr=1.0, d0=0.01, slice_p=2),
    "AdamWScheduleFree": matrices("AdamWScheduleFree", warmup_steps=2),
    "SGDScheduleFree": matrices("SGDScheduleFree"),
    "cautious": matrices("AdamW", caution=True, cautious_decay=True),
    "Muon": matrices("Muon", ns_dtype="float64"),
    "NorMuon": matrices("Muon", beta2=0.9, split=2, ns_coefficients="polar_express", ns_dtype="float64"),
    "Muon.for_model": routed,
    "custom": custom,
    "bf16 stochastic int4": formats("AdamW", BF16, "stochastic", "int4"),
    "momentum in int8": formats("Lion", BF16, "stochastic", "int8"),
    "averaged buffers": averaged_buffers,
    "joint clip": joint_clip,
}
RUNS = SINCE_201B291 | SINCE_107D6D7


def feed(params, target, calls):
    """Returns the weights, and the last report's step."""
    if hasattr(target, "train"):
        target.train()
    for k in calls:
        loss = sum((param.float() * pattern(param.shape, k)).sum() for param in params)
        if isinstance(target, fs.Stepper):
            target.optimize(loss, weight=1 + k % 3)
        else:
            loss.backward()
            target.step()
            target.zero_grad()
    master = getattr(target, "master", torch.Tensor.detach)
    return [master(param).clone() for param in params], target.report.step


def save_runs(file):
    saved = {}
    for name, build in RUNS.items():
        params, target = build()
        feed(params, target, range(SAVED_AT))
        whole = io.BytesIO()
        torch.save((params, target), whole)
        saved[name] = {
            "pickle": torch.frombuffer(whole.getbuffer(), dtype=torch.uint8),
            "weights": [param.detach().clone() for param in params],
            "state": copy.deepcopy(target.state_dict()),
            "routing": getattr(target, "routing", None),
            "later": feed(params, target, range(SAVED_AT, ENDS_AT)),
        }
    torch.save(saved, file)
