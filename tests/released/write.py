"""Writes the files of the release that is on the path. Never write a release's files again.

PYTHONPATH=RELEASE/src:tests python tests/released/write.py tests/data/release-COMMIT
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from distributed.world import on_ranks
from released_interface import keys, signatures
from released_ranks import save_ranks
from released_runs import DEMO, DEMO_SAVED_AT, TEXT, save_runs

from fusedstep.cli import main


def write_json(path, content):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in content.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write(directory):
    directory.mkdir()
    save_runs(directory / "runs.pt")
    write_json(directory / "signatures.json", signatures())
    (directory / "demo.txt").write_text(TEXT)
    demo = [str(directory / "demo.txt"), *DEMO, "--steps", str(DEMO_SAVED_AT), "--resume", str(directory / "demo.pt")]
    assert main(["demo", *demo]) == 0
    with tempfile.TemporaryDirectory() as scratch:
        write_json(directory / "keys.json", keys(Path(scratch)))
        os.chdir(scratch)  # a distributed checkpoint records the path that it was given
        on_ranks(2, save_ranks, Path("ranks"))
        shutil.make_archive(directory / "ranks", "zip", "ranks")  # most of such a folder is padding
        os.chdir(directory)


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
