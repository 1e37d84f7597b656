"""Names of a model's tensors."""

from __future__ import annotations

import re

_WRAPPERS = re.compile(r"(?<![^./])(module|_orig_mod|_checkpoint_wrapped_module|_forward_module)\.")


def unwrapped(name: str) -> str:
    """Without the prefixes that DDP, torch.compile and their kin add."""
    return _WRAPPERS.sub("", name)
