"""What each release let users call, read and save still works. write.py has written the releases' files."""

import functools
import io
import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from distributed.world import on_ranks
from released_interface import describe, keys, signatures
from released_ranks import resume_checkpoint, resume_window
from released_runs import DEMO, DEMO_ENDS_AT, DEMO_SAVED_AT, ENDS_AT, RUNS, SAVED_AT, SINCE_201B291, feed
from twin import assert_same_but_for_rounding

from fusedstep.cli import main

DATA = Path(__file__).parents[1] / "data"
SAVED_RUNS = {"201b291": SINCE_201B291, "107d6d7": RUNS}
every_saved_run = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release, runs in SAVED_RUNS.items() for name in runs]
)


def every_release_with(file):
    """Later releases have more kinds of file. The test gets each one's `path`."""
    paths = sorted(DATA.glob(f"release-*/{file}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=[path.parent.name for path in paths])


@functools.cache
def saved_runs(release):
    return torch.load(DATA / f"release-{release}" / "runs.pt", weights_only=True)


@every_release_with("runs.pt")
def test_every_saved_run_is_tested(path):
    release = path.parent.name.removeprefix("release-")
    assert saved_runs(release).keys() == SAVED_RUNS[release].keys()


def assert_continues(params, target, expected, has_other_noise=False):
    start = [getattr(target, "master", torch.clone)(param) for param in params]
    found = feed(params, target, range(SAVED_AT, ENDS_AT))
    if has_other_noise:
        assert_same_but_for_rounding(found[0], expected[0], start)
        found, expected = found[1:], expected[1:]
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def assert_continues_saved_run(params, target, release, name):
    saved = saved_runs(release)[name]
    assert getattr(target, "routing", None) == saved.get("routing")
    # Format version 2 changed the noise with which moments are rounded.
    has_other_noise = release == "201b291" and name.endswith((" bf16", " int8"))
    assert_continues(params, target, saved["later"], has_other_noise)


@every_saved_run
def test_a_state_dict_continues_its_run(release, name):
    saved = saved_runs(release)[name]
    params, target = RUNS[name]()
    target.load_state_dict(saved["state"])
    for param, weight in zip(params, saved["weights"], strict=True):
        param.data.copy_(weight)
    assert_continues_saved_run(params, target, release, name)


@every_saved_run
def test_a_pickle_continues_its_run(release, name):
    params, target = torch.load(io.BytesIO(saved_runs(release)[name]["pickle"].numpy()), weights_only=False)
    assert_continues_saved_run(params, target, release, name)


def resume_on_two_ranks(directory):
    for name, later in torch.load(directory / "later.pt", weights_only=True).items():
        found = resume_checkpoint(name, directory / name)
        torch.testing.assert_close(found, later, rtol=0, atol=1e-6, msg=f"{name}: {{}}".format)
    for name, saved in torch.load(directory / f"windows-{dist.get_rank()}.pt", weights_only=True).items():
        found = resume_window(name, saved["state"])
        torch.testing.assert_close(found, saved["later"], rtol=0, atol=1e-10, msg=f"{name}: {{}}".format)


@every_release_with("ranks.zip")
def test_distributed_checkpoints_and_half_filled_windows_continue_their_runs(path, tmp_path):
    shutil.unpack_archive(path, tmp_path)
    on_ranks(2, resume_on_two_ranks, tmp_path)


@every_release_with("demo.pt")
def test_the_demo_resumes(path, tmp_path, capsys):
    file = shutil.copy(path, tmp_path)
    assert main(["demo", str(path.with_name("demo.txt")), *DEMO, "--steps", str(DEMO_ENDS_AT), "--resume", file]) == 0
    out = capsys.readouterr().out
    assert f"at step {DEMO_SAVED_AT}" in out
    # The releases' own loss. Matrix products differ between CPUs; without its momentum the run ends above 3.
    assert float(re.search(r"held-out loss: (\S+)", out)[1]) == pytest.approx(2.8604, abs=0.01)


def broken_calls(before, now, hidden=None):
    """How a call that fitted the parameters `before` may not fit `now`, or may mean something else.

    `hidden` has the keywords that a `**` parameter took, where those are known.
    """
    by_name = {name: (kind, default) for name, kind, default in now}
    kinds = {kind for _, kind, _ in now}
    faults = []
    for position, (name, kind, default) in enumerate(before):
        new_kind, new_default = by_name.get(name, (None, None))
        if kind == "VAR_KEYWORD":
            fits = kind in kinds or (hidden is not None and set(hidden) <= by_name.keys())
        elif kind == "VAR_POSITIONAL":
            fits = position < len(now) and now[position][1] == kind
        else:
            is_in_place = kind == "KEYWORD_ONLY" or (position < len(now) and now[position][0] == name)
            fits = is_in_place and new_kind in (kind, "POSITIONAL_OR_KEYWORD") and default in (None, new_default)
        if not fits:
            faults.append(f"{name} has changed")
    old_names = {name for name, _, _ in before}
    required = [name for name, kind, default in now if default is None and not kind.startswith("VAR")]
    return faults + [f"{name} is new and has no default" for name in required if name not in old_names]


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        (lambda a, b=1, *, c=2, **others: 0, False),
        (lambda a=0, b=1, c=2, *, seed=0, more=0: 0, False),
        (lambda a, b=1, *, c=2, more=0: 0, True),
        (lambda a, more=0, b=1, *, c=2, **keywords: 0, True),
        (lambda a, *, b=1, c=2, **keywords: 0, True),
        (lambda a, /, b=1, *, c=2, **keywords: 0, True),
        (lambda a, b=3, *, c=2, **keywords: 0, True),
        (lambda a, b=1, *, c, **keywords: 0, True),
        (lambda a, b=1, **keywords: 0, True),
        (lambda a, b=1, *, c=2, more, **keywords: 0, True),
    ],
)
def test_broken_calls_are_told_from_additions(now, is_broken):
    before = describe(lambda a, b=1, *, c=2, **keywords: 0)
    assert bool(broken_calls(before, describe(now), hidden=["seed"])) == is_broken


@every_release_with("signatures.json")
def test_every_call_that_was_valid_still_is(path):
    now, taken = signatures(), json.loads((DATA / "release-107d6d7" / "keys.json").read_text())
    for name, before in json.loads(path.read_text()).items():
        assert name in now
        if before is not None:
            hidden = taken.get(f"keywords of {name.removeprefix('fusedstep.')}")
            assert not broken_calls(before, now[name], hidden), name


@every_release_with("keys.json")
def test_keywords_flags_and_the_keys_of_all_output_stay(path, tmp_path):
    now = keys(tmp_path)
    lost = {title: set(names) - set(now[title]) for title, names in json.loads(path.read_text()).items()}
    assert not {title: names for title, names in lost.items() if names}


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
