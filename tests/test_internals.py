"""torch's private names stay in a few modules, and still mean what those take them to mean.

`tests/distributed/` exercises those of DDP, FSDP2 and DTensor.
"""

import ast
from pathlib import Path

import torch

import fusedstep as fs
from fusedstep.compat import internals

SOURCE = Path(fs.__file__).parent
KEEPERS = {"compat/internals.py", "compat/modes.py", "parallel/ddp.py", "parallel/reducer.py", "parallel/fsdp.py"}
NAMED_TUPLES = {"_fields", "_make", "_replace"}


def test_no_other_module_reaches_into_private_members():
    found = []
    for path in SOURCE.rglob("*.py"):
        name, tree = path.relative_to(SOURCE).as_posix(), ast.parse(path.read_text(encoding="utf-8"))
        if name in KEEPERS or name.startswith(("integrations/", "cli/bench/")):  # those stand in for other libraries
            continue
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls", "super()")}
        own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)} | NAMED_TUPLES
        private = {node.attr for node in attributes if node.attr.startswith("_") and not node.attr.endswith("__")}
        found += [f"{name}: {attribute}" for attribute in private - own]
    assert not found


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
