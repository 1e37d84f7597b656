"""`make gpu-check`: the GPU tests and the GPU benchmark, with all output copied to the file named.

Most of the tests' time is Triton compiling kernels on the CPU, so their files run side by side.
"""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).parents[1]
SOURCES = {path: path.read_text() for path in TESTS.rglob("test_*.py") if path.parent.name != "ecosystem"}
# Files whose tests take a device, but for those that need more than pytest.
FILES = [
    p for p, text in SOURCES.items() if re.search(r"\bdevice[,)]|TRITON_DEVICE", text) and "hypothesis" not in text
]
# The contract test compiles a kernel for each rule and dtype, so it is cut in five.
DTYPES = ["fp32", "fp64", "bf16", "fp16"]
CONTRACT = [*(f"triton and {dtype}" for dtype in DTYPES), f"triton and not ({' or '.join(DTYPES)})"]
SELECTIONS = [(path, k) for path in FILES for k in (CONTRACT if path.name == "test_contract.py" else ["triton"])]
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
    with ThreadPoolExecutor(len(SELECTIONS)) as pool:
        commands = [["pytest", "-q", "-p", "no:cacheprovider", "-k", k, str(path)] for path, k in SELECTIONS]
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
