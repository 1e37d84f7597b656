"""torch's modes, which change what any operation does for as long as they are on.

An optimizer's state outlives them, and its kernels work on real memory behind torch's back. So a public method sets
the caller's modes aside while it works, and one that would write under `FakeTensorMode` is refused. For
`torch.compile`, see `internals.uncompiled`.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusedstep.compat import internals
from fusedstep.util import devices

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_dispatch_mode = torch._C._get_dispatch_mode
_count_dispatch_modes = torch._C._len_torch_dispatch_stack  # quicker to ask


def refuse_fake(what: str) -> None:
    """Call it before anything is written. `what` names the caller, as "step()"."""
    if _count_dispatch_modes() and _dispatch_mode(_FAKE) is not None:
        raise RuntimeError(
            f"{what} cannot run under FakeTensorMode, as it would change real weights or optimizer state: "
            "call it outside that mode"
        )


def refuse_stand_in(what: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor that stands for values which it does not hold. `what` names the tensor."""
    fakes = sys.modules.get("torch._subclasses.fake_tensor")
    if fakes is not None and fakes.is_fake(tensor):
        raise ValueError(f"{what} is a fake tensor of FakeTensorMode, which has no values")
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise ValueError(f"{what} belongs to a torch.func transform, such as vmap or grad, and cannot leave it")


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Inside, operations make ordinary tensors, whatever the caller has turned on.

    That covers autograd, inference mode, autocast, `FakeTensorMode`, the transforms of `torch.func`, and function
    modes, of which a default device is one. Dispatch modes that only watch, such as a counter of FLOPs, stay on.
    """
    with contextlib.ExitStack() as restore:
        while torch._C._len_torch_function_stack():
            restore.callback(torch._C._push_on_torch_function_stack, torch._C._pop_torch_function_stack())
        if (fake_mode := torch._C._unset_dispatch_mode(_FAKE)) is not None:
            restore.callback(torch._C._set_dispatch_mode, fake_mode)
        if torch._C._are_functorch_transforms_active():
            from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

            restore.enter_context(temporarily_clear_interpreter_stack())
        with devices.outside_autograd(), torch._C._DisableAutocast():
            yield


class UncompiledContext(contextlib.ContextDecorator):
    """The context that `make` returns, entered and left outside `torch.compile`. Its body may still be compiled."""

    def __init__(self, make: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._make = make
        self._entered: list[contextlib.AbstractContextManager[None]] = []

    @internals.uncompiled
    def __enter__(self) -> None:
        context = self._make()
        context.__enter__()
        self._entered.append(context)

    @internals.uncompiled
    def __exit__(self, *error: Any) -> bool | None:
        return self._entered.pop().__exit__(*error)
