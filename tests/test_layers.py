"""Imports go one way, only public modules lie loose, and no two modules or classes share a name."""

import ast
from collections import Counter
from functools import cache
from pathlib import Path

import fusedstep as fs

SOURCE = Path(fs.__file__).parent
# From the bottom up, as in docs/architecture.md. A module may import from its own layer and from lower ones.
LAYERS = [
    ["util"],
    ["compiler"],
    ["clip", "schedules", "loss_scale", "spike_guard"],
    ["backends"],
    ["options"],
    ["parallel"],
    ["state"],
    ["report", "diagnose.metrics"],
    ["engine", "diagnose"],
    ["weights"],
    ["optimizer"],
    ["rules"],
    ["spec"],
    ["stepper", "loggers", "sizing"],
    ["integrations"],
    ["cli"],
]
PUBLIC = {"__init__", "__main__", "optimizer", "options", "report", "clip", "schedules", "spec"}
PUBLIC |= {"loss_scale", "spike_guard"}
TREES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in SOURCE.rglob("*.py")
}


def imports(module):
    """Those that run when it is imported: not the ones for a type checker, nor those inside functions."""
    for node in TREES[module].body:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fusedstep."):
            package = node.module.removeprefix("fusedstep.")
            yield from (f"{package}.{n.name}" if f"{package}.{n.name}" in TREES else package for n in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module == "fusedstep":
            yield from (name.name for name in node.names if name.name in TREES)


@cache
def layer(module):
    """A module of compat/ stands just as high as the highest one that it imports."""
    if module.partition(".")[0] == "compat":
        return max(map(layer, imports(module)), default=0)
    return next(k for k, names in enumerate(LAYERS) if any(f"{module}.".startswith(f"{name}.") for name in names))


def test_imports_go_one_way():
    modules = TREES.keys() - {"__init__", "__main__"}
    assert [(module, other) for module in modules for other in imports(module) if layer(other) > layer(module)] == []
    assert layer("compat.internals") == 0


def test_only_public_modules_lie_loose():
    assert {path.stem for path in SOURCE.glob("*.py")} == PUBLIC


def test_no_two_modules_or_classes_of_the_library_share_a_name():
    """Each command in cli/ is a program with a namespace of its own."""
    library = {name: tree for name, tree in TREES.items() if not name.startswith("cli.")}
    files = Counter(name.rpartition(".")[2] for name in library if not (SOURCE / name.replace(".", "/")).is_dir())
    classes = Counter(node.name for tree in library.values() for node in tree.body if isinstance(node, ast.ClassDef))
    classes["Value"] -= 1  # `clip.Value` and `rules.Value` are both released
    assert [name for name, count in (files + classes).items() if count > 1] == []
