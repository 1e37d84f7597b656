"""`fusedstep demo` and `fusedstep bench` with --device cuda."""

import json
import re

import pytest

from fusedstep.cli import main
from fusedstep.cli.demo import command


def loss_of(output):
    return float(re.search(r"held-out loss: (\S+)", output)[1])


@pytest.mark.gpu
def test_the_demo_trains_as_on_the_cpu_and_goes_on_from_either(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(command, "_SAMPLE", 2)
    monkeypatch.setattr(command, "_ROUNDS", 1)
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 40)

    def demo(steps, device, name):
        options = ["--steps", str(steps), "--device", device, "--resume", str(tmp_path / name)]
        assert main(["demo", str(tmp_path / "text"), *options]) == 0
        return capsys.readouterr().out

    expected = loss_of(demo(3, "cpu", "alone"))
    demo(1, "cpu", "mixed")
    output = demo(2, "cuda", "mixed")
    assert "fp32 on cuda:0" in output
    assert "back end: triton" in output
    assert loss_of(demo(3, "cpu", "mixed")) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_the_demo_names_the_devices_that_there_are(name, capsys):
    assert main(["demo", "--device", name]) == 1
    assert f"invalid --device: '{name}' (it must be one of 'cpu'" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_benchmark_counts_what_offloading_moves(capfd):
    assert main(["bench", "--device", "cuda", "--suite", "gpu", "--quick", "--repeats", "1", "--json"]) == 0
    [section] = json.loads(capfd.readouterr().out)["sections"]
    assert (section["notes"], section["skipped"]) == ([], [])
    moved = [figure["value"] for figure in section["figures"] if figure["what"].startswith("across the bus")]
    assert moved == [10, pytest.approx(2.3, abs=0.2)]
