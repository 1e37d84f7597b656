"""A checkpoint's weights in fp32, reached by the names that the parameters had in training, and saved as a model."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch

from fusedstep.cli.export import tensor_files
from fusedstep.integrations.link import NAMES_FILE
from fusedstep.state.names import unwrapped
from fusedstep.util import pretrained

_SHARDS = "pytorch_model_fsdp_0"
_WEIGHTS, _ADAPTER = "model.safetensors", "adapter_model.safetensors"


class SavedModel:
    """A model that transformers does not know. Its file has each tensor under the name that it has in the model."""

    file_name = _WEIGHTS

    def __init__(self, tensors: dict[str, torch.Tensor], config: dict[str, Any] | None = None) -> None:
        self._tensors = tensors
        self._keys = {unwrapped(key): key for key in tensors}
        self._config = config

    def weight(self, name: str) -> torch.Tensor:
        """The tensor that will be saved, to be written in place."""
        if (key := self._key(name)) not in self._keys:
            raise ValueError(f"the optimizer has state for {name}, which is not among the checkpoint's weights")
        return self._tensors[self._keys[key]]

    def set_buffer(self, name: str, average: torch.Tensor) -> None:
        if self._key(name) in self._keys:  # a model need not save all of its buffers
            self.weight(name).copy_(average)

    def trainers_groups(self) -> list[list[str]] | None:
        """The names in the two groups that Trainer makes for this model, if they can be known."""
        return None

    def save(self, folder: Path) -> None:
        from safetensors.torch import save_file

        save_file(self._tensors, folder / self.file_name, metadata={"format": "pt"})
        if self._config is not None:
            (folder / "config.json").write_text(json.dumps(_in_fp32(self._config), indent=2), encoding="utf-8")

    def _key(self, name: str) -> str:
        return name


class SavedAdapter(SavedModel):
    """PEFT leaves the adapter's name out of its keys."""

    file_name = _ADAPTER

    def _key(self, name: str) -> str:
        key = re.sub(r"(\.modules_to_save)?\.default(?=\.|$)", "", name)
        return key.removesuffix(".weight") if key.endswith("lora_magnitude_vector.weight") else key


class SavedPretrained(SavedModel):
    """transformers renames, splits and transposes some weights in its files, so it does the reading and the writing."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.state_dict())
        self._model = model

    def trainers_groups(self) -> list[list[str]] | None:
        decayed = set(pretrained.library().Trainer.get_decay_parameter_names(None, self._model))
        names = [name for name, param in self._model.named_parameters() if param.requires_grad]
        return [[name for name in names if name in decayed], [name for name in names if name not in decayed]]

    def save(self, folder: Path) -> None:
        generation = folder / "generation_config.json"
        copied = generation.read_bytes() if generation.exists() else None
        self._model.save_pretrained(folder)
        if copied is not None:
            generation.write_bytes(copied)


def read(checkpoint: Path, config_source: str | None) -> SavedModel:
    if (checkpoint / "adapter_config.json").exists():
        return SavedAdapter(_tensors(checkpoint, _ADAPTER))
    if config_source is None and not (checkpoint / "config.json").exists():
        if (checkpoint / _SHARDS).is_dir() and not (checkpoint / NAMES_FILE).exists():
            raise ValueError(f"{checkpoint} has no config.json: pass --config with the model that the run began from")
        return SavedModel(_tensors(checkpoint, _WEIGHTS))
    config_file = pretrained.config_file(config_source or checkpoint)
    values = pretrained.read_json(config_file)
    if values.get("quantization_config"):
        raise ValueError("the model is quantized, so its weights cannot be written as fp32")
    cls = None if "auto_map" in values else pretrained.class_named(values.get("architectures"))
    if cls is None:
        return SavedModel(_tensors(checkpoint, _WEIGHTS), values)
    config = pretrained.read_config(config_file)
    config = type(config).from_dict(_in_fp32(config.to_dict()))
    model: Any = pretrained.empty_model(config)  # it also holds the config to the limits
    if (checkpoint / _SHARDS).is_dir():
        tensors = _tensors(checkpoint, _WEIGHTS)
        with tensor_files.reading(checkpoint / _SHARDS):
            model.load_state_dict(tensors, assign=True)
            model.tie_weights()
        return SavedPretrained(model)
    with tensor_files.reading(checkpoint):
        options = {"config": config, "dtype": torch.float32, "output_loading_info": True, "local_files_only": True}
        model, found = cls.from_pretrained(checkpoint, **options)
    if odd := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
        raise ValueError(f"the checkpoint's weights are not those of {cls.__name__}: they differ in {odd[0]}")
    return SavedPretrained(model)


def _tensors(checkpoint: Path, file_name: str) -> dict[str, torch.Tensor]:
    if (checkpoint / _SHARDS).is_dir():
        shards = tensor_files.read_distributed(checkpoint / _SHARDS, lambda path: path[0] == "model")
        tensors = {path[1]: tensor for path, tensor in shards.items()}
    elif any(checkpoint.glob(f"{file_name}*")):
        tensors = tensor_files.read_safetensors(checkpoint / file_name)
    else:
        raise ValueError(f"{checkpoint} has no {file_name}")
    return {
        key: tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
        for key, tensor in tensors.items()
    }


def _in_fp32(config: dict[str, Any]) -> dict[str, Any]:
    """`from_pretrained` loads each part of a model in the dtype that its config names."""
    inner = {key: _in_fp32(value) for key, value in config.items() if isinstance(value, dict)}
    return config | inner | {key: "float32" for key in ("dtype", "torch_dtype") if key in config}
