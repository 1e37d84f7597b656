"""The tests of several ranks, with their tensors on GPUs: on NCCL, or as two gloo ranks that share the only GPU."""

import math

import pytest
import test_mesh_search
import test_sum_options
import torch
from gpu.test_ranks_on_gpus import train_in_every_way
from world import on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture
def ranks(monkeypatch):
    monkeypatch.setenv("RANKS_ON", "cuda")
    return max(torch.cuda.device_count(), 2)


def test_ddp_and_fsdp_over_all_gpus(ranks):
    on_ranks(ranks, train_in_every_way)


@pytest.mark.parametrize("name", ["narrow_sums", "sums_of_shards", "updates_in_backward", "overlap"])
def test_sums_in_backward_and_overlap(name, ranks):
    on_ranks(2, getattr(test_sum_options, name))


@pytest.mark.parametrize("part", range(4))
def test_any_rule_on_any_mesh_resumes_on_another(part, ranks):
    cases = map(test_mesh_search.Case, range(part, 400, 4))
    fitting = [case.seed for case in cases if 1 < max(map(math.prod, case.meshes)) <= ranks]
    test_mesh_search.search(fitting[:3], seconds_a_case=60)
