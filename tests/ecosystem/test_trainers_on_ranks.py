"""Trainer, Accelerate and Lightning on two gloo ranks reach one process's weights, across a resume and a skip."""

import contextlib
import gc
import importlib
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from distributed.world import on_ranks
from toy_regression import LIMIT, LR, STEPS, Net, batches, by_norm, decay, oracle, rows

import fusedstep as fs


def data():
    """One rank's half of the second batch has a NaN."""
    whole = batches()
    whole[1]["labels"][3, 0] = torch.nan
    return whole


def own_half(batch):
    return {key: value.chunk(2)[dist.get_rank()] for key, value in batch.items()}


def assert_reaches_one_process(model):
    whole = [param.full_tensor() if hasattr(param, "full_tensor") else param for param in model.parameters()]
    found = torch.cat([param.detach().double().flatten() for param in whole])
    torch.testing.assert_close(found, oracle(data(), by_norm(LIMIT), decay).weights, rtol=0, atol=2e-6)


def let_accelerate_shard(saving="SHARDED_STATE_DICT"):
    """Accelerate keeps FSDP2 for accelerators. This lifts that one check, and all the rest is its own code."""
    from accelerate import DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState

    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, **kwargs):
        start(state, *args, **kwargs)
        if state.distributed_type != DistributedType.FSDP:
            options = {"fsdp_version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": saving}
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, FullyShardedDataParallelPlugin(**options)

    return mock.patch.object(AcceleratorState, "__init__", start_with_fsdp)


def with_trainer(folder, sharded):
    from transformers import TrainingArguments

    from fusedstep.integrations import FusedTrainer

    options = {"max_steps": STEPS, "learning_rate": LR, "max_grad_norm": LIMIT, "per_device_train_batch_size": 2}
    options |= {"save_steps": 3, "logging_steps": STEPS, "use_cpu": True, "disable_tqdm": True, "report_to": "none"}
    for checkpoint in (None, str(folder / "checkpoint-3")):
        args = TrainingArguments(folder, train_sampling_strategy="sequential", ddp_backend="gloo", **options)
        trainer = FusedTrainer(model=Net(), args=args, train_dataset=rows(data()))
        trainer.train(resume_from_checkpoint=checkpoint)
        dist.barrier()
        assert hasattr(trainer.model.first.weight, "full_tensor") == sharded
        assert trainer.state.log_history[-2]["skipped_steps"] == 1
        assert_reaches_one_process(trainer.model)


def with_accelerate(folder, sharded):
    from accelerate import Accelerator

    for start in (0, 3):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
        optimizer = fs.AdamW(model.parameters(), LR, weight_decay=0, clip=LIMIT, schedule=lambda k: decay(k - 1))
        model, optimizer = accelerator.prepare(model, optimizer)
        if start:
            accelerator.load_state(folder)
        for row in rows(map(own_half, data()[start : start + 3])):
            with accelerator.accumulate(model):
                accelerator.backward(model(**row)["loss"])
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder)
        dist.barrier()
    assert hasattr(next(model.parameters()), "full_tensor") == sharded
    assert_reaches_one_process(model)


def with_lightning(folder, sharded):
    from lightning.pytorch import strategies
    from test_with_lightning import Fused, fit
    from torch.distributed.fsdp import fully_shard

    class Module(Fused):
        def configure_model(self):
            if sharded:
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def train(part, **options):
        sizes = {"data_parallel_size": 2, "tensor_parallel_size": 1}
        strategy = strategies.ModelParallelStrategy(**sizes) if sharded else "ddp"
        options |= {"devices": 2, "strategy": strategy, "use_distributed_sampler": False, "gradient_clip_val": LIMIT}
        return fit(Module(), list(map(own_half, part)), **options)

    train(data()[:3]).save_checkpoint(folder / "half.ckpt")
    trainer = train(data()[3:], checkpoint=folder / "half.ckpt", max_epochs=2)
    assert hasattr(trainer.lightning_module.net.first.weight, "full_tensor") == sharded
    assert trainer.callback_metrics["skipped_steps"] == 1
    assert_reaches_one_process(trainer.lightning_module)


def as_under_torchrun():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, GROUP_RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    # As torchrun would set them. The process group exists already, so nothing connects to this address.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", TORCHELASTIC_RUN_ID="test")


def all_three(folder):
    """In one pair of processes, as importing the libraries takes longer than training."""
    warnings.filterwarnings("ignore", "fusedstep skipped")
    as_under_torchrun()
    gc.disable()  # it would take a fifth of the imports' time, and Trainer collects at each run
    for library in ("fusedstep.integrations.huggingface", "lightning"):
        importlib.import_module(library)
    gc.freeze()
    for sharded in (False, True):
        for run in (with_trainer, with_accelerate, with_lightning):
            with let_accelerate_shard() if sharded else contextlib.nullcontext():
                run(folder / f"{run.__name__}-{sharded}", sharded)


def test_each_trainer_under_ddp_and_fsdp2(tmp_path):
    pytest.importorskip("transformers"), pytest.importorskip("lightning")
    on_ranks(2, all_three, tmp_path)
