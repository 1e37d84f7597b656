"""A damaged state dict either resumes the run that was saved, or is refused with nothing changed."""

import copy
import math

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from twin import WITH_SHAPED, bits, class_of, clones, gradients_for, parameter

import fusedstep as fs

MISSING = object()


def on_tensors(change):
    return lambda value: change(value) if isinstance(value, torch.Tensor) else value


# But for these options, no damage turns a value into another valid one. So a load that succeeds must give the run that
# was saved.
TAKES = {"negative": {"beta2_decay", "r", "weight_lr_power"}, "None": {"max_grad_norm", "beta3_warmup"}}
DAMAGES = {
    "missing": lambda value: MISSING,
    "None": lambda value: None,
    "text": lambda value: "7" if not isinstance(value, str) else 7.5,
    "a list": lambda value: [value],
    "a dict": lambda value: {"value": value},
    "emptied": lambda value: type(value)() if isinstance(value, list | tuple | dict | str) else value,
    "negative": lambda value: -3,
    "NaN": lambda value: math.nan,
    "a tensor": lambda value: torch.ones(11, 2),
    "shorter": on_tensors(lambda t: t.reshape(-1)[1:]),
    "another dimension": on_tensors(lambda t: t[None]),
    "wider": on_tensors(lambda t: t.double()),
    "booleans": on_tensors(lambda t: t.bool()),
    "complex": on_tensors(lambda t: t.to(torch.complex64)),
    "integers": on_tensors(lambda t: t.long()),
    "sparse": on_tensors(lambda t: t.to_sparse()),
    "meta": on_tensors(lambda t: t.to("meta")),
    "strided": on_tensors(lambda t: torch.stack([t, t], dim=-1)[..., 0] if t.layout is torch.strided else t),
    "a negative count": on_tensors(
        lambda t: -t.abs() - 1 if t.dtype in (torch.int64, torch.float64) and t.dim() < 1 else t
    ),
}


def paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*prefix, key)
        yield from paths(child, (*prefix, key))


def damage(saved, path, kind):
    """Returns whether this kind of damage applies to the value there."""
    *parents, key = path
    for parent in parents:
        saved = saved[parent]
    if key in TAKES.get(kind, ()) and "t_total" not in saved:  # BertAdam's max_grad_norm must be a number
        return False
    old = saved[key]
    new = saved[key] = DAMAGES[kind](old)
    if new is MISSING:
        del saved[key]
    return new is not old


class Trainer:
    def __init__(self, name, params, through_stepper):
        self.params = params
        groups = [{"params": [("a", params[0]), ("b", params[1])]}, {"params": [("c", params[2])], "lr": 0.02}]
        if name in ("AdamW", "BertAdam"):
            groups[1]["is_embedding"] = True
        self.optimizer = class_of(name)(groups, **WITH_SHAPED[name], schedule=lambda step: 1 / step, ema=0.5)
        stepper = fs.Stepper(self.optimizer, accumulate=2, loss_scale=fs.LossScale(init=4, interval=2))
        self.target = stepper if through_stepper else self.optimizer

    def feed(self, gradients):
        scale = self.target.scale(torch.ones(())).item() if isinstance(self.target, fs.Stepper) else 1
        self.target.apply_gradients([(scale * g, p) for g, p in zip(gradients, self.params, strict=True)])

    def values(self):
        with self.optimizer.averaged():
            averages = bits(self.params)
        return bits([self.optimizer.master(p) for p in self.params]), averages


class Pair:
    """One trainer is given damaged checkpoints. The other is given the sound one whenever the first accepts."""

    def __init__(self, name, through_stepper):
        torch.manual_seed(0)
        params = [parameter(4, dtype=torch.bfloat16), parameter(4, dtype=torch.float16), parameter(3, 2)]
        self.subject, self.control = (Trainer(name, own, through_stepper) for own in (params, clones(params)))

    def train(self, calls):
        for _ in range(calls):
            gradients = gradients_for(self.subject.params)
            gradients[2][0] = 0
            self.subject.feed(gradients)
            self.control.feed(gradients)

    def save(self):
        return copy.deepcopy(self.control.target.state_dict())

    def load(self, damaged, sound):
        before = bits([self.subject.params, self.subject.target.state_dict()])
        try:
            self.subject.target.load_state_dict(damaged)
        except ValueError:
            assert bits([self.subject.params, self.subject.target.state_dict()]) == before
            return False
        self.control.target.load_state_dict(sound)
        return True

    def check(self):
        assert self.subject.values() == self.control.values()


class Damage(RuleBasedStateMachine):
    @initialize(name=st.sampled_from(list(WITH_SHAPED)), through_stepper=st.booleans(), calls=st.integers(0, 5))
    def start(self, name, through_stepper, calls):
        self.pair = Pair(name, through_stepper)
        self.pair.train(calls)
        self.save()

    @rule(calls=st.integers(1, 3))
    def train(self, calls):
        self.pair.train(calls)

    @rule()
    def save(self):
        self.sound, self.damaged = self.pair.save(), self.pair.save()

    @rule(data=st.data(), kind=st.sampled_from(list(DAMAGES)))
    def damage_and_load(self, data, kind):
        """Damages that are accepted pile up."""
        damage(self.damaged, data.draw(st.sampled_from(list(paths(self.damaged)))), kind)
        if self.pair.load(self.damaged, self.sound):
            self.pair.train(2)
        else:
            self.damaged = copy.deepcopy(self.sound)

    @invariant()
    def the_runs_agree(self):
        self.pair.check()


@pytest.mark.parametrize("runs", [25, pytest.param(600, marks=pytest.mark.slow)])
def test_any_mix_of_damages(runs):
    options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_machine(Damage, settings=settings(max_examples=runs, stateful_step_count=15, **options))


# Their state has no kind of entry that another rule's lacks.
LIKE_OTHERS = ("AdamW", "NAdam", "RAdam", "Rprop", "Lamb", "Lars", "AdEMAMix", "SGDScheduleFree")


@pytest.mark.parametrize("kind", DAMAGES)
@pytest.mark.parametrize(
    "name", ["AdamW", *(pytest.param(name, marks=pytest.mark.slow) for name in WITH_SHAPED if name not in LIKE_OTHERS)]
)
def test_each_damage_in_each_place(name, kind):
    pair, failures = Pair(name, through_stepper=True), []
    pair.train(5)
    sound = pair.save()
    pair.train(4)
    damaged = copy.deepcopy(sound)
    for path in paths(sound):
        if not damage(damaged, path, kind):
            continue
        try:
            if pair.load(damaged, sound):
                pair.train(4)
                pair.check()
        except Exception as error:
            failures.append(f"{path}: {error!r:.150}")
            pair = Pair(name, through_stepper=True)
            pair.train(9)
        damaged = copy.deepcopy(sound)
    assert not failures, "\n".join(failures)
