"""The keys by which a spec sets parts of an option: of a schedule, the spike guard, or the groups of `for_model`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from fusedstep import schedules
from fusedstep.rules.routing.routed import BETAS
from fusedstep.spike_guard import SpikeGuard
from fusedstep.util import checks

_SCHEDULES: dict[str, Any] = {
    "warmup_constant": schedules.WarmupConstant,
    "warmup_linear": schedules.WarmupLinear,
    "warmup_cosine": schedules.WarmupCosine,
    "warmup_rsqrt": schedules.WarmupRsqrt,
    "warmup_stable_decay": schedules.WarmupStableDecay,
    "warmup_exponential": schedules.WarmupExponential,
    "cosine_restarts": schedules.CosineRestarts,
    "ramp": schedules.Ramp,
}
_STORAGE = ("master_weights", "state_format", "offload")
_OF_ANY_GROUP = ("name", "lr", "weight_decay", "eps", "caution", "cautious_decay", *_STORAGE)
_OF_MUON = ("momentum", "nesterov", "ns_steps", "normuon", "batched", "split", "split_dim", "split_repeats")
_OF_SOAP = ("shampoo_beta", "precondition_frequency", "max_precond_dim", "merge_dims", "precondition_1d", "batched")
_OF_AN_OVERRIDE = {"muon": (*_OF_ANY_GROUP, *_OF_MUON), "soap": (*_OF_ANY_GROUP, *_OF_SOAP)}
_OVERRIDE = re.compile(r"overrides\s*\[(.+)\]\s*(?:\.\s*(\w+))?", re.IGNORECASE)
_SCHEDULE_OF = re.compile(r"schedule\[(.+)\](?:\.\w+)?")


def _fields(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


SCHEDULE = list(dict.fromkeys(f"schedule.{name}" for cls in _SCHEDULES.values() for name in _fields(cls)))
SCHEDULE += ["schedule[OPTION]"]
SPIKE_GUARD = [f"spike_guard.{name}" for name in _fields(SpikeGuard)]
ROUTING = [*(f"adamw.{name}" for name in (*_OF_ANY_GROUP, "beta1", "beta2")), "overrides[PATTERN]"]


def unknown(what: str, word: str, valid: Collection[str]) -> str:
    hint = checks.nearest(word, valid)
    return f"unknown {what} {checks.shown(word)}; did you mean {hint!r}? Valid are: {', '.join(valid)}"


def normal(key: str) -> str:
    """In lower case, but for the pattern of an override, since parameters have names such as `lora_A`."""
    if (match := _OVERRIDE.fullmatch(key)) is None:
        return key.lower()
    return f"overrides[{match[1].strip()}]" + (f".{match[2].lower()}" if match[2] else "")


def listed_as(key: str) -> str:
    """The form that a key has in a list of valid ones."""
    if _SCHEDULE_OF.fullmatch(key):
        return "schedule[OPTION]"
    return "overrides[PATTERN]" if _OVERRIDE.fullmatch(key) else key


def _take(options: dict[str, Any], option: str) -> dict[str, Any]:
    keys = [key for key in options if key.startswith(f"{option}.")]
    return {key.removeprefix(f"{option}."): options.pop(key) for key in keys}


def build_schedule(options: dict[str, Any]) -> None:
    """Puts a schedule in place of its name and its parts, or a dict of them if other options than the rate have one."""
    if (of_rate := _schedule(options, "schedule")) is not None:
        options["schedule"] = of_rate
    targets = dict.fromkeys(match[1] for key in options if (match := _SCHEDULE_OF.fullmatch(key)))
    if not targets:
        return
    found = dict(of_rate) if isinstance(of_rate, Mapping) else {} if of_rate is None else {"lr": of_rate}
    for target in targets:
        if target in found:
            raise ValueError(f"the schedule of {target} is given twice")
        found[target] = _schedule(options, f"schedule[{target}]")
        del options[f"schedule[{target}]"]
    options["schedule"] = {target: each for target, each in found.items() if each is not None}


def _schedule(options: dict[str, Any], option: str) -> Any:
    name, parts = options.get(option), _take(options, option)
    if not parts and not isinstance(name, str):
        return name
    name = checks.choice(option, name, _SCHEDULES)
    cls = _SCHEDULES[name]
    for key in sorted(parts.keys() - _fields(cls)):
        raise ValueError(unknown(f"{name} option", f"{option}.{key}", [f"{option}.{each}" for each in _fields(cls)]))
    for field in dataclasses.fields(cls):
        if field.default is dataclasses.MISSING and field.name not in parts:
            raise ValueError(f"{option}={name} has no default for {field.name}: add '{option}.{field.name}=...'")
    return cls(**parts)


def build_spike_guard(options: dict[str, Any]) -> None:
    """Puts a guard in place of `true`, or of its parts."""
    given, parts = options.get("spike_guard", True), _take(options, "spike_guard")
    if parts and given is not True:
        raise ValueError(f"spike_guard.{next(iter(parts))} is set, so spike_guard must be true or left out")
    if parts or options.get("spike_guard") is True:
        options["spike_guard"] = SpikeGuard(**parts)
    elif given is False:
        options["spike_guard"] = None
    elif given is not True and isinstance(given, str | int | float):
        raise ValueError(f"invalid spike_guard: {checks.shown(given)} (write true, or spike_guard.sigmas=...)")


def build_routing(options: dict[str, Any], presets: Mapping[str, Any], rule: str) -> None:
    """Adds the parts to the `adamw` and `overrides` of `for_model`, which keywords or presets may have begun."""
    if parts := _take(options, "adamw"):
        adamw = dict(options.get("adamw", presets.get("adamw", {})))
        if parts.keys() & {"beta1", "beta2"}:
            given = options.get("betas", presets.get("betas", BETAS)) if rule == "muon" else BETAS  # SOAP has its own
            usual = enumerate(adamw.get("betas", given), 1)
            adamw["betas"] = tuple(
                checks.number(f"adamw.beta{k}", parts.pop(f"beta{k}", beta), high=1, below=True) for k, beta in usual
            )
        options["adamw"] = adamw | parts
    overrides: dict[str, dict[str, Any]] = {}
    for match in [match for key in options if (match := _OVERRIDE.fullmatch(key))]:
        pattern, key, value = match[1], match[2], options.pop(match[0])
        if key is None:
            key, value = f"use_{rule}", checks.choice(match[0], value, (rule, "adamw")) == rule
        elif key not in _OF_AN_OVERRIDE[rule]:
            raise ValueError(unknown("option of an override", key, _OF_AN_OVERRIDE[rule]))
        overrides.setdefault(pattern, {})[key] = value
    if overrides:
        options["overrides"] = {**options.get("overrides", presets.get("overrides", {})), **overrides}
