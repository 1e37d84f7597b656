"""What a release let users call and save still works: its signatures, state dicts, pickles and the demo's file."""

import io
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
from released_runs import DEMO, DEMO_ENDS_AT, DEMO_SAVED_AT, ENDS_AT, RUNS, SAVED_AT, feed, signatures
from twin import assert_same_but_for_rounding

from fusedstep.cli import main

RELEASE = Path(__file__).parents[1] / "data" / "release-201b291"


@pytest.fixture(scope="module")
def saved():
    return torch.load(RELEASE / "runs.pt", weights_only=True)


def assert_continues(params, target, expected, name=""):
    start = [getattr(target, "master", torch.clone)(param) for param in params]
    found = feed(params, target, range(SAVED_AT, ENDS_AT))
    if name.endswith((" bf16", " int8")):
        assert_same_but_for_rounding(found[0], expected[0], start)
        found, expected = found[1:], expected[1:]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", RUNS)
def test_a_state_dict_continues_its_run(name, saved):
    params, target = RUNS[name]()
    target.load_state_dict(saved[name]["state"])
    for param, weight in zip(params, saved[name]["weights"], strict=True):
        param.data.copy_(weight)
    assert_continues(params, target, saved[name]["later"], name)


@pytest.mark.parametrize("name", RUNS)
def test_a_pickle_continues_its_run(name, saved):
    params, target = torch.load(io.BytesIO(saved[name]["pickle"].numpy()), weights_only=False)
    assert_continues(params, target, saved[name]["later"], name)


def test_the_demo_resumes(tmp_path, capsys):
    file = shutil.copy(RELEASE / "demo.pt", tmp_path)
    assert main(["demo", str(RELEASE / "demo.txt"), *DEMO, "--steps", str(DEMO_ENDS_AT), "--resume", file]) == 0
    out = capsys.readouterr().out
    assert f"at step {DEMO_SAVED_AT}" in out
    # The release's own loss. Matrix products differ between CPUs; without its momentum the run ends above 3.
    assert float(re.search(r"held-out loss: (\S+)", out)[1]) == pytest.approx(2.8604, abs=0.01)


def test_every_call_that_was_valid_still_is():
    now = signatures()
    for name, before in json.loads((RELEASE / "signatures.json").read_text()).items():
        assert name in now
        if before is None:
            continue
        positional = [parameter for parameter in before if "POSITIONAL" in parameter[1]]
        assert now[name][: len(positional)] == positional, name
        assert [parameter for parameter in before if parameter not in now[name]] == [], name
        added = [parameter for parameter in now[name] if parameter not in before]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("demo", "--steps --precision --resume --optimizer --logdir --parallel --seed"),
        ("bench", "--suite --device --repeats --quick --json --chart"),
    ],
)
def test_the_commands_keep_their_flags(command, flags, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(flags.split()) <= set(re.findall(r"--\w+", capsys.readouterr().out))


class Names(pickle.Unpickler):
    def __init__(self, content):
        super().__init__(io.BytesIO(content))
        self.found = set()

    def find_class(self, module, name):
        self.found.add(f"{module}.{name}")
        return super().find_class(module, name)


@pytest.mark.parametrize("name", RUNS)
def test_a_new_pickle_names_only_what_is_public(name):
    params, target = RUNS[name]()
    feed(params, target, range(SAVED_AT))
    reader = Names(pickle.dumps((params, target)))
    assert_continues(*reader.load(), feed(params, target, range(SAVED_AT, ENDS_AT)))
    ours = {path for path in reader.found if path.startswith("fusedstep")}
    assert ours and ours <= signatures().keys()
