"""A state machine mixes all that can happen to a run, and compares with the oracle after each move."""

import math

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine
from oracle import shrink, wide
from twin import DTYPES, WITH_SHAPED, Twin, bits, linear_loss, skips_quietly, snapshot, through_a_file

import fusedstep as fs

GUARD, PATTERN, SCALE, FP64 = 256, 0xA5, 4, torch.float64
shapes = st.sampled_from([(), (0,), (1,), (7,), (16,), (37,), (3, 5), (4, 33), (2, 3, 4)])
dtypes = st.sampled_from(list(DTYPES.values()))
layouts = st.sampled_from(["plain", "plain", "odd offset", "reversed", "gaps"])
places = st.integers(0, 5)
clips = st.sampled_from([None, 1.0, ("global", 2.0, 1), ("tensor", 1.0), ("lagged", 1.0), ("value", 0.5)])
overflows = st.sampled_from([None, None, None, math.inf, math.nan])
absences = st.sets(places, max_size=2)


class Guarded:
    """A copy of a tensor, with a known pattern in the bytes before it, after it and between its elements."""

    def __init__(self, values, layout=None):
        strides = values.stride()
        if layout is not None:
            order = list(range(values.dim()))[:: -1 if layout == "reversed" else 1]
            strides = torch.empty_permuted(values.shape, order, device="meta").stride()
            strides = [2 * stride for stride in strides] if layout == "gaps" else strides
        size, offset = values.element_size(), GUARD + (layout == "odd offset")
        self.memory = torch.full((2 * (values.numel() + GUARD + 1), size), PATTERN, dtype=torch.uint8).to(values.device)
        self.tensor = self.memory.view(values.dtype).as_strided(values.shape, strides, offset).copy_(values.detach())
        self.outside = torch.ones(len(self.memory), dtype=torch.bool, device=values.device)
        self.outside.as_strided(values.shape, strides, offset).fill_(False)

    def check(self):
        assert (self.memory[self.outside] == PATTERN).all()


class Run(RuleBasedStateMachine):
    def __init__(self, backend, device, most_tensors):
        super().__init__()
        self.backend, self.device, self.most_tensors = backend, device, most_tensors
        self.guards, self.window = [], []

    def guard(self, values, layout=None):
        self.guards.append(Guarded(values.to(self.device), layout))
        return self.guards[-1].tensor

    def new_parameter(self, shape, dtype, layout):
        return torch.nn.Parameter(self.guard(torch.randn(shape).to(self.allowed(dtype)), layout))

    def allowed(self, dtype):
        """A sum over all tensors is only as precise as the narrowest, so such a run is all in fp64, or not at all.

        So is a run of SOAP, where the oracle keeps its own moments, since the signs of the bases are open.
        """
        return dtype if self.coupled_in is None or (dtype == FP64) == (self.coupled_in == FP64) else self.coupled_in

    def new_stepper(self):
        return fs.Stepper(self.twin.optimizer, accumulate=self.accumulate, loss_scale=SCALE)

    def pick(self, place):
        i = place % len(self.twin.params)
        return i, self.twin.params[i]

    def guard_the_state(self):
        """Moves each array that the optimizer has made itself into guarded memory, with the same strides."""
        if not self.guards_state:  # the engine takes short cuts for as long as nobody has looked at its state
            return
        guarded = {guard.memory.data_ptr() for guard in self.guards}
        for param, state in self.twin.optimizer.state.items():
            for key, value in state.items():
                if key != "step" and value.shape == param.shape and value.untyped_storage().data_ptr() not in guarded:
                    state[key] = self.guard(value)

    def draw_gradients(self, absent, overflow):
        """They lie on a grid, so a window's fp32 sums are exact and fp64 tensors can be held to their precision."""
        gradients = [(torch.randn(p.shape) * 4096).round().div(4096).to(self.device, p.dtype) for p in self.twin.params]
        gradients = [None if i and i in absent else g for i, g in enumerate(gradients)]
        if overflow is not None:
            gradients[0].view(-1)[-1:] = overflow
        return gradients

    @initialize(
        name=st.sampled_from(list(WITH_SHAPED)),
        clip=clips,
        accumulate=st.integers(1, 3),
        tensors=st.lists(st.tuples(shapes, dtypes, layouts), min_size=1, max_size=3),
        seed=st.integers(0, 100),
        guards_state=st.sampled_from([True, True, False]),
        scheduled=st.sampled_from([["lr"], ["lr"], ["lr", "weight_decay"]]),
    )
    def start(self, name, clip, accumulate, tensors, seed, guards_state, scheduled):
        torch.manual_seed(seed)
        is_coupled = name in ("Prodigy", "SOAP") or (name, clip) == ("Lamb", ("value", 0.5))
        self.coupled_in = tensors[0][1] if is_coupled else None
        params = [self.new_parameter(*tensor) for tensor in tensors[: self.most_tensors]]
        schedules = {key: lambda k: 2 / (1 + k) for key in scheduled if key in WITH_SHAPED[name]}
        schedule = schedules if len(schedules) > 1 else schedules["lr"]
        self.twin = Twin(name, params, self.backend, **WITH_SHAPED[name], clip=clip, schedule=schedule)
        self.accumulate, self.guards_state = accumulate, guards_state
        self.stepper = self.new_stepper()

    @precondition(lambda self: not self.window)
    @rule(absent=absences, overflow=overflows, layout=layouts, repeats=st.integers(1, 2))
    def step(self, absent, overflow, layout, repeats):
        for _ in range(repeats):
            self.guard_the_state()
            self.twin.step([g if g is None else self.guard(g, layout) for g in self.draw_gradients(absent, overflow)])
        self.twin.optimizer.zero_grad()

    @rule(absent=absences, overflow=overflows, weight=st.sampled_from([1, 0, 10, 100]), layout=st.none() | layouts)
    def micro_batch(self, absent, overflow, weight, layout):
        self.guard_the_state()
        params, gradients = self.twin.params, self.draw_gradients(absent, overflow)
        self.window.append((gradients, weight))
        if layout is None:
            report = self.stepper.optimize(linear_loss(params, gradients), weight)
        else:
            scaled = [g if g is None else self.guard(SCALE * g, layout) for g in gradients]
            report = self.stepper.apply_gradients(zip(scaled, params, strict=True), weight)
        assert (report is not None) == (len(self.window) == self.accumulate)
        if report is not None:
            self.close_window(report)

    @precondition(lambda self: self.window)
    @rule()
    def flush(self):
        self.close_window(self.stepper.flush())

    def close_window(self, report):
        total, sums = sum(weight for _, weight in self.window), {}
        for gradients, weight in self.window:
            for i, gradient in enumerate(gradients):
                if gradient is not None and weight:
                    sums[i] = sums.get(i, 0) + wide(gradient) * weight / total
        outcome = self.twin.oracle.step([sums.get(i) for i in range(len(self.twin.params))])
        assert (report.applied, report.step) == (outcome.applied, self.twin.oracle.steps)
        self.window = []

    @rule(place=places, zeroes=st.booleans())
    def edit_a_weight(self, place, zeroes):
        i, param = self.pick(place)
        param.data.mul_(torch.rand(param.shape).to(self.device) < 0.5) if zeroes else param.data.clamp_(-0.5, 0.5)
        self.twin.follow_edit(i)

    @rule(place=places, layout=layouts)
    def move_a_weight(self, place, layout):
        _, param = self.pick(place)
        param.data = self.guard(param.data, layout)

    @precondition(lambda self: not self.window)
    @rule(place=places, dtype=dtypes, layout=layouts)
    def cast_a_weight(self, place, dtype, layout):
        i, param = self.pick(place)
        param.data = self.guard(param.data.to(self.allowed(dtype)), layout)
        self.twin.follow_edit(i)

    @precondition(lambda self: len(self.twin.params) < self.most_tensors)
    @rule(shape=shapes, dtype=dtypes, layout=layouts, lr=st.sampled_from([0.0, 0.03]))
    def add_a_group(self, shape, dtype, layout, lr):
        group = {"params": [self.new_parameter(shape, dtype, layout)], "lr": lr}
        self.twin.oracle.add_param_group(group)
        self.twin.optimizer.add_param_group(group)

    @rule(layout=layouts, model_first=st.booleans())
    def save_and_resume(self, layout, model_first):
        old = self.twin.optimizer
        weights, saved = through_a_file([self.twin.params, self.stepper.state_dict()])
        masters = bits([old.master(p) for p in self.twin.params])
        groups = [[self.new_parameter(p.shape, p.dtype, layout) for p in group["params"]] for group in old.param_groups]
        self.twin.optimizer = self.twin.build([{"params": group} for group in groups])
        self.stepper = self.new_stepper()
        loads = [
            lambda: self.stepper.load_state_dict(saved),
            lambda: [p.data.copy_(w) for p, w in zip(self.twin.params, weights, strict=True)],
        ]
        for load in loads[:: -1 if model_first else 1]:
            load()
        assert bits([self.twin.optimizer.master(p) for p in self.twin.params]) == masters
        assert snapshot(self.twin.optimizer)[1]["param_groups"] == snapshot(old)[1]["param_groups"]

    @invariant()
    def matches_the_oracle(self):
        """The oracle then takes our values, so that each move is judged alone and no tolerance has to grow."""
        self.twin.check()
        oracle, optimizer = self.twin.oracle, self.twin.optimizer
        for i, (param, state) in enumerate(zip(self.twin.params, self.twin.states(), strict=True)):
            oracle.weights[i] = wide(optimizer.master(param))
            oracle.state[i] = {key: x if key[0] == "_" else wide(state[key]) for key, x in oracle.state[i].items()}
        if oracle.clip and oracle.clip[0] == "lagged":
            factor = shrink(optimizer.param_groups[0]["fusedstep"]["last_norm"], oracle.clip[1])
            assert factor == pytest.approx(oracle.lagged_factor, rel=1e-6)
            oracle.lagged_factor = factor

    @invariant()
    def nothing_outside_is_written(self):
        for guard in self.guards:
            guard.check()


def explore(backend, device, runs):
    options = settings(
        max_examples=runs // 10 if backend == "triton" else runs,  # each run there compiles several kernels
        stateful_step_count=20,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # shrinking a run takes minutes, and gains little
        suppress_health_check=list(HealthCheck),
    )
    run_machine(lambda: Run(backend, device, most_tensors=5), settings=options)


@skips_quietly
@pytest.mark.filterwarnings("ignore:the step found no gradients")
@pytest.mark.parametrize("runs", [40, pytest.param(600, marks=pytest.mark.slow)])
def test_any_run_follows_the_oracle(runs, backend, device):
    explore(backend, device, runs)


def test_a_guard_notices_a_stray_write():
    guard = Guarded(torch.zeros(4), "gaps")
    guard.check()
    guard.tensor.as_strided((2,), (1,)).zero_()
    with pytest.raises(AssertionError):
        guard.check()
