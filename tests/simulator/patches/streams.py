"""`torch.cuda.Stream` and `Event`, on top of torch's classes for any kind of device."""

import torch

_CUDA = int(torch._C._autograd.DeviceType.CUDA)


def current(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def default(index):
    return 0, index, _CUDA


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = Event() if event is None else event
        event.record(self)
        return event


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        if interprocess or external:
            raise NotImplementedError("the simulator has no interprocess or external events")
        event = super().__new__(cls, "cuda", enable_timing=enable_timing, blocking=blocking)
        # Torch's `elapsed_time` refuses subclasses, so a plain event is recorded alongside.
        event.timer = torch.Event("cuda", enable_timing=enable_timing)
        return event

    def record(self, stream=None):
        stream = torch.cuda.current_stream() if stream is None else stream
        super().record(stream)
        self.timer.record(stream)

    def elapsed_time(self, end_event):
        return self.timer.elapsed_time(end_event.timer)

    def wait(self, stream=None):
        super().wait(torch.cuda.current_stream() if stream is None else stream)
