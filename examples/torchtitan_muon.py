"""Trains torchtitan's debug Llama with Muon, under FSDP2 and tensor parallelism, and resumes on any other mesh.

    pip install torchtitan==0.3.0
    torchrun --nproc-per-node 4 examples/torchtitan_muon.py run --tensor-parallel 2 --steps 3
    torchrun --nproc-per-node 2 examples/torchtitan_muon.py run --steps 6

`FusedOptimizers` is all that torchtitan needs. Its Trainer runs only on an accelerator, so the rest is a short loop on
the CPU around torchtitan's own model, parallelism, schedule and checkpoints.
"""

import argparse
import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchtitan.tools.utils
from torch.distributed.fsdp import FSDPModule

import fusedstep as fs

torchtitan.tools.utils.device_type = "cpu"  # before the modules that copy it

from torchtitan.components.checkpointer import CheckpointManager  # noqa: E402
from torchtitan.components.checkpointer.utils import canonical_fqn  # noqa: E402
from torchtitan.components.loss import cross_entropy_loss  # noqa: E402
from torchtitan.components.optimizer import LRSchedulersContainer, OptimizersContainer  # noqa: E402
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig  # noqa: E402
from torchtitan.distributed import ParallelDims, utils  # noqa: E402
from torchtitan.models.common import ScaledDotProductAttention  # noqa: E402
from torchtitan.models.llama3 import model_registry  # noqa: E402

BATCH, LENGTH, TOTAL_STEPS = 4, 32, 100


class FusedOptimizers(OptimizersContainer):
    """In the configuration of a Trainer, set `optimizer=FusedOptimizers.Config(spec=...)`."""

    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        spec: str = "muon,lr=3e-3,weight_decay=0.1"

    def __init__(self, config, *, model_parts):
        self.model_parts = model_parts
        self.optimizers = [fs.from_spec(part, config.spec) for part in model_parts]
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        for group in groups:  # so that a checkpoint does not depend on activation checkpointing
            group["param_names"] = [canonical_fqn(name) for name in group["param_names"]]
        self._post_init([param for group in groups for param in group["params"]])


def build(parallelism, dims, layers):
    spec = model_registry("debugmodel")
    spec.model.layers = spec.model.layers[:layers]
    for layer in spec.model.layers:  # flex attention has no backward on a CPU
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    spec.model.update_from_config(config=types.SimpleNamespace(parallelism=parallelism))
    torch.manual_seed(0)
    model = spec.model.build()
    model.init_weights(buffer_device=torch.device("cpu"))  # before it is sharded, so every mesh starts alike
    training = TrainingConfig(mixed_precision_param="float32")
    model = spec.parallelize_fn(
        model,
        parallel_dims=dims,
        training=training,
        parallelism=parallelism,
        compile_config=CompileConfig(),
        ac_config=None,
        dump_folder="",
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # the only kind that gloo has
    return model


def batch(step, dims):
    """This rank's share of sequences that count upward from random tokens."""
    starts = torch.randint(64, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = starts + torch.arange(LENGTH + 1)
    if dims.dp_enabled:
        mesh = dims.get_mesh("batch")
        tokens = tokens.chunk(mesh.size())[mesh.get_local_rank()]
    return tokens[:, :-1], tokens[:, 1:]


def train(folder, steps, tensor_parallel=1, layers=None):
    parallelism = ParallelismConfig(tensor_parallel_degree=tensor_parallel, spmd_backend="partial_dtensor")
    utils.set_spmd_backend(parallelism.spmd_backend)
    dims = ParallelDims.from_config(parallelism, dist.get_world_size())
    model = build(parallelism, dims, layers)
    optimizers = FusedOptimizers.Config(spec="muon,lr=3e-3,weight_decay=0.1,clip=1.0").build(model_parts=[model])
    [optimizer] = optimizers
    schedulers = LRSchedulersContainer.Config(warmup_steps=4).build(optimizers=optimizers, training_steps=TOTAL_STEPS)
    checkpoints = CheckpointManager.Config(enable=True, last_save_model_only=False, keep_latest_k=0).build(
        dataloader=None,
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        states={},
        sd_adapter=None,
        base_folder=str(folder),
    )
    checkpoints.load()
    context = utils.get_spmd_context(parallel_dims=dims, spmd_typechecking=False)
    for step in range(schedulers.schedulers[0].last_epoch, steps):
        inputs, labels = batch(step, dims)
        optimizers.zero_grad()
        with context():
            loss = cross_entropy_loss(model(inputs), labels, global_vocab_size=model.config.vocab_size)
            (loss / (BATCH * LENGTH)).backward()
        optimizers.step()
        schedulers.step()
        if dist.get_rank() == 0:
            report = optimizer.report
            print(f"step {report.step}: loss {loss.item() / labels.numel():.4f}, gradient norm {report.grad_norm:.4f}")
    checkpoints.save(steps, last_step=True)
    checkpoints.close()
    return model, optimizer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where checkpoints are saved; the run resumes from the last one there")
    parser.add_argument("--steps", type=int, default=6, help="the step to stop at")
    parser.add_argument("--tensor-parallel", type=int, default=1, help="FSDP2 shards over the ranks that are left")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(**vars(arguments))
    dist.destroy_process_group()
