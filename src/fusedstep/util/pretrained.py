"""Reads a Hugging Face model's config, and builds the model without memory. No code of the model's authors is run."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

import torch

LIMITS = "16 MiB, with 4,096 layers, 65,536 experts, 1 million labels and 200,000 modules"
_LARGEST_FILE = 16 * 2**20
_MOST_MODULES = 200_000
# Making a config or a model takes time in proportion to these, so they are checked before either is made.
_MOST = {r"(^|_)(layers?|depths?|blocks)($|_)": 4096, r"(^|_)experts$": 65_536, r"^num_labels$": 1_000_000}


def library() -> Any:
    try:
        import transformers
    except ImportError:
        raise ValueError("reading a model's config needs transformers: pip install transformers") from None
    return transformers


def read_json(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise ValueError(f"it is larger than the limit, {_LARGEST_FILE // 2**20} MiB")
        if not isinstance(values := json.loads(data), dict):
            raise ValueError("it does not hold a JSON object")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    return values


def config_file(source: str | os.PathLike[str]) -> Path:
    """`source` is that file, a folder with a config.json, or the name of a model on the Hub."""
    path = Path(source).expanduser()
    if os.path.exists(path):
        return path / "config.json" if path.is_dir() else path
    if path.suffix == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(source)):
        raise ValueError(f"there is no file or folder {str(source)!r:.200}")
    try:
        return Path(library().utils.cached_file(str(source), "config.json"))
    except (OSError, TypeError) as error:
        raise ValueError(f"{source} is no file or folder, and the Hub gave no config for it: {error!s:.300}") from None


def read_config(source: str | os.PathLike[str]) -> Any:
    values = read_json(path := config_file(source))
    _check_counts(values)
    kind, known = values.get("model_type"), library().CONFIG_MAPPING
    if not isinstance(kind, str) or kind not in known:
        raise ValueError(f"{path} has the model_type {kind!r:.80}, which transformers does not know")
    try:
        return known[kind].from_dict(values)
    except Exception as error:  # each model checks its config in its own way
        raise ValueError(f"{path} is not a valid config: {error!s:.300}") from None


def _check_counts(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _check_counts(value)
        for pattern, most in _MOST.items():
            counts = (value if isinstance(value, list) else [value]) if re.search(pattern, key) else []
            if any(type(count) is int and count > most for count in counts) and not re.search("size|dim", key):
                raise ValueError(f"the config's {key:.80} is above the limit, {most:,}")


def class_named(architectures: object) -> Any:
    """transformers' class for a config's `architectures`, or None."""
    name = architectures[0] if isinstance(architectures, list) and architectures else ""
    cls = getattr(library(), str(name), None)
    return cls if isinstance(cls, type) and issubclass(cls, library().PreTrainedModel) else None


def empty_model(config: Any) -> torch.nn.Module:
    """On the meta device: the class that the config names, or else the language model, or else the bare model."""
    transformers, count = library(), 0

    def count_module(*_: object) -> None:
        nonlocal count
        count += 1
        if count > _MOST_MODULES:
            raise ValueError(f"it has over {_MOST_MODULES:,} modules, which is the limit")

    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    try:
        with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(count_module):
            cls = class_named(config.architectures)
            model: torch.nn.Module = cls(config) if cls else auto.from_config(config, trust_remote_code=False)
    except Exception as error:  # a config of wrong sizes can raise nearly anything
        raise ValueError(f"cannot build the model from its config: {error!s:.300}") from None
    return model
