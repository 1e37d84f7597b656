"""Reads a text file, however it was saved."""

from __future__ import annotations

import codecs
import re
import unicodedata
from itertools import islice
from pathlib import Path

import charset_normalizer

LIMIT = 64 * 2**20  # bytes; a default run sees a sixtieth of that

_USUAL = {"ascii": "UTF-8", "utf_8": "UTF-8", "cp1252": "Windows-1252"}
_MARK, _UNKNOWN = "\ufeff", "\ufffd"
_NOT_TEXT = re.compile(f"[\x00-\x07\x0e-\x1a\x1c-\x1f{_UNKNOWN}]")
_PACKED = {b"%PDF-": "a PDF document", b"PK\x03\x04": "a zip archive or an office document", b"\x1f\x8b": "compressed"}


def read(path: Path) -> tuple[str, str]:
    """The text, with "\\n" for every line end, and a note on how it was read."""
    try:
        with path.open("rb") as file:
            data, has_more = file.read(LIMIT), bool(file.read(1))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    for magic, kind in _PACKED.items():
        if data.startswith(magic):
            raise ValueError(f"{path} is not a text file: it is {kind}")
    # Eight zero bytes hold a NUL in any encoding. The search for an encoding is slowest on such data, so it is spared.
    if data.count(bytes(8)) > max(len(data) / 50, 2):
        raise ValueError(f"{path} is not a text file: it is full of zero bytes")
    encoding = _encoding(data)
    text = data.decode(encoding, errors="replace").replace(_MARK, "")  # joined files have marks in the middle
    most = max(len(text) // 50, 2)
    if next(islice(_NOT_TEXT.finditer(text), most, None), None) is not None:
        raise ValueError(f"{path} is not a text file: no encoding reads it as text")
    text = unicodedata.normalize("NFC", re.sub("\r+\n|\r", "\n", text))
    return text, f"the first {LIMIT // 2**20} MiB, {encoding}" if has_more else encoding


def _encoding(data: bytes) -> str:
    # The library rules UTF-8 out at one stray byte, or at a cut through the last character.
    valid, used = codecs.utf_8_decode(data, "ignore", False)
    if used - len(whole := valid.encode()) <= (len(whole) - len(valid)) / 4:
        data = whole
    matches = charset_normalizer.from_bytes(data, threshold=0.5, preemptive_behaviour=False)
    plausible = [name for match in matches for name in match.could_be_from_charset]
    # Many code pages read a Western text as something plausible, so the usual ones go first.
    return next((_USUAL[name] for name in _USUAL if name in plausible), plausible[0] if plausible else "UTF-8")
