"""`fusedstep run` on plain scripts. Each process takes seconds to start, so one script checks many things."""

import os
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusedstep as fs
from fusedstep.cli import main
from fusedstep.integrations import takeover

RUN = [sys.executable, "-m", "fusedstep", "run"]


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return str(path)


def call(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)


def test_torchs_optimizers_become_ours_even_in_a_process_that_the_script_starts(tmp_path, capfd, monkeypatch):
    """As are the other ranks under Lightning's DDP and under `torch.multiprocessing.spawn`."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    child = """
        import sys
        assert "torch" not in sys.modules and "fusedstep" not in sys.modules
        import abc, copy, inspect, pickle
        import torch
        from torch.optim.adamw import AdamW
        import fusedstep as fs

        params = [torch.ones(4, requires_grad=True)]
        for _ in range(2):
            optimizer = AdamW(params, 0.5, betas=(0.5, 0.75), fused=True)
        assert type(optimizer) is type(copy.deepcopy(optimizer)) is fs.AdamW
        assert [optimizer.defaults[key] for key in ("lr", "betas", "state_format")] == [0.5, (0.5, 0.75), "bf16"]
        assert isinstance(optimizer, torch.optim.AdamW) and isinstance(optimizer, torch.optim.Adam)
        assert not isinstance(optimizer, torch.optim.SGD) and not isinstance([], AdamW)
        assert list(inspect.signature(AdamW).parameters)[:2] == ["params", "lr"]
        assert pickle.loads(pickle.dumps(AdamW)) is AdamW

        class Mine(AdamW, abc.ABC):
            pass

        assert type(Mine(params)) is Mine and isinstance(Mine(params), AdamW) and not isinstance(optimizer, Mine)
        assert type(torch.optim.LBFGS(params)) is torch.optim.LBFGS
        sys.exit(7)
    """
    script = write(tmp_path / "start.py", "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))")
    words = [script, sys.executable, write(tmp_path / "train.py", child)]
    assert main(["run", "--optimizer", "state_format=bf16", *words]) == 7
    assert capfd.readouterr().err == "fusedstep: replaced torch.optim.AdamW with fusedstep.AdamW (state_format=bf16)\n"
    assert not list(tmp_path.glob("fusedstep-*"))


@pytest.mark.parametrize("target", [["train.py"], pytest.param(["-m", "train"], marks=pytest.mark.slow)])
def test_arguments_and_tracebacks_are_as_without_it(tmp_path, target):
    write(tmp_path / "train.py", "import sys; print(__name__, sys.argv, sys.path, sys.flags, sys.seen); 1 / 0")
    (tmp_path / "site").mkdir()
    write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.seen = True")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    words = [*target, "--optimizer", "x", "--", "-m", "-h", "two words", ""]
    ours, usual = (
        call(sys.executable, "-B", *start, *words, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})
        for start in (RUN[1:], [])
    )
    assert "True" in usual.stdout and "ZeroDivisionError" in usual.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (usual.returncode, usual.stdout, usual.stderr)


@pytest.mark.skipif(os.name != "posix", reason="elsewhere the script is a child process")
def test_a_signal_reaches_the_script(tmp_path):
    script = write(tmp_path / "train.py", "import os, time; print(os.getpid(), flush=True); time.sleep(300)")
    with subprocess.Popen([*RUN, script], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.terminate()
    assert (pid, process.returncode) == (process.pid, -signal.SIGTERM)


def test_it_warns_if_it_replaced_nothing(tmp_path, capfd):
    assert main(["run", write(tmp_path / "train.py", "")]) == 0
    assert "warning: nothing was replaced" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a script"),
        (["missing.py"], "cannot open missing.py"),
        (["--optimizer", "muno", __file__], "did you mean 'muon'"),
        (["--optimizer", "state_fromat=int8", __file__], "did you mean 'state_format'"),
        (["--optimizer", "state_format=int9", __file__], "invalid state_format"),
        (["--optimizer", "x" * 5000, __file__], "the limit is 4,096"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(words, cause, capfd):
    assert main(["run", *words]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert cause in line


def taken_over(original, spec, *args, **kwargs):
    launch = SimpleNamespace(spec=spec, trainer=None, say=print, replaced=print)
    return takeover.optimizer(original, args, kwargs, launch)


@pytest.mark.parametrize("name", sorted(set(torch.optim.__all__) & set(fs.__all__) - {"Optimizer"}))
def test_without_a_spec_every_option_is_the_scripts(name):
    original, params = getattr(torch.optim, name), [torch.ones(2, 2)]
    theirs = original(params, 0.25).defaults
    ours = taken_over(original, "", params, 0.25)
    assert type(ours) is getattr(fs, name)
    assert {key: ours.defaults.get(key, value) for key, value in theirs.items()} == theirs


def test_another_rule_keeps_only_the_options_that_mean_the_same():
    groups = [{"params": torch.ones(1), "lr": 0.5, "betas": (0.1, 0.2), "name": "head"}, {"params": [torch.ones(1)]}]
    lion = taken_over(torch.optim.AdamW, "lion", groups, lr=0.25, eps=1e-3)
    found = [[group.get(key) for key in ("lr", "betas", "weight_decay", "name")] for group in lion.param_groups]
    assert found == [[0.5, (0.9, 0.99), 0.01, "head"], [0.25, (0.9, 0.99), 0.01, None]]
    assert lion.param_groups[0] is groups[0]
    assert taken_over(torch.optim.AdamW, "nadam,lr=2", [torch.ones(1)], eps=1e-3).defaults["eps"] == 1e-3
    with pytest.raises(TypeError, match="ordered collection"):
        taken_over(torch.optim.AdamW, "", [{"params": {torch.ones(1)}}])
    with pytest.warns(UserWarning, match="the spec's lr has no effect"):
        taken_over(torch.optim.AdamW, "lr=2", [{"params": [torch.ones(1)], "lr": 0.5}])


def test_what_we_cannot_do_is_left_to_torch():
    assert taken_over(torch.optim.Adam, "", [torch.ones(1)], differentiable=True) is None
    assert taken_over(torch.optim.Adam, "", [torch.ones(1)], no_such_option=1) is None


def network():
    return nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16), nn.Linear(16, 16))


@pytest.mark.parametrize("cls", [fs.Muon, fs.SOAP])
def test_a_routed_rule_finds_the_model(cls):
    pair, name = nn.ModuleDict({"generator": network(), "critic": network()}), cls.rule_name
    takeover.check(spec := f"{name},embedding_lr=0.5")
    ours = taken_over(torch.optim.AdamW, spec, pair.generator.parameters(), betas=(0.5, 0.75))
    assert ours.routing == cls.for_model(pair.generator).routing
    assert {group["betas"] for group in ours.param_groups if not group[f"use_{name}"]} == {(0.5, 0.75)}
    assert [group["param_names"] for group in ours.param_groups if group["lr"] == 0.5] == [["0.weight"]]


def test_muon_finds_several_models():
    first, second, scale = network(), network(), torch.ones(1, requires_grad=True)
    muon = taken_over(torch.optim.AdamW, "muon", [*first.parameters(), *second.parameters(), scale])
    assert muon.routing == fs.Muon.for_model(nn.ModuleList([first, second])).routing | {"group0.10": "adamw"}
    with pytest.raises(ValueError, match="no module holds these"):
        taken_over(torch.optim.AdamW, "muon", [scale])
