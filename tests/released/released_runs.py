"""Small runs that a release saves halfway, and that every later release must continue.

Run as a program, with the release on the path, it writes that release's files: `released_runs.py DIRECTORY`.
It uses public names only. Never write a release's files again.
"""

import copy
import inspect
import io
import json
import sys
from pathlib import Path

import torch
from torch.nn import Parameter

import fusedstep as fs
from fusedstep.cli import main

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SAVED_AT, ENDS_AT = 5, 9  # calls
TEXT = "".join(f"{k} times {k % 7} is {k * (k % 7)}.\n" for k in range(80))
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
        params = weights(dtype, shape=(64, 64) if state_format == "int8" else (3, 5))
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


schedules = fs.schedules
RUNS = {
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


def feed(params, target, calls):
    """Returns the weights, and the last report's step."""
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


def signatures():
    """Each public callable's parameters, as `[name, kind, default]`; None for a public name that is not callable."""
    from fusedstep import integrations

    def describe(thing):
        if not callable(thing):
            return None
        parameters = inspect.signature(thing).parameters.values()
        return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]

    found = {}
    for module in (fs, fs.clip, fs.schedules, fs.loggers, integrations):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_ours = inspect.isclass(thing) and module is not integrations and not issubclass(thing, Exception)
            found[path] = describe(thing) if is_ours or inspect.isfunction(thing) else None
            for base in thing.__mro__ if is_ours else ():
                for member in vars(base) if base.__module__.startswith("fusedstep") else ():
                    if not member.startswith("_") and member != "profile_hook_step":
                        found[f"{path}.{member}"] = describe(getattr(thing, member))
    return found


def save(directory):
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
            "later": feed(params, target, range(SAVED_AT, ENDS_AT)),
        }
    with (directory / "runs.pt").open("xb") as file:
        torch.save(saved, file)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in signatures().items())
    (directory / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (directory / "demo.txt").write_text(TEXT)
    main(
        ["demo", str(directory / "demo.txt"), *DEMO, "--steps", str(DEMO_SAVED_AT), "--resume", f"{directory}/demo.pt"]
    )


if __name__ == "__main__":
    save(Path(sys.argv[1]))
