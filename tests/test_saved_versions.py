"""A checkpoint of each format version, kept as it was saved. Every release must open them all, whole.

To add one for a new version, run this file as a program. Never write an old one again.
"""

import copy
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter
from twin import assert_same_but_for_rounding

import fusedstep as fs
from fusedstep.state.progress import VERSION

DIRECTORY = Path(__file__).parent / "data"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SHAPES = {"split": (BF16, 9), "copy": (FP16, 9), "compact": (BF16, 64, 64), "half": (FP16, 9), "rows": (FP32, 4, 3)}
SHAPES |= {"novo": (FP32, 5), "plain": (FP32, 5)}


def pattern(shape, k):
    """Numbers that do not depend on a generator, which torch may change."""
    return ((torch.arange(torch.Size(shape).numel()) * (37 + k) + 11 * k) % 101 - 50).view(shape) / 64


def make():
    p = {name: Parameter(pattern(shape, 0).to(dtype)) for name, (dtype, *shape) in SHAPES.items()}
    groups = [
        {"params": [(name, p[name]) for name in ("split", "copy")]},
        {"params": [("compact", p["compact"])], "master_weights": "compact", "state_format": "int8"},
        {"params": [("half", p["half"])], "master_weights": "compact", "state_format": "bf16"},
    ]
    schedule, guard = fs.schedules.WarmupConstant(10), fs.SpikeGuard(warmup=2)
    optimizers = {
        "adam": fs.AdamW(groups, lr=0.01, clip=fs.clip.LaggedNorm(5), schedule=schedule, spike_guard=guard),
        "bert": fs.BertAdam([{"params": [p["rows"]], "is_embedding": True}], lr=0.01, ema=0.9),
        "novo": fs.NovoGrad([p["novo"]], lr=0.01),
        "plain": torch.optim.SGD([p["plain"]], lr=0.01, momentum=0.9),
    }
    return p, optimizers, fs.Stepper(optimizers, accumulate=2, loss_scale=fs.LossScale(init=4, interval=3))


def feed(p, optimizers, stepper, calls):
    for k in calls:
        loss = sum((param.float() * pattern(param.shape, k)).sum() for param in p.values())
        stepper.optimize(loss * (1e3 if k == 6 else 1), weight=1 + k % 3)
    fused = [optimizer for name, optimizer in optimizers.items() if name != "plain"]
    masters = [o.master(param) for o in fused for group in o.param_groups for param in group["params"]]
    return [*masters, p["plain"].detach().clone()]


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_saved_checkpoint_continues_its_run(version):
    saved = torch.load(DIRECTORY / f"checkpoint-v{version}.pt", weights_only=True)
    p, optimizers, stepper = make()
    stepper.load_state_dict(saved["stepper"])
    for name, param in p.items():
        param.data.copy_(saved["weights"][name])
    torch.testing.assert_close(feed(p, optimizers, stepper, []), saved["masters"], rtol=0, atol=0)
    found, expected = feed(p, optimizers, stepper, range(5, 10)), saved["later"]
    if version == 1:  # the third and fourth have int8 and bf16 moments
        assert_same_but_for_rounding(found[2:4], expected[2:4], saved["masters"][2:4])
        del found[2:4], expected[2:4]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert (stepper.report.step, stepper.report.loss_scale) == (4, 8)  # one of the five windows was a spike


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_the_int8_code_of_version_1_is_migrated(state_format):
    saved = torch.load(DIRECTORY / "checkpoint-v1.pt", weights_only=True)["stepper"]
    p, optimizers, stepper = make()
    optimizers["adam"].param_groups[1]["state_format"] = state_format
    stepper.load_state_dict(saved)
    optimizers["adam"].param_groups[1]["state_format"] = "fp32"
    optimizers["adam"].load_state_dict(optimizers["adam"].state_dict())
    old, new = saved["optimizers"]["adam"]["state"][2], optimizers["adam"].state[p["compact"]]
    m, v = old["exp_avg_codes"].double(), old["exp_avg_sq_codes"].double() + 128
    m, v = m * m.abs() * old["exp_avg_scales"], (v * v * old["exp_avg_sq_scales"]) ** 2
    limit = 1e-6 if state_format == "fp32" else 2**-4  # half the new code's spacing
    torch.testing.assert_close([new["exp_avg"].double(), new["exp_avg_sq"].double()], [m, v], rtol=limit, atol=1e-7)


if __name__ == "__main__":
    run = make()
    content = {"masters": feed(*run, range(5)), "weights": {name: p.detach().clone() for name, p in run[0].items()}}
    content["stepper"] = copy.deepcopy(run[2].state_dict())
    content["later"] = feed(*run, range(5, 10))
    with (DIRECTORY / f"checkpoint-v{VERSION}.pt").open("xb") as file:
        torch.save(content, file)
