import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_rule_and_format_compiles_to_vector_code_without_spills_or_atomics(target):
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("build_kernels.py"), target]
    kernels = json.loads(subprocess.check_output(command, env=environment, text=True))
    assert len(kernels) > 10
    for name, code in kernels.items():
        assert not code["spills"], name
        assert not code["atomics"], name
        is_pass = not name.startswith(("fold", "scalars"))
        assert code["loads"] or not is_pass, name
        assert code["stores"] or not is_pass or name.startswith("measure"), name
