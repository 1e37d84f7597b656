"""The private names of torch that fusedstep uses, but for those of DDP and FSDP2, which `parallel/` has a file for.

tests/test_internals.py fails when torch changes one, or when another module uses one.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import _compile

_P = ParamSpec("_P")
_R = TypeVar("_R")

_optimizers = importlib.import_module("torch.optim.optimizer")

_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback
is_zero_tensor = torch.Tensor._is_zerotensor  # it has no memory: the gradient of `sgn` is one
copy_all: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def for_each(name: str) -> Callable[..., Any]:
    """The operation of this name on lists of tensors."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without its seconds of import, or its microseconds where nothing is being compiled."""
    disabled = _compile._disable_dynamo(function)

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if torch.compiler.is_dynamo_compiling() or _frame_compiler():
            return disabled(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


def library() -> ctypes.CDLL:
    """A look-up in it also searches the libraries that torch links to."""
    return ctypes.CDLL(torch._C.__file__)


def c_functions() -> dict[str, int] | None:
    """The addresses of functions that take a tensor's handle. None unless all are there, and handles are where we look.

    Those of AOTInductor's shim are a stable C interface. The others are C++, by their names in the Itanium ABI.
    """
    queries = ("layout", "dtype", "device_type", "device_index", "dim", "sizes", "strides", "data_ptr")
    shim = [f"get_{name}" for name in (*queries, "storage_offset", "storage_size")]
    symbols = {name: f"aoti_torch_{name}" for name in (*shim, "layout_strided", "dtype_element_size")}
    symbols |= {name: f"_ZN2at6native{len(name)}{name}ERKNS_6TensorE" for name in ("is_neg", "is_conj", "is_inference")}
    symbols["bump_version"] = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"
    sample = torch.nn.Parameter(torch.empty(1, device="cpu"))
    if list((ctypes.c_uint64 * 2).from_address(id(sample) + 8)) != [id(torch.nn.Parameter), sample._cdata]:
        return None
    try:
        found = library()
        return {name: ctypes.cast(found[symbol], ctypes.c_void_p).value or 0 for name, symbol in symbols.items()}
    except (OSError, AttributeError):
        return None


def version(tensor: torch.Tensor) -> int:
    """It rises with every write in place."""
    return 0 if tensor.is_inference() else tensor._version


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices and values of a COO tensor, coalesced or not."""
    return tensor._indices(), tensor._values()


def is_recomputing() -> bool:
    """Whether non-reentrant activation checkpointing is running a forward again."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


# Optimizers


def is_watched(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step has hooks to fire, or a profiler to tell."""
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _optimizers._global_optimizer_pre_hooks
        or _optimizers._global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
    )


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., object]], list[Callable[..., object]]]:
    """Those before a step and those after it, each in torch's order."""
    before = chain(_optimizers._global_optimizer_pre_hooks.values(), optimizer._optimizer_step_pre_hooks.values())
    after = chain(optimizer._optimizer_step_post_hooks.values(), _optimizers._global_optimizer_post_hooks.values())
    return list(before), list(after)


def save_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def tell_schedulers(optimizer: Any) -> None:
    """That the optimizer has stepped, though its `step` was not called."""
    optimizer._opt_called = True


# Several processes


def local_tensor(distributed: Any) -> torch.Tensor:
    """A DTensor's own shard; `to_local` would wrap it for autograd."""
    shard: torch.Tensor = distributed._local_tensor
    return shard


def with_shard(distributed: Any, shard: torch.Tensor) -> torch.Tensor:
    """A DTensor like `distributed` around another shard, which may be on any device."""
    wrapped: torch.Tensor = type(distributed)(shard, distributed._spec, requires_grad=False)
    return wrapped


def shard_offsets(distributed: Any) -> Sequence[int]:
    """Where this rank's shard begins, along each dimension."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    return compute_local_shape_and_global_offset(distributed.shape, distributed.device_mesh, distributed.placements)[1]


def device_types(group: dist.ProcessGroup) -> list[str]:
    return [device.type for device in group._device_types]


def is_of_fsdp1(param: torch.Tensor) -> bool:
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))
