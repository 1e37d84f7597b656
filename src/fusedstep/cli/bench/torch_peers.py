"""The same step in plain torch, in each of the ways that a careful user might write it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any, Protocol

import torch

from fusedstep.cli.bench import text, timing
from fusedstep.cli.bench.batched_muon import BatchedMuon
from fusedstep.cli.bench.timing import Contender
from fusedstep.cli.bench.workload import LIMIT, Workload

Norm = Callable[[Sequence[torch.Tensor]], torch.Tensor]


def _foreach_norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(gradients))))
    return norm


def _dot_norm(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([torch.dot(flat := gradient.view(-1), flat) for gradient in gradients]).sum().sqrt()


NORMS: tuple[Norm, ...] = (_foreach_norm, _dot_norm)


class Steps(Protocol):
    def step(self) -> object: ...


def clip_and_step(params: Sequence[torch.Tensor], *optimizers: Steps) -> None:
    torch.nn.utils.clip_grad_norm_(params, LIMIT)
    for optimizer in optimizers:
        optimizer.step()


def plain(name: str, load: Workload, make: Callable[[list[torch.Tensor]], Steps]) -> Contender:
    """`clip_grad_norm_`, then any optimizer."""
    params = load.weights()
    return Contender(name, lambda: load.feed(params), functools.partial(clip_and_step, params, make(params)))


def compiled(load: Workload) -> Contender:
    """Clipping and AdamW under `torch.compile`. It needs a C++ compiler, and minutes for the first step."""
    params = load.weights()
    optimizer = torch.optim.AdamW(params, foreach=True)

    @torch.compile
    def step(gradients: list[torch.Tensor]) -> None:
        factor = (LIMIT / (_foreach_norm(gradients) + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, factor)
        optimizer.step()

    def prepare() -> None:
        # The compiler would take views of one buffer for aliases, so these gradients are tensors of their own.
        for param, gradient in zip(params, load.gradients(), strict=True):
            param.grad = gradient.clone() if param.grad is None else param.grad.copy_(gradient)

    return Contender("torch.compile of clipping + AdamW", prepare, lambda: step(_gradients(params)))


def compiled_if_possible(load: Workload) -> Generator[str, None, list[Contender]]:
    """It compiles that peer now, or yields a note on why it cannot. A quick run leaves it out."""
    if load.setup.quick:
        return []
    try:
        timing.race([contender := compiled(load)], 1, load.setup.clock)
    except Exception as error:  # whatever a missing compiler raises there
        yield f"torch.compile did not run: {text.one_line(error)}"
        return []
    return [contender]


def without_masters(load: Workload) -> Contender:
    """Weights and moments in 16 bits. It moves the fewest bytes, and loses every update below a weight's last bit."""
    return plain("torch, clip_grad_norm_ + fused, no masters", load, functools.partial(torch.optim.AdamW, fused=True))


class Torch:
    """One torch optimizer, which its contenders share. For 16-bit weights it updates fp32 master copies."""

    def __init__(self, load: Workload, make: type[torch.optim.Optimizer] = torch.optim.AdamW, **options: Any) -> None:
        self._load = load
        self.params = self.masters = load.weights()
        self._copies = load.dtype is not torch.float32
        if self._copies:
            self.masters = masters_of(self.params)
        self.has_fused = "fused" in inspect.signature(make).parameters
        if self.has_fused:
            options["fused"] = True
        self._optimizer = make(self.masters, **options)

    def clipped(self, form: str = "fused") -> Contender:
        """`clip_grad_norm_`, then the optimizer's "fused", "foreach" or "loop" form."""
        return self._contender(f"clip_grad_norm_ + {form}", form, lambda: clip_and_step(self.masters, self._optimizer))

    def unclipped(self) -> Contender:
        return self._contender("fused", "fused", self._optimizer.step)

    def fastest_form(self) -> Contender:
        forms = ["fused", "foreach", "loop"] if self.has_fused else ["foreach", "loop"]
        best = timing.fastest([self.clipped(form) for form in forms], self._load.setup.clock)
        return dataclasses.replace(best, name="torch, clip_grad_norm_ + its fastest form")

    def scaled(self, norm: Norm) -> Contender:
        """Saves a pass by handing the clip factor to the fused kernel, the way GradScaler hands over the loss scale."""

        def step() -> None:
            total = norm(_gradients(self.masters))
            vars(self._optimizer)["grad_scale"] = ((total + 1e-6) / LIMIT).clamp(min=1)
            self._optimizer.step()
            del vars(self._optimizer)["grad_scale"]

        return self._contender("fused with grad_scale", "fused", step)

    def fastest_scaled(self) -> Contender:
        return timing.fastest([self.scaled(norm) for norm in NORMS], self._load.setup.clock)

    def _contender(self, name: str, form: str, update: Callable[[], object]) -> Contender:
        def prepare() -> None:
            self._optimizer.param_groups[0].update(fused=form == "fused", foreach=form == "foreach")
            self._load.feed(self.params)

        if not self._copies:
            return Contender(f"torch, {name}", prepare, update)
        return Contender(f"torch masters, {name}", prepare, lambda: through_masters(self.params, self.masters, update))


def masters_of(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """fp32 copies, with room for their gradients made once."""
    masters = [param.detach().float() for param in params]
    for master in masters:
        master.grad = torch.empty_like(master)
    return masters


def through_masters(params: list[torch.Tensor], masters: list[torch.Tensor], update: Callable[[], object]) -> None:
    with torch.no_grad():
        torch._foreach_copy_(_gradients(masters), _gradients(params))
        update()
        torch._foreach_copy_(params, masters)


def fused_step(params: list[torch.Tensor], for_muon: Collection[int] = (), **options: Any) -> Callable[[], None]:
    """Clipping and fused AdamW, on fp32 masters if the weights are narrower. Some places may be `for_muon` instead."""
    masters = params if params[0].dtype is torch.float32 else masters_of(params)
    adamw = torch.optim.AdamW([x for k, x in enumerate(masters) if k not in for_muon], fused=True, **options)
    muon = [BatchedMuon([masters[k] for k in for_muon], **options)] if for_muon else []
    update = functools.partial(clip_and_step, masters, adamw, *muon)
    return update if masters is params else functools.partial(through_masters, params, masters, update)


def _gradients(params: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [gradient for param in params if (gradient := param.grad) is not None]


def bert_adam(load: Workload, lr: float) -> Contender:
    """BertAdam's formulas with its defaults, a tensor at a time, in place wherever they allow."""
    params = load.weights()
    moments = [(torch.zeros_like(param), torch.zeros_like(param)) for param in params]

    @torch.no_grad()
    def step() -> None:
        for w, g, (m, v) in zip(params, _gradients(params), moments, strict=True):
            g.mul_((LIMIT / (torch.linalg.vector_norm(g) + 1e-6)).clamp(max=1))
            m.lerp_(g, 1 - 0.9)
            v.mul_(0.999).addcmul_(g, g, value=1 - 0.999)
            w.mul_(1 - lr * 0.01).addcdiv_(m, v.sqrt().add_(1e-6), value=-lr)

    return Contender("a loop of torch operations", lambda: load.feed(params), step)
