"""Runs a bucket's matrix functions, on a stack of tensors at a time, and keeps their shaped results until the write."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedstep.compat import internals
from fusedstep.compiler.matrix_calls import Port, results_of
from fusedstep.compiler.programs import MatrixCall
from fusedstep.compiler.values import Value
from fusedstep.engine.buckets import Bucket
from fusedstep.engine.stacks import StackInStep, rows_of, write_rows
from fusedstep.parallel import owners, shards, twins
from fusedstep.parallel.owners import Trip


class _StackCall(NamedTuple):
    """One call on one stack."""

    stack: StackInStep
    due: Sequence[int]  # among its chosen tensors

    @property
    def members(self) -> Sequence[int]:
        return (
            self.stack.chosen if len(self.due) == len(self.stack.chosen) else [self.stack.chosen[k] for k in self.due]
        )

    def trip(self, port: Port) -> Trip:
        stack = self.stack.stack
        return Trip(stack.for_calls(port.shape), stack.hands_of(self.members))


class CallsInStep:
    def __init__(self, bucket: Bucket, stacks: Sequence[StackInStep]) -> None:
        self._bucket = bucket
        self._stacks = stacks
        self._shaped: dict[tuple[StackInStep, Value], Tensor] = {}  # [chosen, *this rank's part]
        self._staged: list[tuple[StackInStep, str, Tensor]] = []
        self.failure: Exception | None = None  # of a user's function, kept until the ranks have ended their collectives

    def run(self, call: MatrixCall) -> Iterator[str | None]:
        """It yields "sent" once its matrices have left for their owners, and "returning" on their way back."""
        jobs = [job for each in self._stacks if (job := self._job(call, each)).due]
        given = [[self._argument(port, job) for port in call.arguments] for job in jobs]
        travels = bool(jobs and self._bucket.owners > 1)
        if travels:
            given = yield from _labelled("sent", self._to_owners(call, jobs, given))
        results = self._transform(call, jobs, given)
        del given
        if travels:
            trips = [job.trip(port) for job in jobs for port in call.results]
            back = owners.scatter([result for own in results for result in own], trips)
            del results
            results = _in_rows((yield from _labelled("returning", back)), len(call.results))
        for job, own in zip(jobs, results, strict=True):
            for port, result in zip(call.results, own, strict=True):
                self._keep(call, port, job, result)
        for value, model in call.models.items():  # for the stacks that were not due
            for each in self._stacks:
                if (each, value) not in self._shaped:
                    self._shaped[each, value] = self._read(each, model)

    def stage(self, stores: Mapping[str, Value]) -> None:
        """After the last call: it keeps only what has changed."""
        for each in self._stacks:
            old = {value.detail[0]: x for (own, value), x in self._shaped.items() if own is each and not value.args}
            news = {key: self._read(each, value) for key, value in stores.items()}
            self._staged += [(each, key, new) for key, new in news.items() if new is not old.get(key)]
        self._shaped = {}

    def store(self) -> None:
        staged, self._staged = self._staged, []
        for each, key, new in staged:
            internals.copy_all(shards.all_local(each.moments(key)), new.unbind())

    def _job(self, call: MatrixCall, each: StackInStep) -> _StackCall:
        if call.when is None:
            return _StackCall(each, range(len(each.chosen)))
        return _StackCall(each, [k for k, flag in enumerate(each.column(call.when).tolist()) if flag])

    def _argument(self, port: Port, job: _StackCall) -> Any:
        each = job.stack
        match port.kind:
            case "elements":
                each.clear_absent(port.at)
                return rows_of(each.stack.scratch[port.at], job.members)
            case "shaped":
                return rows_of(self._read(each, port.at), job.due)
            case "scalar":
                return rows_of(each.column(port.at), job.due).to(self._bucket.device, self._bucket.dtype)
        return port.at

    def _read(self, each: StackInStep, value: Value) -> Tensor:
        if (each, value) not in self._shaped:
            self._shaped[each, value] = torch.stack(shards.all_local(each.moments(value.detail[0])))
        return self._shaped[each, value]

    def _keep(self, call: MatrixCall, port: Port, job: _StackCall, result: Tensor) -> None:
        each = job.stack
        if port.kind == "elements":
            if port.at in each.stack.scratch:  # or no pass reads it
                write_rows(each.stack.scratch[port.at], job.members, result)
            return
        if len(job.due) < len(each.chosen):
            result, due = self._read(each, call.models[port.at]).clone(), result
            write_rows(result, job.due, due)
        self._shaped[each, port.at] = result

    def _to_owners(
        self, call: MatrixCall, jobs: Sequence[_StackCall], given: list[list[Any]]
    ) -> Generator[None, None, list[list[Any]]]:
        places = [k for k, port in enumerate(call.arguments) if port.kind in ("elements", "shaped")]
        trips = [job.trip(call.arguments[k]) for job in jobs for k in places]
        wholes = yield from owners.gather([own[k] for own in given for k in places], trips)
        for job, own, found in zip(jobs, given, _in_rows(wholes, len(places)), strict=True):
            mine, by_place = job.trip(call.arguments[0]).own, dict(zip(places, found, strict=True))
            for k, port in enumerate(call.arguments):
                own[k] = own[k][mine] if port.kind == "scalar" else by_place.get(k, own[k])
        return given

    def _transform(self, call: MatrixCall, jobs: Sequence[_StackCall], given: list[list[Any]]) -> list[list[Tensor]]:
        """Ranks that have the same matrices take a share each. A product with shaped state is not worth its traffic."""
        bucket, group = self._bucket, self._bucket.twins
        is_tensor = [port.kind != "constant" for port in call.arguments]
        is_costly = call.when is not None or all(port.kind != "shaped" for port in (*call.arguments, *call.results))
        if group is not None and is_costly and bucket.may_ask_twins():
            tensors = [x for own in given for x, flag in zip(own, is_tensor, strict=True) if flag]
            label = hash(tuple((job.stack.stack.members[0].param_index, *job.members) for job in jobs))
            if twins.have_the_same(tensors, label, group, bucket.device) and jobs:
                hands = bucket.deal_to_twins(
                    tuple((job.stack.stack, len(own[0])) for job, own in zip(jobs, given, strict=True))
                )
                parts = []
                for job, own, counts in zip(jobs, given, hands, strict=True):
                    mine = slice(start := sum(counts[: group.rank()]), start + counts[group.rank()])
                    parts += self._apply(
                        call, job, [x[mine] if flag else x for x, flag in zip(own, is_tensor, strict=True)]
                    )
                shared = owners.share(parts, [counts for counts in hands for _ in call.results], group)
                return _in_rows(shared, len(call.results))
        return [self._apply(call, job, own) for job, own in zip(jobs, given, strict=True)]

    def _apply(self, call: MatrixCall, job: _StackCall, given: list[Any]) -> list[Tensor]:
        """From stacks of whole tensors to such stacks."""
        stack, first = job.stack.stack, given[0]
        sides = [stack.sides(port.shape) for port in call.results]
        shapes = [(len(first), *stack.for_calls(port.shape).shape) for port in call.results]
        count = len(first) * stack.own_matrices
        if count and math.prod(stack.shape):
            batches = []
            for port, x in zip(call.arguments, given, strict=True):
                if port.kind == "scalar":
                    x = x[:, None].expand(-1, stack.own_matrices).reshape(count, 1, 1)
                elif port.kind != "constant":
                    x = x.reshape(count, *stack.sides(port.shape))
                batches.append(x)
            try:
                results = checked_call(call, batches, [(count, *each) for each in sides])
                return [result.to(first.dtype).reshape(shape) for result, shape in zip(results, shapes, strict=True)]
            except Exception as error:
                if not self._bucket.may_raise:
                    raise
                self.failure = self.failure or error
        return [first.new_zeros(shape) for shape in shapes]


def checked_call(call: MatrixCall, given: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """The function's results. None shares memory with the scratch, but the first if it was computed in its place."""
    kept = [x for port, x in zip(call.arguments, given, strict=True) if port.kind == "shaped"]
    versions = list(map(internals.version, kept))
    returned = call.function(*given)
    if versions != list(map(internals.version, kept)):
        raise ValueError("the function given to matrix() must not change a moment in place: return a new tensor")
    results = results_of(call.function, returned, shapes, call.is_tuple)
    scratch = [x for port, x in zip(call.arguments, given, strict=True) if port.kind == "elements"]
    memory = {x.untyped_storage().data_ptr() for x in scratch}
    is_in_place = len(results) == len(scratch) == 1 and call.results[0].kind == "elements" and results[0] is scratch[0]
    return [x.clone() if x.untyped_storage().data_ptr() in memory and not is_in_place else x for x in results]


def _labelled(label: str, traffic: Generator[None, None, Any]) -> Generator[str | None, None, Any]:
    """It yields `label` once, when the first traffic has started."""
    next(traffic)
    yield label
    return (yield from traffic)


def _in_rows(items: Sequence[Tensor], width: int) -> list[list[Tensor]]:
    return [list(items[start : start + width]) for start in range(0, len(items), width)]
