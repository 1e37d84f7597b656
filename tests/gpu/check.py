"""`make gpu-check`: the tests on GPUs, the benchmark, compute-sanitizer and the table of targets, all copied to a file.

A test that is skipped, or that falls back from Triton's kernels, fails the check. Most of the tests' time is Triton
compiling on the CPU, so they run side by side.
"""

import argparse
import contextlib
import json
import os
import re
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
# The seconds after the start by which each stage must have ended. The last is for the whole check.
TESTED, TIMED, SANITIZED, SECONDS = 270, 410, 450, 475
SUITES = ["gpu", "small", "muon", "formats", "iteration"]
TOO_LONG = "test_any_run_follows_the_oracle and 600"  # the same test runs with fewer examples
FOR_THE_SANITIZER = ["gpu/test_triton_launches.py", "gpu/test_offload.py", "-k", "odd_addresses or int8-auto"]
DESCRIBE = """
import platform, pytest, torch, triton, fusedstep
assert torch.cuda.is_available(), "this Python sees no GPU"
print(torch.cuda.get_device_name(), torch.cuda.get_device_capability(), "x", torch.cuda.device_count())
print("Python", platform.python_version(), "torch", torch.__version__, "Triton", triton.__version__)
"""
WARM_UP = """
import torch
from fusedstep.cli.bench import torch_peers, workload
setup = workload.Setup(torch.device("cuda"), 1, False)
print(*torch_peers.compiled_if_possible(workload.Workload(setup.model.shapes, torch.float32, setup)))
"""
TABLE = "import sys; sys.path.append('gpu'); import targets; targets.main(*sys.argv[1:])"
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
        marks = "gpu" + " and not slow" * self._simulated  # some of which would take hours there
        results = self._scratch / f"{name}.xml"
        options = ["-v", "--tb=short", "-m", marks, "-p", "no:cacheprovider", f"--junitxml={results}"]
        options += ["-W", "error:fusedstep uses the slower", *["-p", "simulator.plugin"] * self._simulated]
        command = [*wrapper, sys.executable, "-m", "pytest", *options, *selection]
        return Part(name, command, lambda: fault_of_tests(results), environment)

    def benchmark(self, results):
        options = ["--device", "cuda", "--suite", *SUITES, "--json", str(results)]
        options += ["--quick", "--repeats", "1"] * self._simulated
        return Part("the benchmark", self.python(COMMAND, "bench", *options), lambda: fault_of_benchmark(results))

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

    def output_of(self, part, until):
        """It is not judged."""
        return self._run(part, until * self._patience, False)[1]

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


def all_tests(check):
    """They are dealt to the cores in turn. A module that cannot be imported here is named, as it may have more."""
    options = ["--collect-only", "-qq", "--continue-on-collection-errors", "-rsE", "-k", f"not ({TOO_LONG})"]
    lines = check.output_of(check.tests("list the tests", [*options, "."]), 90).splitlines()
    ids = [line.removeprefix("tests/") for line in lines if re.match(r"tests/\S+\.py::", line)]
    check.say("\n".join([f"{len(ids)} GPU tests.", *(x for x in lines if x.startswith(("SKIPPED", "ERROR"))), ""]))
    count = max(min(len(os.sched_getaffinity(0)), len(ids)), 1)
    return [check.tests(f"tests, part {k + 1} of {count}", ids[k::count] or ["gpu"]) for k in range(count)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path, help="the benchmark's JSON is saved beside it")
    parser.add_argument("--simulated", action="store_true", help="rehearse on the simulator, whose times mean nothing")
    options = parser.parse_args(arguments)
    results = options.log.absolute().with_suffix(".json")
    results.unlink(missing_ok=True)
    with options.log.open("w", encoding="utf-8") as log, tempfile.TemporaryDirectory() as scratch:
        check = Check(log, Path(scratch), options.simulated)
        check.run([Part("a GPU and Triton", check.python(DESCRIBE))], 60)
        if not any(check.verdicts.values()):
            # These two only fill the compilers' caches, so that the stages which run alone are short.
            ahead = [Part("the counts", check.python(TABLE))]
            ahead += [] if options.simulated else [Part("torch.compile", check.python(WARM_UP))]
            check.run(ahead + all_tests(check), TESTED)
            check.run([check.benchmark(results)], TIMED)
            if sanitizer := not options.simulated and shutil.which("compute-sanitizer"):
                # Without torch's cache each tensor is an allocation of its own, whose bounds the sanitizer knows.
                wrapper, uncached = [sanitizer, "--error-exitcode", "1"], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
                check.run([check.tests("compute-sanitizer", FOR_THE_SANITIZER, wrapper, uncached)], SANITIZED)
            else:
                check.say("There is no compute-sanitizer to run.")
            check.run([Part("the targets", check.python(TABLE, str(results)))], SECONDS)
        faults = [f"{name}: {fault}" for name, fault in check.verdicts.items() if fault]
        where = " on the simulator, so the times above mean nothing" * options.simulated
        check.say("\n".join([*faults, f"{'FAILED' if faults else 'PASSED'}{where}"]))
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
