"""Users' text, made safe to show. Names and extras may hold anything."""

from __future__ import annotations

import re
from collections.abc import Sequence

# Control codes, the marks that reorder a line, and the surrogates that stand for a file name's undecodable bytes.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def one_line(text: str) -> str:
    """White space becomes one blank, and what would drive a terminal becomes its backslash escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], " ".join(text.split()))


def encodable(text: str, encoding: str = "utf-8") -> str:
    """With a backslash escape for each character that the encoding lacks."""
    return text.encode(encoding, errors="backslashreplace").decode(encoding)


def listed(names: Sequence[str], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(one_line, names[:most])) + more
