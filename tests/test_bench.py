"""The benchmark's structure and arithmetic, at tiny sizes. Nothing here depends on how long anything takes."""

import functools
import json
import math
import os
import sys
import types

import pytest
import torch

import fusedstep as fs
from fusedstep.cli import main
from fusedstep.cli.bench import SUITES, command, gpt2, instructions, libraries, machine, ours, text, timing, torch_peers
from fusedstep.cli.bench.plain_soap import PERIOD, PlainSOAP
from fusedstep.cli.bench.results import Case, Figure, Results, Section, at_least, at_most, median, speed_up
from fusedstep.cli.bench.roof import FoldingRoof, Roof
from fusedstep.cli.bench.suites import core, formats, matrices, memory, muon, originals, rules, small, startup  # noqa: F401
from fusedstep.cli.bench.workload import LIMIT, Setup, Workload, elements

QUICK = Setup(torch.device("cpu"), repeats=1, quick=True)
SHAPES = [(300, 257), (768,), (5, 3)]


@pytest.fixture(autouse=True)
def no_other_libraries(monkeypatch):
    """Where they are installed, they take minutes to build their kernels."""
    monkeypatch.setattr(libraries, "DEEPSPEED", libraries.Library("absent_library", "Adam"))
    monkeypatch.setattr(libraries, "EIGHT_BIT", ())


def measured(suite, setup=QUICK):
    section = command.measure(suite, setup)
    assert not section.failed and not section.skipped
    assert all(math.isfinite(figure.value) for figure in section.figures)
    return section.figures


def judged(suite):
    """The figures that have targets, which the command drops from a quick run."""
    module = sys.modules[f"fusedstep.cli.bench.suites.{suite}"]
    found = [(case.name, each) for case in module.cases(QUICK) for each in case.measure()]
    return [(name, each.target.bound) for name, each in found if isinstance(each, Figure) and each.target]


# The workload


def test_the_shapes_are_gpt2s():
    assert (elements(gpt2.SMALL.shapes), len(gpt2.SMALL.shapes)) == (124_439_808, 148)
    assert elements(gpt2.XL.shapes) == 1_557_611_200
    assert [tuple(p.shape) for p in gpt2.Model(gpt2.TINY, torch.float32).parameters()] == gpt2.TINY.shapes


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_move_and_outlast_torchs_clipping(dtype):
    load = Workload(SHAPES, dtype, QUICK)
    params, addresses = load.weights(), []
    for _ in range(5):
        load.feed(params)
        addresses += [p.grad.data_ptr() for p in params]
        assert 20 < torch.nn.utils.clip_grad_norm_(params, LIMIT) < 40
    assert len(set(addresses)) == len(addresses)
    assert all(address % 64 == 0 for address in addresses)


def test_a_race_interleaves_and_takes_medians_after_warming_up():
    log, costs = [], {"a": iter([99, 99, 1, 9, 2]), "b": iter([99, 99, 7, 5, 6])}

    def step(name):
        log.append(name)
        return next(costs[name])

    a, b = (timing.Contender(name, lambda: log.append("."), functools.partial(step, name)) for name in "ab")
    assert timing.race([a, b], 3, lambda work: work()) == {a: 2, b: 6}
    assert "".join(log) == ".a.b.b.a.a.b.b.a.a.b"


def test_the_fastest_form_is_chosen():
    forms = [timing.Contender(str(cost), lambda: None, functools.partial(float, cost)) for cost in (3, 1, 2)]
    assert timing.fastest(forms, lambda work: work()).name == "1"


@pytest.fixture
def log(monkeypatch):
    """Of the calls to a stand-in for `torch.cuda`, on which each entry takes a quarter of a second."""
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.at = len(log)
            log.append("record")

        def synchronize(self):
            log.append("wait")

        def query(self):
            return "idle" in log[self.at :]

        def elapsed_time(self, later):
            return 250.0 * (later.at - self.at)

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("idle"))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: log.append("spin"))
    return log


def test_the_cuda_clock_brackets_the_work_with_events(log):
    assert Setup(torch.device("cuda"), 1, True).clock(lambda: log.append("work")) == 0.5
    assert log == ["idle", "record", "work", "record", "wait"]


def test_the_two_sides_are_timed_apart_unless_the_step_waits(log, monkeypatch):
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=log.__len__))
    queues = timing.Contender("queues", lambda: None, lambda: log.extend(["launch"] * 3))
    waits = timing.Contender("waits", lambda: None, torch.cuda.synchronize)
    medians = timing.race([queues, waits], 3, timing.cuda_clock)
    assert log[-6:] == ["idle", "spin", "record", "idle", "record", "wait"]
    figure = speed_up("waits", medians[queues], medians[waits])
    assert (figure.seconds, figure.host_seconds, figure.device_seconds) == (1, 3, 1)
    assert (figure.peer_seconds, figure.peer_host_seconds, figure.peer_device_seconds) == (0.5, None, None)
    assert "| its host | its device |" in text.section(Section("gpu", "", [figure]))


# The peers do the same work


def stepped(contender, params):
    for _ in range(3):
        contender.prepare()
        contender.step()
    return torch.cat([p.detach().flatten() for p in params])


def stepped_by_ours(dtype, make, **options):
    own = ours.enter(Workload(SHAPES, dtype, QUICK), make, **options)
    params = own.optimizer.param_groups[0]["params"]
    stepped(own, params)
    assert list(own.remarks()) == []
    return torch.cat([own.optimizer.master(p).flatten() for p in params])


@pytest.mark.parametrize("name", rules.RULES)
def test_every_form_of_a_torch_peer_reaches_our_weights(name):
    options = rules.RULES[name] | ({"lr": 1.0} if name == "SGD" else {})
    expected = stepped_by_ours(torch.float32, getattr(fs, name), **options)
    forms = ["foreach", "loop"] + (["fused", *torch_peers.NORMS] if name in ("Adam", "AdamW", "SGD", "Adagrad") else [])
    for form in forms:
        peer = torch_peers.Torch(Workload(SHAPES, torch.float32, QUICK), getattr(torch.optim, name), **options)
        assert peer.has_fused == ("fused" in forms)
        contender = peer.clipped(form) if isinstance(form, str) else peer.scaled(form)
        torch.testing.assert_close(stepped(contender, peer.params), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_peer_with_masters_reaches_our_masters(dtype):
    peer = torch_peers.Torch(Workload(SHAPES, dtype, QUICK))
    visible = stepped(peer.clipped(), peer.params)
    masters = torch.cat([master.flatten() for master in peer.masters])
    torch.testing.assert_close(masters, stepped_by_ours(dtype, fs.AdamW), rtol=0, atol=1e-6)
    assert torch.equal(visible, masters.to(dtype))


def test_the_unclipped_peer_reaches_our_weights():
    peer = torch_peers.Torch(Workload(SHAPES, torch.float32, QUICK))
    expected = stepped_by_ours(torch.float32, fs.AdamW, clips=False)
    torch.testing.assert_close(stepped(peer.unclipped(), peer.params), expected, rtol=0, atol=1e-6)


def test_the_bert_adam_loop_reaches_our_weights(monkeypatch):
    load = Workload(SHAPES, torch.float32, QUICK)
    params = load.weights()
    monkeypatch.setattr(load, "weights", lambda: params)
    expected = stepped_by_ours(torch.float32, fs.BertAdam, lr=1e-3, clip=None)
    torch.testing.assert_close(stepped(torch_peers.bert_adam(load, 1e-3), params), expected, rtol=0, atol=1e-6)


def test_the_roof_reads_every_gradient_and_writes_three_arrays():
    roof = Roof(Workload(SHAPES, torch.float32, QUICK))
    before = [w.detach().clone() for w in roof.arrays[0]]
    assert roof.step() == pytest.approx(sum(g.double().square().sum().item() for g in roof.gradients), rel=1e-5)
    for old, gradient, *arrays in zip(before, roof.gradients, *roof.arrays, strict=True):
        assert [torch.equal(array, old + gradient) for array in arrays] == [True] * 3


def test_the_roof_of_accumulation_adds_every_gradient():
    roof = FoldingRoof(Workload(SHAPES, torch.bfloat16, QUICK))
    for _ in range(2):
        roof.step()
    torch.testing.assert_close(roof.sums, [2 * gradient.float() for gradient in roof.gradients], rtol=0, atol=0)


@pytest.mark.slow
def test_the_compiled_peer_reaches_our_weights(monkeypatch):
    load = Workload(SHAPES, torch.float32, QUICK)
    params = load.weights()
    monkeypatch.setattr(load, "weights", lambda: params)
    expected = stepped_by_ours(torch.float32, fs.AdamW)
    torch.testing.assert_close(stepped(torch_peers.compiled(load), params), expected, rtol=0, atol=1e-5)


def test_a_step_that_did_nothing_is_not_reported():
    own = ours.enter(Workload(SHAPES, torch.float32, QUICK))
    with pytest.warns(RuntimeWarning, match="no gradients"):
        own.step()
    with pytest.raises(RuntimeError, match="did not clip and update"):
        list(own.remarks())


def test_other_libraries_are_timed_or_explained():
    load = Workload(SHAPES, torch.float32, QUICK)
    working, broken = libraries.Library("torch.optim", "AdamW"), libraries.Library("torch.optim", "SparseAdam")
    absent, failure, figure = libraries.against(lambda: ours.enter(load), [libraries.DEEPSPEED, broken, working], load)
    assert absent == "absent_library is not installed"
    assert failure.startswith("torch did not run: TypeError")
    assert figure.what.endswith("AdamW") and figure.target is None


# The suites


def test_the_targets():
    assert [bound for _, bound in judged("core")] == [1, 0.93, 2.1, 0.9]
    assert [bound for _, bound in judged("small")] == [4, 2, 1.3, 5, 4, 2, 0.5, 2]
    assert [bound for _, bound in judged("rules")] == [1.25] * 4 + [3] * 8 + [4, 10]
    assert [bound for _, bound in judged("matrices")] == [1, 1, 1.5]
    assert [bound for _, bound in judged("formats")] == [2.1, 12, 52, 2.0, 8, 66, 5.3, 3.3, 1.6, 4.3, 85]


def test_the_instructions_of_the_small_formats_stay_few():
    for format in formats.FORMATS:
        count = sum(map(instructions.for_eight, instructions.of_adamw(format.master_weights, format.state_format)))
        assert 30 < count <= (format.instructions or 110), format


@pytest.mark.parametrize("peer", [muon.loop, muon.batched])
def test_the_peers_of_muon_reach_our_weights(peer):
    loads = [Workload([(20, 50), (30, 8), (20, 50)], torch.float32, QUICK) for _ in range(2)]
    made, weights = [], loads[1].weights
    loads[1].weights = lambda: made.extend(weights()) or made
    own = ours.enter(loads[0], fs.Muon)
    expected = stepped(own, own.optimizer.param_groups[0]["params"])
    torch.testing.assert_close(stepped(peer(loads[1]), made), expected, rtol=0, atol=1e-6)


def test_the_peer_of_soap_reaches_our_weights():
    ours, theirs = ([torch.ones(shape, dtype=torch.float64) for shape in [(5, 5), (7,)]] for _ in range(2))
    optimizers = fs.SOAP(ours), PlainSOAP(theirs)
    for _ in range(PERIOD + 3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


def test_the_newer_rules_are_raced():
    assert [figure.case for figure in measured("muon")] == ["two layers", "two layers", "one square matrix"]
    assert {"AdamWScheduleFree", "Prodigy", "AdEMAMix"} <= {figure.case for figure in measured("originals")}


def test_scaling_compares_the_cost_of_a_tensor():
    *_, ten, _, hundred = measured("scaling")
    assert (ten.what, ten.value, hundred.what) == ("10 tensors", pytest.approx(100), "100 tensors")
    assert hundred.value == pytest.approx(100 * (hundred.seconds / 100) / (ten.seconds / 10))


def test_the_shares_of_an_iteration_add_up():
    passes, share, peer_share, whole, *modes = measured("iteration")
    assert [mode.value for mode in modes] == pytest.approx([100 * (m.seconds / m.peer_seconds - 1) for m in modes])
    assert len(modes) == 4
    assert whole.seconds == pytest.approx(passes.value + share.seconds)
    assert share.value == pytest.approx(100 * share.seconds / whole.seconds)
    assert peer_share.value == pytest.approx(100 * peer_share.peer_seconds / whole.peer_seconds)


def test_the_gpu_suite_on_whatever_device_there_is():
    figures = measured("gpu", Setup(torch.device("cuda" if torch.cuda.is_available() else "cpu"), 1, True))
    for case, traffic in [("GPT-2, fp32", 32), ("GPT-2, bf16", 28)]:
        _, _, bandwidth, share, *_ = (figure for figure in figures if figure.case == case)
        moved = traffic * elements(gpt2.TINY.shapes)
        assert share.value == pytest.approx(100 * moved / share.seconds / (1e9 * bandwidth.value))


def test_held_bytes_counts_weights_and_state():
    own = formats.FORMATS[0].enter(Workload(SHAPES, torch.bfloat16, QUICK))
    stepped(own, own.optimizer.param_groups[0]["params"])
    assert 0 <= formats.held_bytes(own.optimizer) - 12 * elements(SHAPES) < 1024  # counts, and padding


def test_allocations_are_seen_even_if_freed_at_once():
    assert 2**22 <= memory.allocated(lambda: torch.ones(2**20).sum()) < 2**22 + 2**16
    assert 2**22 <= memory.allocated(lambda: len(bytes(2**22))) < 2**22 + 2**16


@pytest.mark.skipif(machine.resident() is None, reason="needs Linux")
@pytest.mark.parametrize(("format", "in_backward"), [(None, False), (formats.FORMATS[-1], True)])
def test_the_peak_is_measured_from_a_training_run(format, in_backward):
    assert 0 <= memory.peak(gpt2.TINY, format, in_backward) < machine.peak_resident()


def test_the_first_step_is_timed_with_the_given_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEDSTEP_CACHE_DIR", "restored afterwards")
    assert len(startup.first_steps(QUICK, torch.float32, str(tmp_path), [gpt2.TINY] * 2)) == 2
    assert os.environ["FUSEDSTEP_CACHE_DIR"] == str(tmp_path)


def test_two_fresh_ranks_race_under_fsdp():
    [figure] = measured("fsdp")
    assert figure.value == figure.peer_seconds / figure.seconds


@pytest.mark.slow
@pytest.mark.parametrize(("suite", "figures"), [("memory", 3), ("startup", 4), ("ranks", 6)])
def test_the_other_suites_that_start_processes(suite, figures):
    assert len(measured(suite)) == figures


# The command


def test_verdicts_in_tables_bars_and_json():
    figures = [speed_up("slow", 0.1, 0.25, 2.5), speed_up("quick", 0.1, 0.05, 1.2), speed_up("a snail", 0.1, 9)]
    figures += [Figure("size", 4.31, "bytes", at_most(4.3)), Figure("rate", 85, "%", at_least(85))]
    results = Results({"cpu": "a CPU", "threads": 2}, 1, False, [Section("core", "a title", figures)])
    assert [f["met"] for f in results.as_json()["sections"][0]["figures"]] == [True, False, None, False, True]
    assert Results.from_json(json.loads(json.dumps(results.as_json()))) == results
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.section(results.sections[0]).split("\n")]
    assert ["slow", "100 ms", "250 ms", "2.50x", ">= 2.5x", "met"] in rows
    assert ["size", "", "", "4.31 bytes", "<= 4.3 bytes", "NOT MET"] in rows
    summary = text.summary(results, "ascii")
    assert summary.isascii() and "2 of 4 targets met." in summary
    assert "  quick   ##    |" in summary and f"  a snail {'#' * 30}> 90.0x" in summary


def test_several_runs_give_the_middle_one_and_the_range():
    runs = [speed_up("peer", 1, seconds) for seconds in (3, 1, 9, 2)]
    assert [(f.value, f.low, f.high) for f in (median(runs[:3]), median(runs))] == [(3, 1, 9), (2, 1, 9)]
    assert median([Figure("cost", value, "%") for value in (1, 2)]).value == 2
    figures = measured("scaling", Setup(torch.device("cpu"), 1, True, runs=2))
    assert len(figures) == 6 and all(figure.low <= figure.value <= figure.high for figure in figures)


def test_json_is_alone_on_stdout(capfd):
    assert main(["bench", "--quick", "--repeats", "1", "--suite", "core", "core", "--json"]) == 0
    results = json.loads(capfd.readouterr().out)
    [section] = results["sections"]
    assert results["quick"] and results["machine"]["torch"] == torch.__version__
    assert len(section["figures"]) == 11
    assert {"case", "what", "value", "unit", "target", "met", "seconds", "peer_seconds"} <= section["figures"][0].keys()
    for figure in section["figures"]:
        assert figure["value"] == figure["peer_seconds"] / figure["seconds"]
        assert figure["target"] is None and figure["met"] is None


@pytest.mark.parametrize("suite", ["iteration", "scaling"])
def test_files_are_written_beside_the_tables(suite, tmp_path, capfd):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.png")]
    assert main(["bench", "--quick", "--repeats", "1", "--suite", suite, *files]) == 0
    assert f"### {suite}" in capfd.readouterr().out
    assert json.loads((tmp_path / "a.json").read_text())["sections"][0]["suite"] == suite
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_case_that_fails_or_does_not_fit_spares_the_others(monkeypatch, capfd):
    def noisy():
        os.write(1, b"building...\n")
        yield speed_up("a peer", 1, 2)

    cases = [Case("huge", 2**40, noisy), Case("broken", 0, lambda: 1 / 0), Case("fine", 0, noisy)]
    monkeypatch.setattr(core, "cases", lambda setup: cases)
    monkeypatch.setattr(machine, "free_memory", lambda device: 2**30)
    assert main(["bench", "--quick", "--suite", "core", "--json"]) == 1
    [section] = json.loads(capfd.readouterr().out)["sections"]
    assert section["skipped"] == ["huge: it needs 1024.0 GiB and 1.0 GiB are free"]
    assert section["failed"] == ["broken: ZeroDivisionError: division by zero"]
    assert [figure["case"] for figure in section["figures"]] == ["fine"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--suite cor", f"'cor' (it must be one of {SUITES['cpu'][0]!r}"),
        ("--suite gpu", "--suite for cpu"),
        ("--repeats 0", "--repeats: 0"),
        ("--runs 0", "--runs: 0"),
        ("--device tpu", "'tpu'"),
        ("--device cuda", "needs a GPU"),
        ("--json nowhere/a.json", "there is no directory nowhere"),
        ("--json .", "it is a directory"),
        ("--chart a.png", "pip install matplotlib"),
    ],
)
def test_bad_input_gets_one_line(arguments, cause, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "matplotlib.backend_bases", types.ModuleType("empty"))
    assert main(["bench", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and cause in err


def test_a_chart_needs_an_image_name(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--chart", str(tmp_path / "a.txt")]) == 2
    assert "must end in one of" in capsys.readouterr().err
