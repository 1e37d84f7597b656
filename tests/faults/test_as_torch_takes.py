"""What torch's optimizers take works here too, or the error names the true cause."""

import collections
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from twin import bits, clones, gradients_for, parameter, parameters_of, skips_quietly, step_with, through_a_file

import fusedstep as fs


def assert_torchs_weights(ours, theirs, read=lambda weight: weight):
    for _ in range(3):
        gradients = gradients_for(parameters_of(theirs))
        for optimizer in (ours, theirs):
            step_with(optimizer, [gradient.clone() for gradient in gradients])
    torch.testing.assert_close([read(p).detach() for p in parameters_of(ours)], parameters_of(theirs))


PAIRS = {
    "a sequence": collections.UserList,
    "an array": np.array,
    "a tensor": torch.tensor,
    "a deque": collections.deque,
}


@pytest.mark.parametrize("kind", PAIRS.values(), ids=PAIRS)
@pytest.mark.parametrize("where", ["constructor", "group", "later"])
def test_betas_of_any_sequence_work_and_save_as_plain_numbers(where, kind):
    params, betas = [parameter(3)], {"betas": kind([0.5, 0.75])}
    ours = fs.AdamW(
        [{"params": clones(params), **(betas if where == "group" else {})}], **betas if where == "constructor" else {}
    )
    ours.param_groups[0].update(betas if where == "later" else {}, tags=collections.UserDict(a=kind([1.0, 2.0])))
    theirs = torch.optim.AdamW(params, betas=(0.5, 0.75))
    assert_torchs_weights(ours, theirs)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    assert_torchs_weights(ours, theirs)


def test_none_is_false_and_an_array_of_one_is_a_number():
    params, flags = [parameter(3)], {"nesterov": None, "maximize": None}
    assert_torchs_weights(fs.SGD(clones(params), np.array(0.1), **flags), torch.optim.SGD(params, 0.1, **flags))


def test_a_gradient_of_zeros_that_has_no_memory():
    weight = nn.Parameter(torch.ones(3))
    optimizer = fs.SGD([weight], lr=0.25, weight_decay=1)
    for function in (torch.sgn, torch.clone, torch.sgn):
        optimizer.zero_grad()
        function(weight).sum().backward()
        optimizer.step()
    assert (weight == (0.75 * 0.75 - 0.25) * 0.75).all()


class Halved(torch.Tensor):
    """A wrapper subclass that keeps twice its values, and has few operations, as a quantised weight does."""

    def __new__(cls, doubled):
        return torch.Tensor._make_wrapper_subclass(cls, doubled.shape, dtype=doubled.dtype)

    def __init__(self, doubled):
        self.doubled = doubled

    __torch_function__ = torch._C._disabled_torch_function_impl
    writes = 0

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if function in (aten.detach.default, aten.clone.default):
            return cls(function(args[0].doubled))
        assert function in (aten.copy_.default, aten.mul.Tensor), function
        values = tree_map_only(cls, lambda wrapper: wrapper.doubled / 2, args)
        if function is aten.copy_.default and isinstance(args[0], cls):
            cls.writes += 1
            args[0].doubled.copy_(values[1] * 2)
            return args[0]
        return function(*values)


class Tagged(torch.Tensor):
    pass


ODD_WEIGHTS = {
    "a wrapper": (lambda values: Halved(values * 2), lambda weight: weight * 1),
    "a subclass": (lambda values: values.as_subclass(Tagged), lambda weight: weight.as_subclass(torch.Tensor)),
    "negated": (lambda values: (-values)._neg_view(), torch.resolve_neg),
    "conjugated": (lambda values: values.conj().resolve_conj().conj(), torch.resolve_conj),
}


@pytest.mark.parametrize("kind", ODD_WEIGHTS)
def test_a_weight_whose_memory_is_not_its_values(kind):
    (make, read), params = ODD_WEIGHTS[kind], [parameter(3, 4, dtype=torch.cfloat if kind == "conjugated" else None)]
    weight = nn.Parameter(make(params[0].detach().clone()))
    ours, theirs = fs.AdamW([weight], lr=0.1, ema=0.5, stats=True), torch.optim.AdamW(params, lr=0.1)
    assert_torchs_weights(ours, theirs, read)
    for view in ours.predicted(1), ours.averaged(nn.Identity()):
        with view:
            assert not torch.allclose(read(weight), params[0])
            torch.testing.assert_close(ours.master(weight), read(weight).detach())
    ours.load_state_dict(through_a_file(ours.state_dict()))
    params[0].data.neg_()
    ours.set_master(weight, params[0])
    assert_torchs_weights(ours, theirs, read)


@skips_quietly
def test_a_wrapper_takes_gradients_of_its_own_class_and_is_not_written_on_a_skip():
    weight = nn.Parameter(Halved(torch.full((3,), 2.0, dtype=torch.bfloat16)))
    optimizer, writes = fs.SGD([weight], lr=2.0**-10), Halved.writes
    assert not step_with(optimizer, [torch.full_like(weight.doubled, torch.nan)]).applied
    assert Halved.writes == writes
    step_with(optimizer, [Halved(torch.full_like(weight.doubled, 2))])
    assert (optimizer.master(weight) == 1 - 2.0**-10).all()


@pytest.mark.parametrize("stepper", [{}, {"accumulate": 2}, {"in_backward": True}], ids=str)
def test_lazy_parameters_are_loaded_before_their_first_forward(stepper):
    runs = []
    for _ in range(2):
        model = nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(1))
        runs.append((model, fs.Stepper([fs.AdamW(layer.parameters(), ema=0.5) for layer in model], **stepper)))
        runs[-1][1].load_state_dict(runs[-1][1].state_dict())
    (model, first), (lazy, second) = runs
    for _ in range(2):
        first.optimize(model(torch.ones(3)).sum())
    second.load_state_dict(through_a_file(first.state_dict()))
    lazy.load_state_dict(model.state_dict())
    for own, each in runs * 2:
        each.optimize(own(torch.ones(3)).sum())
    assert bits(model.state_dict()) == bits(lazy.state_dict())


SHELVED = {
    "freed": lambda weight: weight.untyped_storage().resize_(0),
    "emptied": lambda weight: setattr(weight, "data", weight.new_empty(0)),
    "quantised": lambda weight: setattr(weight, "data", weight.data.to(torch.int8)),
}


@pytest.mark.parametrize("shelve", SHELVED.values(), ids=SHELVED)
def test_a_frozen_weight_may_be_put_away_and_keeps_its_state(shelve):
    params = [parameter(3), parameter(4100, dtype=torch.bfloat16)]
    shelved, control = (fs.AdamW(own, ema=0.5, state_format="int8") for own in (params, clones(params)))
    gradients = gradients_for(params)
    for optimizer in (shelved, control):
        step_with(optimizer, gradients)
    values, params[1].grad = params[1].detach().clone(), None
    shelve(params[1].requires_grad_(False))
    for optimizer in (shelved, control):
        step_with(optimizer, [gradients[0], None])
        with optimizer.averaged(nn.Identity()), pytest.raises(RuntimeError, match="inside"):
            optimizer.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    params[1].data = values
    for optimizer in (shelved, control):
        step_with(optimizer, gradients)
    assert bits(shelved.state_dict()) == bits(control.state_dict())
    assert bits(params) == bits(parameters_of(control))


def test_state_loaded_beside_a_meta_weight_keeps_its_values():
    source = fs.Adam([parameter(3)])
    step_with(source, [torch.ones(3)])
    target = fs.Adam([parameter(3, device="meta")])
    target.load_state_dict(source.state_dict())
    assert bits(target.state_dict()) == bits(source.state_dict())


def test_an_optimizer_for_each_of_many_tensors():
    params = [nn.Parameter(torch.ones(1)) for _ in range(300)]
    fs.Stepper([fs.SGD([param], lr=0.5) for param in params]).optimize(torch.cat(params).sum())
    assert (torch.cat(params) == 0.5).all()


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.jagged], ids=str)
def test_a_weight_that_is_not_dense_is_refused_as_such(layout):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parts = [torch.ones(2, 3), torch.ones(1, 3)]
        is_nested = layout is torch.jagged
        values = torch.nested.nested_tensor(parts, layout=layout) if is_nested else parts[0].to_sparse(layout=layout)
        with pytest.raises(ValueError, match=f"odd has layout {layout}"):
            step_with(fs.SGD([("odd", nn.Parameter(values))]), [values.clone()])
