"""Prints a pass as LLVM IR: the two functions around its inner loop.

Each thread calls `work`, which takes tasks, which are runs of items, from a shared counter. It passes a row's last,
short vector through zeroed copies on the stack, so that no load or store is partial. Then one thread calls `fold`,
which combines each tensor's totals in the order of its items, and winds the counter back.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusedstep.backends.numba import ir
from fusedstep.backends.numba.ir import Printer
from fusedstep.backends.numba.span import Span
from fusedstep.compiler.programs import GRADIENT, Program
from fusedstep.compiler.values import BLOCK

JOB = ("next", "count", "tasks", "items", "table", "totals", "operands")
ITEM = ("operand", "first_row", "end_row", "first_column", "end_column")
TABLE = ("index", "columns", "row_index", "first_item", "end_item")
"""The int64 records. A job goes on with the addresses of its fields, and a table row with those of its held arrays."""

QUICK_RUN = 1024
"""Elements that are summed in fp32, in 32 lanes, before float64 takes over."""

_ROWS_AHEAD = 4


def module(program: Program, triple: str) -> str:
    spans = [Span(program)] if program.quick is None else [Span(program.quick, "quick"), Span(program, "exact")]
    if program.has_blocks:  # such a loop is bound by its arithmetic, so only a row's end pays for masks
        spans = [Span(program, is_whole=True), Span(program, "tail")]
    functions, folding = [span.text() for span in spans], Printer()
    if program.quick is not None:
        functions += [_QUICKLY.format(run=QUICK_RUN, size=program.arrays[GRADIENT].dtype.itemsize)]
    functions += [_work(program, spans[0].width), _fold(program, folding)]
    functions += [ir.in_default_mode(name, triple) for name in ("work", "fold")]
    return "\n".join(
        [
            *functions,
            *sorted(folding.declarations.union(*(span.declarations for span in spans))),
            ir.DECLARATIONS,
        ]
    )


def _read(record: str, names: Sequence[str]) -> str:
    return "\n".join(
        f"%{name}.at = getelementptr i64, ptr {record}, i64 {k}\n%{name} = load i64, ptr %{name}.at"
        for k, name in enumerate(names)
        if name != "next"  # other threads write it
    )


def _work(program: Program, width: int) -> str:
    scratch, locate, copy_in, copy_out, whole, tail = [], [], [], [], [], []
    for k, (name, array) in enumerate(program.arrays.items()):
        type, size = ir.item_type(array), array.dtype.itemsize
        address = "%gradient" if name == GRADIENT else f"%held{program.held_arrays.index(name)}"
        start, done = {"element": ("%first", "%whole"), "block": ("%first_block", "%whole_blocks"), "row": ("%row", 0)}[
            array.per
        ]
        locate += [f"%base{k} = inttoptr i64 {address} to ptr"]
        locate += [
            f"%p{k} = getelementptr {type}, ptr %base{k}, i64 {'%first_gradient' if name == GRADIENT else start}"
        ]
        copy_in += [f"%q{k} = getelementptr {type}, ptr %p{k}, i64 {done}"]
        whole.append(f"ptr %p{k}")
        tail.append(f"ptr %scratch{k}" if array.per == "element" else f"ptr %q{k}")
        if array.per == "element":
            scratch += [f"%scratch{k} = alloca [{width} x {type}], align 64"]
            copy_in += [
                f"%bytes{k} = mul i64 %rest, {size}",
                f"call void @llvm.memset.p0.i64(ptr %scratch{k}, i8 0, i64 {width * size}, i1 false)",
                f"call void @llvm.memcpy.p0.p0.i64(ptr %scratch{k}, ptr %q{k}, i64 %bytes{k}, i1 false)",
            ]
            if name in program.stores:
                copy_out += [f"call void @llvm.memcpy.p0.p0.i64(ptr %q{k}, ptr %scratch{k}, i64 %bytes{k}, i1 false)"]
    return _WORK.format(
        scratch="\n".join(scratch),
        job=_job(program),
        item=_read("%item", ITEM),
        table=_read("%entry_at", [*TABLE, *(f"held{k}" for k in range(len(program.held_arrays)))]),
        item_size=len(ITEM),
        table_size=len(TABLE) + len(program.held_arrays),
        totals_size=len(program.totals),
        totals_bytes=8 * len(program.totals),
        width=width,
        rows_ahead=_ROWS_AHEAD,
        block=BLOCK,
        last_in_block=BLOCK - 1,
        locate="\n".join(locate),
        copy_in="\n".join(copy_in),
        copy_out="\n".join(copy_out),
        whole=", ".join(whole),
        tail=", ".join(tail),
        tail_span="tail" if program.has_blocks else "span",
    )


def _job(program: Program) -> str:
    assert program.fields[:2] == [program.gate, GRADIENT]
    names = (*JOB, "gates", "gradients")
    pointers = ("tasks", "items", "table", "totals", "gates", "gradients")
    fields = f"%fields = getelementptr i64, ptr %job, i64 {len(JOB)}"
    return "\n".join(
        [_read("%job", names), fields, *(f"%{name}_at = inttoptr i64 %{name} to ptr" for name in pointers)]
    )


def _fold(program: Program, printer: Printer) -> str:
    phis = []
    for k, total in enumerate(program.totals.values()):
        new = printer.combine(total.kind, f"%total{k}", printer.load("double", "%partials", k))
        phis.append(f"%total{k} = phi double [0.0, %open], [{new}, %add]")
    additions, printer.lines = printer.lines, []
    for k, name in enumerate(program.totals):
        printer.store("double", f"%total{k}", printer.address("%fields", program.fields.index(name)), "%index")
    return _FOLD.format(
        job=_job(program),
        has_totals="true" if program.totals else "false",
        table=_read("%entry_at", TABLE),
        table_size=len(TABLE) + len(program.held_arrays),
        totals_size=len(program.totals),
        phis="\n".join(phis),
        additions="\n".join(additions),
        ends="\n".join(printer.lines),
    )


_WORK = """
define internal void @work.body(ptr %job) #0 {{
entry:
  {scratch}
  {job}
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %any = icmp slt i64 %task, %count
  br i1 %any, label %begin_task, label %done
begin_task:
  %task_start.at = getelementptr i64, ptr %tasks_at, i64 %task
  %task_start = load i64, ptr %task_start.at
  %task_end.at = getelementptr i64, ptr %task_start.at, i64 1
  %task_end = load i64, ptr %task_end.at
  br label %open
open:
  %mine = phi i64 [%task_start, %begin_task], [%next_item, %end_of_item]
  %item = getelementptr [{item_size} x i64], ptr %items_at, i64 %mine
  {item}
  %entry_at = getelementptr [{table_size} x i64], ptr %table_at, i64 %operand
  {table}
  %my_totals = getelementptr [{totals_size} x double], ptr %totals_at, i64 %mine
  call void @llvm.memset.p0.i64(ptr %my_totals, i8 0, i64 {totals_bytes}, i1 false)
  %length = sub i64 %end_column, %first_column
  %rest = urem i64 %length, {width}
  %whole = sub i64 %length, %rest
  %whole_blocks = udiv i64 %whole, {block}
  %padded = add i64 %columns, {last_in_block}
  %blocks_a_row = udiv i64 %padded, {block}
  %gradient.at = getelementptr i64, ptr %gradients_at, i64 %index
  %gradient = load i64, ptr %gradient.at
  %gate.at = getelementptr double, ptr %gates_at, i64 %index
  %gate = load double, ptr %gate.at
  %goes = fcmp one double %gate, 0.0
  br i1 %goes, label %begin_row, label %end_of_item
begin_row:
  %row = phi i64 [%first_row, %open], [%next_row, %end_of_row]
  %direct = icmp eq i64 %row_index, 0
  br i1 %direct, label %locate, label %look_up
look_up:
  %row_index_at = inttoptr i64 %row_index to ptr
  %found_at = getelementptr i64, ptr %row_index_at, i64 %row
  %found = load i64, ptr %found_at
  %later_row = add i64 %row, {rows_ahead}
  %has_later = icmp slt i64 %later_row, %end_row
  %coming_row = select i1 %has_later, i64 %later_row, i64 %row
  %coming_at = getelementptr i64, ptr %row_index_at, i64 %coming_row
  %coming = load i64, ptr %coming_at
  %rows_between = sub i64 %coming, %found
  %elements_between = mul i64 %rows_between, %columns
  br label %locate
locate:
  %target = phi i64 [%row, %begin_row], [%found, %look_up]
  %leap = phi i64 [0, %begin_row], [%elements_between, %look_up]
  %target_start = mul i64 %target, %columns
  %first = add i64 %target_start, %first_column
  %row_start = mul i64 %row, %columns
  %first_gradient = add i64 %row_start, %first_column
  %blocks_above = mul i64 %target, %blocks_a_row
  %blocks_before = udiv i64 %first_column, {block}
  %first_block = add i64 %blocks_above, %blocks_before
  {locate}
  %no_whole = icmp eq i64 %whole, 0
  br i1 %no_whole, label %after_whole, label %run_whole
run_whole:
  call void @span({whole}, i64 %whole, i64 %first, i64 %leap, ptr %fields, i64 %index, ptr %my_totals)
  br label %after_whole
after_whole:
  %no_rest = icmp eq i64 %rest, 0
  br i1 %no_rest, label %end_of_row, label %run_rest
run_rest:
  {copy_in}
  %first_of_rest = add i64 %first, %whole
  call void @{tail_span}({tail}, i64 %rest, i64 %first_of_rest, i64 %leap, ptr %fields, i64 %index, ptr %my_totals)
  {copy_out}
  br label %end_of_row
end_of_row:
  %next_row = add i64 %row, 1
  %more_rows = icmp slt i64 %next_row, %end_row
  br i1 %more_rows, label %begin_row, label %end_of_item
end_of_item:
  %next_item = add i64 %mine, 1
  %more_items = icmp slt i64 %next_item, %task_end
  br i1 %more_items, label %open, label %take
done:
  ret void
}}
"""

# Squares of a run whose peak is 0, or from 2⁻⁴⁰ to 2⁵⁰, neither overflow in fp32 nor lose anything that would show.
_QUICKLY = """
define internal void @span(ptr %a, i64 %n, i64 %first, i64 %leap, ptr %fields, i64 %index, ptr %totals) #0 {{
entry:
  %own = alloca <2 x double>
  br label %run
run:
  %done = phi i64 [0, %entry], [%next, %add]
  %left = sub i64 %n, %done
  %is_last = icmp ule i64 %left, {run}
  %length = select i1 %is_last, i64 %left, i64 {run}
  %start = getelementptr [{size} x i8], ptr %a, i64 %done
  store <2 x double> zeroinitializer, ptr %own
  call void @quick(ptr %start, i64 %length, i64 0, i64 0, ptr %fields, i64 %index, ptr %own)
  %peak = load double, ptr %own
  %is_zero = fcmp oeq double %peak, 0.0
  %is_above = fcmp oge double %peak, 0x3D70000000000000
  %is_below = fcmp ole double %peak, 0x4310000000000000
  %is_moderate = and i1 %is_above, %is_below
  %is_sound = or i1 %is_zero, %is_moderate
  br i1 %is_sound, label %add, label %again
again:
  store <2 x double> zeroinitializer, ptr %own
  call void @exact(ptr %start, i64 %length, i64 0, i64 0, ptr %fields, i64 %index, ptr %own)
  br label %add
add:
  %old = load <2 x double>, ptr %totals, align 8
  %new = load <2 x double>, ptr %own
  %is_larger = fcmp ogt <2 x double> %new, %old
  %larger = select <2 x i1> %is_larger, <2 x double> %new, <2 x double> %old
  %sum = fadd <2 x double> %old, %new
  %both = shufflevector <2 x double> %larger, <2 x double> %sum, <2 x i32> <i32 0, i32 3>
  store <2 x double> %both, ptr %totals, align 8
  %next = add i64 %done, {run}
  br i1 %is_last, label %exit, label %run
exit:
  ret void
}}
"""

_FOLD = """
define internal void @fold.body(ptr %job) #0 {{
entry:
  {job}
  store i64 0, ptr %job
  br i1 {has_totals}, label %take, label %done
take:
  %operand = phi i64 [0, %entry], [%next_operand, %close]
  %any = icmp slt i64 %operand, %operands
  br i1 %any, label %open, label %done
open:
  %entry_at = getelementptr [{table_size} x i64], ptr %table_at, i64 %operand
  {table}
  br label %look
look:
  %item = phi i64 [%first_item, %open], [%next_item, %add]
  {phis}
  %more = icmp slt i64 %item, %end_item
  br i1 %more, label %add, label %close
add:
  %partials = getelementptr [{totals_size} x double], ptr %totals_at, i64 %item
  {additions}
  %next_item = add i64 %item, 1
  br label %look
close:
  {ends}
  %next_operand = add i64 %operand, 1
  br label %take
done:
  ret void
}}
"""
