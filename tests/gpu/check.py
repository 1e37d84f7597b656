"""`make gpu-check`: the GPU tests and the GPU benchmark, with all output copied to the file named.

Most of the tests' time is Triton compiling kernels on the CPU, so their files run side by side.
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[1]
ON_TRITON = ["test_contract.py", "test_trajectories.py", "test_low_bit.py", "test_stepper.py", "test_in_backward.py"]
ON_TRITON += ["test_rows.py", "gpu/test_triton_launches.py", *(f"faults/{p.name}" for p in TESTS.glob("faults/test_*"))]
TESTS_SECONDS, BENCH_SECONDS = 225, 240


def run(arguments, seconds):
    command = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=seconds)
    except subprocess.TimeoutExpired as late:
        return False, f"$ {' '.join(arguments)}\n{(late.stdout or b'').decode()}\nSTOPPED after {seconds} s\n"
    return done.returncode in (0, 5), f"$ {' '.join(arguments)}\n{done.stdout}\n"  # 5: no test of the file uses Triton


def main(path):
    start = time.monotonic()
    with ThreadPoolExecutor(len(ON_TRITON)) as pool:
        commands = [["pytest", "-q", "-p", "no:cacheprovider", "-k", "triton", str(TESTS / name)] for name in ON_TRITON]
        results = list(pool.map(lambda command: run(command, TESTS_SECONDS), commands))
    results.append(run(["fusedstep", "bench", "--device", "cuda"], BENCH_SECONDS))
    passed = all(ok for ok, _ in results)
    text = (
        "".join(text for _, text in results)
        + f"{'PASSED' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s\n"
    )
    Path(path).write_text(text)
    print(text)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
