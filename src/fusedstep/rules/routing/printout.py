"""What `Muon.routing` returns."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from fusedstep.util import text


class Row(NamedTuple):
    tensor: str
    shape: str
    rule: str
    split: str
    decay: str
    reason: str

    @classmethod
    def of(cls, name: str, shape: Iterable[int], group: Mapping[str, Any], own: str, reason: str) -> Row:
        rule = own if group.get(f"use_{own}", True) else "adamw"
        decay = f"{float(group['weight_decay']):g}"
        return cls(name, " x ".join(map(str, shape)) or "scalar", rule, split_of(group, own) or "-", decay, reason)


def split_of(group: Mapping[str, Any], rule: str) -> str:
    """In words; empty if each tensor is one matrix."""
    if not group.get(f"use_{rule}", True):
        return ""
    words = ["batch"] if group.get("batched") else []
    if (split := group.get("split")) is not None:
        parts = ":".join(map(str, split)) if isinstance(split, Iterable) else str(split)
        words.append(f"{parts} by {'columns' if group.get('split_dim') else 'rows'}")
        if (repeats := group.get("split_repeats", 1)) > 1:
            words.append(f"interleaved {repeats} times")
    return ", ".join(words)


class Routing(dict[str, str]):
    """Each parameter's name, with its rule's. Printed, it is a table that also says how and why."""

    def __init__(self, rows: list[Row]) -> None:
        super().__init__((row.tensor, row.rule) for row in rows)
        self._rows = rows

    def __str__(self) -> str:
        lines = [Row._fields, *(tuple(map(text.one_line, row)) for row in self._rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is saved as a mapping that `torch.load` opens with `weights_only=True`."""
        return OrderedDict, (), None, None, iter(self.items())
