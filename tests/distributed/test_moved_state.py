"""State that is saved in one format or placement and loaded in another, against a load in one process."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from world import on_ranks, whole

import fusedstep as fs

FULL = StateDictOptions(full_state_dict=True)
BROADCAST = StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)
ROWS, COLUMNS = Shard(0), Shard(1)


def placed(tensor, placement):
    return distribute_tensor(tensor, init_device_mesh("cpu", (2,)), [placement]) if placement else tensor


def build(placement, shape=(41, 128), dtype=torch.float32, cls=fs.AdamW, **keywords):
    torch.manual_seed(0)
    model = nn.ParameterDict({"weight": placed(torch.randn(shape).to(dtype), placement)})
    keywords |= {} if cls is torch.optim.AdamW else {"backend": "torch"}  # which has nothing to compile
    return model, cls(model.parameters(), **keywords)


def train(model, optimizer):
    weight = model["weight"]
    for _ in range(3):
        gradient = (torch.randn(weight.shape) * torch.rand(weight.shape[1:]) ** 4).to(weight.dtype)
        weight.grad = placed(gradient, getattr(weight, "placements", [None])[0])
        optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def moments(model, optimizer):
    """Whole, and as plain numbers."""
    decoder = fs.AdamW(model.parameters())
    decoder.load_state_dict(optimizer.state_dict())
    return [whole(decoder.state[model["weight"]][key]) for key in ("step", "exp_avg", "exp_avg_sq")]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def broadcast_into_other_formats():
    compact = {"dtype": torch.bfloat16, "master_weights": "compact"}
    for old, new in [
        ({}, {"state_format": "int8"}),
        ({}, {"state_format": "bf16"}),
        ({"state_format": "int4"}, {}),
        ({"dtype": torch.bfloat16}, compact),
        ({"cls": torch.optim.AdamW}, {"state_format": "int8", "ema": 0.9}),
    ]:
        model, optimizer = train(*build(ROWS, **old))
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=BROADCAST))
        assert bool(saved) == (dist.get_rank() == 0)
        (_, direct), (model, resumed) = build(ROWS, **new), build(ROWS, **new)
        direct.load_state_dict(optimizer.state_dict())
        set_optimizer_state_dict(model, resumed, saved, options=BROADCAST)
        found, expected = ({k: whole(v) for k, v in o.state_dict()["state"][0].items()} for o in (resumed, direct))
        assert_same(found, expected)

    model, optimizer = build(ROWS, cls=fs.Lion)
    with pytest.raises(ValueError, match="of torch's Adam, not of Lion"):  # on every rank
        set_optimizer_state_dict(model, optimizer, saved, options=BROADCAST)


def between_rows_and_columns(directory):
    cases = itertools.product(["int8", "int4"], [128, 120], [(ROWS, COLUMNS), (COLUMNS, ROWS)])
    for k, (format, columns, (old, new)) in enumerate(cases):
        model, optimizer = train(*build(old, (41, columns), state_format=format))
        expected, folder = moments(model, optimizer), directory / str(k)
        dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=folder)
        full = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=FULL))

        model, resumed = build(new, (41, columns))
        resumed.load_distributed(model, folder)
        assert_same(moments(model, resumed), expected)
        model, resumed = build(new, (41, columns))
        set_optimizer_state_dict(model, resumed, full, options=BROADCAST)
        assert_same(moments(model, resumed), expected)

        model, resumed = build(new, (41, columns), state_format=format)
        if (format, columns) == ("int8", 128):  # the shards end where blocks do
            dcp.load(template := get_optimizer_state_dict(model, resumed), checkpoint_id=folder)
            set_optimizer_state_dict(model, resumed, template)
            assert_same(moments(model, resumed), expected)
        else:  # no worse than rounding the same numbers afresh
            set_optimizer_state_dict(model, resumed, full, options=FULL)
            _, afresh = build(new, (41, columns), state_format=format)
            entry = dict(zip(("step", "exp_avg", "exp_avg_sq"), expected, strict=True))
            afresh.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict() | {"state": {0: entry}})
            for found, rounded, exact in zip(moments(model, resumed), moments(model, afresh), expected, strict=True):
                assert (found - exact).square().sum() <= (rounded - exact).square().sum()
        assert train(model, resumed)[1].report.step == 6


def channels_last_into_columns():
    model, optimizer = build(None, (8, 64, 3, 3), state_format="int8")
    model["weight"].data = model["weight"].data.contiguous(memory_format=torch.channels_last)
    expected = moments(*train(model, optimizer))
    model, resumed = build(COLUMNS, (8, 64, 3, 3))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(moments(model, resumed), expected)


def schedule_free_saved_in_evaluation():
    for options in (FULL, BROADCAST):
        model, optimizer = train(*build(ROWS, cls=fs.AdamWScheduleFree, lr=0.1))
        expected = whole(model["weight"]).clone()
        optimizer.eval()
        saved = copy.deepcopy(get_optimizer_state_dict(model, optimizer, options=options))
        set_optimizer_state_dict(model, resumed := fs.AdamWScheduleFree(model.parameters()), saved, options=options)
        resumed.train()
        assert_same(whole(model["weight"]), expected)


def everything(directory):
    broadcast_into_other_formats()
    between_rows_and_columns(directory)
    channels_last_into_columns()
    schedule_free_saved_in_evaluation()


def test_state_moves_between_formats_and_placements(tmp_path):
    on_ranks(2, everything, tmp_path)
