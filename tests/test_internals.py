"""torch's private names stay in a few modules, and still mean what those take them to mean.

`tests/distributed/` exercises those of DDP, FSDP2 and DTensor.
"""

import ast
from pathlib import Path

import pytest
import torch

import fusedstep as fs
from fusedstep.compat import internals

SOURCE = Path(fs.__file__).parent
KEEPERS = {"compat/internals.py", "compat/modes.py", "parallel/ddp.py", "parallel/reducer.py", "parallel/fsdp.py"}
SELF = ("self", "cls", "super()")
NAMED_TUPLES = {"_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def defined_in(cls):
    """The names that a class's body binds, and those that its methods set on `self` or `cls`."""
    names = {node.name for node in cls.body if isinstance(node, ast.FunctionDef)}
    for statement in cls.body:
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) in SELF:
                names.add(node.attr)
            elif isinstance(node, ast.Name) and isinstance(statement, ast.Assign | ast.AnnAssign):
                names.add(node.id)
    return names


def intrusions(source, is_home=False):
    """The private names that a module uses, though they are another's.

    A class may use its own members on any object, and those that it inherits on itself. With `is_home`, the module's
    functions may use its classes' members too.
    """
    tree, found = ast.parse(source), set()
    classes = {node: defined_in(node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    for statement in tree.body:
        own = set().union(*classes.values()) if is_home else classes.get(statement, set())
        for node in ast.walk(statement):
            if isinstance(node, ast.Attribute) and node.attr not in NAMED_TUPLES:
                owner, name = ast.unparse(node.value), node.attr
            elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr", "delattr"):
                owner, name = ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))
            elif isinstance(node, ast.Import | ast.ImportFrom):
                paths = [f"{getattr(node, 'module', None) or ''}.{alias.name}".lstrip(".") for alias in node.names]
                found.update(path for path in paths if any(map(is_private, path.split("."))))
                continue
            else:
                continue
            # The engine is the one member that even a subclass must ask for, with `engine_of`.
            is_allowed = owner in SELF and (name != "_engine" or name in own)
            if is_private(name) and not is_allowed and (name not in own or (name == "_engine" and not is_home)):
                found.add(f"{owner}.{name}")
    return sorted(found)


def test_no_other_module_reaches_into_private_members():
    found = []
    for path in SOURCE.rglob("*.py"):
        name = path.relative_to(SOURCE).as_posix()
        reached = intrusions(path.read_text(encoding="utf-8"), is_home=name == "optimizer.py")
        if name in KEEPERS or name.startswith(("integrations/", "cli/bench/")):  # those stand in for other libraries
            reached = [each for each in reached if each.endswith("._engine")]
        found += [f"{name}: {each}" for each in reached]
    assert not found


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("class A:\n def f(self, o):\n  self._engine = o._engine", ["o._engine"]),
        ("class A(Optimizer):\n def f(self):\n  return self._engine", ["self._engine"]),
        ("class A:\n def _f(self): pass\ndef g(t):\n return t._f", ["t._f"]),
        ("getattr(t, '_version', 0)", ["t._version"]),
        ("from torch._C import x\nfrom torch import _dynamo", ["torch._C.x", "torch._dynamo"]),
        ("class A:\n def f(self, other):\n  self._x = other._x + self._inherited", []),
    ],
)
def test_the_search_finds_what_it_should(source, expected):
    assert intrusions(source) == expected


def test_the_c_interface_is_there():
    assert all(internals.c_functions().values())


def test_tensors_have_their_versions_and_sparse_parts():
    tensor = torch.ones(2)
    internals.copy_all([tensor], [torch.zeros(2)])
    assert (tensor.tolist(), internals.version(tensor)) == ([0, 0], 1)
    repeated = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in internals.sparse_parts(repeated)] == [[[1, 1]], [2, 3]]


def test_hooks_and_the_profiler_are_noticed():
    param = torch.ones(1)
    optimizer, param.grad = fs.SGD([param]), torch.ones(1)
    assert not internals.is_watched(optimizer)
    with optimizer.register_step_pre_hook(print), optimizer.register_load_state_dict_post_hook(repr):
        assert internals.is_watched(optimizer)
        assert (internals.step_hooks(optimizer), internals.load_hooks(optimizer)) == (([print], []), ([], [repr]))
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.events()]
