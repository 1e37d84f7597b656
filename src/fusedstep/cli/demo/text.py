"""Reads a text file, however it was saved."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path

LIMIT = 64 * 2**20  # bytes; a default run sees a sixtieth of that

# UTF-32's little-endian mark begins with UTF-16's.
_WIDE = ("UTF-32LE", "UTF-32BE", "UTF-16LE", "UTF-16BE")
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
    encoding = _encoding(data)
    text = data.decode(encoding, errors="replace").replace(_MARK, "")  # joined files have marks in the middle
    if len(_NOT_TEXT.findall(text)) > max(len(text) / 50, 2):
        raise ValueError(f"{path} is not a text file in UTF-8, UTF-16, UTF-32 or Windows-1252")
    text = unicodedata.normalize("NFC", re.sub("\r+\n|\r", "\n", text))
    return text, f"the first {LIMIT // 2**20} MiB, {encoding}" if has_more else encoding


def _encoding(data: bytes) -> str:
    for encoding in ("UTF-8", *_WIDE):
        if data.startswith(_MARK.encode(encoding)):
            return encoding
    # With no mark, a wide encoding shows in the zero bytes that its spaces and line ends have.
    blanks = {name: _blanks(data, name) for name in _WIDE}
    if max(blanks.values()) > _blanks(data, "ASCII") / 10:
        return max(blanks, key=blanks.__getitem__)  # UTF-32 ties with UTF-16, and is listed first
    text = codecs.getincrementaldecoder("UTF-8")("replace").decode(data)  # this passes over a cut last character
    broken = text.count(_UNKNOWN)
    whole = len(text) - len(text.encode("ascii", errors="ignore")) - broken
    return "UTF-8" if whole >= broken else "Windows-1252"


def _blanks(data: bytes, encoding: str) -> int:
    return len(re.findall("[ \r\n]", data[: 2**16].decode(encoding, errors="replace")))
