"""A search that does the same things to our optimizer and to torch's, and compares the two after each.

Where we differ on purpose, docs/state.md says so. Beside our bf16 weights, torch's optimizer has fp32 ones.
"""

import copy
import pickle
import random

import pytest
import torch
from twin import RULES, through_a_file

import fusedstep as fs

NAMES = ["Adam", "AdamW", "SGD", "Adadelta", "Adagrad", "Adamax", "RMSprop", "NAdam", "RAdam", "ASGD", "Rprop"]
VARIANTS = {
    "Adam": [{"eps": 1e-2}, {"eps": 1e-2, "amsgrad": True}],  # at 1e-8, a gradient that the decay cancels is all noise
    "SGD": [{}, {"momentum": 0}, {"nesterov": True, "dampening": 0}],
    "RMSprop": [{}, {"momentum": 0.5}],
}
SHAPES = [(3,), (4, 4), (5, 2), (2, 3, 2, 2)]
DECAY = 0.75
MOVES = []


def move(function):
    MOVES.append(function)
    return function


def in_another_layout(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).clone(memory_format=torch.contiguous_format).permute(order)


class Run:
    def __init__(self, seed):
        torch.manual_seed(seed)
        self.random, self.name = random.Random(seed), NAMES[seed % len(NAMES)]
        self.dtype = self.random.choice([torch.float32, torch.float64, torch.bfloat16])
        self.wide = torch.promote_types(self.dtype, torch.float32)
        self.options = RULES[self.name] | self.random.choice(VARIANTS.get(self.name, [{}]))
        self.keywords = {"ema": DECAY, "backend": self.random.choice(["numba", "numba", "torch"])}
        self.ours, self.theirs = self.build(*zip(self.new_group(2), self.new_group(1), strict=True))
        self.held = []  # pairs of tensors that were put into the state, and are still there
        self.averages = {}  # by our parameter; one that is missing starts at its next update

    def build(self, ours, theirs):
        own = getattr(fs, self.name)(list(ours), **self.options, **self.keywords)
        return own, getattr(torch.optim, self.name)(list(theirs), **self.options)

    def new_group(self, count):
        values = [torch.randn(self.random.choice(SHAPES)).to(self.dtype) for _ in range(count)]
        return [{"params": [torch.nn.Parameter(v.to(t, copy=True)) for v in values]} for t in (self.dtype, self.wide)]

    @property
    def both(self):
        return self.ours, self.theirs

    def pairs(self):
        return list(zip(*([p for g in o.param_groups for p in g["params"]] for o in self.both), strict=True))

    def pick(self):
        """Each optimizer, with one of its parameters."""
        return list(zip(self.both, self.random.choice(self.pairs()), strict=True))

    def moments(self, sides):
        """torch's keys, for a parameter that has had an update."""
        ours, theirs = (optimizer.state.get(param, {}) for optimizer, param in sides)
        return [key for key in theirs if key in ours and getattr(theirs[key], "ndim", 0)]

    def check(self):
        has_fp32_scalars = self.name in ("NAdam", "ASGD")  # torch's, whatever the weight's dtype
        limit = 2e-4 if self.dtype is not torch.float64 else 1e-5 if has_fp32_scalars else 1e-10
        for ours, theirs in self.pairs():
            assert torch.allclose(self.ours.master(ours), theirs, limit, limit)
            own, other = self.ours.state.get(ours, {}), self.theirs.state.get(theirs, {})
            assert own.get("mine") == other.get("mine")
            for key in self.moments([(self.ours, ours), (self.theirs, theirs)]):
                assert torch.allclose(own[key], other[key], limit, limit), key
        assert self.ours.state.get("wrapper") == self.theirs.state.get("wrapper")
        for ours, theirs in self.held:
            assert torch.allclose(ours, theirs, limit, limit)
        with self.ours.averaged(torch.nn.Identity()):
            for ours, theirs in self.pairs():
                assert torch.allclose(self.ours.master(ours), self.averages.get(ours, theirs), limit, limit)

    def replace_optimizers(self, ours, theirs):
        old, (self.ours, self.theirs), self.held = self.pairs(), (ours, theirs), []
        kept = zip(old, self.pairs(), strict=True)
        self.averages = {new: self.averages[was] for (was, _), (new, _) in kept if was in self.averages}

    def fresh(self):
        """New optimizers for the same tensors."""
        return self.build(*([{"params": list(g["params"])} for g in o.param_groups] for o in self.both))


def step(run, share=0.8):
    for ours, theirs in run.pairs():
        gradient = torch.randn(ours.shape).to(run.dtype) if run.random.random() < share else None
        if gradient is not None:
            run.averages.setdefault(ours, theirs.detach().clone())
        ours.grad = in_another_layout(gradient) if gradient is not None and run.random.random() < 0.1 else gradient
        theirs.grad = None if gradient is None else gradient.to(run.wide, copy=True)
    for optimizer in run.both:
        optimizer.step()
    for ours, theirs in run.pairs():
        if ours.grad is not None:
            run.averages[ours] = DECAY * run.averages[ours] + (1 - DECAY) * theirs.detach()
        ours.grad = theirs.grad = None


MOVES += [step] * 10


@move
def edit_a_moment_in_place(run):
    sides = run.pick()
    for key in run.moments(sides)[:1]:
        for optimizer, param in sides:
            optimizer.state[param][key].mul_(1.5)


@move
def put_in_a_moment(run):
    sides, make = run.pick(), run.random.choice([torch.clone, in_another_layout, lambda t: (t * 2).share_memory_()])
    for key in run.moments(sides)[-1:]:
        run.held.append([make(optimizer.state[param][key]) for optimizer, param in sides])
        for (optimizer, param), tensor in zip(sides, run.held[-1], strict=True):
            optimizer.state[param][key] = tensor


@move
def put_in_a_count(run):
    sides, count = run.pick(), run.random.randint(1, 9)
    if all("step" in optimizer.state.get(param, {}) for optimizer, param in sides):
        run.held.append([torch.tensor(float(count)) for _ in sides])
        for (optimizer, param), tensor in zip(sides, run.held[-1], strict=True):
            optimizer.state[param]["step"] = tensor


@move
def offload_and_bring_back(run):
    for optimizer, param in run.pick():
        arrays = [value for value in optimizer.state.get(param, {}).values() if isinstance(value, torch.Tensor)]
        for array in [array for array in arrays if array.untyped_storage().resizable() and not array.is_shared()]:
            host, storage = array.clone(), array.untyped_storage()
            size = storage.nbytes()
            storage.resize_(0)
            storage.resize_(size)
            array.copy_(host)


@move
def move_the_state(run):
    step(run, 1)  # or arrays that an earlier surgery has left behind would be taken as cared for
    for optimizer, param in run.pick():
        entry = optimizer.state.get(param, {})
        entry.update({key: value.clone() for key, value in entry.items() if isinstance(value, torch.Tensor)})
    step(run, 1)  # or an average that the user has replaced would be taken as cared for in the next surgery


@move
def move_a_weight(run):
    step(run, 1)  # or, after new moments, this would be surgery
    sides, change = run.pick(), run.random.choice([torch.clone, in_another_layout])
    for _, param in sides:
        param.data = change(param.data)
    step(run, 1)


@move
def cut_and_join_rows(run):
    sides = run.pick()
    ours = sides[0][1]
    rows = torch.tensor(run.random.choices(range(len(ours)), k=max(len(ours) + run.random.randint(-1, 1), 1)))
    keys, g = run.moments(sides), next(g for g, group in enumerate(run.ours.param_groups) if ours in {*group["params"]})
    run.averages.pop(ours, None)
    new = []
    for optimizer, param in sides:
        new.append(torch.nn.Parameter(param.detach()[rows]))
        params = optimizer.param_groups[g]["params"]
        params[list(map(id, params)).index(id(param))] = new[-1]
        entry = optimizer.state[new[-1]] = optimizer.state.pop(param, {})
        entry.update({key: entry[key][rows] for key in keys or entry.keys() & {"sum"}})
    new[1].data.copy_(new[0])  # a master starts afresh from its weight


@move
def throw_state_away(run):
    sides = run.pick()
    if run.name != "Adagrad":  # torch's makes its state only once
        for optimizer, param in sides:
            optimizer.state.pop(param, None)
        run.averages.pop(sides[0][1], None)
        sides[1][1].data.copy_(sides[0][1])


@move
def freeze_and_free_for_a_while(run):
    sides = run.pick()
    values = [param.detach().clone() for _, param in sides]
    for optimizer, param in sides:
        size = param.requires_grad_(False).untyped_storage().nbytes()
        param.untyped_storage().resize_(0)
        optimizer.step()
        optimizer.state_dict()
        param.untyped_storage().resize_(size)
    for (_, param), value in zip(sides, values, strict=True):
        param.copy_(value).requires_grad_()


@move
def change_an_option(run):
    g, (key, value) = (
        run.random.randrange(len(run.ours.param_groups)),
        run.random.choice(
            [
                ("lr", 0.03),
                ("lr", torch.tensor(0.0625, dtype=torch.float64)),
                ("weight_decay", 0),
                ("weight_decay", 0.2),
                ("maximize", True),
            ]
        ),
    )
    for optimizer in run.both:
        optimizer.param_groups[g][key] = copy.deepcopy(value)


@move
def add_or_remove_a_group(run):
    if len(run.ours.param_groups) > 2:
        for optimizer in run.both:
            for param in optimizer.param_groups.pop(0)["params"]:
                optimizer.state.pop(param, None)
    elif run.name != "Adagrad":
        for optimizer, group in zip(run.both, run.new_group(2), strict=True):
            optimizer.add_param_group(group)


@move
def reorder_or_regroup(run):
    regroups = len(run.ours.param_groups[0]["params"]) > 1 and run.random.random() < 0.5
    for optimizer in run.both:
        first, last = optimizer.param_groups[0]["params"], optimizer.param_groups[-1]["params"]
        last.append(first.pop()) if regroups else last.reverse()


@move
def keep_foreign_keys(run):
    sides, value = run.pick(), run.random.random()
    has_state = bool(run.moments(sides))
    for optimizer, param in sides:
        optimizer.state["wrapper"] = {"k": [value]}
        if has_state:
            optimizer.state[param]["mine"] = value


@move
def duplicate(run):
    how = run.random.choice([copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
    run.replace_optimizers(*map(how, run.both))


@move
def reload(run):
    targets = run.random.choice([run.both, run.fresh()])
    for target, source in zip(targets, run.both, strict=True):
        target.load_state_dict(through_a_file(source.state_dict()))
    run.replace_optimizers(*targets)


@move
def load_torchs(run):
    targets = run.fresh()
    for target in targets:
        target.load_state_dict(through_a_file(run.theirs.state_dict()))
    run.replace_optimizers(*targets)
    run.averages = {}
    for ours, theirs in run.pairs():
        run.ours.set_master(ours, theirs)


@move
def rebuild_from_the_groups(run):
    rebuilt = [type(optimizer)(optimizer.param_groups, **run.options) for optimizer in run.both]
    for new, old in zip(rebuilt, run.both, strict=True):
        new.state = old.state
    run.replace_optimizers(*rebuilt)


@pytest.mark.filterwarnings("ignore:the step found no gradients")
@pytest.mark.parametrize("seeds", [range(22), pytest.param(range(22, 550), marks=pytest.mark.slow)], ids=str)
def test_whatever_is_done_to_both_gives_torchs_weights(seeds):
    for seed in seeds:
        run, done = Run(seed), []
        for each in run.random.choices(MOVES, k=30):
            done.append(each.__name__)
            try:
                each(run)
                run.check()
            except Exception as error:
                raise AssertionError(f"seed {seed}, {run.name} in {run.dtype}, after {', '.join(done)}") from error
