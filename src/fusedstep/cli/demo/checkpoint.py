"""The file behind --resume: always a whole checkpoint, and never written over unless it loaded."""

from __future__ import annotations

import contextlib
import io
import os
import stat
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

_FORMAT = "fusedstep demo 1"


def save(path: Path, state: dict[str, Any]) -> None:
    data = io.BytesIO()  # torch.save would hide the cause of a failed write
    torch.save({"format": _FORMAT, **state}, data)
    target = path.resolve()
    draft = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data.getbuffer())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise ValueError(f"cannot write {path}: {error.strerror}") from None


def load(path: Path) -> dict[str, Any] | None:
    """None if there is no such file yet."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a file")
        with path.open("rb") as file:
            state = _read(file)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ValueError(error.strerror) from None
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise ValueError("it is damaged, or is not a checkpoint of this demo")
    return state


def _read(file: BinaryIO) -> object:
    try:
        if zipfile.ZipFile(file).testzip() is not None:  # torch.load does not look at the checksums
            return None
        file.seek(0)
        return torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # damage can raise nearly anything in these two
        return None
