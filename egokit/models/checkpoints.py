"""A trained model on disk: safetensors weights beside a versioned JSON config."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from egokit.io.text import check_version, read_json
from egokit.utils import storage
from egokit.utils.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn

VERSION = 1
CONFIG, WEIGHTS = "egokit.json", "model.safetensors"
HISTORY = "history.json"


def get_model_type(directory: Path) -> str | None:
    """Return "retriever" or "captioner", or None if `directory` has no complete checkpoint."""
    return read_json(directory / CONFIG).get("kind") if (directory / CONFIG).is_file() else None


def get_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict without frozen parameters."""
    parameters = model.named_parameters(remove_duplicate=False)
    frozen_names = {name for name, weight in parameters if not weight.requires_grad}
    return {name: value for name, value in model.state_dict().items() if name not in frozen_names}


def save(
    directory: Path, model_type: str, config: Mapping[str, object], weights: Mapping[str, Tensor]
) -> None:
    """Write a checkpoint. The config is written last, so its presence marks completion."""
    from safetensors.torch import save_file

    # Copied, since safetensors rejects tied weights and views of part of a storage.
    copies = {name: t.detach().to("cpu", copy=True).contiguous() for name, t in weights.items()}
    with storage.write_atomically(directory / WEIGHTS) as temporary_path:
        save_file(copies, temporary_path)
    content = {"version": VERSION, "kind": model_type, **config}
    storage.write_text(directory / CONFIG, json.dumps(content, indent=1))


def load(directory: Path, model_type: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a checkpoint's JSON config and its weights."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    if get_model_type(directory) != model_type:
        raise InputError(f"{directory} holds no trained {model_type}.")
    config = read_json(directory / CONFIG)
    check_version(config.get("version"), VERSION, directory / CONFIG)
    try:
        return config, load_file(directory / WEIGHTS)
    except (SafetensorError, OSError) as error:
        raise InputError(f"Cannot read {directory / WEIGHTS}: {error}. Copy it again.") from None
