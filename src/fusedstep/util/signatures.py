"""Spells out what a function's `**keywords` take, for `help`, `inspect` and `typing.get_type_hints`."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from typing import Any

_WIDTH = 112  # of a docstring's lines, which `help` indents further
_EXAMPLE = "\n\nExample:\n"


def named(function: Callable[..., object]) -> list[Parameter]:
    """The arguments that can be passed by name, without the first, which is `self` or what the function works on."""
    _, *rest = inspect.signature(function).parameters.values()
    return [argument for argument in rest if argument.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]


def variable_keywords(function: object) -> str | None:
    """The name after `**`, if this is a Python function that has one."""
    if not inspect.isfunction(function):
        return None
    arguments = inspect.signature(function).parameters.values()
    return next((argument.name for argument in arguments if argument.kind is Parameter.VAR_KEYWORD), None)


def declare(function: Any, arguments: Iterable[Parameter]) -> None:
    """Gives `function` a signature with these arguments, and their annotations. How it is called does not change."""
    signature = inspect.signature(function).replace(parameters=list(arguments))
    annotated = (argument for argument in signature.parameters.values() if argument.annotation is not Parameter.empty)
    function.__signature__ = signature
    function.__annotations__ = {argument.name: argument.annotation for argument in annotated} | function.__annotations__


def add_keywords(function: Callable[..., object], keywords: Iterable[Parameter]) -> list[str]:
    """Shows `keywords` before the function's `**`, but for those that it names itself. Returns the added names."""
    *own, variable = inspect.signature(function).parameters.values()
    taken = {argument.name for argument in (*own, variable)}
    added = [keyword.replace(kind=Parameter.KEYWORD_ONLY) for keyword in keywords if keyword.name not in taken]
    declare(function, [*own, *added, variable.replace(annotation=Parameter.empty)])
    return [keyword.name for keyword in added]


def section(title: str, meanings: Mapping[str, str]) -> str:
    """A docstring's list of arguments."""
    lines = [f"{title}:"]
    for name, meaning in meanings.items():
        lines += textwrap.wrap(f"{name}: {meaning}", _WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)


def with_section(docstring: str | None, text: str) -> str:
    """The docstring with `text` as a further section, which comes before the example if there is one."""
    before, heading, after = inspect.cleandoc(docstring or "").partition(_EXAMPLE)
    return f"{before}\n\n{text}{heading}{after}".lstrip()
