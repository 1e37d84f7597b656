"""`make gpu-check`: the GPU tests, the GPU benchmark and compute-sanitizer, with all output copied to a file.

What matters most runs first, and is written at once. A test that is skipped, or that falls back from Triton's kernels,
fails the check. Most of the tests' time is Triton compiling on the CPU, so their files run side by side.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

TESTS = Path(__file__).resolve().parents[1]
SECONDS = 465  # for all of it
FIRST = {"kernels": ["gpu/test_triton_launches.py"]}
OTHERS = {
    "GradScaler and the Stepper": ["gpu/test_training.py"],
    "CUDA graphs": ["gpu/test_graphs.py"],
    "NCCL, DDP and FSDP2": ["gpu/test_ranks_on_gpus.py"],
    "offloading": ["gpu/test_offload.py"],
    "Muon": ["gpu/test_rules_of_several_passes.py"],
    "rules in 16 bits": ["test_contract.py", "-k", "bf16 or fp16"],
    "rules in 32 and 64 bits": ["test_contract.py", "-k", "not (bf16 or fp16)"],
    "trajectories": ["test_trajectories.py"],
    "the probe and the torch back end": ["gpu/test_probe.py", "gpu/test_torch_back_end.py"],
    "the demo": ["gpu/test_commands.py", "-k", "demo"],
    "faults": ["faults", "-k", "not only_empty_tensors"],
}
SANITIZED = ["gpu/test_triton_launches.py", "gpu/test_offload.py", "-k", "odd_addresses or int8-auto"]
DESCRIBE = """
import platform, pytest, torch, triton, fusedstep
assert torch.cuda.is_available(), "this Python sees no GPU"
print(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), "x", torch.cuda.device_count())
print("Python", platform.python_version(), "torch", torch.__version__, "Triton", triton.__version__)
"""
COMMAND = "import sys; from fusedstep.cli import main; sys.exit(main())"


@dataclass
class Part:
    name: str
    command: list[str]
    fault: Callable[[], str | None] = lambda: None  # asked once the command has ended well
    environment: dict[str, str] | None = None


def fault_of_tests(results):
    [suite] = ElementTree.parse(results).iter("testsuite")
    if skipped := int(suite.get("skipped")):
        return f"{skipped} skipped"
    return None if int(suite.get("tests")) else "no test ran"


def fault_of_benchmark(results):
    for section in json.loads(results.read_text("utf-8"))["sections"]:
        if faults := section["skipped"] + [note for note in section["notes"] if "torch back end" in note]:
            return "; ".join(faults)
    return None


def stop(child):
    """With all that it has started."""
    if child.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


class Check:
    def __init__(self, log, scratch, simulated):
        self._log, self._scratch, self._simulated = log, scratch, simulated
        self._start, self._patience = time.monotonic(), 20 if simulated else 1
        self._children = []
        self.verdicts = {}  # a fault, or None

    def say(self, text):
        for stream in (self._log, sys.stdout):
            print(text, file=stream, flush=True)

    def python(self, code, *arguments):
        return [sys.executable, "-c", "import simulator; simulator.install()\n" * self._simulated + code, *arguments]

    def tests(self, name, selection, wrapper=(), environment=None):
        results = self._scratch / f"{name}.xml"
        options = ["-v", "--tb=short", "-m", "gpu and not slow", "-p", "no:cacheprovider", f"--junitxml={results}"]
        options += ["-W", "error:fusedstep uses the slower", *["-p", "simulator.plugin"] * self._simulated]
        command = [*wrapper, sys.executable, "-m", "pytest", *options, *selection]
        return Part(name, command, lambda: fault_of_tests(results), environment)

    def benchmark(self, name, *suites):
        results = self._scratch / f"{name}.json"
        options = ["--device", "cuda", "--suite", *suites, "--json", str(results)]
        options += ["--quick", "--repeats", "1"] * self._simulated
        return Part(name, self.python(COMMAND, "bench", *options), lambda: fault_of_benchmark(results))

    def run(self, parts, until):
        """Side by side, and no longer than to `until` seconds after the start."""
        with ThreadPoolExecutor(min(len(parts), len(os.sched_getaffinity(0)))) as pool:
            running = {pool.submit(self._run, part, until * self._patience, len(parts) == 1): part for part in parts}
            try:
                for done in as_completed(running):
                    name, (fault, output) = running[done].name, done.result()
                    self.verdicts[name] = fault
                    self.say(f"{output}== {name}: {fault or 'passed'}, at {time.monotonic() - self._start:.0f} s\n")
            finally:  # Ctrl-C does not reach the parts, which have process groups of their own
                pool.shutdown(wait=False, cancel_futures=True)
                for child in list(self._children):
                    stop(child)

    def _run(self, part, until, is_alone):
        """A part that runs alone writes to the log as it goes."""
        if (seconds := until - (time.monotonic() - self._start)) <= 0:
            return "not run for lack of time", ""
        paths = [TESTS.parent / "src", TESTS, os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        environment |= {"PYTHONUNBUFFERED": "1", **(part.environment or {})}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(part.command, cwd=TESTS, env=environment, start_new_session=True, **pipes) as child:
            timer, lines = threading.Timer(seconds, stop, [child]), []
            self._children.append(child)
            timer.start()
            for line in child.stdout:
                self.say(line.rstrip("\n")) if is_alone else lines.append(line)
        timer.cancel()
        fault = f"exit status {child.returncode}" if child.returncode else part.fault()
        return "stopped" if child.returncode == -signal.SIGKILL else fault, "".join(lines)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulator, whose times mean nothing")
    options = parser.parse_args(arguments)
    with options.log.open("w", encoding="utf-8") as log, tempfile.TemporaryDirectory() as scratch:
        check = Check(log, Path(scratch), options.simulated)
        check.run([Part("a GPU and Triton", check.python(DESCRIBE))], 60)
        if not any(check.verdicts.values()):
            check.run([check.tests(*item) for item in FIRST.items()], 120)
            check.run([check.benchmark("the benchmark", "gpu")], 230)
            check.run([check.tests(*item) for item in OTHERS.items()], 420)
            if sanitizer := not options.simulated and shutil.which("compute-sanitizer"):
                # Without torch's cache each tensor is an allocation of its own, whose bounds the sanitizer knows.
                wrapper, uncached = [sanitizer, "--error-exitcode", "1"], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
                check.run([check.tests("compute-sanitizer", SANITIZED, wrapper, uncached)], SECONDS)
            else:
                check.say("There is no compute-sanitizer to run.")
        faults = [f"{name}: {fault}" for name, fault in check.verdicts.items() if fault]
        where = " on the simulator, so the times above mean nothing" * options.simulated
        check.say("\n".join([*faults, f"{'FAILED' if faults else 'PASSED'}{where}"]))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
