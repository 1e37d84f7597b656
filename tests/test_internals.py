"""torch's private names stay in a few modules, and still mean what those take them to mean.

`tests/distributed/` exercises those of DDP, FSDP2 and DTensor, and its test_missing_names.py takes them away.
"""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedstep as fs
from fusedstep.compat import internals
from fusedstep.parallel import fsdp, reducer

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


def test_every_private_name_is_listed_to_be_looked_up():
    owners = (internals, reducer, fsdp, fsdp._FsdpUpTo214, fsdp._FsdpFrom215)
    lists = [names for owner in owners for key, names in vars(owner).items() if key.endswith("_NAMES")]
    listed = {part for names in lists for name in names for part in name.split(".")}
    paths = [path for name in KEEPERS for path in intrusions((SOURCE / name).read_text("utf-8"))]
    used = {name for path in paths if is_private(name := path.rpartition(".")[2])}
    # We only write the first, and the next two may be absent. Of the last two, either is enough.
    unlisted = {"_opt_called", "_is_flat_param", "_fsdp_flattened", "_fsdp_param_groups", "_fsdp_param_group"}
    unlisted |= {"_cuda_getDevice", "_cuda_getCurrentRawStream"}  # only builds for GPUs have them
    unlisted |= {"_no_weight_decay"}  # a mark that users put on a parameter, and torch does not have
    assert used - listed == unlisted


def test_a_torch_that_lacks_a_name_is_refused_at_import():
    program = "import torch; del torch._C._autograd._top_saved_tensors_default_hooks; import fusedstep"
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert errors.count("Traceback") == 1
    assert errors.splitlines()[-1] == (
        f"ImportError: torch {torch.__version__} lacks torch._C._autograd._top_saved_tensors_default_hooks, "
        "which fusedstep needs. This fusedstep knows the internals of torch 2.11 to 2.16: "
        "install one of those versions, or a newer fusedstep."
    )


@pytest.mark.parametrize(
    "path",
    [
        "torch._foreach_addcdiv_",
        "torch._compile._disable_dynamo",
        "torch._C._dynamo.eval_frame.get_eval_frame_callback",
        "fusedstep.compat.internals._optimizers._global_optimizer_post_hooks",
    ],
)
def test_each_kind_of_missing_name_is_named(path, monkeypatch):
    monkeypatch.delattr(path)
    with pytest.raises(ImportError, match=rf"{re.escape(path.rpartition('.')[2])}, .* torch 2.11 to 2.16"):
        internals.require_basics()


def test_a_missing_attribute_of_torchs_optimizers_is_named(monkeypatch):
    def construct(self, *arguments, original=torch.optim.Optimizer.__init__):
        original(self, *arguments)
        del self._optimizer_step_pre_hooks

    monkeypatch.setattr(torch.optim.Optimizer, "__init__", construct)
    with pytest.raises(ImportError, match=r"lacks Optimizer\._optimizer_step_pre_hooks, "):
        internals.require_basics()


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
