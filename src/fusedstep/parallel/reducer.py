"""Drives the reducer of one DistributedDataParallel, which torch drives only from the wrapper's forward.

A reducer sends in a backward for which it was armed, and ends its work once each parameter's hook has fired.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fusedstep.compat import internals
from fusedstep.parallel.replicas import as_gradient_of
from fusedstep.util import autograd_graph, devices

_claims: weakref.WeakKeyDictionary[nn.Module, list[str]] = weakref.WeakKeyDictionary()
"""What Steppers send in place of a wrapper's forward: its "buffers", or also its "gradients". Each has its entries."""

_sorted_before: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""Once these have sorted their buckets again, torch lists each bucket's earlier parameters, until the next reset."""

WRAPPER_NAMES = (
    "_delay_all_reduce_all_params",
    "_delay_all_reduce_params",
    "_forward_pre_hooks",
    "_get_ddp_logging_data",
    "_has_rebuilt_buckets",
    "_join_config",
    "_module_parameters",
    "_sync_buffers",
    "_use_python_reducer",
    "bucket_bytes_cap",
    "bucket_bytes_cap_default",
    "reducer",
    "require_backward_grad_sync",
    "require_forward_param_sync",
    "will_sync_module_buffers",
)
STATIC_GRAPH_NAMES = ("_static_graph_delay_allreduce_enqueued",)
REDUCER_NAMES = (
    "_check_reducer_finalized",
    "_delay_all_reduce",
    "_get_local_used_map",
    "_get_zeros_like_grad_buckets",
    "_push_all_rebuilt_params",
    "_rebuild_buckets",
    "_remove_autograd_hooks",
    "_reset_state",
    "_run_comm_hook",
    "prepare_for_backward",
    "prepare_for_forward",
)


def check_wrapper(ddp: Any) -> None:
    """Raises unless a `Reducer` can drive this wrapper. It changes nothing."""
    purpose = "a Stepper on DDP"
    if getattr(ddp, "_delay_all_reduce_all_params", False):
        raise ValueError("DDP's delay_all_reduce_named_params is not supported for all of the parameters")
    internals.require(ddp, WRAPPER_NAMES, purpose)
    internals.require(ddp.reducer, REDUCER_NAMES, purpose)
    if ddp.static_graph:
        internals.require(ddp, STATIC_GRAPH_NAMES, purpose)
    internals.require_groups(purpose)


def hook_once(ddp: Any, before_forward: Callable[..., None]) -> None:
    if before_forward not in ddp._forward_pre_hooks.values():
        ddp.register_forward_pre_hook(before_forward)


def is_driven(ddp: Any) -> bool:
    """Whether a Stepper sends its gradients."""
    return bool(_claims.get(ddp))


def may_join(ddp: Any) -> bool:
    """Whether it is inside `join()`, where a rank that has run out of data stops stepping."""
    return bool(ddp._join_config.enable)


def _before_forward(ddp: Any, *_: object) -> None:
    """Whatever the user has done to the flags. A copy of a wrapper has this hook too, but no claims."""
    claims = _claims.get(ddp, [])
    ddp.require_forward_param_sync = not claims
    if not claims or "gradients" in claims:
        ddp.require_backward_grad_sync = not claims


def _release(wrapper: weakref.ref[Any], claim: str) -> None:
    if (ddp := wrapper()) is not None:
        _claims[ddp].remove(claim)
        if claim == "gradients":
            ddp.require_backward_grad_sync = True
        _before_forward(ddp)
        if not _claims[ddp]:
            for key in [key for key, hook in ddp._forward_pre_hooks.items() if hook is _before_forward]:
                del ddp._forward_pre_hooks[key]


class Reducer:
    def __init__(self, ddp: Any) -> None:
        self._ddp, self._native = ddp, ddp.reducer
        tables = [module for module in ddp.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        self._sparse = {id(table.weight) for table in tables if table.sparse}
        self.finds_unused: bool = ddp.find_unused_parameters and not ddp.static_graph
        self._before: dict[int, object] = {}  # the marks of the gradients when it was armed
        self._was_learning = self._was_syncing = False
        self._claim("buffers")

    def _claim(self, claim: str) -> None:
        ddp = self._ddp
        hook_once(ddp, _before_forward)
        _claims.setdefault(ddp, []).append(claim)
        weakref.finalize(self, _release, weakref.ref(ddp), claim)
        _before_forward(ddp)

    @property
    def is_held(self) -> bool:
        return "gradients" in _claims[self._ddp]

    @property
    def _is_learning_graph(self) -> bool:
        """With `static_graph`, the first backward only counts how often each hook fires, armed or not."""
        return bool(self._ddp.static_graph and not self._ddp._static_graph_delay_allreduce_enqueued)

    def trained(self) -> list[torch.Tensor]:
        return [param for param in self._ddp._module_parameters if param.requires_grad]

    def may_lack_gradient(self, param: torch.Tensor) -> bool:
        return self.finds_unused and id(param) not in self._sparse

    # Between backwards

    def hold(self) -> None:
        """Keeps every backward local for as long as this object lives."""
        ddp = self._ddp
        if ddp._delay_all_reduce_params:
            raise ValueError("DDP's delay_all_reduce_named_params does not work with accumulate > 1")
        if not self.is_held:
            self.reset()  # a forward may have armed it
            if self._is_learning_graph:
                self._teach_graph()
        self._claim("gradients")

    def _teach_graph(self) -> None:
        """Has it count one gradient for each parameter, before it counts those of a whole window."""
        found = {param: param.grad for param in self.trained()}
        for param in found:
            param.grad = None
        self._touch(list(found), fills=True).backward()
        self._ddp._static_graph_delay_allreduce_enqueued = True
        if self._ddp.find_unused_parameters:  # a reset would also wipe its record of the used parameters
            self._native.prepare_for_backward([])
            self._native._delay_all_reduce()
        else:
            self.reset()
            self._native._get_local_used_map().fill_(1)
        for param, gradient in found.items():
            param.grad = gradient

    def reset(self) -> None:
        """Disarms it. It will also sort its buckets anew, which all ranks must do together."""
        if self._ddp._has_rebuilt_buckets:
            _sorted_before.add(self._ddp)
        self._native._reset_state()
        self._ddp._has_rebuilt_buckets = False

    def _reset_alone(self) -> None:
        """The other ranks must be told."""
        was_sorted = self._ddp._has_rebuilt_buckets
        self.reset()
        if not was_sorted:
            self._native._push_all_rebuilt_params()  # they are about to sort theirs

    def sort_buckets(self) -> None:
        """Once, after the first gradients were sent."""
        self._ddp._has_rebuilt_buckets |= self._native._rebuild_buckets()

    def prepare_forward(self) -> None:
        """Sends now, while all ranks are here, what the next forward would. A rank may then run it alone, or not."""
        ddp = self._ddp
        if self.is_held:
            self.reset()  # their order matters only to a backward that sends
        self.sort_buckets()
        ddp.require_forward_param_sync = True
        if ddp.will_sync_module_buffers():
            ddp._sync_buffers()
        ddp.require_forward_param_sync = False

    # Sending in a real backward

    def with_gradients_at_hand(self, loss: torch.Tensor) -> torch.Tensor:
        """A gradient that is there already must be sent even if `loss` does not use its parameter."""
        found = [param for param in self.trained() if param.grad is not None] if self.finds_unused else []
        return loss + devices.move(self._touch(found), loss.device) if found else loss

    def arm(self, loss: torch.Tensor) -> None:
        """The forward has done so too, unless it ran under `no_sync`, or a later one has named other parameters."""
        if self.finds_unused:
            self._native._reset_state()  # it remembers the parameters of backwards that were never sent
        self._native.prepare_for_backward([loss] if self.finds_unused else [])
        self._was_learning, self._was_syncing = self._is_learning_graph, self._ddp.require_backward_grad_sync
        self._ddp.require_backward_grad_sync = True  # the Python reducer's hooks read it
        self._before = {id(param): _mark(param) for param in self.trained() if param.grad is not None}

    def note_dropped(self, param: torch.Tensor) -> None:
        """Backward has reached the parameter, though it leaves no gradient."""
        self._before[id(param)] = "reached"

    def end(self) -> bool:
        """After an armed backward. False if it began to send, and did not finish."""
        self._ddp.require_backward_grad_sync = self._was_syncing
        if self._is_learning_graph and self._was_reached():  # the loss has bypassed the wrapper's forward
            self._send_first_iteration()
        try:
            self._native._check_reducer_finalized()
        except RuntimeError:
            return False
        return True

    def finish(self, loss: torch.Tensor) -> bool:
        """Sends what other ranks wait for, after an armed backward that raised. False if it had to be reset."""
        leaves = {*map(id, autograd_graph.leaves(loss))}
        missing = [param for param in self.trained() if _mark(param) == self._before.get(id(param))]
        expected = [param for param in missing if id(param) in leaves]
        if expected or self._was_reached():
            missing = expected if self.finds_unused or self._ddp.static_graph else missing
            if missing:
                self._touch(missing, fills=True).backward()
            if self._was_learning:
                self._send_first_iteration()
        if self.end():
            return True
        self._reset_alone()  # all was sent, but torch drops the callback that ends the work
        return False

    def _was_reached(self) -> bool:
        return any(_mark(param) != self._before.get(id(param)) for param in self.trained())

    def _send_first_iteration(self) -> None:
        self._ddp._static_graph_delay_allreduce_enqueued = True
        self._native._delay_all_reduce()

    # Sending buckets of our own

    def can_make_buckets(self) -> bool:
        """Its gradients must be ordinary ones. SyncBatchNorm's traffic could meet the buckets in another order."""
        if self._sparse or self._ddp._use_python_reducer:
            return False
        is_ordinary = all(
            type(p) is nn.Parameter and not p.is_complex() and getattr(p, "grad_dtype", p.dtype) is p.dtype
            for p in self.trained()
        )
        return is_ordinary and not any(isinstance(module, nn.SyncBatchNorm) for module in self._ddp.modules())

    def make_buckets(self, params: list[torch.Tensor]) -> list[Any]:
        """Buckets of the wrapper's size that have these parameters in this order, and no memory.

        Only a wrapper can make a bucket. This one's come in an order that depends on its past, so another is made.
        """
        ddp = self._ddp
        with devices.outside_autograd():
            maker: Any = nn.parallel.DistributedDataParallel(
                nn.ParameterList(reversed(params)),
                process_group=ddp.process_group,
                bucket_cap_mb=None if ddp.bucket_bytes_cap_default else ddp.bucket_bytes_cap / 2**20,
                find_unused_parameters=True,  # or it would begin with one bucket for all
                init_sync=False,
            )
            maker.reducer._remove_autograd_hooks()
            buckets: list[Any] = maker.reducer._get_zeros_like_grad_buckets()
        for bucket in buckets:
            bucket.set_buffer(bucket.buffer().new_empty(0))
        return buckets

    def divisor(self) -> int:
        """Of a bucket before it is sent. A communication hook divides by itself."""
        return 1 if self._ddp._get_ddp_logging_data().get("comm_hook") else int(self._ddp.process_group.size())

    def run_hook(self, bucket: Any) -> torch.futures.Future[Any]:
        future: torch.futures.Future[Any] = self._native._run_comm_hook(bucket)
        return future

    # Sending without a backward

    def send(self) -> bool:
        """Averages what is in `.grad`, through any communication hook. False if it had to be reset."""
        ddp, params = self._ddp, self.trained()
        if ddp.static_graph and not (self._is_learning_graph or self._sparse):
            is_settled = ddp._has_rebuilt_buckets and ddp not in _sorted_before
            if not is_settled:
                self._reset_alone()
            self._send_buckets()
            return bool(is_settled)
        nothing = self._touch(params, fills=True)
        self._native.prepare_for_forward()
        self.arm(nothing)
        try:
            if ddp._use_python_reducer:  # its hooks fire only for a real gradient
                torch.autograd.backward(params, list(map(self._zeros, params)))
            else:
                nothing.backward()
            if self._was_learning:
                self._send_first_iteration()
        finally:
            is_sent = self.end()
        if not is_sent:
            raise RuntimeError("DDP waits for more gradients: was a parameter frozen after the model was wrapped?")
        return True

    def _send_buckets(self) -> None:
        """A static graph expects each hook as often as in its first backward, so its hooks are passed by."""
        native, buckets = self._native, self._native._get_zeros_like_grad_buckets()
        divisor = self.divisor()
        sent = []
        for bucket in buckets:
            for param, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if param.grad is not None:
                    view.copy_((torch.view_as_real(param.grad) if param.is_complex() else param.grad) / divisor)
            sent.append(self.run_hook(bucket))
        uses = [] if self.is_held else native._get_local_used_map().tolist()  # summed over ranks
        unused = {id(param) for param, count in zip(self.trained(), uses, strict=False) if not count}
        for bucket, future in zip(buckets, sent, strict=True):
            result = future.wait()
            bucket.buffer().copy_(result[0] if isinstance(result, list) else result)
            for param, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if id(param) not in unused:
                    gradient = torch.view_as_complex(view.clone()) if param.is_complex() else view
                    param.grad = as_gradient_of(param, gradient)

    def _touch(self, params: list[torch.Tensor], fills: bool = False) -> torch.Tensor:
        """A zero whose backward adds nothing, but fires these parameters' hooks."""
        for param in params if fills else ():
            if param.grad is None and not self.may_lack_gradient(param):
                param.grad = as_gradient_of(param, self._zeros(param))
        with devices.outside_autograd(), torch.enable_grad():
            nothing: torch.Tensor = _Nothing.apply(*params)
        return nothing

    def _zeros(self, param: torch.Tensor) -> torch.Tensor:
        if id(param) not in self._sparse:
            return torch.zeros_like(param)
        # In torch 2.11 `sparse_coo_tensor` warns about its checks, even when it is told whether to make them.
        empty = torch.empty(param.shape, dtype=param.dtype, device=param.device, layout=torch.sparse_coo)
        return empty.sparse_resize_and_clear_(param.shape, 1, param.dim() - 1)


def _mark(param: torch.Tensor) -> object:
    """It changes when backward reaches the parameter."""
    return None if param.grad is None else (id(param.grad), internals.version(param.grad))


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.count = len(params)
        return torch.zeros((), device=params[0].device)

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * int(ctx.count)
