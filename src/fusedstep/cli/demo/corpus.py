"""Text as rows of bytes: batches from its first nine tenths, and its last tenth held out."""

from __future__ import annotations

import hashlib

import numpy as np
import torch

from fusedstep.cli.demo.model import CONTEXT

BATCH = 16
ROW = CONTEXT + 1  # the inputs, and one more byte for the last target
SHORTEST = 10 * ROW
_HELD_OUT_ROWS = 1024  # at most


class Corpus:
    def __init__(self, text: str, name: str) -> None:
        data = text.encode()
        if len(data) < SHORTEST:
            raise ValueError(f"{name} is too short: it has {len(data)} bytes of text, and the demo needs {SHORTEST}")
        self.name, self.size, self.digest = name, len(data), hashlib.sha256(data).hexdigest()
        tokens, cut = torch.frombuffer(bytearray(data), dtype=torch.uint8), len(data) - len(data) // 10
        self._training = tokens[:cut].unfold(0, ROW, 1)
        self.held_out = tokens[cut:].unfold(0, ROW, CONTEXT)[:_HELD_OUT_ROWS].long()

    @classmethod
    def python_manual(cls) -> Corpus:
        """The language reference that `help()` shows: about 500,000 bytes of English that come with CPython."""
        from pydoc_data.topics import topics

        return cls("\n".join(topics.values()), "pydoc_data.topics")

    def batch(self, seed: int, index: int, rows: int = BATCH) -> torch.Tensor:
        """A function of its arguments alone, so a checkpoint needs no generator's state."""
        starts = np.random.default_rng([seed, index]).integers(len(self._training), size=rows)
        return self._training[torch.from_numpy(starts)].long()
