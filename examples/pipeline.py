"""A pipeline that never flushes: the demo's model in stages, with an update after every micro-batch.

    python examples/pipeline.py --stages 8 --seeds 3

It starts a process for each stage, trains in three ways and prints each one's held-out loss:

  synchronous  one micro-batch at a time, so all stages but one are idle
  stale        every stage is busy, and computes with weights that lack the updates still on their way
  predicted    the same, but with the weights that `optimizer.predicted` expects after those updates

docs/pipeline.md has the method and the results.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from fusedstep.cli.demo import recipe
from fusedstep.cli.demo.corpus import Corpus
from fusedstep.cli.demo.model import BLOCKS, cross_entropy, mean_loss, transformer

MODES = ("synchronous", "stale", "predicted")
ROWS = 8  # in a micro-batch


def cut(model: nn.Sequential, stages: int) -> list[nn.Sequential]:
    """Even runs of the inner layers. The embedding joins the first, and the output layer the last."""
    starts = [int(run[0]) for run in np.array_split(range(1, len(model) - 1), stages)][1:]
    return [model[start:end] for start, end in zip([0, *starts], [*starts, len(model)], strict=True)]


def connect(module: nn.Module, rows: torch.Tensor) -> PipelineStage:
    """A stage with buffers for as many micro-batches as there are stages. Only a schedule can allocate them."""
    depth = dist.get_world_size()
    stage = PipelineStage(module, dist.get_rank(), depth, torch.device("cpu"))
    rows = rows.repeat(depth, 1)
    inputs = [rows[:, :-1].contiguous()] if stage.is_first else []
    Schedule1F1B(stage, depth, cross_entropy).step(*inputs, target=rows[:, 1:] if stage.is_last else None)
    stage.clear_runtime_states()
    module.zero_grad()
    return stage


def stashing(module: nn.Module) -> contextlib.AbstractContextManager:
    """Weights change between a forward and its backward, so autograd keeps copies of those that it saves."""
    storages = {param.untyped_storage().data_ptr() for param in module.parameters()}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().clone() if tensor.untyped_storage().data_ptr() in storages else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


def start(transfers: list[dist.P2POp]) -> list[dist.Work]:
    return dist.batch_isend_irecv(transfers) if transfers else []


def wait(works: list[dist.Work]) -> None:
    while works:
        works.pop().wait()


def train(module: nn.Module, corpus: Corpus, mode: str, seed: int, steps: int) -> None:
    """This rank's part: one forward, one backward, one update, in turn."""
    stage = connect(module, corpus.batch(seed, 0, ROWS))
    # Each stage clips by its own norm: a shared one would make every stage wait for the first, which is a flush.
    optimizer = recipe.adamw(module)
    depth = stage.num_stages
    lag = 0 if mode == "synchronous" else depth - 1 - stage.stage_index  # updates between a forward and its backward
    sending = [[] for _ in range(depth)]

    for tick in range(steps + lag):
        if tick < steps:
            slot, rows = tick % depth, corpus.batch(seed, tick, ROWS)
            wait(sending[slot])
            wait(start(stage.get_fwd_recv_ops(slot)))
            # While the pipeline fills, there is no update yet to predict from, and this changes nothing.
            ahead = optimizer.predicted(lag) if mode == "predicted" else contextlib.nullcontext()
            with ahead, stashing(module):
                output = stage.forward_one_chunk(slot, (rows[:, :-1].contiguous(),), {}, save_forward_output=False)
            sending[slot] += start(stage.get_fwd_send_ops(slot))
        if tick >= lag:
            slot = (tick - lag) % depth
            wait(start(stage.get_bwd_recv_ops(slot)))
            # The last stage has no lag, so this is the forward that it has just run.
            stage.backward_one_chunk(slot, loss=cross_entropy(output, rows[:, 1:]) if stage.is_last else None)
            sending[slot] += start(stage.get_bwd_send_ops(slot))
            optimizer.step()
            optimizer.zero_grad()
    for works in sending:
        wait(works)


def trained(corpus: Corpus, mode: str, seed: int, steps: int) -> nn.Sequential:
    """The whole model, on every rank."""
    model = transformer(seed)
    parts = cut(model, dist.get_world_size())
    train(parts[dist.get_rank()], corpus, mode, seed, steps)
    for rank, part in enumerate(parts):
        for param in part.parameters():
            dist.broadcast(param.detach(), rank)
    return model


@contextlib.contextmanager
def process_group(rank: int, size: int, store: Path):
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size)
    try:
        yield
        dist.barrier()
    finally:
        dist.destroy_process_group()


def compare(rank: int, args: argparse.Namespace, store: Path) -> None:
    with process_group(rank, args.stages, store):
        corpus = Corpus.python_manual()
        for mode in MODES:
            models = [trained(corpus, mode, seed, args.steps) for seed in range(args.seeds)]
            if rank == 0:
                losses = [mean_loss(model, corpus.held_out) for model in models]
                by_seed = ", ".join(f"{loss:.4f}" for loss in losses)
                print(f"{mode:<12} held-out loss {statistics.mean(losses):.4f} (by seed: {by_seed})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, default=2 * BLOCKS, choices=range(2, 2 * BLOCKS + 1))
    parser.add_argument("--steps", type=int, default=recipe.STEPS, help="micro-batches, and so updates")
    parser.add_argument("--seeds", type=int, default=1, help="runs of each kind")
    args = parser.parse_args()
    if min(args.steps, args.seeds) < 1:
        parser.error("--steps and --seeds must be at least 1")
    if "LOCAL_RANK" in os.environ:
        parser.error("run this without torchrun: it starts its own processes")
    with tempfile.TemporaryDirectory() as directory:
        method = "fork" if sys.platform == "linux" else "spawn"  # forking saves each stage the imports
        torch.multiprocessing.start_processes(
            compare, (args, Path(directory, "store")), args.stages, start_method=method
        )


if __name__ == "__main__":
    main()
