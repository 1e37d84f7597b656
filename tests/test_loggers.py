import codecs
import dataclasses
import importlib.metadata
import io
import json
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fusedstep as fs
from fusedstep.cli import plot
from fusedstep.loggers import Console, JsonLines, TensorBoard

pytestmark = pytest.mark.filterwarnings("ignore:fusedstep skipped an update")


class Run:
    """SGD at rate 0.1 on w = (6, 8), whose gradient (3, 4) is clipped to half."""

    def __init__(self, *loggers):
        self.weight = torch.tensor([6.0, 8.0], requires_grad=True)
        self.optimizer = fs.SGD([("w", self.weight)], lr=0.1, clip=2.5, stats=True)
        self.stepper = fs.Stepper(self.optimizer, loss_scale=fs.LossScale(init=8), loggers=loggers)

    def step(self, factor=1.0, **extras):
        return self.stepper.optimize(self.weight @ torch.tensor([3.0, 4.0]) * factor, extras=extras)


def read_lines(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def read_events(logdir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(logdir), size_guidance={"scalars": 0, "histograms": 0}).Reload()
    scalars = {tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    histograms = {
        tag: {e.step: e.histogram_value for e in events.Histograms(tag)} for tag in events.Tags()["histograms"]
    }
    return scalars, histograms


def histograms_of(parameters, logdir):
    TensorBoard(logdir, histograms=1)(dataclasses.replace(settled(Run().step()), parameters=parameters))
    return {tag.removeprefix("weights/"): by_step[1] for tag, by_step in read_events(logdir)[1].items()}


def settled(report):
    """A lazy report as a plain one, for `dataclasses.replace`."""
    return fs.StepReport(**{field.name: getattr(report, field.name) for field in dataclasses.fields(report)})


def odd_extras():
    circle = []
    circle.append(circle)
    return {
        "tensor": torch.tensor(0.5, dtype=torch.bfloat16, requires_grad=True),
        "vector": torch.tensor([1.0, -math.inf]),
        "large": torch.zeros(50, 50),
        "numpy": np.float32(2),
        "flag": np.True_,
        "nested": {(1, 2): math.nan, "n": np.arange(2), "m": 3},
        "path": Path("é"),
        "complex": 1j,
        "circle": circle,
        "text": "two\nlines",
    }


def test_console_gives_epoch_step_loss_and_seconds(capsys):
    report = Run(Console()).step(epoch=3, tokens=torch.tensor(7))
    expected = f"epoch 3 | step 1 | loss 50 | lr 0.1 | grad norm 5 | loss scale 8 | tokens 7 | {report.seconds:.3f} s\n"
    assert capsys.readouterr().out == expected
    assert report.extras["epoch"] == 3


def test_console_thins_updates_but_shows_every_skip_and_nan_loss():
    file = io.StringIO()
    run = Run(Console(every=2, file=file))
    run.step(), run.step(math.nan), run.step(**odd_extras())
    run.stepper.optimize(run.weight.sum() + math.nan)  # its gradient is finite, so it is applied
    skip, second, third = file.getvalue().splitlines()
    assert skip.startswith("step 1 | loss nan") and skip.endswith("skipped: nonfinite in w")
    assert second.startswith("step 2 | loss 48.75")
    assert third.startswith("step 3 | loss nan") and "skipped" not in third


def test_json_lines_hold_the_report(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    run = Run(JsonLines(path))
    report = run.step(epoch=3)
    run.step(math.nan), run.step(math.inf)
    first, nan, inf = read_lines(path)
    assert first.pop("tensors") == {
        "w": pytest.approx({"grad_norm": 5, "weight_norm": 9.75, "update_norm": 0.25}, 1e-5)
    }
    assert first == {
        "step": 1,
        "applied": True,
        "reason": None,
        "loss": 50,
        "grad_norm": pytest.approx(5),
        "clip_factor": pytest.approx(0.5),
        "lr": [0.1],
        "loss_scale": 8,
        "nonfinite": [],
        "backends": ["numba"],
        "seconds": report.seconds,
        "steps_per_second": 1 / report.seconds,
        "extras": {"epoch": 3},
    }
    assert (nan["step"], nan["reason"], nan["loss"], nan["nonfinite"]) == (1, "nonfinite", "NaN", ["w"])
    assert (inf["loss"], inf["loss_scale"]) == ("Infinity", 4)


def test_json_lines_take_any_extras(tmp_path):
    Run(JsonLines(tmp_path / "log")).step(**odd_extras())
    assert read_lines(tmp_path / "log")[0]["extras"] == {
        "tensor": 0.5,
        "vector": [1, "-Infinity"],
        "large": "<torch.float32 tensor of shape [50, 50]>",
        "numpy": 2,
        "flag": True,
        "nested": {"(1, 2)": "NaN", "n": [0, 1], "m": 3},
        "path": "é",
        "complex": "1j",
        "circle": ["..."],
        "text": "two\nlines",
    }


def test_json_lines_start_afresh_after_a_torn_line(tmp_path):
    path = tmp_path / "log"
    path.write_text('{"step": 1}\n{"ste')
    Run(JsonLines(path)).step()
    whole, torn, new = path.read_text().splitlines()
    assert (whole, torn, json.loads(new)["loss"]) == ('{"step": 1}', '{"ste', 50)


def test_tensorboard_holds_the_scalars(tmp_path):
    run = Run(TensorBoard(tmp_path))
    reports = [run.step(**odd_extras()), run.step()]
    scalars, histograms = read_events(tmp_path)
    expected = {
        "loss": [50, 48.75],
        "lr": [0.1, 0.1],
        "loss_scale": [8, 8],
        "steps_per_second": [1 / report.seconds for report in reports],
        "grad_norm": [5, 5],
        "clip_factor": [0.5, 0.5],
        "skipped": [0, 0],
        "grad_norm/w": [5, 5],
        "weight_norm/w": [9.75, 9.5],
        "update_norm/w": [0.25, 0.25],
        "extras/tensor": [0.5],
        "extras/numpy": [2],
        "extras/flag": [1],
        "extras/nested/(1, 2)": [math.nan],
        "extras/nested/m": [3],
    }
    assert scalars == {
        tag: [(step, pytest.approx(x, rel=1e-5, nan_ok=True)) for step, x in enumerate(values, 1)]
        for tag, values in expected.items()
    }
    assert not histograms


def test_tensorboard_marks_a_skip_without_overdrawing_the_last_update(tmp_path):
    run = Run(TensorBoard(tmp_path, histograms=2))
    for factor in (1, 1, math.nan, 1, 1):
        run.step(factor)
    scalars, histograms = read_events(tmp_path)
    assert scalars["skipped"] == [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0)]
    assert scalars["grad_norm"] == [(step, pytest.approx(5)) for step in (1, 2, 3, 4)]
    assert [math.isnan(loss) for _, loss in scalars["loss"]] == [False, False, True, False, False]
    assert {step: h.max for step, h in histograms["weights/w"].items()} == pytest.approx({2: 7.6, 4: 7.2})


def test_a_histogram_matches_numpys(tmp_path):
    weight = torch.randn(700, 500).T  # more than one chunk
    [histogram] = histograms_of({"w": weight}, tmp_path).values()
    values = weight.double().numpy()
    counts, edges = np.histogram(values, 64)
    assert histogram.bucket == counts.tolist()
    assert histogram.bucket_limit == pytest.approx(edges[1:])
    assert (histogram.min, histogram.max, histogram.num) == (values.min(), values.max(), values.size)
    assert (histogram.sum, histogram.sum_squares) == pytest.approx((values.sum(), (values**2).sum()))


def test_histograms_of_odd_parameters(tmp_path):
    parameters = {
        "bf16": torch.tensor([1.0, 2.0], dtype=torch.bfloat16),
        "complex": torch.tensor([1 + 2j]).conj(),
        "constant": torch.zeros(5),
        "scalar": torch.tensor(3.0),
        "partly": torch.tensor([math.nan, 1, math.inf, -1]),
        "huge": torch.tensor([-1e300, 1e300], dtype=torch.float64),
        "empty": torch.zeros(0, 3),
        "nan": torch.tensor([math.nan]),
        "meta": torch.zeros(2, device="meta"),
    }
    assert {name: (h.min, h.max, sum(h.bucket)) for name, h in histograms_of(parameters, tmp_path).items()} == {
        "bf16": (1, 2, 2),
        "complex": (-2, 1, 2),
        "constant": (0, 0, 5),
        "scalar": (3, 3, 1),
        "partly": (-1, 1, 2),
        "huge": (-1e300, 1e300, 2),
    }


def test_a_dtensor_is_logged_from_its_shard_with_no_collective(tmp_path):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.distributed.tensor.debug import CommDebugMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    report = settled(Run().step())
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        sharded = DTensor.from_local(torch.tensor([1.0, 2.0]), init_device_mesh("cpu", (2,)), [Shard(0)])
        with CommDebugMode() as traffic:
            for logger in (TensorBoard(tmp_path / "events", histograms=1), JsonLines(tmp_path / "log")):
                logger(dataclasses.replace(report, parameters={"w": sharded}, extras={"x": sharded}))
    finally:
        dist.destroy_process_group()
    assert traffic.get_total_counts() == 0
    assert read_events(tmp_path / "events")[1]["weights/w"][1].num == 2
    assert read_lines(tmp_path / "log")[0]["extras"] == {"x": [1, 2]}


def test_a_resumed_run_appends(tmp_path):
    saved = Run().stepper.state_dict()
    for _ in range(3):
        run = Run(JsonLines(tmp_path / "log"), TensorBoard(tmp_path / "events"))
        run.stepper.load_state_dict(saved)
        run.step()
        saved = run.stepper.state_dict()
    assert [line["step"] for line in read_lines(tmp_path / "log")] == [1, 2, 3]
    assert [step for step, _ in read_events(tmp_path / "events")[0]["loss"]] == [1, 2, 3]


def test_an_optimizers_own_report_will_do(tmp_path, capsys):
    run = Run()
    report = run.optimizer.apply_gradients([(torch.tensor([3.0, 4.0]), run.weight)])
    for logger in (Console(), JsonLines(tmp_path / "log"), TensorBoard(tmp_path / "events")):
        logger(report)
    assert capsys.readouterr().out == "step 1 | lr 0.1 | grad norm 5\n"
    assert read_lines(tmp_path / "log")[0]["loss"] is None
    assert {"loss", "steps_per_second", "grad_norm"} & read_events(tmp_path / "events")[0].keys() == {"grad_norm"}


def test_each_of_several_optimizers_is_logged(tmp_path):
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    loggers = [JsonLines(tmp_path / "log"), TensorBoard(tmp_path / "events")]
    fs.Stepper({"a": fs.SGD([a], lr=0.5), "b": fs.SGD([b], lr=0.25)}, loggers=loggers).optimize((3 * a + 4 * b).sum())
    assert read_lines(tmp_path / "log")[0]["optimizers"]["b"]["grad_norm"] == 4
    scalars, _ = read_events(tmp_path / "events")
    tags = ("grad_norm", "optimizers/a/grad_norm", "lr", "lr/group1")
    assert [scalars[tag][0][1] for tag in tags] == [5, 3, 0.5, 0.25]


def test_a_logger_that_raises_leaves_a_whole_step():
    def full_disk(report):
        if report.step == 1:
            raise OSError("no space left")

    seen = []
    run, twin = Run(full_disk, seen.append), Run()
    with pytest.raises(OSError, match="no space left"):
        run.step()
    assert run.weight.grad is None
    run.step(), twin.step(), twin.step()
    assert torch.equal(run.weight, twin.weight)
    assert [report.step for report in seen] == [1, 2]


@pytest.mark.parametrize("room", [0, 5, 40], ids="{} bytes fit".format)
def test_a_disk_that_is_full_for_a_while_spoils_only_those_records(tmp_path, room):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    reports = list(map(Run().step, [1.0] * 7))
    with open(tmp_path / "console", "wb", buffering=0) as raw:

        class Unbuffered(io.TextIOBase):
            def write(self, line):
                data = line.encode()
                while data:
                    data = data[raw.write(data) :]

        loggers = {"console": Console(file=Unbuffered()), "log": JsonLines(tmp_path / "log")}
        for pattern, logger in (loggers | {"events/*": TensorBoard(tmp_path / "events")}).items():
            for report in reports:
                if report.step not in (3, 4):
                    logger(report)
                    continue
                newest = max(tmp_path.glob(pattern))
                is_new_file = pattern == "events/*" and report.step == 4 and room > 0
                resource.setrlimit(resource.RLIMIT_FSIZE, ((not is_new_file) * newest.stat().st_size + room, limits[1]))
                try:
                    with pytest.raises(OSError):
                        logger(report)
                finally:
                    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    whole = [1, 2, 5, 6, 7]
    whole_line = re.compile(r"^step (\d) \| loss [^|]*\| lr [^|]*\|[^|]*\|[^|]*\| [\d.]+ s$", re.MULTILINE)
    assert list(map(int, whole_line.findall((tmp_path / "console").read_text()))) == whole
    assert [record.step for record in plot.read(tmp_path / "log")] == whole
    assert [step for step, _ in read_events(tmp_path / "events")[0]["loss"]] == whole


TEXTS = {
    "\x1b[2J\x07\x9b\x7f": r"\x1b[2J\x07\x9b\x7f",
    "a\nstep 7\r\u2028\x85b": "a step 7 b",
    "\u202eright": r"\u202eright",
    "caf\udce9": r"caf\udce9",
    "{0} %s $x^$": "{0} %s $x^$",
    "β é 👩\u200d🔬": "β é 👩\u200d🔬",
}


@pytest.mark.parametrize("given", TEXTS, ids=ascii)
def test_users_text_stays_text_on_one_line(tmp_path, given):
    weight, shown = torch.ones(1, requires_grad=True), TEXTS[given]
    raws = {encoding: io.BytesIO() for encoding in ("utf-8", "utf-16", "cp1252", "ascii")}
    loggers = [Console(file=io.TextIOWrapper(raw, encoding)) for encoding, raw in raws.items()]
    loggers += [Console(file=codecs.getwriter("ascii")(unnamed := io.BytesIO()))]
    loggers += [JsonLines(tmp_path / "log"), TensorBoard(tmp_path / "events", histograms=1)]
    stepper = fs.Stepper(fs.SGD([(given, weight)], stats=True, max_skips=1), loggers=loggers)
    stepper.optimize(weight.sum(), extras={given: 10**400})
    with pytest.raises(fs.DivergedError, match=re.escape(shown)), pytest.warns(match=re.escape(shown)):
        stepper.optimize(weight.sum() * math.nan, extras={given: given, "epoch": given})
    for encoding, raw in [*raws.items(), ("ascii", unnamed)]:
        _, skip = raw.getvalue().decode(encoding).splitlines()
        assert skip.count(shown.encode(encoding, "backslashreplace").decode(encoding)) == 4
    line = read_lines(tmp_path / "log")[1]
    assert (line["extras"][given], line["suspects"]) == (given, [given])
    scalars, histograms = read_events(tmp_path / "events")
    tag = given.encode(errors="backslashreplace").decode()
    assert {f"grad_norm/{tag}", f"extras/{tag}"} <= scalars.keys() and f"weights/{tag}" in histograms


def test_console_shortens_a_long_list_of_rates(capsys):
    groups = [{"params": [torch.ones(1, requires_grad=True)], "lr": 0.5**k} for k in (1, 2, 0, 3, 3)]
    for count in (3, 5):
        Console()(fs.SGD(groups[:count]).apply_gradients([(torch.ones(1), groups[0]["params"][0])]))
    assert re.findall(r"lr ([^|]*) \|", capsys.readouterr().out) == ["0.5 0.25 1", "0.125 to 1 (5 groups)"]


def test_metrics_are_a_flat_dict_of_floats():
    run = Run()
    report = run.step(**odd_extras())
    assert report.metrics() == pytest.approx(
        {
            "loss": 50,
            "lr": 0.1,
            "grad_norm": 5,
            "clip_factor": 0.5,
            "loss_scale": 8,
            "skipped": 0,
            "grad_norm/w": 5,
            "weight_norm/w": 9.75,
            "update_norm/w": 0.25,
            "steps_per_second": 1 / report.seconds,
            "extras/tensor": 0.5,
            "extras/numpy": 2,
            "extras/flag": 1,
            "extras/nested/m": 3,
            "extras/nested/(1, 2)": math.nan,
        },
        rel=1e-5,
        nan_ok=True,
    )
    for metrics in (run.step(math.inf).metrics(), run.optimizer.report.metrics()):
        assert (metrics["skipped"], metrics["lr"]) == (1, 0.1) and math.isnan(metrics["grad_norm"])
        assert all(type(value) is float and not math.isinf(value) for value in metrics.values())


def test_a_skips_portable_metrics_overwrite_nothing_of_the_last_update():
    run = Run()
    update, skip = run.step(epoch=1).metrics(portable=True), run.step(math.inf, epoch=2).metrics(portable=True)
    assert update.keys() & skip.keys() == {"skipped"}
    assert (update["loss"], update["lr"], update["extras/epoch"]) == (50, 0.1, 1)
    assert update["grad_norm"] == update["tensor_grad_norm/w"] == pytest.approx(5)
    assert skip["skipped"] == 1 and math.isnan(skip["skipped_step/grad_norm"])


def test_portable_keys_can_be_files(tmp_path):
    names = ["w", "w", "w/x", "w_x", "w (x)", "..", "", "天" * 300, "天" * 301, "\udce9"]
    params = [torch.ones(1, requires_grad=True) for _ in names]
    optimizer = fs.SGD([{"params": [pair]} for pair in zip(names, params, strict=True)], stats=True)
    report = fs.Stepper(optimizer).optimize(sum(params).sum(), extras={"a": 1, "a/b": 2, "c": {"d": 3}})
    metrics = report.metrics(portable=True)
    assert sorted(metrics.values()) == sorted(report.metrics().values())
    for key in metrics:
        assert re.fullmatch(r"[\w.-]{1,250}(/\w[\w.-]*)?", key) and len(key) <= 250
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).touch(exist_ok=False)


def test_tensorboard_is_imported_late_and_nothing_needs_closing(tmp_path):
    program = """
import os, sys, fusedstep as fs
assert "tensorboard" not in sys.modules
report = fs.StepReport(True, None, 1, 2.0, 1.0, (0.1,), 1.0, (), (), {}, {}, {}, 7.0, 1.0, {})
loggers = fs.loggers.Console(), fs.loggers.JsonLines("log"), fs.loggers.TensorBoard("events")
os.chdir("events")
for logger in loggers:
    logger(report)
os._exit(0)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True)
    assert "loss 7" in done.stdout
    assert read_lines(tmp_path / "log")[0]["loss"] == 7
    assert read_events(tmp_path / "events")[0]["loss"] == [(1, 7)]


def test_a_missing_tensorboard_says_how_to_install_it(tmp_path, monkeypatch):
    for name in ("tensorboard", *(name for name in sys.modules if name.startswith("tensorboard."))):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match="pip install tensorboard"):
        TensorBoard(tmp_path)


def test_bad_options_fail_at_construction(tmp_path):
    with pytest.raises(ValueError, match="every: 0"):
        Console(0)
    with pytest.raises(ValueError, match="file: 'log'"):
        Console(file="log")
    with pytest.raises(ValueError, match="histograms: -1"):
        TensorBoard(tmp_path, histograms=-1)
    with pytest.raises(OSError):
        JsonLines(tmp_path)


def test_the_version_is_the_packages():
    assert fs.__version__ == importlib.metadata.version("fusedstep")
