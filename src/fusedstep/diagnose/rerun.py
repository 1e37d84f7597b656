"""Reruns a batch under hooks, to find where a NaN or an infinity is born."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from fusedstep.parallel import shards
from fusedstep.util import text


@dataclasses.dataclass(frozen=True)
class Culprit:
    """Where a batch went bad. Printed, it is a sentence."""

    module: str | None  # its name in `named_modules()`; None if it happened outside the model
    stage: Literal["input", "forward", "backward"]
    description: str

    def __str__(self) -> str:
        return self.description


def find_nonfinite(model: nn.Module, compute_loss: Callable[[], torch.Tensor]) -> Culprit | None:
    """Names the first module whose output or gradient is not finite. None if the loss and all gradients are.

    `compute_loss` runs the batch through `model`. Gradients, buffers and random generators are left as they were.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Threshold(9, float("nan")), torch.nn.Linear(2, 1))
    >>> print(fs.find_nonfinite(model, lambda: model(torch.ones(2)).sum()))
    the output of 1 (Threshold) is the first that is not finite
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if not callable(compute_loss):
        raise TypeError("compute_loss must be a function, such as lambda: loss_fn(model(x), y)")
    with _leaving_no_trace(model), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
        watch = _Watch(model)
        with watch.hooks():
            loss = compute_loss()
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise TypeError("compute_loss must return the loss, as a tensor of one number")
        # A finite loss shows that whatever was not finite on the way, such as a mask, was meant.
        return watch.in_backward(loss) if _kind(loss) == "finite" else watch.in_forward()


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    buffers = [
        (module, name, buffer, buffer.detach().clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    gpus = {param.device.index for param in model.parameters() if param.device.type == "cuda"}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for module, name, buffer, saved in buffers:
            if not buffer.is_inference() and (buffer.is_sparse or not buffer.equal(saved)):
                buffer.data.copy_(saved)
            setattr(module, name, buffer)


def _kind(tensor: torch.Tensor) -> Literal["finite", "masked", "bad"]:
    """Minus infinity alone is how masks look, so it is blamed only for what follows from it."""
    values = shards.local(tensor.detach())
    values = values.coalesce().values() if values.is_sparse else values.values() if values.is_nested else values
    if not (values.is_floating_point() or values.is_complex()) or values.is_meta:
        return "finite"
    values = values.float() if values.element_size() == 1 else values
    if (finite := values.isfinite()).all():
        return "finite"
    return "masked" if (finite | (values == -math.inf)).all() else "bad"


def _tensors(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        yield from chain.from_iterable(map(_tensors, value.values() if isinstance(value, Mapping) else value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _tensors([getattr(value, field.name, None) for field in dataclasses.fields(value)])


class _Call(NamedTuple):
    module: str
    inherited: Culprit | None  # what made an input of it infinite


class _Watch:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self._calls: list[_Call] = []
        self._first: Culprit | None = None
        self._masked: list[tuple[weakref.ref[torch.Tensor], Culprit]] = []
        self._owners: dict[Any, str | None] = {}  # the module in whose own code each node of the graph was made

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in self._modules.items():
                if not isinstance(module, torch.jit.ScriptModule):
                    stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    stack.enter_context(module.register_forward_hook(partial(self._leave, name), always_call=True))
            yield

    def _enter(self, name: str, module: nn.Module, *arguments: object) -> None:
        inputs, caller = list(_tensors(arguments)), self._calls[-1] if self._calls else None
        self._claim(inputs, None if caller is None else caller.module)
        if self._first is None and "bad" in map(_kind, inputs):
            if caller is not None:
                where = f"{self._shown(caller.module)} passes {self._shown(name)} an input that is not finite"
                self._first = caller.inherited or Culprit(caller.module, "forward", where + self._state(caller.module))
            else:
                self._first = Culprit(None, "input", f"the input of {self._shown(name)} is not finite to begin with")
        sources = (culprit for made, culprit in self._masked if any(made() is tensor for tensor in inputs))
        self._calls.append(_Call(name, next(sources, None)))

    def _leave(self, name: str, module: nn.Module, arguments: object, output: object) -> None:
        outputs, inherited = list(_tensors(output)), self._calls.pop().inherited if self._calls else None
        self._claim(outputs, name)
        for tensor in outputs:
            if self._first is None and (kind := _kind(tensor)) != "finite":
                earlier = next((culprit for made, culprit in self._masked if made() is tensor), inherited)
                words = f"the output of {self._shown(name)} is the first that is not finite{self._state(name)}"
                culprit = earlier or Culprit(name, "forward", words)
                if kind == "bad":
                    self._first = culprit
                else:
                    self._masked.append((weakref.ref(tensor), culprit))

    def _claim(self, tensors: Iterable[torch.Tensor], owner: str | None) -> None:
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._owners:
                self._owners[node] = owner
                nodes += [following for following, _ in node.next_functions]

    def in_forward(self) -> Culprit:
        words = "the loss is not finite, though no module's output is to blame: look at the targets and the loss itself"
        return self._first or (self._masked[-1][1] if self._masked else Culprit(None, "forward", words))

    def in_backward(self, loss: torch.Tensor) -> Culprit | None:
        params = {name: param for name, param in self._model.named_parameters() if param.requires_grad}
        if not params or not loss.requires_grad:
            return None
        found: list[Culprit] = []

        def check(operation: str, owner: str | None, made: object, received: object) -> None:
            if not found and any(_kind(gradient) != "finite" for gradient in _tensors(made)):
                where = "the loss" if owner is None else self._shown(owner)
                words = f"the first gradient that is not finite comes from {operation} in {where}"
                found.append(Culprit(owner, "backward", words))

        self._claim([loss], None)
        with contextlib.ExitStack() as stack:
            for node, owner in self._owners.items():
                stack.enter_context(node.register_hook(partial(check, node.name(), owner)))
            gradients = torch.autograd.grad(loss, list(params.values()), allow_unused=True)
        for name, gradient in zip(params, gradients, strict=True):
            if gradient is not None and _kind(gradient) != "finite":  # a sum of finite parts, or a hook's work
                words = f"the gradient of {text.one_line(name)} is not finite"
                found.append(Culprit(name.rpartition(".")[0], "backward", words))
        return found[0] if found else None

    def _shown(self, name: str) -> str:
        return f"{text.one_line(name) or 'the model'} ({type(self._modules[name]).__name__})"

    def _state(self, name: str) -> str:
        """What is wrong with the module's own tensors, as the end of a sentence."""
        module = self._modules[name]
        own = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        bad = [key for key, tensor in own if _kind(tensor) != "finite"]
        return f", and neither is its {text.listed(bad)}" if bad else ""
