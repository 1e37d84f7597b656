"""`make gpu-check` cannot pass without having run the kernels."""

import io
import json
import sys

import check
import pytest
import simulator
import torch

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the check is for Linux")

TESTS = {
    None: "pass",
    "1 skipped": "pytest.skip()",
    "exit status 1": "warnings.warn('fusedstep uses the slower torch back end on cuda:0', RuntimeWarning)",
}


@pytest.fixture
def run(tmp_path):
    return check.Check(io.StringIO(), tmp_path, simulated=False)


def test_a_skip_a_fall_back_and_an_empty_selection_are_faults(run, tmp_path):
    for k, body in enumerate(TESTS.values()):
        (tmp_path / f"test_{k}.py").write_text(f"import pytest, warnings\n@pytest.mark.gpu\ndef test(): {body}\n")
    selections = [[str(tmp_path / f"test_{k}.py")] for k in range(len(TESTS))] + [[str(tmp_path), "-k", "none"]]
    plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run.run([run.tests(str(k), selection, environment=plain) for k, selection in enumerate(selections)], 300)
    assert [run.verdicts[str(k)] for k in range(len(selections))] == [*TESTS, "exit status 5"]


def test_a_benchmark_that_fell_back_or_left_out_a_case_is_a_fault(tmp_path):
    for section, is_fault in [
        ({"notes": ["a remark"], "skipped": []}, False),
        ({"notes": ["GPT-2: fusedstep ran on the slower torch back end"], "skipped": []}, True),
        ({"notes": [], "skipped": ["GPT-2: the device ran out of memory"]}, True),
    ]:
        (tmp_path / "results").write_text(json.dumps({"sections": [section]}))
        assert bool(check.fault_of_benchmark(tmp_path / "results")) == is_fault


def test_a_part_that_runs_out_of_time_is_stopped_and_its_output_kept(run, capsys):
    run.run([check.Part("slow", ["sh", "-c", "echo begun; sleep 600"])], 2)
    run.run([check.Part("late", ["true"])], 2)
    assert run.verdicts == {"slow": "stopped", "late": "not run for lack of time"}
    assert capsys.readouterr().out.startswith("begun\n")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_it_fails_without_a_gpu(tmp_path):
    assert check.main([str(tmp_path / "log")]) == 1
    assert (tmp_path / "log").read_text().endswith("a GPU and Triton: exit status 1\nFAILED\n")


@pytest.mark.slow
@pytest.mark.skipif(simulator.missing() is not None, reason="needs the simulator")
def test_its_whole_path_on_the_simulator(tmp_path):
    assert check.main([str(tmp_path / "log"), "--simulated"]) == 0
    assert (tmp_path / "log").read_text().count(": passed, at") == len(check.FIRST | check.OTHERS) + 2
