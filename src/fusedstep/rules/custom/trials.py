"""One short run of an optimizer, made in each of the ways that `check` compares."""

from __future__ import annotations

import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from fusedstep.compiler.rule import Rule
from fusedstep.engine.step import scheduled
from fusedstep.optimizer import Optimizer, engine_of
from fusedstep.rules.custom.eager import Eager
from fusedstep.state import progress

_PATIENCE = 120  # seconds that two ranks may take


@dataclass(frozen=True)
class Trial:
    optimizer: type[Optimizer]
    options: dict[str, Any]
    start: list[Tensor]
    gradients: Sequence[Sequence[Tensor | None]]  # by step and tensor

    def _make(self, params: Sequence[Tensor], backend: str = "auto") -> Optimizer:
        options: Any = self.options | {"backend": backend}
        return self.optimizer(params, **options)

    def rule(self) -> Rule:
        live = self._make([Parameter(self.start[0].float())])
        engine_of(live).groups.read(live.param_groups, engine_of(live).settings)
        return engine_of(live).groups.options[0].rule

    def reference(self) -> Eager:
        """The rule on plain tensors. Of the optimizer, it uses only the reading of the options."""
        live = self._make([Parameter(x.float()) for x in self.start])
        settings, groups = engine_of(live).settings, engine_of(live).groups
        eager = Eager(self.rule(), self.start, seed=settings.seed)
        for k, gradients in enumerate(self._clipped(settings.clip)):
            record = progress.start(settings.seed, k)
            groups.read(live.param_groups, settings, record)
            options = groups.options[0]
            eager.rule, eager.lr = options.rule, scheduled(groups.rates, live.param_groups, settings, record)[0]
            if limit := options.tensor_limit:
                gradients = [g if g is None else g * (limit / (g.norm() + 1e-6)).clamp(max=1) for g in gradients]
            eager.step(-g if g is not None and options.maximize else g for g in gradients)
        return eager

    def _clipped(self, clip: Any) -> list[list[Tensor | None]]:
        """Clipping comes before the rule and is not under test, so a step of SGD from zero reads it off."""
        from fusedstep.rules.sgd import SGD

        found = [[g if g is None else g.double() for g in gradients] for gradients in self.gradients]
        if clip is not None:
            params = [Parameter(x.double()) for x in self.start]
            reader = SGD(params, lr=1, clip=clip, maximize=True, backend="torch")
            for gradients in found:
                pairs = [(g, p) for g, p in zip(gradients, params, strict=True) if g is not None]
                for _, param in pairs:
                    param.detach().zero_()
                reader.apply_gradients(pairs)
                for g, param in pairs:
                    g.copy_(param.detach())
        return found

    def run(self, backend: str, device: str, dtype: torch.dtype = torch.float32, resumes: bool = True) -> list[Tensor]:
        """The masters at the end. With `resumes`, a new optimizer goes on from a file after half of the steps."""
        params = [Parameter(x.to(device, dtype, copy=True)) for x in self.start]
        live = self._make(params, backend)
        for k, gradients in enumerate(self.gradients):
            if resumes and k == len(self.gradients) // 2:
                saved = _through_a_file(live)
                live = self._make(params, backend)
                live.load_state_dict(saved)
            live.apply_gradients(
                (g.to(device, dtype), p) for g, p in zip(gradients, params, strict=True) if g is not None
            )
        return [live.master(param).detach().cpu().double() for param in params]

    def run_on_two_ranks(self) -> list[Tensor]:
        """With the tensors sharded as FSDP2 does. The ranks are forked, as a class from a notebook has no pickle."""
        import torch.distributed.tensor

        context = multiprocessing.get_context("fork")
        reader, writer = context.Pipe(duplex=False)
        with tempfile.TemporaryDirectory() as folder, reader, writer:
            ranks = [context.Process(target=self._be_rank, args=(k, folder, writer), daemon=True) for k in range(2)]
            try:
                for rank in ranks:
                    rank.start()
                multiprocessing.connection.wait([reader, *(rank.sentinel for rank in ranks)], _PATIENCE)
                outcome = pickle.loads(reader.recv_bytes()) if reader.poll() else "a rank hung or crashed"
            finally:
                for rank in filter(lambda rank: rank.pid, ranks):
                    rank.kill()
                    rank.join()
        if isinstance(outcome, str):
            raise AssertionError(f"{self.optimizer.__name__} fails on two ranks: {outcome}")
        return [torch.from_numpy(array) for array in outcome]

    def _be_rank(self, rank: int, folder: str, writer: multiprocessing.connection.Connection) -> None:
        """Rank 0 sends the weights, or a rank that fails its traceback. Each then waits to be ended."""
        try:
            torch.set_num_threads(1)
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=_PATIENCE), 2, rank)
            outcome: Any = [weight.numpy() for weight in self._run_sharded()]
        except Exception:
            outcome = traceback.format_exc(limit=-3)[-4000:]  # so short that it is written in one piece
        if rank == 0 or isinstance(outcome, str):
            writer.send_bytes(pickle.dumps(outcome))
        multiprocessing.connection.wait([], _PATIENCE)

    def _run_sharded(self) -> list[Tensor]:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        mesh = init_device_mesh("cpu", (2,))
        params: list[Any] = [
            Parameter(distribute_tensor(x.float(), mesh, [Shard(0) if x.dim() else Replicate()])) for x in self.start
        ]
        live = self._make(params)
        for gradients in self.gradients:
            pairs = [(g, p) for g, p in zip(gradients, params, strict=True) if g is not None]
            live.apply_gradients((distribute_tensor(g.float(), mesh, p.placements), p) for g, p in pairs)
        return [param.detach().full_tensor().double() for param in params]


def can_fork_ranks() -> bool:
    is_free = dist.is_available() and dist.is_gloo_available() and not dist.is_initialized()
    return is_free and sys.platform == "linux" and not multiprocessing.current_process().daemon


def _through_a_file(optimizer: Optimizer) -> dict[str, Any]:
    file = io.BytesIO()
    try:
        torch.save(optimizer.state_dict(), file)
        saved: dict[str, Any] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        plain = (int, float, str, tuple, list, dict, Tensor, torch.dtype, type(None))
        odd = [key for key, value in optimizer.defaults.items() if not (isinstance(value, plain) or callable(value))]
        raise AssertionError(
            f"{type(optimizer).__name__} has a checkpoint that torch.load refuses: make the option "
            f"{' and '.join(odd) or 'that is an object'} a number, a string or a tuple of those"
        ) from error
    return saved
