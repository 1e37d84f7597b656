"""Cuts PTX into functions, statements and operands."""

import re
from dataclasses import dataclass

_TYPE = re.compile(r"(bf|[fsu])16x2|[bsu](8|16|32|64)|f(32|64)|b?f16|pred")
_NOISE = re.compile(r"//.*|^\s*\.(loc|file|pragma)\b.*", re.MULTILINE)
_FUNCTION = re.compile(
    r"\.(?P<kind>entry|func)\s+(\((?P<results>[^)]*)\)\s*)?(?P<name>[\w$]+)\s*"
    r"(\((?P<parameters>[^)]*)\))?(?P<attributes>[^{;]*)\{"
)
# Braces between statements only open and close scopes. Those within a statement hold vectors.
_STATEMENT = re.compile(r"[\s{};]*([\w$]+:(?!:)|[^;{}\s][^;]*)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+")
_VARIABLE = re.compile(r"(?P<directives>.*?)(?P<name>[\w$]+)(\[(?P<count>\d*)\])?(\s*=\s*(?P<values>.*))?", re.DOTALL)


def bits_of(type_):
    if type_ == "pred":
        return 8
    return 32 if type_.endswith("x2") else int(type_.lstrip("bsuf"))


def items_of(operand):
    """The members of a vector such as `{%r1, %r2}`, or of a call's list. A plain operand is a list of one."""
    return operand.strip("{}()").replace(",", " ").split()


@dataclass
class Instruction:
    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]

    @classmethod
    def parse(cls, text):
        guard, name, operands = _INSTRUCTION.fullmatch(text).groups()
        opcode, *suffixes = name.split(".")
        types = [suffix for suffix in suffixes if _TYPE.fullmatch(suffix)]
        modifiers = [suffix for suffix in suffixes if suffix not in types]
        return cls(guard, opcode, modifiers, types, _OPERAND.findall(operands))

    @property
    def type(self):
        return self.types[-1]

    def has(self, modifier):
        return modifier in self.modifiers

    def choice(self, options):
        """The first modifier that is one of `options`, or None."""
        return next((modifier for modifier in self.modifiers if modifier in options), None)


@dataclass
class Variable:
    name: str
    size: int
    content: bytes

    @classmethod
    def parse(cls, text):
        match = _VARIABLE.fullmatch(text.strip())
        width = bits_of(_TYPE.search(match["directives"].replace(".", " "))[0]) // 8
        values = [int(value, 0) % 256**width for value in items_of(match["values"] or "")]
        content = b"".join(value.to_bytes(width, "little") for value in values)
        size = width * int(match["count"] or 1)
        return cls(match["name"], size, content.ljust(size, b"\0"))


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Variable]
    parameters: list[Variable]
    attributes: str
    statements: list[str]


def parse(ptx):
    """Returns a module's tables of constants and its functions."""
    text = _NOISE.sub("", ptx)
    tables = [Variable.parse(match[1]) for match in re.finditer(r"^\.(?:global|const) ([^;]*);", text, re.MULTILINE)]
    return tables, [_function(match, text) for match in _FUNCTION.finditer(text)]


def _function(match, text):
    body = text[match.end() : _closing_brace(text, match.end())]
    statements = [" ".join(statement.split()) for statement in _STATEMENT.findall(body)]
    results, parameters = _variables(match["results"]), _variables(match["parameters"])
    return Function(match["name"], match["kind"] == "entry", results, parameters, match["attributes"], statements)


def _variables(declarations):
    return [Variable.parse(text) for text in (declarations or "").split(",") if text.strip()]


def _closing_brace(text, start):
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("a function in the PTX does not end")
