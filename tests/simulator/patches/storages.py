"""Making and resizing cuda storages, which a CPU build of torch refuses outright. Saving and copying need both."""

import torch

from simulator.library import native

_base = torch._C.StorageBase


def _new(cls, *arguments, **options):
    device = options.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _base.__new__(cls, *arguments, **options)
    content = arguments[0] if arguments else 0
    make = torch.empty if isinstance(content, int) else torch.tensor
    # The caller has asked for no tensor, so its modes must not see one.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return make(content, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage, size):
    if storage.device.type != "cuda":
        return _base.resize_(storage, size)
    native().sim_resize_storage(storage._cdata, size)
    return storage


def install():
    torch.UntypedStorage.__new__ = staticmethod(_new)
    torch.UntypedStorage.resize_ = _resize
