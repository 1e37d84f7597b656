"""The options of `fusedstep export`, and the new folder, which appears whole or not at all."""

from __future__ import annotations

import argparse
import contextlib
import fnmatch
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from fusedstep.cli.export import saved_model, saved_optimizer
from fusedstep.util import pretrained, text

# The weights, which are written anew, and what only a resumed run needs. All other files are copied.
_NOT_COPIED = ("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "trainer_state.json", "optimizer*")
_COPIED_FOLDERS = ("additional_chat_templates",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"A config may have {pretrained.LIMITS}."
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="a folder such as output/checkpoint-500")
    add("out", type=Path, metavar="OUT", help="the model folder to make; it must be new or empty")
    add("--averaged", action="store_true", help="write the moving average that ema= keeps, in place of the masters")
    add("--config", metavar="MODEL", help="for a checkpoint without a config.json: a model's name, folder or config")


def run(args: argparse.Namespace) -> int:
    try:
        summary = _export(args.checkpoint, args.out, args.averaged, args.config)
    except (ValueError, OSError) as error:
        print(f"fusedstep export: {text.one_line(str(error))}", file=sys.stderr)
        return 1
    print(text.encodable(text.one_line(f"wrote {args.out} in fp32: {summary}"), sys.stdout.encoding or "utf-8"))
    return 0


def _export(checkpoint: Path, out: Path, averaged: bool, config: str | None) -> str:
    if os.path.lexists(out) and (out.is_symlink() or not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} exists already, and is never overwritten")
    optimizer = saved_optimizer.read(checkpoint, averaged)
    model = saved_model.read(checkpoint, config)
    entries = optimizer.by_name(model.trainers_groups)
    for name, entry in entries.items():
        weight = model.weight(name)
        weight.copy_(saved_optimizer.value(name, weight, entry))
    for name, average in optimizer.buffers.items():
        model.set_buffer(name, average)
    with _new_folder(out) as folder:
        for path in checkpoint.iterdir():
            if path.is_file() and not any(fnmatch.fnmatch(path.name, pattern) for pattern in _NOT_COPIED):
                shutil.copyfile(path, folder / path.name)
            elif path.is_dir() and path.name in _COPIED_FOLDERS:
                shutil.copytree(path, folder / path.name)
        try:
            model.save(folder)
        except Exception as error:  # safetensors reports a full disk by an error of its own
            raise ValueError(f"cannot write {out}: {error}") from None
    if not entries:
        return "the checkpoint holds no masters beside its weights, so these are the same values"
    return f"{len(entries):,} tensors are {'moving averages' if averaged else 'master weights'}"


@contextlib.contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """Gives a hidden folder, which takes the name `out` once it is whole. A rename fails if `out` has any content."""
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fusedstep-export-", dir=out.absolute().parent) as hidden:
        draft = Path(hidden, "model")
        draft.mkdir()
        yield draft
        draft.rename(out)
