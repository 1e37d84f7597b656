"""One parameter's state: checked, converted to the layout that it should have, and completed.

State reaches a kernel only through here, whether it comes from a checkpoint, from an edit or from the last step.
"""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch

from fusedstep.backends import base
from fusedstep.backends.base import Operand
from fusedstep.backends.torch.torch_backend import run_once
from fusedstep.compiler import passes
from fusedstep.compiler.formats import floats, weights
from fusedstep.compiler.formats.moments import Coded, Float, Int4, Int8, Kind, MomentFormat, SquaredInt8
from fusedstep.compiler.passes import AVERAGE, COUNT, ROW_COUNTS
from fusedstep.compiler.rule import Rule
from fusedstep.compiler.values import BLOCK
from fusedstep.parallel import owners, placement, shards
from fusedstep.state import origins, pages, pinned, progress
from fusedstep.state.layout import Layout, block_rows, channels_moved
from fusedstep.util import checks, devices, overlap, wrappers

Entry: TypeAlias = dict[str, Any]

CODES, SCALES = "_codes", "_scales"
_COUNT_DTYPES = (torch.int64, torch.int32, torch.float64, torch.float32)


def is_at_hand(param: torch.Tensor) -> bool:
    """False for a lazy parameter, or a frozen one that has been emptied or quantised. Its state is left as it is."""
    if torch.nn.parameter.is_lazy(param) or param.is_meta:
        return False
    return param.requires_grad or (param.numel() > 0 and param.dtype.to_real() in floats.DTYPES)


def has_memory(value: torch.Tensor) -> bool:
    """It has none while its storage is freed for offloading."""
    return (found := origins.memory(value)) is not None and (found.nbytes() > 0 or not shards.local(value).numel())


def copied(values: Mapping[Any, Any], device: torch.device | None = None) -> dict[Any, Any]:
    """A deep copy of what a checkpoint has besides fusedstep's own state. As in torch, tensors go to `device`."""
    result = {}
    for key, value in values.items():
        try:
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                value = value.detach()
            value = copy.deepcopy(value)
            result[key] = value.to(device) if device and isinstance(value, torch.Tensor) else value
        except (RuntimeError, TypeError) as error:  # too deep a nest is among the first
            raise ValueError(f"the checkpoint's {checks.shown(key)} cannot be copied: {error}") from error
    return result


def scales_follow_rows(param: torch.Tensor) -> bool:
    """Whether each shard's blocks are blocks of the whole tensor too. If not, each element saves its own scale."""
    return param.dim() > 1 and shards.keeps_rows_whole(param)


def scales_follow_columns(param: Any) -> bool:
    """Whether the tensor is cut along dimension 1, into equal shards that end where blocks of the whole tensor do."""
    if param.dim() < 2 or shards.keeps_rows_whole(param):
        return False
    cuts = {d: p for d, p in enumerate(param.placements) if not p.is_replicate() and p.dim != 0}
    if any(type(placement).__name__ != "Shard" or placement.dim != 1 for placement in cuts.values()):
        return False
    parts = math.prod(map(param.device_mesh.size, cuts))
    return parts == 1 or (param.shape[1] % parts == 0 and block_rows(param)[1] // parts % BLOCK == 0)


class StateBuilder:
    """Builds a new entry from `source`, which it leaves as it is. With `copies`, the two share no memory.

    Cells, such as the count, are put on `home`, where the step is decided. With `offloads`, the arrays of a GPU's
    weight are made in pinned host memory.
    """

    def __init__(
        self,
        name: str,
        param: torch.Tensor,
        source: Mapping[str, Any],
        home: torch.device = devices.CPU,
        copies: bool = False,
        offloads: bool = False,
    ) -> None:
        self._name = name
        self._param = param
        self._weight = wrappers.plain(shards.local(param))
        self._source = {key: value for key, value in source.items() if value is not None}
        self._given = set(map(origins.memory, self._source.values()))
        self._blanks = {key: None for key, value in source.items() if value is None}
        self._home, self._copies, self._offloads = home, copies, offloads and self._weight.is_cuda
        self._entry: Entry = {}
        self._channels_last = False

    def load(self, layout: Layout) -> Entry:
        """What the source holds, and no more. Masters keep their format, as the weights may not be loaded yet."""
        self._read(layout)
        origins.remember(self._param, self._entry)
        return self._entry | copied(self._rest(layout), self._weight.device)

    def _rest(self, layout: Layout) -> Entry:
        """The user's own keys."""
        ours = {*layout.keys, *(moment.key for moment in layout.moments)}
        return {key: None for key in self._blanks if key not in ours} | self._source

    def _read(self, layout: Layout) -> None:
        self._channels_last = layout.channels_last
        for moment in layout.moments:
            self._moment(moment)
        for key in layout.cells:
            if key in self._source:
                self._entry[key] = self._number(key, key in layout.signed_cells)
        for key, shape in layout.lines:
            if key in self._source:
                self._line(key, shape)
        for key, shape in layout.shaped:
            if key in self._source:
                self._shaped(key, shape, layout.view)
        self._master()
        if layout.averages and AVERAGE in self._source:
            self._keep(AVERAGE, self._take_float(AVERAGE), floats.arithmetic(self._param.dtype))
        if ROW_COUNTS in self._source:
            self._row_counts()

    def bind(self, rule: Rule, layout: Layout) -> Entry:
        """All that a step needs."""
        self._read(layout)
        entry = self._entry
        missing = [moment for moment in layout.moments if not moment.arrays().keys() <= entry.keys()]
        if COUNT not in entry and len(missing) < len(layout.moments):
            entry[COUNT] = self._cell(1, torch.int64)  # torch's SGD keeps no count
        elif COUNT not in entry or (missing and len(missing) == len(layout.moments)):
            entry[COUNT] = self._cell(0, torch.int64)  # a count is of the updates that the moments have seen
            entry.pop(ROW_COUNTS, None)
        initial = {moment.key: moment.fill for moment in rule.moments()}
        from_weight = {moment.key for moment in rule.moments() if moment.initial == "weight"}
        for moment in missing:
            if moment.key in from_weight:
                self._source[moment.key] = self._read_master()
                self._moment(moment)
            else:
                self._create(moment, initial[moment.key])
        for key, shape in layout.lines:
            if key not in entry:
                entry[key] = self._weight.new_full(shape, initial[key], dtype=floats.arithmetic(self._param.dtype))
        for key, shape in layout.shaped:
            if key not in entry:
                start = torch.full(
                    (), initial[key], dtype=floats.arithmetic(self._param.dtype), device=self._weight.device
                )
                self._source[key] = start.expand(shape)
                self._shaped(key, shape, layout.view)
        for key in passes.cell_keys(rule):
            if key not in entry:
                entry[key] = self._cell(initial[key], torch.float64)
        if layout.counts_rows and ROW_COUNTS not in entry:
            counts = entry[COUNT].long().to(self._weight.device).reshape(1).repeat(len(self._weight))
            entry[ROW_COUNTS] = shards.wrap(counts, self._param, self._param.shape[:1])
        self._convert_master(layout.weights)
        if layout.averages and AVERAGE not in entry:
            entry[AVERAGE] = self._read_master()
        return entry | self._rest(layout)

    def master(self) -> torch.Tensor:
        self._master()
        return self._read_master()

    def average(self) -> torch.Tensor:
        self._keep(AVERAGE, self._take_float(AVERAGE), floats.arithmetic(self._param.dtype))
        return cast(torch.Tensor, self._entry[AVERAGE])

    # Reading the source

    def _error(self, key: str, problem: object) -> ValueError:
        return ValueError(f"invalid state {key!r} of {self._name}: {problem}")

    def _take(self, key: str, *shapes: Sequence[int]) -> torch.Tensor:
        """This rank's part of an array that has one of `shapes`, or the parameter's."""
        value = self._source.pop(key, None)
        if not isinstance(value, torch.Tensor) or value.layout is not torch.strided or value.is_nested:
            raise self._error(key, "it is missing" if value is None else f"{type(value).__name__} is no dense tensor")
        shapes = shapes or (self._param.shape,)
        if all(tuple(value.shape) != tuple(shape) for shape in shapes):
            raise self._error(key, f"it has shape {list(value.shape)}, not {list(shapes[0])}")
        try:
            shard = shards.unwrap(value, self._param)
            if not wrappers.is_subclass(shard):
                overlap.check_storage("it", shard)
        except ValueError as error:
            raise self._error(key, error) from None
        return wrappers.plain(shard)

    def _take_float(self, key: str) -> torch.Tensor:
        value = self._take(key)
        if value.is_complex() != self._param.is_complex() or value.dtype.to_real() not in floats.DTYPES:
            raise self._error(key, f"it has dtype {value.dtype}, which does not suit a {self._param.dtype} parameter")
        return value

    def _expect(self, key: str, value: torch.Tensor, *dtypes: torch.dtype) -> torch.Tensor:
        if value.dtype not in dtypes:
            raise self._error(key, f"it has dtype {value.dtype}, not {dtypes[0]}")
        return value

    def _number(self, key: str, is_signed: bool) -> torch.Tensor:
        """A tensor that can serve as a cell stays the same one, as the user may hold it or share it."""
        value = self._source.pop(key)
        dtypes = _COUNT_DTYPES if key == COUNT else (torch.float64,)
        plain = type(value) is torch.Tensor and value.layout is torch.strided and value.numel() == 1
        plain = plain and not (self._copies or value.is_neg() or value.is_inference() or value.requires_grad)
        fits = plain and value.dtype in dtypes and value.device == self._home
        try:
            if plain:
                overlap.check_storage("it", value)
            if fits and not devices.is_host(value.device):
                return cast(torch.Tensor, value)  # reading it would wait for the device
            if key != COUNT and isinstance(value, torch.Tensor) and not value.is_floating_point():
                raise ValueError(f"it has dtype {value.dtype}, not torch.float64")
            number = (
                progress.count(value)
                if key == COUNT
                else checks.number("value", value, low=-math.inf if is_signed else 0)
            )
        except ValueError as error:
            raise self._error(key, error) from None
        return value if fits else self._cell(number, dtypes[0])

    def _cell(self, number: float, dtype: torch.dtype) -> torch.Tensor:
        return torch.full((), number, dtype=dtype, device=self._home)

    # Writing the entry

    def _new(self, dtype: torch.dtype, shape: Sequence[int] | None = None) -> torch.Tensor:
        """Laid out as the weight is, unless it has a `shape` of its own."""
        weight = self._weight
        device = torch.device("meta") if self._offloads else weight.device
        if shape is None:
            new = torch.empty_like(weight, dtype=dtype, device=device)
        else:
            new = torch.empty(shape, dtype=dtype, device=device)
        return pinned.empty_like(new, weight.device) if self._offloads else pages.prefer_huge(new)

    def _is_in_place(self, value: torch.Tensor) -> bool:
        return pinned.holds(value) if self._offloads else value.device == self._weight.device

    def _keep(self, key: str, value: torch.Tensor, dtype: torch.dtype, copies: bool | None = None) -> None:
        """Stores `value`, laid out as the weight is, so that a kernel can walk the two together.

        A tensor of the user's keeps its own layout, as the user may hold it.
        """
        weight = self._weight
        in_order = base.same_order(value, weight) if base.is_dense(weight) else base.is_dense(value)
        if (
            not in_order
            and (origins.is_shared(value) or origins.is_the_users(value))
            and origins.memory(value) in self._given
        ):
            in_order = not overlap.overlaps_itself(value)
        fits = in_order and not value.is_inference() and value.dtype == dtype and self._is_in_place(value)
        if not fits or (self._copies if copies is None else copies):
            value = self._new(dtype).copy_(value)
        self._entry[key] = shards.wrap(value, self._param)

    def _keep_scales(self, key: str, scales: torch.Tensor) -> None:
        if scales_follow_rows(self._param):
            scales = shards.wrap(scales, self._param, (len(self._param), *scales.shape[1:]))
        self._entry[key] = scales

    # Moments

    def _moment(self, target: MomentFormat) -> None:
        self._unpack_whole(target)
        packed = (Int4 if f"{target.key}_nibbles" in self._source else Int8)(
            target.key, target.kind, is_divided=target.is_divided
        )
        if target.key in self._source and all(origins.is_ours(self._source.get(key)) for key in packed.arrays()):
            for key in packed.arrays():  # the user has set the moment, under torch's key
                del self._source[key]
        if packed.arrays().keys() & self._source.keys():
            if target.key in self._source:
                raise self._error(target.key, "it is there both as numbers and as codes")
            source, arrays = self._take_nibbles(packed) if isinstance(packed, Int4) else self._take_int8(packed)
            was_channels_last = arrays[target.key + SCALES].dim() == 3 and source.per_block
            # A load leaves the blocks as they are, since the weight's layout may yet change.
            is_reordered = isinstance(target, Coded) and source.per_block and was_channels_last != self._channels_last
            if is_reordered and (source != target or not self._copies):
                self._convert(source, arrays, wide := Float(target.key, target.kind, torch.float32))
                self._convert(wide, {target.key: shards.local(self._entry.pop(target.key))}, target)
                return
            if source != target:
                self._convert(source, arrays, target)
                return
            for key, value in arrays.items():
                if target.arrays()[key].per == "element":
                    self._keep(key, value, torch.int8)
                elif self._copies or not (value.is_contiguous() and self._is_in_place(value)):
                    self._keep_scales(key, self._new(value.dtype, value.shape).copy_(value))
                else:
                    self._keep_scales(key, value)
        elif target.key in self._source:
            value = self._take_float(target.key)
            if isinstance(target, Float):
                self._keep(target.key, value, self._param.dtype if value.is_complex() else target.dtype)
            else:
                self._convert(Float(target.key, target.kind, value.dtype), {target.key: value}, target)

    def _unpack_whole(self, target: MomentFormat) -> None:
        """Rewrites a whole tensor's codes whose blocks do not suit this rank's columns, so that any cut can be made."""
        nibbles_key, scales_key = f"{target.key}_nibbles", target.key + SCALES
        scales = self._source.get(scales_key)
        if not self._copies or shards.keeps_rows_whole(self._param) or type(scales) is not torch.Tensor:
            return
        rows, columns = block_rows(self._param)
        if scales.shape != (rows, -(-columns // BLOCK)) or scales.dtype is not torch.float32:
            return
        if nibbles_key in self._source:
            arrays = {key: self._source.pop(key) for key in (nibbles_key, scales_key)}
            builder = StateBuilder(self._name, torch.empty(self._param.shape, device=scales.device), arrays)
            builder._moment(Float(target.key, target.kind, torch.float32, is_divided=target.is_divided))
            self._source |= builder._entry
        elif self._param.dim() > 3 and (scales.view(torch.int32) & 1).any():  # saved in channels-last order
            each = (scales.view(torch.int32) & -2).view(torch.float32).repeat_interleave(BLOCK, dim=1)[:, :columns]
            self._source[scales_key] = each.reshape(rows, *self._param.shape[2:], -1).movedim(-1, 1)
        elif not scales_follow_columns(self._param):
            self._source[scales_key] = scales.repeat_interleave(BLOCK, dim=1)[:, :columns].reshape(self._param.shape)

    def _take_nibbles(self, packed: Int4) -> tuple[Coded, dict[str, torch.Tensor]]:
        if self._param.is_complex() or not scales_follow_rows(self._param):
            raise self._error(f"{packed.key}_nibbles", "int4 state needs a real matrix, whole or sharded by rows")
        shape = block_rows(self._param)
        taken = {key: self._take(key, array.shape(*shape)) for key, array in packed.arrays().items()}
        return packed, {key: self._expect(key, taken[key], a.dtype).contiguous() for key, a in packed.arrays().items()}

    def _take_int8(self, packed: Coded) -> tuple[Coded, dict[str, torch.Tensor]]:
        codes_key, scales_key = packed.arrays()
        if self._param.is_complex():
            raise self._error(codes_key, "a complex parameter has no int8 state")
        codes = self._expect(codes_key, self._take(codes_key), torch.int8)
        rows, columns = block_rows(self._weight)
        blocks = (rows, -(-columns // BLOCK))
        live = self._source.get(scales_key)
        if scales_follow_rows(self._param):
            whole = len(self._param), blocks[1]
            scales = self._take(scales_key, whole, (*whole, 1) if self._param.dim() > 3 else whole, self._param.shape)
        elif type(live) is torch.Tensor and live.shape == blocks and not self._copies:
            scales = self._source.pop(scales_key)
        elif scales_follow_columns(self._param):
            whole = len(self._param), -(-block_rows(self._param)[1] // BLOCK)
            scales = self._take(scales_key, whole, self._param.shape)
        else:
            scales = self._take(scales_key)
        self._expect(scales_key, scales, torch.float32, torch.float64)
        scales = scales.float()
        if scales.numel() and not scales.signbit().any():
            packed = SquaredInt8(packed.key, packed.kind)
        elif self._param.dim() > 3 and scales.shape == blocks and (scales.view(torch.int32) & 1).any():
            scales = (scales.view(torch.int32) & -2).view(torch.float32)[..., None]  # saved in channels-last order
        if scales.shape != blocks and scales.shape == self._weight.shape:
            # One for each element: the blocks are ours again unless the shards have changed.
            each = scales.reshape(rows, columns)
            if torch.equal(each, each[:, ::BLOCK].repeat_interleave(BLOCK, dim=1)[:, :columns]):
                scales = each[:, ::BLOCK]
            else:
                packed = dataclasses.replace(packed, per_block=False)
        return packed, {codes_key: codes, scales_key: scales}

    def _convert(self, source: MomentFormat, arrays: dict[str, torch.Tensor], target: MomentFormat) -> None:
        """Converts a part at a time, so that no fp32 copy of the whole is made."""
        rows, columns = block_rows(self._weight)
        renamed = dataclasses.replace(source, key="source")
        arrays = {new: arrays[old] for old, new in zip(source.arrays(), renamed.arrays(), strict=True)}
        # The scales of blocks in channels-last order have a third dimension, of size 1.
        channels_last = any(arrays[key].dim() == 3 for key, array in renamed.arrays().items() if array.per == "block")
        for key, array in target.arrays().items():
            if array.per == "block":
                channels_last = self._channels_last
                shape = *array.shape(rows, columns), *[1] * channels_last
                arrays[key] = self._new(array.dtype, shape)
                self._keep_scales(key, arrays[key])
            else:
                arrays[key] = self._new(array.dtype)
                self._keep(key, arrays[key], array.dtype, copies=False)
        arrays = channels_moved(arrays) if channels_last else arrays
        run_once(passes.convert_moment(renamed, target), Operand.of(0, rows, columns, arrays), on=self._weight.device)

    def _create(self, target: MomentFormat, initial: float) -> None:
        if abs(initial) > torch.finfo(floats.arithmetic(self._param.dtype)).max:
            raise self._error(target.key, f"it cannot start at {initial:g}, which is too large for its dtype")
        if isinstance(target, Float):
            if self._param.is_complex():
                self._keep(target.key, self._new(self._param.dtype).fill_(complex(initial, initial)), self._param.dtype)
            else:
                self._keep(target.key, self._new(target.dtype).fill_(initial), target.dtype)
            return
        constant = torch.full((), initial, dtype=torch.float32, device=self._weight.device).expand_as(self._weight)
        self._convert(Float(target.key, Kind.SIGNED, torch.float32), {target.key: constant}, target)

    def _line(self, key: str, shape: tuple[int, ...]) -> None:
        """A moment by row or column, which every rank has whole."""
        self._entry[key] = self._exact(key, shards.whole(self._source.pop(key)), shape)

    def _shaped(self, key: str, shape: tuple[int, ...], view: tuple[int, ...]) -> None:
        param: Any = self._param
        if not shards.is_distributed(param):
            return self._line(key, shape)
        placements = placement.beside(param, view)
        value, placed = self._source.pop(key), placement.Placement.on_mesh(shape, param.device_mesh, placements)
        if shards.placing(value) == (param.device_mesh, tuple(placements)) and value.shape == shape:
            part = self._exact(key, shards.local(value), placed.part_shape(placed.own))
        else:
            self._check_exact(key, whole := shards.whole(value), shape)
            part = owners.part_of(whole.detach()[None], placed, placed.own)[0]
            part = self._exact(key, part.clone(memory_format=torch.contiguous_format), part.shape)
        self._entry[key] = shards.wrap(part, param, shape, placements)

    def _check_exact(self, key: str, value: Any, shape: Sequence[int]) -> None:
        if type(value) is not torch.Tensor or value.layout is not torch.strided or not value.is_floating_point():
            raise self._error(key, f"{checks.shown(value)} is no dense tensor of real numbers")
        if value.shape != tuple(shape):
            raise self._error(key, f"it has shape {list(value.shape)}, not {list(shape)}")
        try:
            overlap.check_storage("it", value)
        except ValueError as error:
            raise self._error(key, error) from None

    def _exact(self, key: str, value: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """In the type of the arithmetic and on the weight's device, whatever the format."""
        self._check_exact(key, value, shape)
        copies = self._copies or value.is_inference() or value.requires_grad
        return value.to(self._weight.device, floats.arithmetic(self._param.dtype), copy=copies).contiguous()

    def _row_counts(self) -> None:
        counts = self._expect(ROW_COUNTS, self._take(ROW_COUNTS, self._param.shape[:1]), torch.int64, torch.int32)
        if (self._copies or counts.is_cpu) and bool((counts < 0).any()):
            raise self._error(ROW_COUNTS, "it has a negative count")
        counts = counts.to(self._weight.device, torch.int64, copy=self._copies).contiguous()
        self._entry[ROW_COUNTS] = shards.wrap(counts, self._param, self._param.shape[:1])

    # Masters

    def _master(self) -> None:
        for key, array in weights.MASTER_ARRAYS.items():
            if key not in self._source:
                continue
            if array.dtype is torch.int16 and getattr(self._source[key], "dtype", None) is torch.uint8:
                pairs = self._take(key, (*self._param.shape, 2))
                value = pairs.clone(memory_format=torch.contiguous_format).view(-1).view(torch.int16)
                self._keep(key, value.view(self._weight.shape), array.dtype, copies=False)
            else:
                self._keep(key, self._expect(key, self._take(key), array.dtype), array.dtype)

    def _found_master(self) -> tuple[weights.WeightFormat, dict[str, torch.Tensor]]:
        """The format that the entry holds a master in for the weight's present dtype, and its arrays."""
        formats = (weights.choose(self._param.dtype.to_real(), mode) for mode in weights.MODES)
        found = next(format for format in formats if format.arrays().keys() <= self._entry.keys())
        arrays = {key: shards.real(self._entry[key]) for key in found.arrays()}
        return found, arrays | {weights.WEIGHT: shards.real(self._weight)}

    def _convert_master(self, target: weights.WeightFormat) -> None:
        if not target.arrays() and self._entry.keys().isdisjoint(weights.MASTER_ARRAYS):
            return
        source, arrays = self._found_master()
        if source != target and target.arrays():
            for key, array in target.arrays().items():
                arrays[key] = self._new(array.dtype)
                self._keep(key, arrays[key], array.dtype)
            run_once(passes.convert_master(source, target), Operand.of(0, 1, self._weight.numel(), arrays))
        for key in weights.MASTER_ARRAYS.keys() - target.arrays().keys():
            self._entry.pop(key, None)

    def _read_master(self) -> torch.Tensor:
        source, arrays = self._found_master()
        result = self._new(floats.arithmetic(self._param.dtype))
        arrays[passes.RESULT] = shards.real(result)
        run_once(passes.read_master(source), Operand.of(0, 1, arrays[passes.RESULT].numel(), arrays))
        return shards.wrap(result, self._param)
