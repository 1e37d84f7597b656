"""A seeded search: a rule and a format train on one mesh, are saved in some way, and go on from there on another.

Every rank draws the whole case from its seed, and compares its own part with one float64 process. A hang is a failure.
"""

import math
import random
import tempfile
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracle import Oracle
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from twin import MUON, RULES, SOAP, class_of
from world import assert_same_everywhere, device, on_ranks, whole

from fusedstep.engine import buckets

MESHES = {1: [(1,)], 2: [(2,), (1, 2)], 3: [(3,)], 4: [(4,), (2, 2), (2, 2), (2, 2)]}
MATRIX_RULES = [
    ("Muon", MUON),
    ("Muon", MUON | {"normuon": "longer_side", "batched": True, "eps": 1e-30}),
    ("Muon", MUON | {"beta2": 0.9, "caution": True}),
    ("Adafactor", RULES["Adafactor"]),
    ("SOAP", SOAP),
    ("Sketch", {"lr": 0.1}),
]
SHAPES = [(4, 12), (4, 12), (4, 12), (9, 4), (1, 7), (3, 4, 4), (4, 2, 3, 4), (4, 3, 1, 1), (8,), (5,)]
LARGE = [(16, 256), (58, 75)]  # low-bit state begins at 4,096 elements
WAYS = {
    "dcp": {},
    "flattened": {"flatten_optimizer_state_dict": True},
    "load_distributed": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "broadcast_from_rank0": True, "cpu_offload": True},
}
# Of the distance that a tensor has moved.
TOLERANCES = {"fp32": 1e-9, "bf16": 0.15, "int8": 0.25, "int4": 0.3}
BEFORE, AFTER = 3, 2  # steps
PER_TENSOR = ("Muon", "Adafactor", "SOAP", "Sketch", "Lamb", "Lars", "Prodigy")


class Case:
    def __init__(self, seed):
        self.seed, draw = seed, random.Random(seed)
        self.name, options = draw.choice(MATRIX_RULES if draw.random() < 0.6 else list(RULES.items()))
        self.options = options | {"clip": draw.choice([None, 20.0])}
        self.format = draw.choice(
            ["fp32", "fp32", "fp32", "bf16", "int8", "int4" if "Adam" in self.name[:4] else "int8"]
        )
        self.format = "int8" if self.format == "int4" and self.name not in ("Adam", "AdamW") else self.format
        self.dtype = torch.float64 if self.format == "fp32" else torch.float32
        shapes = draw.sample(SHAPES, 6) + LARGE * (self.format != "fp32")
        self.shapes = [shape for shape in shapes if len(shape) > 1 or self.name != "Muon"]
        if self.name in ("Lion", "Rprop") and self.format != "fp32":  # one flipped sign would spoil a small tensor
            self.shapes = 2 * LARGE
        self.meshes = [draw.choice(MESHES[draw.choice([1, 2, 2, 3, 4, 4, 4])]) for _ in range(2)]
        self.placements = [self.draw_placements(draw, mesh) for mesh in self.meshes]
        self.way, self.bucket = draw.choice(list(WAYS)), draw.choice([1, 60, 2**22])
        self.idle = [{k for k in range(len(self.shapes)) if step > 1 and draw.random() < 0.15} for step in range(9)]
        self.lacking = [(draw.randrange(4), draw.randrange(len(self.shapes))) for _ in range(2)]  # rank and tensor

    def draw_placements(self, draw, mesh):
        def one(shape):
            found = [draw.choice([Replicate(), *map(Shard, [0, *range(len(shape))])]) for _ in mesh]
            if mesh == (2, 2) and shape[0] % 4 == 0 and draw.random() < 0.3:  # as FSDP2 over tensor parallelism has it
                return [_StridedShard(0, split_factor=2), Shard(0)]
            return None if draw.random() < 0.1 else found

        by_shape = {shape: one(shape) for shape in self.shapes}  # so that some tensors share a stack
        return [by_shape[shape] if draw.random() < 0.8 else one(shape) for shape in self.shapes]

    def __str__(self):
        return str(vars(self))

    def tensors(self, step):
        """The first weights, or a step's gradients. Those share a drift, so that a lost moment shows."""
        drift, noise = (torch.Generator().manual_seed(self.seed * 100 + k) for k in (99, step))
        made = [torch.randn(s, generator=drift) * (step < 3) + torch.randn(s, generator=noise) for s in self.shapes]
        return [None if k in self.idle[step] else x.to(self.dtype) for k, x in enumerate(made)]

    def oracle(self, steps):
        oracle = Oracle(self.name, self.tensors(0), **self.options)
        for step in range(1, steps + 1):
            oracle.step(self.tensors(step))
        return oracle


class Run:
    def __init__(self, case, phase, meshes, weights):
        self.case, self.mesh, self.placements = case, meshes[case.meshes[phase]], case.placements[phase]
        self.model = nn.ParameterList(self.placed(k, weight.to(case.dtype)) for k, weight in enumerate(weights))
        self.optimizer = class_of(case.name)(self.model.named_parameters(), state_format=case.format, **case.options)

    def placed(self, k, x):
        if x is None or self.placements[k] is None:
            return x if x is None else x.to(device(), copy=True)
        return distribute_tensor(x.to(device(), copy=True), self.mesh, self.placements[k], src_data_rank=None)

    def step(self, gradients):
        for k, (param, gradient) in enumerate(zip(self.model, gradients, strict=True)):
            param.grad = self.placed(k, gradient)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return list(map(whole, self.model))

    def check(self, oracle):
        found = self.weights()
        for ours, expected, start in zip(found, oracle.weights, self.case.tensors(0), strict=True):
            assert (ours - expected).norm() <= TOLERANCES[self.case.format] * (expected - start).norm(), ours.shape
        assert self.optimizer.report.step == oracle.steps
        assert_same_everywhere(found)

    def step_unevenly(self, oracle):
        """Some ranks lack a gradient. They leave their part alone, and all ranks agree on what is shared."""
        case, rank, size = self.case, dist.get_rank(), dist.get_world_size()
        lacking = {(other % size, k) for other, k in case.lacking if self.placements[k] is not None}
        gradients = case.tensors(8)
        before = [local(param).clone() for param in self.model]
        try:
            self.step([None if (rank, k) in lacking else g for k, g in enumerate(gradients)])
        except RuntimeError as error:
            assert case.name in ("SOAP", "Sketch") and (
                "others have none" in str(error) or "another rank" in str(error)
            )
            assert all(map(torch.equal, before, map(local, self.model)))
            assert_same_everywhere(-1)
            return
        assert_same_everywhere(self.optimizer.report.step)
        assert_same_everywhere([self.optimizer.report.grad_norm, self.optimizer.param_groups[0].get("d", 0)])
        oracle.step(gradients)
        is_exact = case.format == "fp32" and case.options["clip"] is None and case.name not in ("Lamb", "Prodigy")
        for k, param in enumerate(self.model):
            is_touched = any(k == other for _, other in lacking) and case.name in (*PER_TENSOR, "NovoGrad")
            if (rank, k) in lacking:
                assert torch.equal(local(param), before[k])
            elif is_exact and not is_touched:
                torch.testing.assert_close(local(param), local(self.placed(k, oracle.weights[k])), rtol=0, atol=1e-9)
            assert local(param).isfinite().all()


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def train_and_save(case, meshes, folder):
    run = Run(case, 0, meshes, case.tensors(0))
    for step in range(1, BEFORE + 1):
        run.step(case.tensors(step))
    run.check(case.oracle(BEFORE))
    options = StateDictOptions(**WAYS[case.way] | {"broadcast_from_rank0": False})
    state, weights = get_optimizer_state_dict(run.model, run.optimizer, options=options), run.weights()
    if not options.full_state_dict:
        dcp.save({"optimizer": state}, checkpoint_id=folder)
    if dist.get_rank() == 0:
        torch.save((weights, state if options.full_state_dict else None), f"{folder}.pt")


def load_and_go_on(case, meshes, folder):
    (weights, state), options = torch.load(f"{folder}.pt"), StateDictOptions(**WAYS[case.way])
    run = Run(case, 1, meshes, weights)
    try:
        if case.way == "load_distributed":
            run.optimizer.load_distributed(run.model, folder)
        else:
            if not options.full_state_dict:
                state = get_optimizer_state_dict(run.model, run.optimizer, options=options)
                dcp.load({"optimizer": state}, checkpoint_id=folder)
            is_sent = options.broadcast_from_rank0 and dist.get_rank() > 0
            set_optimizer_state_dict(run.model, run.optimizer, {} if is_sent else state, options=options)
    except dcp.CheckpointException:  # on all ranks: the arrays of low-bit state depend on the placement
        assert case.format in ("int8", "int4")
        run = Run(case, 1, meshes, weights)
        run.optimizer.load_distributed(run.model, folder)
    for step in range(BEFORE + 1, BEFORE + AFTER + 1):
        run.step(case.tensors(step))
    run.check(oracle := case.oracle(BEFORE + AFTER))
    run.step_unevenly(oracle)


def run_phase(phase, seeds, folder):
    warnings.filterwarnings("ignore", "the step found no gradients")
    meshes = {shape: init_device_mesh(device(), shape) for shape in dict.fromkeys(MESHES[dist.get_world_size()])}
    for case in map(Case, seeds):
        buckets._CPU_BUCKET = buckets._DEVICE_BUCKET = case.bucket
        try:
            (load_and_go_on if phase else train_and_save)(case, meshes, Path(folder, str(case.seed)))
        except BaseException as error:
            raise AssertionError(f"phase {phase} of {case}") from error


def search(seeds, seconds_a_case=10):
    with tempfile.TemporaryDirectory() as folder:
        for phase in (0, 1):
            for size in MESHES:
                if own := [seed for seed in seeds if math.prod(Case(seed).meshes[phase]) == size]:
                    on_ranks(size, run_phase, phase, own, folder, patience=60 + seconds_a_case * len(own))


def test_any_rule_on_any_mesh_resumes_on_another():
    search([*range(14), 1060])  # the last has scales of another shape than its template's, in a broadcast


@pytest.mark.slow
def test_for_twenty_minutes():
    end, seed = time.monotonic() + 1200, 1000
    while time.monotonic() < end:
        search(range(seed, seed := seed + 100))
    print(f"{seed - 1000} cases")
