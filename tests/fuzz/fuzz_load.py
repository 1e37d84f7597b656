"""Every checkpoint loads and gives an optimizer that steps and saves, or is refused clearly with nothing changed."""

import copy
import math
import sys
from pathlib import Path

import torch
from harness import atheris, fs, is_refusal, run

sys.path.append(str(Path(__file__).parents[1]))
from twin import bits, gradients_for, parameter, parameters_of, step_with

BUILDS = [
    lambda groups: fs.AdamW(groups, ema=0.5, state_format="int8", spike_guard=fs.SpikeGuard()),
    lambda groups: fs.SGD(groups, momentum=0.5, master_weights="compact"),
    lambda groups: fs.NovoGrad(groups, ema=0.5, ema_buffers=torch.nn.BatchNorm1d(2)),
    lambda groups: fs.BertAdam([groups[0], groups[1] | {"is_embedding": True}], lr=0.1),
    lambda groups: fs.Adafactor(groups),
    lambda groups: fs.Prodigy(groups),
]
KEYS = ["step", "exp_avg", "exp_avg_codes", "exp_avg_scales", "ema", "row_step", "bf16_remainder", "fp16_master"]
KEYS += ["b1_correction", "b2_correction", "fusedstep", "params", "param_names", "keys", "rule", "buffers", "lr"]
KEYS += ["is_embedding", "clip", "maximize", "differentiable", "state", 0, 1, 9, None, "a"]
ATOMS = [None, True, 0, 1, -1, 2**53, 2**64, 10**5000, 0.5, math.nan, math.inf, 1j, "", "a", "1 nan", b"a", (), [], {}]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int8, torch.uint8, torch.int16, torch.int64, torch.bool]
DTYPES += [torch.complex64, torch.float8_e4m3fn, torch.uint16]
SHAPES = [(), (0,), (1,), (2,), (3,), (3, 2), (64, 1), (64, 64), (64, 64, 2)]
CHANGES = [
    torch.clone,
    torch.Tensor.to_sparse,
    torch._neg_view,
    lambda t: t.to("meta"),
    lambda t: t.expand(2**40, *t.shape),
]


def trained(build):
    named = [("a", parameter(64, 64, dtype=torch.bfloat16)), ("b", parameter(3, dtype=torch.float16))]
    optimizer = build([{"params": named}, {"params": [("c", parameter(3, 2))]}])
    step_with(optimizer, gradients_for(parameters_of(optimizer)))
    return optimizer


OPTIMIZERS = list(map(trained, BUILDS))
SAVED = [copy.deepcopy(each.state_dict()) for each in (*OPTIMIZERS, trained(torch.optim.AdamW))]


def places(value, depth=6):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children if depth else ():
        yield value, key
        yield from places(child, depth - 1)


def new_value(data, saved):
    kind = data.ConsumeIntInRange(0, 4)
    if kind == 0:
        return copy.copy(data.PickValueInList(ATOMS))
    if kind == 1:
        holder, key = data.PickValueInList(list(places(saved)))
        return copy.deepcopy(holder[key])
    if kind == 2:
        return data.PickValueInList([lambda x: [x], lambda x: (x, x), lambda x: {"a": x}])(new_value(data, saved))
    filled = torch.full(data.PickValueInList(SHAPES), data.PickValueInList([0.0, 1.0, -1.0, math.nan, 1e30]))
    tensor = filled.to(data.PickValueInList(DTYPES))
    try:
        return data.PickValueInList(CHANGES)(tensor) if kind == 3 else tensor
    except RuntimeError:
        return tensor


def damage(data, saved):
    holder, key = data.PickValueInList(list(places(saved)))
    kind = data.ConsumeIntInRange(0, 2)
    if kind == 0 and holder is not saved:
        del holder[key]
    else:
        holder[data.PickValueInList(KEYS) if kind == 1 and isinstance(holder, dict) else key] = new_value(data, saved)


def test(content):
    data = atheris.FuzzedDataProvider(content)
    k = data.ConsumeIntInRange(0, len(OPTIMIZERS) - 1)
    optimizer = copy.deepcopy(OPTIMIZERS[k])
    saved = copy.deepcopy(SAVED[k] if data.ConsumeIntInRange(0, 3) < 3 else data.PickValueInList(SAVED))
    for _ in range(data.ConsumeIntInRange(1, 3)):
        damage(data, saved)
    try:
        optimizer.load_state_dict(saved)
    except Exception as error:
        if not is_refusal(error):
            raise
        assert bits(optimizer.state_dict()) == bits(SAVED[k])
        return
    step_with(optimizer, gradients_for(parameters_of(optimizer)))
    optimizer.state_dict()


if __name__ == "__main__":
    run(test)
