"""What a release lets programs call and read: its signatures, its keywords and flags, and the keys of its output."""

import contextlib
import inspect
import io
import json
import math
import re
import warnings

import torch
from released_runs import named, weights

import fusedstep as fs
from fusedstep import integrations
from fusedstep.cli import main

# Only fusedstep makes these, and hands them to a rule.
SYMBOLS = ("fusedstep.rules.State", "fusedstep.rules.Step", "fusedstep.rules.Value")
RULE_MEMBERS = ("moments", "update", "for_shape", "matrices", "direction", "sparse", "four_bits")
KEYWORDS = {"clip": 1.0, "schedule": abs, "master_weights": "compact", "state_format": "bf16", "offload": False}
KEYWORDS |= {"capturable": False, "seed": 1, "backend": "torch", "stats": True, "spike_guard": fs.SpikeGuard()}
KEYWORDS |= {"max_skips": 5, "ema": 0.5, "ema_warmup": 0, "ema_buffers": None, "norm_group": None}


def signatures():
    """Each public callable's parameters, as `[name, kind, default]`; None for a public name that is not callable."""
    found = {}
    for module in (fs, fs.clip, fs.schedules, fs.loggers, fs.rules, integrations):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_ours = inspect.isclass(thing) and module is not integrations and not issubclass(thing, Exception)
            is_ours = is_ours and path not in SYMBOLS and thing is not fs.rules.Kind
            found[path] = describe(thing) if is_ours or inspect.isfunction(thing) else None
            if is_ours:
                found |= {f"{path}.{member}": describe(getattr(thing, member)) for member in _members(thing)}
    return found | {f"fusedstep.rules.Kind.{kind.name}": None for kind in fs.rules.Kind}


def _members(kind):
    if kind is fs.rules.Rule:
        return RULE_MEMBERS
    if kind is fs.rules.Moment:
        return ()
    names = [name for base in kind.__mro__ if base.__module__.startswith("fusedstep") for name in vars(base)]
    return [name for name in names if not name.startswith("_") and name != "profile_hook_step"]


def describe(thing):
    if not callable(thing):
        return None
    parameters = inspect.signature(thing).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def _optimizers():
    """The built-in optimizers, by name."""
    kinds = {name: getattr(fs, name) for name in fs.__all__ if name != "Optimizer"}
    return {name: k for name, k in kinds.items() if inspect.isclass(k) and issubclass(k, torch.optim.Optimizer)}


def keys(directory):
    """Lists of names, each of which may grow in a later release. Files are written to `directory`."""
    found = {f"keywords of {name}": _accepted(kind) for name, kind in _optimizers().items()}
    found |= {f"flags of {command}": _flags(command) for command in ("fusedstep", "demo", "bench", "plot")}
    found |= _keys_of_reports(directory / "log.jsonl")
    found["live group of Prodigy"] = _paths(_live_group())
    arguments = ["--quick", "--repeats", "1", "--suite", "scaling", "--json", str(directory / "bench.json")]
    assert main(["bench", *arguments]) == 0
    results = json.loads((directory / "bench.json").read_text())
    results["machine"].pop("fusedstep", None)  # a checkout that is not installed has no version
    found["bench --json"] = _paths(results)
    return {title: sorted(set(names)) for title, names in found.items()}


def _accepted(kind):
    """A signature that ends in `**keywords` does not show them, so each is tried."""
    accepted = []
    for keyword, value in KEYWORDS.items():
        with contextlib.suppress(TypeError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kind(weights(torch.float32), lr=0.1, **{keyword: value})
            accepted.append(keyword)
    return accepted


def _flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        main(["--help"] if command == "fusedstep" else [command, "--help"])
    usage = text.getvalue().partition("\n\n")[0]
    options = re.findall(r"^  (-.*?)(?:  |$)", text.getvalue(), re.MULTILINE)
    return re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join([usage, *options]))


def _keys_of_reports(log):
    """Of a step that is applied and one that is skipped, with two optimizers and two groups."""
    params = weights(torch.float32, torch.float32, torch.float32)
    groups = [{"params": [pair]} for pair in named(params[:2])]
    members = {"first": fs.SGD(groups, clip=1.0, stats=True), "second": fs.SGD([("last", params[2])])}
    stepper = fs.Stepper(members, loss_scale=fs.LossScale(init=4), loggers=[fs.loggers.JsonLines(log)])
    metrics = []
    for factor in (1, 1, math.nan):
        loss = sum(param.sum() for param in params) * factor
        metrics += stepper.optimize(loss, extras={"tokens": 3, "nested": {"part": 0.5}}).metrics()
    return {"metrics()": metrics, "JsonLines": _paths(list(map(json.loads, log.read_text().splitlines())))}


def _live_group():
    [param] = weights(torch.float32)
    optimizer = fs.Prodigy([param])
    param.grad = torch.ones_like(param)
    optimizer.step()
    return optimizer.param_groups[0]


def _paths(tree):
    """The keys of nested dicts, joined by dots. A list stands for each of its items."""
    if isinstance(tree, list):
        return [path for item in tree for path in _paths(item)]
    if not isinstance(tree, dict):
        return []
    return [*tree, *(f"{key}.{path}" for key, value in tree.items() for path in _paths(value))]
