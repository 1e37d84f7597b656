"""examples/torchtitan_muon.py: FSDP2 with tensor parallelism on four ranks, resumed on two, against one process."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from world import on_ranks, whole

EXAMPLES = Path(__file__).parents[2] / "examples"


def train(folder, steps, tensor_parallel, result):
    import torchtitan_muon

    model, optimizer = torchtitan_muon.train(folder, steps, tensor_parallel, layers=1)
    assert optimizer.report.step == steps
    assert "interleaved 16 times" in str(optimizer.routing)  # torchtitan fuses Q, K and V head by head
    assert model.lm_head.weight.device_mesh.size() == dist.get_world_size()
    weights = {name: whole(param) for name, param in model.named_parameters()}
    if dist.get_rank() == 0:
        torch.save(weights, result)


def main(folder):
    """In a process of its own, whose ranks import torchtitan only once."""
    multiprocessing.set_forkserver_preload(["torchtitan_muon", "torchtitan.trainer", "world"])
    on_ranks(4, train, folder / "many", 2, 2, folder / "halfway.pt")
    on_ranks(2, train, folder / "many", 4, 1, folder / "resumed.pt")
    on_ranks(1, train, folder / "one", 4, 1, folder / "one.pt")


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torchtitan 0.3 does not import on older ones")
def test_torchtitans_llama_resumes_on_another_mesh_and_matches_one_process(tmp_path):
    path = os.pathsep.join([*map(str, (EXAMPLES, *Path(__file__).parents[:2])), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, __file__, tmp_path]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    steps = [line.split(":")[0] for line in done.stdout.splitlines() if line.startswith("step")]
    assert steps == [f"step {k}" for k in (1, 2, 3, 4)] * 2  # so the second run began at the checkpoint
    halfway, resumed, one = (torch.load(tmp_path / f"{name}.pt") for name in ("halfway", "resumed", "one"))
    for name, expected in one.items():
        assert (resumed[name] - expected).norm() < 1e-3 * (expected - halfway[name]).norm(), name


if __name__ == "__main__":
    main(Path(sys.argv[1]))
