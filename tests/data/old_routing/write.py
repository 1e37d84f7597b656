"""Writes a run that release 107d6d7 routed otherwise than `Muon.for_model` does now. Run it here, on that release."""

import copy
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import fusedstep as fs

SAVED_AT, ENDS_AT = 2, 4


class Net(nn.Module):
    """That release gave Muon `A_log` and the actor, and did not split `gate_up_proj`."""

    def __init__(self):
        super().__init__()
        self.A_log = nn.Parameter(torch.empty(8, 8))
        self.gate_up_proj = nn.Linear(8, 16, bias=False)
        self.down_proj = nn.Linear(8, 8)
        self.actor = nn.Linear(8, 9, bias=False)
        self.critic = nn.Linear(8, 2, bias=False)
        for k, param in enumerate(self.parameters()):
            param.data = 0.3 * pattern(param.shape, k)

    def forward(self, x):
        gate, up = self.gate_up_proj(x @ self.A_log.exp() / 8).chunk(2, dim=-1)
        hidden = self.down_proj(gate.sigmoid() * up)
        return {"loss": (self.actor(hidden) - 1).square().mean() + self.critic(hidden).square().mean()}


def pattern(shape, k):
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) ** 2 + k).sin().float().view(shape)


def build():
    model = Net()
    optimizer = fs.Muon.for_model(model, lr=0.05, adamw={"lr": 0.02}, ns_dtype="float64")
    return model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def train(model, optimizer, scheduler, steps):
    for step in steps:
        model(pattern((12, 8), step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return copy.deepcopy(model.state_dict())


def trainer(folder):
    from transformers import TrainingArguments

    from fusedstep.integrations import FusedTrainer

    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "train_sampling_strategy": "sequential"}
    run = {"max_steps": ENDS_AT, "save_steps": SAVED_AT, "per_device_train_batch_size": 12, "learning_rate": 0.05}
    args = TrainingArguments(folder, optim_args="muon,ns_dtype=float64", weight_decay=0.1, **quiet, **run)
    return FusedTrainer(model=Net(), args=args, train_dataset=[{"x": x} for x in pattern((12 * ENDS_AT, 8), 0)])


if __name__ == "__main__":
    run = model, optimizer, scheduler = build()
    saved = {"weights": train(*run, range(SAVED_AT)), "routing": optimizer.routing}
    saved |= copy.deepcopy({"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()})
    full = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    saved["full"] = copy.deepcopy(full)
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="folder")
    torch.save(optimizer, "pickled.pt")
    saved["later"] = train(*run, range(SAVED_AT, ENDS_AT))

    (finished := trainer("output")).train()
    saved["trainer"] = finished.model.state_dict()
    Path(f"output/checkpoint-{SAVED_AT}").rename("trainer")
    for unneeded in ("rng_state.pth", "training_args.bin"):
        Path("trainer", unneeded).unlink()
    shutil.rmtree("output")
    torch.save(saved, "run.pt")
