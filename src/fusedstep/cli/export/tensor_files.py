"""Reads the kinds of file in which Trainer saves tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fusedstep.util import pretrained


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """A damaged file can make torch and safetensors raise nearly anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"cannot read {path}: {error!s:.300}") from None


def read_pickled(path: Path) -> Any:
    """The tensors stay on disk until they are used."""
    with reading(path):
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Of that file, or of the parts that the index beside it lists."""
    index = path.with_name(f"{path.name}.index.json")
    with reading(path):
        from safetensors.torch import load_file

        names = [path.name] if path.exists() else sorted(set(pretrained.read_json(index)["weight_map"].values()))
        return {key: tensor for name in names for key, tensor in load_file(path.with_name(name)).items()}


def read_distributed(folder: Path, is_wanted: Callable[[tuple[Any, ...]], bool]) -> dict[tuple[Any, ...], torch.Tensor]:
    """Whole tensors of a distributed checkpoint, each under the keys that lead to it in the state dict."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata

    with reading(folder):
        reader = dcp.FileSystemReader(folder)  # type: ignore[attr-defined]
        metadata = reader.read_metadata()
        tensors = {
            key: torch.empty(saved.size, dtype=saved.properties.dtype)
            for key, saved in metadata.state_dict_metadata.items()
            if isinstance(saved, TensorStorageMetadata) and is_wanted(metadata.planner_data[key])
        }
        try:
            dcp.load(tensors, storage_reader=reader, no_dist=True)  # type: ignore[attr-defined]
        except CheckpointException as error:  # which is no Exception
            raise next(iter(error.failures.values()))[0] from None
        return {tuple(metadata.planner_data[key]): tensor for key, tensor in tensors.items()}
