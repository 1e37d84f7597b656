"""Records the plan of a step. `Recorder._record` is the one place that says in which order a step does its work."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial
from operator import attrgetter, or_
from typing import NamedTuple

import numpy as np
import torch

from fusedstep.backends.items import Collective, HostCall, Item
from fusedstep.compiler import fields, passes, rule
from fusedstep.compiler.formats.weights import WEIGHT
from fusedstep.compiler.programs import Round, ScalarProgram
from fusedstep.engine import buckets, decide, matrices, outlines, sparse
from fusedstep.engine.batches import Batch, BatchSet, Binder
from fusedstep.engine.buffers import Buffers, FieldBuffer
from fusedstep.engine.guards.checked import CheckedTensor
from fusedstep.engine.matrices import MatrixWork
from fusedstep.engine.outlines import Outline
from fusedstep.engine.params import Groups
from fusedstep.engine.plan import Meeting, Plan
from fusedstep.engine.step_tensors import StepTensors
from fusedstep.options import Settings
from fusedstep.parallel import ranks, shards
from fusedstep.util import devices, wrappers

_QUICK_UPDATE = 2**24  # elements, which a GPU updates in about the time that the host takes to launch a step
_requires_grad = attrgetter("requires_grad")


class Mode(NamedTuple):
    """What a Stepper asks of a step. `decide.Policy` explains the first three."""

    over_optimizers: bool = False
    clips_jointly: bool = False
    by_tensor: bool = False
    updates: bool = True  # if not, the plan only measures and decides, for an optimizer that is not ours


class Recorder:
    """It keeps what it has bound, so that adding tensors costs next to nothing for those that are there already."""

    plan: Plan

    def __init__(
        self,
        groups: Groups,
        settings: Settings,
        mode: Mode,
        device: torch.device,
        checked: Mapping[int, CheckedTensor],
        first: Sequence[CheckedTensor],
    ) -> None:
        """`checked` will have all tensors that are added, and `first` are those that are about to be."""
        self._settings = settings
        self._mode = mode
        self._param_list = groups.param_list
        self._statics = groups.statics
        self._count = max(len(self._param_list.params), 1)
        self._outlines = (
            outlines.of(groups, settings.clipping.clamps, settings.norm_group is not None) if mode.updates else []
        )
        self._outline_of = {index: outline for outline in self._outlines for index in outline.indices}
        if mode.by_tensor and any(outline.needs.all_tensors for outline in self._outlines):
            raise ValueError(
                "in_backward=True does not work with a rule that sums over all tensors, such as Prodigy, or Lamb "
                "with a max_grad_norm: that sum is known only after backward"
            )
        self._shared = groups.shared_numbers
        self._shared_keys = groups.shared_keys if mode.updates else {}
        self._make_buffers(device)
        self._mesh = ranks.Mesh([] if self._param_list.is_plain else self._param_list.params, device)
        self.tensors = StepTensors(checked)
        self._binder = Binder(settings.backend, self.buffers, self.tensors.operands)
        self._measuring = BatchSet(self._binder)
        self._updating = BatchSet(self._binder)
        self._weighing = BatchSet(self._binder)
        self._lay_out_matrices(groups, first)
        self._for_all_tensors: dict[ScalarProgram, list[Item]] = {}
        # The quick sum of squares is right to fp32's precision, and float64 gradients deserve an exact factor.
        self._is_quick = all(tensor.gradient.dtype is not torch.float64 for tensor in first)
        self._opaque: dict[int, CheckedTensor] = {}
        self._sparse = sparse.RowColumns(self.buffers, self.tensors.rows)
        self._elements = 0
        self.devices: set[torch.device] = set()
        self.offloading: set[torch.device] = set()
        self.is_capturable = device.type == "cuda" and all(static.capturable for static in self._statics)

    def _make_buffers(self, device: torch.device) -> None:
        rules = [each.rule for each in self._statics] + [outline.rule for outline in self._outlines]
        options = dict.fromkeys(name for each in rules for name in rule.inputs(each))
        input_columns = [*fields.INPUT_COLUMNS, *options, *(f"old.{key}" for key in self._shared_keys)]
        result_columns = [*fields.RESULT_COLUMNS, *(fields.STATS_COLUMNS if self._settings.stats else ())]
        self.reported = outlines.reported(self._outlines) if self._settings.stats else {}
        result_columns += [f"{fields.REPORTED}.{name}" for name in self.reported]
        inputs = FieldBuffer(fields.Inputs._fields, input_columns, self._count, device)
        result = FieldBuffer(fields.Verdict._fields, result_columns, self._count, device)
        self.buffers = Buffers(inputs, result, self._count)
        self._constants = FieldBuffer((), fields.Constants._fields, self._count, device)
        self._constants.columns["ceiling"].fill(math.inf)
        self.buffers.include(self._constants)
        self.buffers.declare([*fields.MEASURES, *(f"new.{key}" for key in self._shared_keys)])

    def _lay_out_matrices(self, groups: Groups, first: Sequence[CheckedTensor]) -> None:
        params, trained = self._param_list.params, {tensor.index for tensor in first}
        members = [
            buckets.member(index, params[index], outline.rule, outline.rounds)
            for outline in self._outlines
            if outline.needs.matrices
            for index in outline.indices
            if params[index].requires_grad or index in trained
        ]
        offloads = any(static.offload for static in self._statics)
        # Replicas wait for each other's checksums, which no graph can capture. Under norm_group they are no replicas.
        has_twins = not any(static.capturable for static in self._statics)
        copies = groups.replicas if self._settings.norm_group is None else None
        laid_out = buckets.sort(filter(None, members), copies, offloads, has_twins)
        if copies is not None and any(bucket.twins is not None for bucket in laid_out):
            copies.watch()
        works = [MatrixWork(bucket, self.buffers, self.tensors, self._mode.by_tensor) for bucket in laid_out]
        self._buckets = [(work, BatchSet(self._binder)) for work in works]
        self._bucket_of = {member.param_index: pair for pair in self._buckets for member in pair[0].bucket.members}
        has_other_ranks = bool(groups.replicas) or not self._param_list.is_plain
        self.shares_matrices = has_other_ranks and any(outline.needs.matrices for outline in self._outlines)
        self._trainable = [param.requires_grad or index in trained for index, param in enumerate(params)]

    # Adding tensors

    def follows_trainable(self, present: list[bool]) -> bool:
        """Whether the owners of matrices are still laid out from the parameters that are trainable or have a gradient.

        The layout must not depend on earlier steps, as one rank alone may have to record its plan anew.
        """
        if not self.shares_matrices:
            return True
        return [*map(or_, map(_requires_grad, self._param_list.params), present)] == self._trainable

    def expects(self, tensor: CheckedTensor) -> bool:
        """Whether the tensor can be added. If not, it has changed since this recorder was made."""
        if self._is_quick and tensor.gradient.dtype is torch.float64:
            return False
        if tensor.recipe is None:
            return True
        outline = self._outline_of.get(tensor.index)
        if outline is None or outline.rule != tensor.recipe.rule:
            return False
        if not outline.needs.matrices:
            return True
        return tensor.index in self._bucket_of and self._bucket_of[tensor.index][0].bucket.expects(tensor.index)

    def add(self, tensors: Sequence[CheckedTensor]) -> None:
        for tensor in tensors:
            for batch, scratch in self._batches_for(tensor):
                batch.add(tensor.name, tensor.operand, scratch)
            self.devices.add(tensor.device)
            self._elements += tensor.operand.rows * tensor.operand.columns
            if tensor.is_sparse and tensor.on_kernels:
                self._sparse.add(tensor.index, tensor.name, tensor.rounds[-1].rows)
            if tensor.is_opaque and self._mode.updates:
                self._opaque[tensor.index] = tensor
            if self._statics[self._param_list.groups[tensor.index]].offload and tensor.device.type == "cuda":
                self.offloading.add(tensor.device)
        if tensors:
            table = self._constants.host.reshape(-1, self._count)
            table[:, [tensor.index for tensor in tensors]] = np.array([tensor.constants for tensor in tensors]).T
        if not self.buffers.is_host:
            self._constants.tensor.copy_(devices.upload(self._constants.host, self.buffers.device))
        self._record()

    def _batches_for(self, tensor: CheckedTensor) -> list[tuple[Batch, dict[str, torch.Tensor] | None]]:
        kind = tensor.device, tensor.on_kernels, tensor.is_sparse
        dtype, order = tensor.gradient.dtype, self._settings.clipping.order
        measure = passes.measure(dtype, devices.sum_type(tensor.device, dtype), order, self._is_quick)
        found: list[tuple[Batch, dict[str, torch.Tensor] | None]] = [(self._measuring.find(measure, *kind), None)]
        if tensor.recipe is None:
            return found
        if tensor.index in self._bucket_of:
            work, batches = self._bucket_of[tensor.index]
            found.append((batches.find(tensor.rounds, *kind), work.bucket.scratch_of(tensor.index)))
        else:
            found.append((self._updating.find(tensor.rounds, *kind), None))
        if self._settings.stats:
            weigh = passes.weigh(tensor.recipe.weights, tensor.recipe.sums, tensor.is_sparse)
            found.append((self._weighing.find(weigh, *kind), None))
        return found

    def backends_of(self, indices: Sequence[int]) -> frozenset[str]:
        """The back ends that make passes over these tensors."""
        sets = [self._measuring, self._updating, self._weighing, *(batches for _, batches in self._buckets)]
        used = [batch for batches in sets for batch in batches if not batch.names.keys().isdisjoint(indices)]
        return frozenset().union(*(batch.backends for batch in used))

    # The order of a step

    def _record(self) -> None:
        """All that can fail or refuse the step comes first. No weight and no state is written before `writes`."""
        before_rounds, after_rounds = decide.decide(self._policy())
        plain = [outline for outline in self._outlines if not outline.needs.matrices]
        checks: list[Item | Meeting] = [
            *self._send_inputs(),
            *matrices.reserve([work for work, _ in self._buckets]),
            *self._early_rounds(self._measuring, "measure"),
            *self._last_round(self._measuring, "measure"),
            *self._decide(before_rounds),
            *self._early_rounds(self._updating, "update", plain),
            *self._decide(after_rounds),
        ]
        ahead: list[Item] = []
        writes = self._last_round(self._updating, "update")
        turns = []
        for work, batches in self._buckets:
            early = self._early_rounds(batches, "update", work=work)
            last = self._last_round(batches, "update", work)
            if work.bucket.may_raise:
                ahead += early
                writes += last
            else:
                turns.append(work.turn(early, last))
        first, later = matrices.interleave(turns)
        ahead += first
        ahead += self._agree_on_failure()
        writes += later + self._write_back() + self._statistics()

        # The host can read the verdict while a long update still runs, unless that update adds to the result.
        download = self.buffers.download()
        if self._settings.stats or self._elements < _QUICK_UPDATE:
            writes += download
        else:
            writes = download + writes
        writes += self._shared.write(self._shared_keys, self.buffers, self._groups_of_ranks())
        if not self._mode.updates:  # the optimizer that is not ours needs the result at the last meeting
            ahead, writes = writes, []
        has_company = self._mode.over_optimizers or not self._mode.updates
        last_meeting = [Meeting("all have decided, and torch's optimizers step", {})] if has_company else []
        self.plan = Plan([*checks, *ahead, *last_meeting, *writes])
        self._after_verdict = ahead + writes

    def resumed_from(self, other: Recorder) -> Plan:
        """The rest of a step that `other`'s plan has run up to its last meeting, where a hook has moved tensors."""
        if other is not self:
            common = self.buffers.written_by_programs() & other.buffers.written_by_programs()
            self.buffers.copy_from(other.buffers, common - self._constants.fields.keys())
        return Plan([*self._send_inputs(), *self._after_verdict])

    def _send_inputs(self) -> list[Item]:
        return [*self._shared.read(self._shared_keys, self.buffers), *self._sparse.items(), *self.buffers.upload()]

    def _policy(self) -> decide.Policy:
        return decide.Policy(
            clipping=type(self._settings.clipping),
            p=self._settings.clipping.order,
            over_mesh=bool(self._mesh),
            over_ranks=self._settings.norm_group is not None,
            over_optimizers=self._mode.over_optimizers,
            clips_jointly=self._mode.clips_jointly,
            by_tensor=self._mode.by_tensor,
            sums=outlines.sums_over_tensors(self._outlines),
        )

    def _decide(self, stages: Sequence[ScalarProgram | decide.Exchange]) -> list[Item | Meeting]:
        items: list[Item | Meeting] = []
        for stage in stages:
            if isinstance(stage, ScalarProgram):
                items += self._for_all(stage, "decide")
            elif stage.among == "optimizers":
                items.append(Meeting(f"join {', '.join(stage.orders)}", stage.orders))
            elif stage.among == "mesh":
                items.append(self._join_shards(stage.orders))
            else:
                items.append(self._join_ranks(stage.orders))
        return items

    def _early_rounds(
        self, batches: BatchSet, label: str, plain: Sequence[Outline] = (), work: MatrixWork | None = None
    ) -> list[Item]:
        """The rounds that store nothing, each followed by what joins its results, and then the last matrix calls."""
        expected = [(each.rounds, each.indices) for each in plain]
        if work is not None:
            expected = [(work.bucket.rounds, [member.param_index for member in work.bucket.members])]
        last = max([1, *(len(rounds) for rounds, _ in expected), *(len(batch.rounds) for batch in batches)]) - 1
        items = [] if work is None else work.begin()
        for number in range(last):
            unfinished = [batch for batch in batches if number < len(batch.rounds) - 1]
            items += self._round(unfinished, number, f"{label}, early round {number + 1}", work)
            items += self._join([(rounds[number], indices) for rounds, indices in expected if number < len(rounds) - 1])
            if work is not None:
                items += work.calls(number + 1)
        return items

    def _last_round(self, batches: BatchSet, label: str, work: MatrixWork | None = None) -> list[Item]:
        return self._round(list(batches), -1, label, work)

    def _round(self, batches: list[Batch], number: int, label: str, work: MatrixWork | None) -> list[Item]:
        if work is None:  # each batch whole, as they use the same names for their scalars only among their own tensors
            return [item for batch in batches for item in (*batch.scalars(number, label), *batch.passes(number, label))]
        items = [item for batch in batches for item in batch.scalars(number, label)]
        items += work.lines(number)
        return items + [item for batch in batches for item in batch.passes(number, label)]

    def _join(self, rounds: Sequence[tuple[Round, Sequence[int]]]) -> list[Item]:
        """Makes the totals of these rounds, each with the tensors that take it, those of whole tensors."""
        takers: dict[str, list[int]] = {}
        for each, indices in rounds:
            self.buffers.declare([*(each.program.totals if each.program else ()), *each.joins])
            for name in each.program.totals if each.program and self._mesh else ():
                takers.setdefault(name, []).extend(indices)
        items = [self._join_shards(dict.fromkeys(sorted(takers), 1), takers)] if takers else []
        if parts := tuple(sorted({name for each, _ in rounds for name in each.joins})):
            if self._mesh:  # a rank that lacks its shard's gradient must add the tensor's number all the same
                items.append(self._join_shards(dict.fromkeys(parts, ranks.ANY), gate="go"))
            program = passes.sum_over_tensors(parts, is_gated=not self._mesh)
            items += self._for_all(program, "sum over all tensors")
            if self._settings.norm_group is not None:
                items.append(self._join_ranks(dict.fromkeys(program.singles, 1)))
        return items

    def _for_all(self, program: ScalarProgram, name: str) -> list[Item]:
        if program not in self._for_all_tensors:
            self._for_all_tensors[program] = self._binder.for_all(program, name, self._count)
        return self._for_all_tensors[program]

    def _join_shards(
        self, orders: Mapping[str, float], takers: Mapping[str, list[int]] | None = None, gate: str = "present"
    ) -> Item:
        """With `takers`, each column is joined for those tensors only, as others may have joined theirs already."""
        mask = None
        if takers is not None:
            flags = np.array([np.isin(np.arange(self._count), takers[name]) for name in orders])
            mask = devices.upload(flags, self.buffers.device)
        columns, present = [*map(self.buffers.field, orders)], self.buffers.field(gate)
        join = partial(self._mesh.join_columns, columns, [*orders.values()], present, mask)
        return Collective(f"join over the mesh: {', '.join(orders)}", join)

    def _join_ranks(self, orders: Mapping[str, float]) -> Item:
        assert self._settings.norm_group is not None
        singles = [self.buffers.field(name)[0] for name in orders]
        join = partial(ranks.join_singles, singles, [*orders.values()], self._settings.norm_group)
        return Collective(f"join over norm_group: {', '.join(orders)}", join)

    def _agree_on_failure(self) -> list[Item]:
        works = [work for work, _ in self._buckets if work.bucket.may_raise]
        # Under norm_group, only another rank may have a tensor that this rule calls a function for.
        elsewhere = self._settings.norm_group is not None and any(buckets.may_raise(o.rounds) for o in self._outlines)
        return matrices.agree_on_failure(works, self._groups_of_ranks()) if works or elsewhere else []

    def _groups_of_ranks(self) -> list[torch.distributed.ProcessGroup]:
        groups = [*self._mesh.groups, self._settings.norm_group]
        groups += [work.bucket.twins for work, _ in self._buckets]
        return [group for group in dict.fromkeys(groups) if group is not None]

    def _statistics(self) -> list[Item]:
        if not (self._settings.stats and self._mode.updates):
            return []
        items = self._last_round(self._weighing, "statistics")
        return [*items, self._join_shards(dict.fromkeys(fields.STATS_COLUMNS, 1))] if self._mesh else items

    def _write_back(self) -> list[Item]:
        """For the weights that are updated in a copy."""
        if not self._opaque:
            return []
        name = next(iter(self._opaque.values())).name
        write = partial(_write_back, self._opaque, self.buffers.field("go"), self.tensors)
        return [HostCall("write back the weights that were updated in a copy", write, f"{name} is updated in a copy")]


def _write_back(opaque: Mapping[int, CheckedTensor], go: torch.Tensor, tensors: StepTensors) -> None:
    """Writing may round, so a skipped step must not. On a GPU, finding that out waits for the verdict."""
    goes = go.tolist()
    for operand in tensors.operands(opaque):
        if goes[operand.param_index]:
            wrappers.write_back(shards.local(opaque[operand.param_index].param), operand.arrays[WEIGHT])
