"""Prints a module as one C function, which runs a thread from one stop to the next."""

import re

from simulator.ptx import control, floats, integers, memory  # noqa: F401  (importing them fills the table)
from simulator.ptx.scope import Scope
from simulator.ptx.syntax import Instruction, Variable, parse
from simulator.ptx.table import print_instruction

_PROGRAM = """\
#include "kernel.h"

typedef union {{
  u64 u64; u32 u32; u16 u16; u8 u8; s64 s64; s32 s32; s16 s16; s8 s8; f64 f64; f32 f32; u16 halves[2]; void *pointer;
}} Register;
#define STOP(number, reason) thread->position = number; return reason; resume_##number:

extern const Kernel kernel;
static const u8 tables[] __attribute__((aligned(16))) = {{{tables}}};
static const Parameter parameters[] = {{{parameters}}};

static Stop run(Thread *thread, const Grid *grid) {{
  static void *const places[] = {{&&{name}_start, {places}}};
  register Register *r = thread->registers;
  goto *places[thread->position];
{body}
}}

const Kernel kernel = {{
  "{name}", run, {threads}, {registers}, {local_size}, {parameter_count}, parameters, tables, sizeof tables
}};
"""


def translate(ptx):
    """Returns C that defines a `Kernel` named `kernel`. Raises NotImplementedError for PTX that it does not know."""
    tables, functions = parse(ptx)
    (entry,) = (function for function in functions if function.is_entry)
    scope = Scope(functions)
    # The launch copies the kernel's arguments to the start of each thread's local memory.
    parameters = [f"{{{scope.declare_local(parameter)}, {parameter.size}}}" for parameter in entry.parameters]
    for table in tables:
        scope.declare_table(table)
    for function in functions:
        if not function.is_entry:
            _declare_interface(function, scope)
    body = [line for function in functions for line in _print_function(function, scope)]
    return _PROGRAM.format(
        name=entry.name,
        tables=", ".join(map(str, scope.tables)),
        parameters=", ".join(parameters),
        parameter_count=len(parameters),
        places=", ".join(f"&&resume_{number + 1}" for number in range(scope.stops)),
        body="\n".join(body),
        threads=re.search(r"\.(?:reqntid|maxntid) (\d+)", entry.attributes)[1],
        registers=len(scope.registers),
        local_size=scope.local_size,
    )


def _declare_interface(function, scope):
    for parameter in function.parameters:
        scope.declare_local(parameter)
    # Every function gives its result the same name, so callers know it by the function's name as well.
    for result in function.results:
        scope.declare_local(Variable(f"{function.name}.{result.name}", result.size, b""))


def _print_function(function, scope):
    scope.function = function
    for result in function.results:
        scope.addresses[result.name] = scope.addresses[f"{function.name}.{result.name}"]
    yield f"{scope.label('start')}:;"
    for statement in function.statements:
        try:
            yield _print_statement(statement, scope)
        except (NotImplementedError, LookupError, ValueError, AttributeError) as error:
            raise NotImplementedError(f"the simulator cannot translate `{statement}`: {error}") from error
    yield "sim_trap();"


def _print_statement(statement, scope):
    if statement.endswith(":"):
        return f"{scope.label(statement[:-1])}:;"
    if statement.startswith(".reg"):
        scope.declare_registers(statement)
        return ""
    if statement.startswith((".local", ".param")):
        scope.declare_local(Variable.parse(statement))
        return ""
    instruction = Instruction.parse(statement)
    # Lanes that skip an access stop there too, to keep step with the others.
    turn = scope.stop("AT_MEMORY") if memory.is_global_access(instruction) else ""
    code = print_instruction(instruction, scope)
    if instruction.guard:
        code = f"if ({scope.read(instruction.guard, 'pred')}) {{ {code} }}"
    return f"{turn} {code}  // {statement}"
