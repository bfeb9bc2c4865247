"""The authors' checkpoint files: their tensors by name, and which model a file holds. No torch."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from egokit.io.arrays import read_arrays
from egokit.utils.errors import InputError

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
# Prefixes of tensor names that only this type of model has.
TENSOR_PREFIXES = {
    "captioner": ("perceiver.", "lang_encoder."),
    "ego encoder": ("visual.patch_embed.", "visual.blocks."),
    "exo encoder": ("clip.visual.",),
    "retriever": ("visual.resblocks.", "aggregation_projection"),
}


def _read_state_dict(path: Path) -> Mapping[object, object]:
    """Return the model's weights, without the optimizer state or other saved values."""
    contents = read_arrays(path)
    if isinstance(contents, Mapping):
        contents = contents.get("state_dict", contents.get("model_state_dict", contents))
    return contents if isinstance(contents, Mapping) else {}


def read_checkpoint_arrays(path: Path) -> dict[str, np.ndarray]:
    return {
        str(name).removeprefix("module."): array
        for name, array in _read_state_dict(path).items()
        if isinstance(array, np.ndarray)
    }


def rename_tensor(name: str, substitutions: Mapping[str, str]) -> str:
    """Apply each regular-expression substitution to `name`, in order."""
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name


def detect_model_type(path: Path) -> str | None:
    """Return the key of `TENSOR_PREFIXES` that the file's tensor names match, if any."""
    if not (path.is_file() and path.suffix.lower() in SUFFIXES):
        return None
    names = [str(name).removeprefix("module.") for name in _read_state_dict(path)]
    for model_type, prefixes in TENSOR_PREFIXES.items():
        if any(name.startswith(prefixes) for name in names):
            return model_type
    return None


def get_trained_shots(checkpoint: Path) -> int:
    """Return the reference count that a checkpoint was trained with, which only its name states."""
    if match := re.search(r"(\d+)[-_]?shot", checkpoint.name, re.IGNORECASE):
        return int(match[1])
    raise InputError(
        f"The name of {checkpoint} does not say how many references it was trained with. Restore "
        "the authors' filename, such as egoinstructor_captioner_4shot.pt, or pass that number: "
        "`--set shots=4` to `egokit evaluate`, or `-k 4` to `egokit caption`."
    )
