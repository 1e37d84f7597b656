"""Counts what a piece of code asks of the device."""

import contextlib
from dataclasses import dataclass

from simulator import library


@dataclass
class Counts:
    """README.md says what each field counts. They are filled in when the `with` block ends."""

    launches: int = 0
    operations: int = 0
    uploads: int = 0
    downloads: int = 0
    replays: int = 0
    collectives: int = 0
    waits: int = 0
    event_waits: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    pins: int = 0
    allocated_bytes: int = 0
    peak_bytes: int = 0
    pinned_bytes: int = 0
    peak_pinned_bytes: int = 0


def finish():
    """Runs all queued work and raises the first fault in it. The program sees no wait, and none is counted."""
    library.native().sim_finish_everything()


def _totals():
    counters = library.counters()
    return {name: getattr(counters, name) for name, _ in counters._fields_}


@contextlib.contextmanager
def count():
    """Yields the `Counts` of the block. All queued work runs before and after it, since bytes count as they move."""
    finish()
    before = _totals()
    places = [library.HOST, *range(library.settings().devices)]
    usages = [library.usage(place) for place in places]
    starts = [(usage.allocated, usage.peak) for usage in usages]
    for usage in usages:
        usage.peak = usage.allocated

    counts = Counts()
    yield counts

    finish()
    for name, total in _totals().items():
        setattr(counts, name, total - before[name])
    for place, usage, (allocated, peak) in zip(places, usages, starts, strict=True):
        if place == library.HOST:
            counts.pinned_bytes = usage.allocated - allocated
            counts.peak_pinned_bytes = usage.peak - allocated
        else:
            counts.allocated_bytes += usage.allocated - allocated
            counts.peak_bytes += usage.peak - allocated
        # `max_memory_allocated` and an enclosing `count` must still see the earlier peak.
        usage.peak = max(usage.peak, peak)


@contextlib.contextmanager
def uncounted():
    """Hides the copies and waits with which the simulator itself stands in for a kernel."""
    before, settings = _totals(), library.settings()
    mode, settings.sync_debug_mode = settings.sync_debug_mode, 0
    try:
        yield
    finally:
        settings.sync_debug_mode = mode
        for name, total in before.items():
            setattr(library.counters(), name, total)
