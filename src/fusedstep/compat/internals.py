"""The private names of torch that fusedstep uses, but for those of DDP and FSDP2, which `parallel/` has a file for.

Each name is listed and looked up before its first use, so that a torch which lacks one gives one clear error.
tests/test_internals.py fails when torch changes one, when one is not listed, or when another module uses one.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import types
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

_P = ParamSpec("_P")
_R = TypeVar("_R")

KNOWN_VERSIONS = "2.11 to 2.16"

_FOR_EACH = ("abs", "add", "addcdiv", "addcmul", "div", "mul", "neg", "sqrt", "sub")
TORCH_NAMES = (
    "_C._autograd._profiler_enabled",
    "_C._autograd._top_saved_tensors_default_hooks",
    "_C._dynamo.eval_frame.get_eval_frame_callback",
    "_C._storage_Use_Count",
    "_compile._disable_dynamo",
    "_foreach_copy_",
    "_foreach_norm",
    *(f"_foreach_{name}{in_place}" for name in _FOR_EACH for in_place in ("", "_")),
    "Tensor._cdata",
    "Tensor._indices",
    "Tensor._is_zerotensor",
    "Tensor._values",
    "Tensor._version",
    "UntypedStorage._cdata",
)
MODE_NAMES = (  # modes.py uses these
    "_C._DisableAutocast",
    "_C._TorchDispatchModeKey.FAKE",
    "_C._are_functorch_transforms_active",
    "_C._functorch.is_functorch_wrapped_tensor",
    "_C._get_dispatch_mode",
    "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack",
    "_C._pop_torch_function_stack",
    "_C._push_on_torch_function_stack",
    "_C._set_dispatch_mode",
    "_C._unset_dispatch_mode",
    "_functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    "_subclasses.fake_tensor.is_fake",
)
OPTIMIZER_MODULE_NAMES = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
OPTIMIZER_NAMES = (
    "_optimizer_step_pre_hooks",
    "_optimizer_step_post_hooks",
    "_optimizer_state_dict_pre_hooks",
    "_optimizer_state_dict_post_hooks",
    "_optimizer_load_state_dict_pre_hooks",
    "_optimizer_load_state_dict_post_hooks",
)
DTENSOR_NAMES = ("_local_tensor", "_spec")
DTENSOR_MODULE_NAMES = ("_utils.compute_local_shape_and_global_offset",)
GROUP_NAMES = ("_device_types",)


def require(owner: object, names: Iterable[str], purpose: str, error: type[Exception] = RuntimeError) -> None:
    """Raises unless `owner`, a module, class or object of torch, has each of these names, which may have dots."""
    missing = [name for name in names if not _has(owner, name)]
    if not missing:
        return
    title = _title(owner)
    raise error(
        f"torch {torch.__version__} lacks {', '.join(f'{title}.{name}' for name in missing)}, "
        f"which {purpose} needs. This fusedstep knows the internals of torch {KNOWN_VERSIONS}: "
        "install one of those versions, or a newer fusedstep."
    )


def _title(owner: object) -> str:
    if isinstance(owner, type | types.ModuleType):
        return owner.__name__
    return next(kind.__name__ for kind in type(owner).__mro__ if not kind.__module__.startswith("fusedstep"))


def _has(owner: object, name: str) -> bool:
    try:
        attrgetter(name)(owner)
    except AttributeError:
        return False
    return True


class _SampleOptimizer(torch.optim.Optimizer):
    """A sample with the attributes that torch's constructor makes."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds nothing, because torch's method would import its compiler, which takes seconds."""


def require_basics() -> None:
    """Raises ImportError unless torch has the names that every optimizer needs."""
    require(torch, TORCH_NAMES + MODE_NAMES, "fusedstep", ImportError)
    require(_optimizers, OPTIMIZER_MODULE_NAMES, "fusedstep", ImportError)
    require(_SampleOptimizer([{}], {}), OPTIMIZER_NAMES, "fusedstep", ImportError)


_optimizers = importlib.import_module("torch.optim.optimizer")
require_basics()

_frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback
is_zero_tensor = torch.Tensor._is_zerotensor  # it has no memory: the gradient of `sgn` is one
copy_all: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], object] = torch._foreach_copy_  # type: ignore[assignment]


def for_each(name: str) -> Callable[..., Any]:
    """The operation of this name on lists of tensors."""
    function: Callable[..., Any] = getattr(torch, f"_foreach_{name}")
    return function


def uncompiled(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without its seconds of import, or its microseconds where nothing is being compiled."""
    disabled = torch._compile._disable_dynamo(function)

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


def cuda_getters() -> tuple[Callable[[], int], Callable[[int], int]]:
    """What give the current device's index, and a device's current stream as the driver's handle, with no Python."""
    core: Any = torch._C
    device = getattr(core, "_cuda_getDevice", torch.cuda.current_device)
    stream = getattr(core, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream)
    return device, stream


def users_of_memory(tensor: torch.Tensor) -> int:
    """A count that rises with each tensor that shares its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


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


def require_dtensor(distributed: Any) -> None:
    purpose = "an optimizer of DTensors"
    require(distributed, DTENSOR_NAMES, purpose)
    require(importlib.import_module("torch.distributed.tensor"), DTENSOR_MODULE_NAMES, purpose)
    require_groups(purpose)


def require_groups(purpose: str) -> None:
    require(dist.ProcessGroup, GROUP_NAMES, purpose)


def local_tensor(distributed: Any) -> torch.Tensor:
    """A DTensor's own shard; `to_local` would wrap it for autograd."""
    if not hasattr(distributed, "_local_tensor"):
        require_dtensor(distributed)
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
    require_groups("a step on several ranks")
    return [device.type for device in group._device_types]


def is_of_fsdp1(param: torch.Tensor) -> bool:
    return bool(getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False))


def is_exempt_from_decay(param: torch.Tensor) -> bool:
    """By the mark that Mamba's authors put on a parameter, and others after them."""
    return bool(getattr(param, "_no_weight_decay", False))
